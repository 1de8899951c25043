//! Finds the engine's resolvers and fixed names, in files that no guest has written.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use super::shared::shared_paths;
use crate::broker::firewall::control::DnsConfig;
use crate::container::{Id, procfs};
use crate::plan::egress::RESOLV_CONF;
use crate::plan::{View, ViewSource};

/// Has the true servers where the host's own file names systemd's stub, on the host's loopback.
const SYSTEMD_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";
const MAX_HOSTS: usize = 4096;

/// The file that is mounted at `destination`, with whether that mount is read-only, unless the
/// guest can also write it by another path.
fn mounted_file(view: &View, destination: &str) -> Option<(PathBuf, bool)> {
    let mount = view.mounts.iter().rfind(|mount| mount.destination == Path::new(destination))?;
    let ViewSource::Bind { path, read_only, .. } = &mount.source else { return None };
    let path = path.canonicalize().ok().filter(|path| path.is_file())?;
    let ways =
        shared_paths(view).filter(|(shared, writable)| *writable && path.starts_with(shared));
    (ways.count() == usize::from(!read_only)).then_some((path, *read_only))
}

pub fn resolv_conf(view: &View) -> Option<PathBuf> {
    mounted_file(view, RESOLV_CONF).map(|(path, _)| path)
}

/// To be called before the guest runs. An engine writes a container's own file anew at each start.
pub fn hosts(view: &View, id: &Id) -> Vec<(String, IpAddr)> {
    let is_fresh = |path: &Path| id.is_generated() && path.iter().any(|part| part == id.as_str());
    let file = mounted_file(view, "/etc/hosts").filter(|(path, fixed)| *fixed || is_fresh(path));
    let text = file.map(|(path, _)| read(&path)).unwrap_or_default();
    parse_hosts(&format!("127.0.0.1 localhost\n::1 localhost\n{text}"))
}

/// `monitor` is a process in the container's network namespace.
pub fn gather(resolv_conf: Option<&Path>, monitor: i32) -> DnsConfig {
    let is_hosts_network =
        procfs::namespace(monitor, "net").ok() == procfs::namespace("self", "net").ok();
    let mut config = resolv_conf.map(|path| parse_resolv_conf(&read(path))).unwrap_or_default();
    for file in [RESOLV_CONF, SYSTEMD_RESOLV_CONF] {
        if config.servers.is_empty() {
            config = parse_resolv_conf(&read(file.as_ref()));
            config.servers.retain(|server| is_hosts_network || !server.ip().is_loopback());
        }
    }
    if !is_hosts_network {
        config.gateway = default_gateway(&read(format!("/proc/{monitor}/net/route").as_ref()));
    }
    config
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Each line's first word, and the rest of its words.
fn lines(text: &str) -> impl Iterator<Item = (&str, std::str::SplitWhitespace<'_>)> {
    text.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        Some((words.next()?, words))
    })
}

fn parse_resolv_conf(text: &str) -> DnsConfig {
    let mut config = DnsConfig::default();
    for (key, words) in lines(text) {
        match key {
            "nameserver" => {
                let addresses = words.take(1).flat_map(str::parse::<IpAddr>);
                config.servers.extend(addresses.map(|address| SocketAddr::new(address, 53)));
            }
            "search" | "domain" => config.search = words.map(str::to_owned).collect(),
            _ => {}
        }
    }
    config
}

fn parse_hosts(text: &str) -> Vec<(String, IpAddr)> {
    let parsed =
        lines(text).filter_map(|(first, names)| Some((first.parse::<IpAddr>().ok()?, names)));
    let pairs =
        parsed.flat_map(|(address, names)| names.map(move |name| (name.to_owned(), address)));
    pairs.take(MAX_HOSTS).collect()
}

fn default_gateway(routes: &str) -> Option<IpAddr> {
    lines(routes).find_map(|(_, mut fields)| {
        let (destination, gateway) =
            (fields.next()?, u32::from_str_radix(fields.next()?, 16).ok()?);
        (destination == "00000000" && gateway != 0)
            .then(|| Ipv4Addr::from(gateway.to_ne_bytes()).into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::ViewMount;

    #[test]
    fn a_file_that_a_guest_may_have_written_is_not_read() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("hosts");
        fs::write(&file, "192.0.2.1 a.test # b.test\n").unwrap();
        let names = |mounts: &[(&Path, &str, bool)]| {
            let mounts = mounts.iter().map(|&(path, destination, read_only)| ViewMount {
                destination: destination.into(),
                source: ViewSource::Bind {
                    path: path.into(),
                    read_only,
                    recursive: false,
                    read_only_below: false,
                    follows_host: false,
                    id_maps: None,
                },
            });
            let (root, working_directory) = ("/rootfs".into(), "/".into());
            let view = View { root, read_only: false, mounts: mounts.collect(), working_directory };
            hosts(&view, &"x".parse().unwrap()).pop().unwrap().0
        };
        assert_eq!(names(&[(&file, "/etc/hosts", true)]), "a.test");
        assert_eq!(names(&[(&file, "/etc/hosts", false)]), "localhost");
        assert_eq!(
            names(&[(&file, "/etc/hosts", true), (folder.path(), "/work", false)]),
            "localhost"
        );
    }
}

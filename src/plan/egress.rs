//! What a profile's policy changes in a plan.

use std::path::{Path, PathBuf};

use agentvm_protocol::spec::{Mount, MountSource};
use anyhow::{Result, bail};

use super::{Plan, Profile, ViewMount, ViewSource, network};

pub const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Each of these holds options, so ours are added to it.
const CUMULATIVE_VARIABLES: [&str; 1] = ["JAVA_TOOL_OPTIONS"];

impl Plan {
    pub(super) fn restrict(&mut self, profile: &Profile) -> Result<()> {
        if let Some(socket) = network::engine_socket(&self.view.mounts, &self.network.unix_sockets)
            && !profile.policy.allow_engine_socket
        {
            bail!(
                "the profile {:?} refuses the mount of {}: an engine's socket hands the host to \
                 the container; remove the mount, or set allow_engine_socket = true",
                profile.name,
                socket.display()
            );
        }
        // The broker takes its resolvers from this file, and Docker keeps edits over a restart.
        let is_resolv_conf = |destination: &Path| destination == Path::new(RESOLV_CONF);
        for mount in self.view.mounts.iter_mut().filter(|it| is_resolv_conf(&it.destination)) {
            if let ViewSource::Bind { read_only, .. } = &mut mount.source {
                *read_only = true;
            }
        }
        for mount in self.guest.mounts.iter_mut().filter(|it| is_resolv_conf(&it.destination)) {
            mount.attributes |= libc::MOUNT_ATTR_RDONLY;
        }
        Ok(())
    }

    /// Where the guest finds the profile's CA. In its own `/dev`, a mount point leaves no trace in
    /// the image.
    pub fn trust_folder(&self) -> &'static Path {
        Path::new(if self.has_own_dev() { "/dev/agentvm" } else { "/.agentvm" })
    }

    pub(super) fn has_own_dev(&self) -> bool {
        self.view.mounts.iter().any(|ViewMount { destination, source }| {
            destination == Path::new("/dev") && *source == ViewSource::Blank { copy_up: false }
        })
    }

    pub(super) fn mount_trust_folder(&mut self, folder: PathBuf) {
        let destination = self.trust_folder().to_owned();
        let source = ViewSource::Bind {
            path: folder,
            recursive: false,
            read_only: true,
            read_only_below: false,
            follows_host: false,
            id_maps: None,
        };
        self.view.mounts.push(ViewMount { destination: destination.clone(), source });
        self.guest.mounts.push(Mount {
            destination,
            source: MountSource::Host,
            attributes: libc::MOUNT_ATTR_RDONLY,
            propagation: 0,
        });
    }
}

pub fn variable<'a>(env: &'a [String], name: &str) -> Option<&'a str> {
    env.iter().rev().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// Ours replace the image's and the engine's.
pub fn set_variables(env: &mut Vec<String>, ours: &[(String, String)]) {
    for (name, value) in ours {
        let pair = match variable(env, name).filter(|_| CUMULATIVE_VARIABLES.contains(&&**name)) {
            Some(old) if old.ends_with(value) => continue,
            Some(old) => format!("{name}={old} {value}"),
            None => format!("{name}={value}"),
        };
        env.retain(|pair| pair.split('=').next() != Some(name));
        env.push(pair);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_variables_replace_the_images_but_add_to_javas() {
        let mut env = ["KEY=mine", "KEYS=x", "JAVA_TOOL_OPTIONS=-Xa"].map(String::from).to_vec();
        let ours =
            [("KEY", "fake"), ("JAVA_TOOL_OPTIONS", "-Db")].map(|(a, b)| (a.into(), b.into()));
        for _ in 0..2 {
            set_variables(&mut env, &ours);
            env.sort();
            assert_eq!(env, ["JAVA_TOOL_OPTIONS=-Xa -Db", "KEY=fake", "KEYS=x"]);
        }
    }
}

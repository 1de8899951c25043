//! Forks the broker's process and puts it in its jail.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use agentvm_sys::mount::{self, Attributes, Tree};
use agentvm_sys::process::Child;
use agentvm_sys::socket;
use anyhow::{Context, Result, ensure};
use libc::c_long;
use nix::unistd::Gid;
use rustix::fs::FileType;
use rustix::mount::MountAttrFlags;
use rustix::process::Resource;
use rustix::thread::CapabilitySet;

use super::firewall::FirewallConfig;
use super::{Broker, Limits};
use crate::jail::{self, LandlockPolicy, Syscalls};
use crate::plan::Network;

/// Enough for the bytes of a busy connection.
const RETAINED_HEAP: i32 = 4 << 20;

const SYSCALLS: &[c_long] = &[
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_listen,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
];

/// The sockets and settings that a broker is started with.
#[derive(Debug)]
pub struct BrokerConfig<'a> {
    /// The guest's NIC.
    pub frames: UnixStream,
    /// The `network` service.
    pub service: UnixStream,
    /// Brings the `frames` and `service` of each later guest, as a rewind makes one.
    pub reconnect: UnixStream,
    /// Where a [`BrokerClient`](super::BrokerClient) connects.
    pub commands: UnixListener,
    /// The container's. The broker keeps only those that sockets need.
    pub capabilities: CapabilitySet,
    pub view: &'a Path,
    pub plan: &'a Network,
    /// Present under a profile.
    pub firewall: Option<FirewallConfig>,
}

/// Forks the broker into a jail, in our network namespace. It keeps our standard error, and says
/// there why it ended.
pub fn spawn(config: BrokerConfig<'_>) -> Result<Child> {
    let child = agentvm_sys::process::fork(move || {
        serve(config).context("the network broker failed")?;
        Ok(0)
    });
    child.context("start the network broker")
}

fn serve(config: BrokerConfig<'_>) -> Result<()> {
    let BrokerConfig { frames, service, reconnect, commands, capabilities, view, plan, firewall } =
        config;
    rustix::thread::set_name(c"agentvm-broker")?;
    agentvm_sys::heap::retain(RETAINED_HEAP);
    let descriptors = rustix::process::getrlimit(Resource::Nofile).current;
    let limits = Limits::within(descriptors.map_or(Ok(usize::MAX), usize::try_from)?);
    for (name, value) in &plan.sysctls {
        std::fs::write(Path::new("/proc/sys").join(name), value)
            .with_context(|| format!("set {name} to {value:?}"))?;
    }
    join_ping_group();

    let mut capabilities =
        capabilities & (CapabilitySet::NET_BIND_SERVICE | CapabilitySet::NET_RAW);
    let mut families = vec![libc::AF_INET.cast_unsigned(), libc::AF_INET6.cast_unsigned()];
    if !plan.unix_sockets.is_empty() {
        // The guest checks who may connect, and our root holds nothing else to use this on.
        capabilities |= CapabilitySet::DAC_OVERRIDE;
        families.push(libc::AF_UNIX.cast_unsigned());
    }
    enter_root(view, &plan.unix_sockets).context("make the broker's root")?;
    let mut broker = Broker::new(frames, service, commands, "/".into(), limits)?;
    let syscalls = Syscalls::basic().allow(SYSCALLS).allow_when(libc::SYS_socket, 0, &families);
    let descriptors = [broker.descriptors(), vec![reconnect.as_raw_fd()]].concat();
    match firewall {
        None => jail::seal(&descriptors, capabilities, LandlockPolicy::Closed, syscalls)?,
        Some(firewall) => {
            firewall.seal(descriptors, capabilities, syscalls)?;
            broker.start_firewall(firewall)?;
        }
    }
    loop {
        broker.run()?;
        broker.forget_guest();
        let Some(((), sockets)) = socket::receive_with(&reconnect)? else { return Ok(()) };
        let [frames, service] = <[OwnedFd; 2]>::try_from(sockets)
            .ok()
            .context("the monitor did not send the new guest's sockets")?;
        broker.connect_guest(frames.into(), service.into())?;
    }
}

/// Swaps our supplementary groups for one that may ping in this namespace, if there is one.
fn join_ping_group() {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ping_group_range").unwrap_or_default();
    let ends: Vec<u32> = range.split_whitespace().filter_map(|end| end.parse().ok()).collect();
    if let [first, last] = ends[..]
        && first <= last
    {
        // A user namespace may forbid this. Pings then need CAP_NET_RAW.
        let _ = nix::unistd::setgroups(&[Gid::from_raw(first)]);
    }
}

/// Pivots into a read-only root that holds only the mounted sockets, named by their numbers.
fn enter_root(view: &Path, unix_sockets: &[(u16, PathBuf)]) -> Result<()> {
    jail::enter_mount_namespace()?;
    let mut mounts = Vec::new();
    for (number, path) in unix_sockets {
        let socket = Tree::new(mount::locate(view)?.as_fd()).find(path)?;
        let kind = FileType::from_raw_mode(rustix::fs::fstat(&socket)?.st_mode);
        ensure!(kind == FileType::Socket, "{path:?} is no longer a socket");
        mounts.push((number, mount::clone(socket, "", false)?));
    }
    jail::pivot_into(mount::create("tmpfs", &["mode=755"], MountAttrFlags::MOUNT_ATTR_NOEXEC)?)?;
    for (number, socket) in mounts {
        mount::attach(socket, File::create(format!("/{number}"))?)?;
    }
    Ok(Attributes { recursive: true, ..Attributes::read_only() }.apply(mount::locate("/")?)?)
}

//! Forks the broker's process and puts it in its jail.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use agentvm_sys::process::Child;
use agentvm_sys::socket;
use anyhow::{Context, Result};
use libc::c_long;
use nix::unistd::Gid;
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
    /// Takes the guest's links to the socket relay, if there is one. It does not block.
    pub socket_relay: Option<UnixStream>,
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
    let BrokerConfig {
        frames,
        service,
        reconnect,
        commands,
        capabilities,
        socket_relay,
        plan,
        firewall,
    } = config;
    rustix::thread::set_name(c"agentvm-broker")?;
    agentvm_sys::heap::retain(RETAINED_HEAP);
    let descriptors = rustix::process::getrlimit(Resource::Nofile).current;
    let limits = Limits::within(descriptors.map_or(Ok(usize::MAX), usize::try_from)?);
    for (name, value) in &plan.sysctls {
        std::fs::write(Path::new("/proc/sys").join(name), value)
            .with_context(|| format!("set {name} to {value:?}"))?;
    }
    join_ping_group();

    let capabilities = capabilities & (CapabilitySet::NET_BIND_SERVICE | CapabilitySet::NET_RAW);
    let families = [libc::AF_INET, libc::AF_INET6].map(i32::cast_unsigned);
    jail::enter_empty_root().context("make the broker's root")?;
    let relay = socket_relay.as_ref().map(AsRawFd::as_raw_fd);
    let mut broker = Broker::new(frames, service, commands, socket_relay, limits)?;
    let syscalls = Syscalls::basic().allow(SYSCALLS).allow_when(libc::SYS_socket, 0, &families);
    let pairs = Vec::from_iter(relay.map(|_| libc::AF_UNIX.cast_unsigned()));
    let syscalls = syscalls.allow_when(libc::SYS_socketpair, 0, &pairs);
    let descriptors =
        [broker.descriptors(), vec![reconnect.as_raw_fd()], Vec::from_iter(relay)].concat();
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

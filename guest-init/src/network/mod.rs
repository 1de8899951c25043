//! Sets up the guest's half of the network. Packets and ports pass between the kernel's agentvm
//! driver and the broker without us; what is left is to apply the broker's links, addresses and
//! routes.
//!
//! That is a system call now and then, so the supervisor makes it, and no process is spent on it.

mod firewall;
mod orphans;
mod sockets;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentvm_protocol::network::MAX_BATCH_LEN;
use agentvm_protocol::{Endpoint, Relay, StreamId};
use agentvm_sys::guest_ioctl::{ATTACH, DRAIN};
use anyhow::{Context, Result, ensure};
use nix::sched::CloneFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use self::firewall::FirewallWatch;
use self::sockets::UnixSockets;

/// What a request gets when the kernel has done the same unasked, as with an address's own route.
const HARMLESS_ERRORS: [Errno; 4] = [Errno::EXIST, Errno::SRCH, Errno::NODEV, Errno::ADDRNOTAVAIL];

/// Owns the container's network namespace in the guest, and applies the broker's links, addresses
/// and routes to it.
pub struct Network {
    /// The container's. The virtio device stays in ours.
    namespace: OwnedFd,
    /// Sockets in that namespace.
    driver: OwnedFd,
    netlink: OwnedFd,
    service: Option<UnixStream>,
    /// What has come so far of a batch.
    received: Vec<u8>,
    unix_sockets: Option<UnixSockets>,
    /// Present from when the host asks for it until a rule is seen.
    firewall_watch: Option<FirewallWatch>,
    has_firewall: bool,
}

impl Network {
    /// Makes the container's namespace, with only a loopback.
    pub fn create() -> Result<Self> {
        let own = File::open("/proc/self/ns/net")?;
        nix::sched::unshare(CloneFlags::CLONE_NEWNET)?;
        agentvm_sys::net::bring_up_loopback()?;
        let open = |family| {
            rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        };
        let network = Self {
            namespace: File::open("/proc/self/ns/net")?.into(),
            driver: open(AddressFamily::INET)?,
            netlink: open(AddressFamily::NETLINK)?,
            service: None,
            received: Vec::new(),
            unix_sockets: None,
            firewall_watch: None,
            has_firewall: false,
        };
        nix::sched::setns(own, CloneFlags::CLONE_NEWNET)?;
        network.ask_driver(ATTACH).context("this kernel lacks agentvm's network patch")?;
        Ok(network)
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    /// Begins to listen to a broker, which knows nothing of any before it.
    pub fn connect_broker(&mut self, relay: &mut Relay) -> Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        relay.open_duplex(StreamId::NETWORK, Endpoint::new(theirs)?)?;
        self.received.clear();
        if self.service.replace(ours).is_some() {
            orphans::reset();
            self.ask_driver(ATTACH).context("hand the network to a new broker")?;
        }
        Ok(())
    }

    /// Begins to relay the Unix sockets in the host's `tree`, for a host that knows none of them.
    pub fn relay_unix_sockets(&mut self, tree: BorrowedFd<'_>) -> Result<()> {
        let mut sockets = UnixSockets::open(tree)?;
        self.unix_sockets.take().into_iter().for_each(UnixSockets::abandon);
        sockets.rebind().context("bind the container's sockets on the host")?;
        self.unix_sockets = Some(sockets);
        Ok(())
    }

    /// When this is readable, call [`Network::on_socket_request`].
    pub fn socket_requests(&self) -> Option<BorrowedFd<'_>> {
        self.unix_sockets.as_ref()?.first_request()
    }

    pub fn on_socket_request(&mut self) {
        // If this fails, so do the container's calls, since the kernel has nobody left to ask.
        self.unix_sockets.take_if(|sockets| sockets.start().is_err());
    }

    pub fn watch_firewall(&mut self) -> Result<()> {
        let own = File::open("/proc/self/ns/net")?;
        nix::sched::setns(&self.namespace, CloneFlags::CLONE_NEWNET)?;
        let watch = FirewallWatch::open();
        nix::sched::setns(own, CloneFlags::CLONE_NEWNET)?;
        self.firewall_watch = Some(watch?);
        Ok(())
    }

    /// When this is readable, call [`Network::on_firewall_change`].
    pub fn firewall_changes(&self) -> Option<BorrowedFd<'_>> {
        self.firewall_watch.as_ref().map(AsFd::as_fd)
    }

    pub fn on_firewall_change(&mut self) {
        self.has_firewall |= self.firewall_watch.take_if(FirewallWatch::finds_rule).is_some();
    }

    /// Whether the container has been seen to set a rule for its network's own traffic.
    pub fn has_firewall(&self) -> bool {
        self.has_firewall
    }

    /// When this is readable, call [`Network::on_broker_request`].
    pub fn service(&self) -> Option<&UnixStream> {
        self.service.as_ref()
    }

    pub fn on_broker_request(&mut self) -> Result<()> {
        let Some(mut service) = self.service.as_ref() else { return Ok(()) };
        let has_ended = service.read_to_end(&mut self.received).is_ok();
        ensure!(
            !has_ended && self.received.len() <= 4 + MAX_BATCH_LEN,
            "the network broker failed"
        );
        if let Some((len, batch)) = self.received.split_first_chunk()
            && u32::from_le_bytes(*len) as usize == batch.len()
        {
            let errno = self.apply(batch).err().map_or(0, Errno::raw_os_error);
            service.write_all(&errno.to_le_bytes())?;
            self.received = Vec::new();
        }
        Ok(())
    }

    /// The kernel has tried every request when `send` returns, and answers only those that failed.
    fn apply(&self, requests: &[u8]) -> Result<(), Errno> {
        rustix::net::send(&self.netlink, requests, SendFlags::empty())?;
        let mut outcome = Ok(());
        // A message's header, and then its negated error number.
        let mut answer = [0; 20];
        while rustix::net::recv(&self.netlink, &mut answer, RecvFlags::DONTWAIT)
            != Err(Errno::AGAIN)
        {
            let [.., a, b, c, d] = answer;
            let errno = -i32::from_ne_bytes([a, b, c, d]);
            if errno > 0 && !HARMLESS_ERRORS.map(Errno::raw_os_error).contains(&errno) {
                outcome = outcome.and(Err(Errno::from_raw_os_error(errno)));
            }
        }
        outcome
    }

    /// The VM ends with the container, so what its processes last wrote must leave first.
    pub fn drain(&mut self) -> io::Result<()> {
        self.unix_sockets.take().map_or(Ok(()), UnixSockets::finish)?;
        self.ask_driver(DRAIN)
    }

    fn ask_driver(&self, request: libc::Ioctl) -> io::Result<()> {
        // SAFETY: the driver's requests take no argument.
        agentvm_sys::check(unsafe { libc::ioctl(self.driver.as_raw_fd(), request) }).map(drop)
    }
}

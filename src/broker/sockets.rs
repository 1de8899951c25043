//! Opens, binds and connects ordinary sockets in the container's namespace, on the guest's behalf.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, Protocol, SocketAddrAny, SocketFlags, SocketType, sockopt};

use super::frame::{Link, PortMessage};
use super::packet::Flow;
use super::topology::Topology;

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub fn open(like: IpAddr, kind: SocketType, protocol: Option<Protocol>) -> Result<OwnedFd> {
    let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    rustix::net::socket_with(family, kind, FLAGS, protocol)
}

/// Starts a connection to the guest's peer, from the guest's own address and port if possible.
pub fn dial(flow: Flow) -> Result<OwnedFd> {
    let from = |source: SocketAddr| {
        let socket = open(source.ip(), SocketType::STREAM, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        // The guest has already decided when to send.
        sockopt::set_tcp_nodelay(&socket, true)?;
        bind_near(&socket, scoped(source, flow.link))?;
        match rustix::net::connect(&socket, &scoped(flow.peer, flow.link)) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(errno) => Err(errno),
        }
    };
    match from(flow.guest) {
        // Another socket in the namespace has the same two ends.
        Err(Errno::ADDRNOTAVAIL) => from(SocketAddr::new(flow.guest.ip(), 0)),
        dialed => dialed,
    }
}

/// A new connection to the socket relay, which is told the port that the guest has dialled.
pub fn dial_relay(relay: &UnixStream, port: u16) -> Result<OwnedFd> {
    let (ours, theirs) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    agentvm_sys::socket::send_with(relay, &port, &[theirs.as_fd()])
        .map_err(|_| Errno::CONNREFUSED)?;
    Ok(ours)
}

/// Binds to as much of `address` as can be had. The port may be taken, and the address may exist
/// only in the guest, as a nested container's does.
pub fn bind_near(socket: &OwnedFd, mut address: SocketAddr) -> Result<()> {
    let bound = rustix::net::bind(socket, &address).or_else(|_| {
        address.set_port(0);
        rustix::net::bind(socket, &address)
    });
    bound.or_else(|errno| if errno == Errno::ADDRNOTAVAIL { Ok(()) } else { Err(errno) })
}

/// Binds a socket just as the guest has bound its own, so that the same conflicts arise.
pub fn bind_like(claim: &PortMessage, kind: SocketType, topology: &Topology) -> Result<OwnedFd> {
    let binding = claim.binding();
    let mut address = binding.address;
    let socket = match open(address.ip(), kind, None) {
        // The host has no IPv6.
        Err(Errno::AFNOSUPPORT) if binding.dual_stack => {
            address.set_ip(Ipv4Addr::UNSPECIFIED.into());
            open(address.ip(), kind, None)
        }
        opened => opened,
    }?;
    // A listener must get past the TIME-WAIT of our connections, which the guest cannot see.
    let reuse_address = kind == SocketType::STREAM || claim.has(PortMessage::REUSE_ADDRESS);
    sockopt::set_socket_reuseaddr(&socket, reuse_address)?;
    sockopt::set_socket_reuseport(&socket, claim.has(PortMessage::REUSE_PORT))?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, !binding.dual_stack)?;
    }
    // An IPv6 address may still be tentative here.
    sockopt::set_ip_freebind(&socket, true)?;
    let link = topology.link_of(address.ip()).unwrap_or_default();
    rustix::net::bind(&socket, &scoped(address, link))?;
    Ok(socket)
}

/// Names the link, which matters only to a link-local address.
pub fn scoped(address: SocketAddr, link: Link) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) => SocketAddrV6::new(*v6.ip(), v6.port(), 0, link).into(),
        SocketAddr::V4(_) => address,
    }
}

/// An address as it appears in a packet: without a scope, and not IPv4-mapped.
pub fn plain(address: SocketAddrAny) -> Option<SocketAddr> {
    let address = SocketAddr::try_from(address).ok()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

/// Makes closing the socket reset its connection.
pub fn reset_on_close(socket: &OwnedFd) {
    // A socket that refuses is still closed.
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

/// Probes the peer after each `interval` of silence.
pub fn keep_alive(socket: &impl AsFd, interval: Duration) -> Result<()> {
    let interval = Duration::from_secs(interval.as_secs().clamp(1, 32767));
    sockopt::set_tcp_keepidle(socket, interval)?;
    sockopt::set_tcp_keepintvl(socket, interval.min(Duration::from_secs(75)))?;
    sockopt::set_socket_keepalive(socket, true)
}

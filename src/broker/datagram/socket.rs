//! Sends and receives datagrams together with their local address and ICMP errors.

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::socket::sockopt::{Ipv4PacketInfo, Ipv4RecvErr, Ipv6RecvErr, Ipv6RecvPacketInfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, sockopt};

use crate::broker::packet::{Flow, IcmpError, as_ipv6};
use crate::broker::sockets;

/// Describes a datagram or an ICMP error that a socket has received.
pub struct Received {
    pub len: usize,
    /// The sender; for an ICMP error, whom we had sent to.
    pub peer: SocketAddr,
    pub local: Option<IpAddr>,
    pub icmp_error: Option<IcmpError>,
}

/// A UDP or ICMP socket that also reports which of our addresses was used, and what ICMP errors
/// came back.
pub struct DatagramSocket {
    fd: OwnedFd,
    is_ipv6: bool,
    hop_limit: u8,
}

impl DatagramSocket {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let is_ipv6 = sockopt::socket_domain(&fd)? == AddressFamily::INET6;
        let configured = if is_ipv6 {
            // For the IPv4 half of a dual-stack socket. Other IPv6 sockets may refuse.
            let _ = setsockopt(&fd, Ipv4RecvErr, &true);
            setsockopt(&fd, Ipv6RecvErr, &true).and(setsockopt(&fd, Ipv6RecvPacketInfo, &true))
        } else {
            setsockopt(&fd, Ipv4RecvErr, &true).and(setsockopt(&fd, Ipv4PacketInfo, &true))
        };
        configured.map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        Ok(Self { fd, is_ipv6, hop_limit: 64 })
    }

    /// Lets traceroute work.
    pub fn set_hop_limit(&mut self, hop_limit: u8) {
        if std::mem::replace(&mut self.hop_limit, hop_limit) != hop_limit {
            // Each is refused by a socket of the other family.
            let _ = sockopt::set_ip_ttl(&self.fd, hop_limit.into());
            let _ = sockopt::set_ipv6_unicast_hops(&self.fd, Some(hop_limit));
        }
    }

    /// Sends to the flow's peer, from `source` if one is named. A datagram may be dropped.
    pub fn send(&self, flow: Flow, source: Option<IpAddr>, payload: &[u8]) {
        let (peer, ipv4_source, ipv6_source);
        let source = if self.is_ipv6 {
            peer = SocketAddrV6::new(as_ipv6(flow.peer.ip()), flow.peer.port(), 0, 0).into();
            ipv6_source = source.map(ipv6_packet_info);
            ipv6_source.as_ref().map(ControlMessage::Ipv6PacketInfo)
        } else {
            peer = flow.peer;
            ipv4_source = source.and_then(ipv4_packet_info);
            ipv4_source.as_ref().map(ControlMessage::Ipv4PacketInfo)
        };
        let peer = SockaddrStorage::from(sockets::scoped(peer, flow.link));
        let (fd, payload) = (self.fd.as_raw_fd(), [IoSlice::new(payload)]);
        let send = || sendmsg(fd, &payload, source.as_slice(), MsgFlags::empty(), Some(&peer));
        // The first failure may only be the report of an earlier datagram's.
        match send().or_else(|_| send()) {
            Ok(len) => log::trace!(target: "network", "datagram {flow}: sent {len} bytes"),
            Err(errno) => log::debug!(target: "network", "datagram {flow}: cannot send: {errno}"),
        }
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Option<Received> {
        let mut receive = |flags| self.receive_with(buffer, flags);
        match receive(MsgFlags::empty()) {
            Ok(received) => received,
            Err(nix::Error::EAGAIN) => receive(MsgFlags::MSG_ERRQUEUE).ok()?,
            Err(_) => {
                receive(MsgFlags::MSG_ERRQUEUE).or_else(|_| receive(MsgFlags::empty())).ok()?
            }
        }
    }

    fn receive_with(&self, buffer: &mut [u8], flags: MsgFlags) -> nix::Result<Option<Received>> {
        let mut control =
            nix::cmsg_space!(libc::in6_pktinfo, libc::sock_extended_err, libc::sockaddr_in6);
        let mut parts = [IoSliceMut::new(buffer)];
        let message =
            recvmsg::<SockaddrStorage>(self.fd.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
        let Some(peer) = message.address.as_ref().and_then(plain) else { return Ok(None) };
        let mut received = Received { len: message.bytes, peer, local: None, icmp_error: None };
        for item in message.cmsgs()? {
            match item {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    received.local = Some(ipv4(info.ipi_addr));
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    received.local = Some(ipv6(info.ipi6_addr));
                }
                ControlMessageOwned::Ipv4RecvErr(error, from) => {
                    received.icmp_error = Some(icmp_error(error, from.map(|at| ipv4(at.sin_addr))));
                }
                ControlMessageOwned::Ipv6RecvErr(error, from) => {
                    received.icmp_error =
                        Some(icmp_error(error, from.map(|at| ipv6(at.sin6_addr))));
                }
                _ => {}
            }
        }
        Ok(Some(received))
    }
}

impl AsFd for DatagramSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// An error that arose here, and not from ICMP, is from the unspecified address.
fn icmp_error(error: libc::sock_extended_err, from: Option<IpAddr>) -> IcmpError {
    let from = from.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
    IcmpError { from, kind: error.ee_type, code: error.ee_code, detail: error.ee_info }
}

fn ipv4(address: libc::in_addr) -> IpAddr {
    address.s_addr.to_ne_bytes().into()
}

fn ipv6(address: libc::in6_addr) -> IpAddr {
    IpAddr::from(address.s6_addr).to_canonical()
}

fn plain(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|at| (at.ip().into(), at.port()));
    v4.or(address.as_sockaddr_in6().map(|at| (at.ip().to_canonical(), at.port()))).map(Into::into)
}

fn ipv4_packet_info(source: IpAddr) -> Option<libc::in_pktinfo> {
    let IpAddr::V4(source) = source else { return None };
    let source = libc::in_addr { s_addr: u32::from_ne_bytes(source.octets()) };
    Some(libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source })
}

fn ipv6_packet_info(source: IpAddr) -> libc::in6_pktinfo {
    let source = libc::in6_addr { s6_addr: as_ipv6(source).octets() };
    libc::in6_pktinfo { ipi6_ifindex: 0, ipi6_addr: source }
}

//! Relays the datagrams of one of the guest's UDP ports or ping identifiers.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use rustix::net::{SocketType, ipproto};
use smoltcp::wire::{IpProtocol, Ipv4Packet};

use super::socket::{DatagramSocket, Received};
use crate::broker::context::Context;
use crate::broker::frame::{Binding, Link, PortMessage};
use crate::broker::packet::{DNS_PORT, Flow, icmp_for, udp_header};
use crate::broker::sockets;

/// As long as Linux's NAT remembers a UDP stream.
const UDP_LIFETIME: Duration = Duration::from_secs(180);
/// For pings and DNS queries, which are many and soon over.
const QUERY_LIFETIME: Duration = Duration::from_secs(30);

/// The types of ICMP's echo request and reply.
pub fn echo_types(protocol: IpProtocol) -> (u8, u8) {
    if protocol == IpProtocol::Icmp { (8, 0) } else { (128, 129) }
}

/// Says when an idle ephemeral port is closed. The guest does not announce a port that it only
/// sends from, so the host's socket lasts for as long as it is used.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub last_used: Instant,
    lifetime: Duration,
    link: Link,
}

impl Lease {
    pub fn end(&self) -> Instant {
        self.last_used + self.lifetime
    }
}

/// The host socket that sends and receives for one of the guest's UDP ports or ping identifiers.
pub struct Port {
    pub socket: DatagramSocket,
    pub protocol: IpProtocol,
    /// For ping, the identifier stands for the port.
    pub binding: Binding,
    pub lease: Option<Lease>,
    /// Whether it is in the queue of senders.
    pub has_turn: bool,
    /// A raw socket sees all ICMP, and not just the replies to its own pings.
    is_raw: bool,
}

impl Port {
    pub fn claimed(cx: &Context, claim: &PortMessage) -> Result<Self> {
        let socket = sockets::bind_like(claim, SocketType::DGRAM, &cx.topology)?;
        Ok(Self {
            socket: DatagramSocket::new(socket)?,
            protocol: IpProtocol::Udp,
            binding: claim.binding(),
            lease: None,
            has_turn: false,
            is_raw: false,
        })
    }

    pub fn ephemeral(cx: &Context, protocol: IpProtocol, flow: Flow) -> Result<Self> {
        let ip_protocol = match protocol {
            IpProtocol::Icmp => ipproto::ICMP,
            IpProtocol::Icmpv6 => ipproto::ICMPV6,
            _ => ipproto::UDP,
        };
        let open = |kind| sockets::open(flow.guest.ip(), kind, Some(ip_protocol));
        let (socket, is_raw) = match open(SocketType::DGRAM) {
            // The namespace allows no ping sockets, but the container may have CAP_NET_RAW.
            Err(Errno::ACCESS) => (open(SocketType::RAW)?, true),
            opened => (opened?, false),
        };
        let port = if protocol == IpProtocol::Udp { flow.guest.port() } else { 0 };
        let source = SocketAddr::new(flow.guest.ip(), port);
        sockets::bind_near(&socket, sockets::scoped(source, flow.link))?;
        Ok(Self {
            socket: DatagramSocket::new(socket)?,
            protocol,
            binding: Binding { address: flow.guest, dual_stack: false },
            lease: Some(Lease { last_used: cx.now, lifetime: QUERY_LIFETIME, link: flow.link }),
            has_turn: false,
            is_raw,
        })
    }

    pub fn send(&mut self, cx: &mut Context, flow: Flow, hop_limit: u8, payload: &[u8]) {
        if let Some(lease) = &mut self.lease {
            if self.protocol == IpProtocol::Udp && flow.peer.port() != DNS_PORT {
                lease.lifetime = UDP_LIFETIME;
            }
            (lease.last_used, lease.link) = (cx.now, flow.link);
            cx.wake_by(lease.end());
        }
        let source = flow.guest.ip();
        let must_name_source =
            self.binding.address.ip().is_unspecified() && cx.topology.link_of(source).is_some();
        self.socket.set_hop_limit(hop_limit);
        self.socket.send(flow, must_name_source.then_some(source), payload);
    }

    /// Passes one datagram or ICMP error to the guest. Returns false if there was none.
    pub fn take_turn(&mut self, cx: &mut Context, buffer: &mut [u8]) -> bool {
        let Some(received) = self.socket.receive(buffer) else { return false };
        log::trace!(
            target: "network",
            "port {} ({}): received {} bytes from {}",
            self.binding.address,
            self.protocol,
            received.len,
            received.peer,
        );
        self.deliver(cx, &received, &buffer[..received.len.min(buffer.len())]);
        true
    }

    fn deliver(&mut self, cx: &mut Context, received: &Received, bytes: &[u8]) -> Option<()> {
        let mut guest = self.binding.address;
        if guest.ip().is_unspecified() {
            guest = SocketAddr::new(received.local?, guest.port());
        }
        let sender = received.icmp_error.map_or(received.peer.ip(), |icmp_error| icmp_error.from);
        let link = cx.topology.link_between(guest.ip(), sender);
        let link =
            link.or(self.lease.map(|lease| lease.link)).filter(|_| !sender.is_unspecified())?;
        let flow = Flow { link, guest, peer: received.peer };

        match (received.icmp_error, self.protocol) {
            (Some(icmp_error), protocol) => {
                let first_bytes = match protocol {
                    IpProtocol::Udp => udp_header(guest, flow.peer, 0)?,
                    _ => self.echo_header(bytes, echo_types(protocol).0)?.0,
                };
                icmp_error.send(&mut cx.outbox, link, flow.to_peer(protocol), &first_bytes);
            }
            (None, IpProtocol::Udp) => {
                let header = udp_header(flow.peer, guest, bytes.len())?;
                flow.to_guest(IpProtocol::Udp).send(&mut cx.outbox, link, header, bytes);
                cx.firewall.iter_mut().for_each(|firewall| {
                    firewall.note_inbound(flow, bytes.len(), self.lease.is_none())
                });
                self.lease.as_mut()?.last_used = cx.now;
            }
            (None, protocol) => {
                let has_ip_header = self.is_raw && guest.is_ipv4();
                let icmp = if has_ip_header { ipv4_payload(bytes)? } else { bytes };
                let (header, data) = self.echo_header(icmp, echo_types(protocol).1)?;
                flow.to_guest(icmp_for(guest.ip())).send(&mut cx.outbox, link, header, data);
            }
        }
        Some(())
    }

    /// Splits an echo message of ours, and puts back the identifier that a ping socket replaces.
    fn echo_header<'a>(&self, icmp: &'a [u8], kind: u8) -> Option<([u8; 8], &'a [u8])> {
        let (header, data) = icmp.split_first_chunk::<8>()?;
        let id = self.binding.address.port().to_be_bytes();
        let is_ours = header[0] == kind && (!self.is_raw || header[4..6] == id);
        is_ours.then_some(([kind, 0, 0, 0, id[0], id[1], header[6], header[7]], data))
    }
}

fn ipv4_payload(packet: &[u8]) -> Option<&[u8]> {
    Some(Ipv4Packet::new_checked(packet).ok()?.payload())
}

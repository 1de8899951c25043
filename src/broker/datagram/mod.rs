//! Carries the guest's UDP and pings, over a host socket for each port that the guest uses.

mod port;
mod socket;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use smoltcp::wire::{IpProtocol, UdpPacket};

use self::port::{Port, echo_types};
use super::context::{Context, Id, Token};
use super::frame::{PortMessage, UNIX_SOCKETS};
use super::limits::Limits;
use super::packet::{Flow, Packet, icmp_for};

const MAX_DATAGRAM_LEN: usize = 65535;
/// When the table is full, a port that has been quiet for this long gives way to a new one.
const QUIET: Duration = Duration::from_secs(1);

/// The table of the guest's UDP ports and ping identifiers, which passes each datagram to the right
/// one.
pub struct Datagrams {
    ports: HashMap<Id, Port>,
    by_number: BTreeSet<(u16, Id)>,
    leases: usize,
    max_leases: usize,
    /// Empty until the first datagram arrives.
    buffer: Vec<u8>,
}

impl Datagrams {
    pub fn new(limits: Limits) -> Self {
        Self {
            ports: HashMap::new(),
            by_number: BTreeSet::new(),
            leases: 0,
            max_leases: limits.ephemeral_ports,
            buffer: Vec::new(),
        }
    }

    pub fn forget_guest(&mut self, cx: &mut Context) {
        for id in self.ports.keys().copied().collect::<Vec<_>>() {
            self.close(cx, id);
        }
    }

    pub fn bind(&mut self, cx: &mut Context, claim: &PortMessage) -> Result<Token> {
        // The guest could bind, so whatever sent from this port before has closed.
        let binding = claim.binding();
        let is_stale = |port: &Port| port.lease.is_some() && binding.covers(port.binding.address);
        while let Some(id) = self.find(IpProtocol::Udp, claim.port.get(), is_stale) {
            self.close(cx, id);
        }
        let port = Port::claimed(cx, claim)?;
        self.insert(cx, port).map(Token::Port)
    }

    pub fn close(&mut self, cx: &mut Context, id: Id) {
        let Some(port) = self.ports.remove(&id) else { return };
        log::debug!(target: "network", "port {} ({}): closed", port.binding.address, port.protocol);
        self.by_number.remove(&(port.binding.address.port(), id));
        self.leases -= usize::from(port.lease.is_some());
        if port.has_turn {
            cx.cancel_turn(Token::Port(id));
        }
    }

    /// The one place where a datagram leaves the guest.
    pub fn on_packet(&mut self, cx: &mut Context, packet: &Packet<'_>) {
        let Some((flow, payload)) = parse(packet) else { return };
        if let Some(firewall) = &mut cx.firewall {
            let is_own = cx.topology.link_of(flow.peer.ip()).is_some();
            if !firewall.filter_datagram(&mut cx.outbox, packet, (flow, payload), is_own) {
                return;
            }
        }
        let covers = |port: &Port| port.binding.covers(flow.guest);
        let id = self.find(packet.protocol, flow.guest.port(), covers);
        let id = id.or_else(|| {
            let opened = self.open_ephemeral(cx, packet.protocol, flow);
            log::debug!(
    target: "network",
    "datagram {flow} ({}): {}",
    packet.protocol,
    opened.map_or_else(|errno| format!("cannot open a port: {errno}"), |_| "opened a port".into()));
            opened.ok()
        });
        if let Some(port) = id.and_then(|id| self.ports.get_mut(&id)) {
            port.send(cx, flow, packet.hop_limit, payload);
        }
    }

    fn find(&self, protocol: IpProtocol, number: u16, test: impl Fn(&Port) -> bool) -> Option<Id> {
        let mut ids = self.by_number.range((number, 0)..=(number, Id::MAX)).map(|&(_, id)| id);
        ids.find(|id| self.ports[id].protocol == protocol && test(&self.ports[id]))
    }

    fn open_ephemeral(&mut self, cx: &mut Context, protocol: IpProtocol, flow: Flow) -> Result<Id> {
        if self.leases >= self.max_leases {
            let uses =
                self.ports.iter().filter_map(|(&id, port)| Some((port.lease?.last_used, id)));
            let quietest = uses.min().filter(|&(last_used, _)| cx.now - last_used >= QUIET);
            self.close(cx, quietest.ok_or(Errno::NOBUFS)?.1);
        }
        let port = Port::ephemeral(cx, protocol, flow)?;
        self.insert(cx, port)
    }

    fn insert(&mut self, cx: &mut Context, port: Port) -> Result<Id> {
        let id = cx.new_id();
        cx.watch(&port.socket, Token::Port(id), EventFlags::IN | EventFlags::ET)?;
        self.by_number.insert((port.binding.address.port(), id));
        self.leases += usize::from(port.lease.is_some());
        self.ports.insert(id, port);
        Ok(id)
    }

    pub fn on_socket_event(&mut self, cx: &mut Context, id: Id) {
        if let Some(port) = self.ports.get_mut(&id).filter(|port| !port.has_turn) {
            port.has_turn = true;
            cx.senders.push_back(Token::Port(id));
        }
    }

    pub fn take_turn(&mut self, cx: &mut Context, id: Id) {
        let Some(port) = self.ports.get_mut(&id) else { return };
        self.buffer.resize(MAX_DATAGRAM_LEN, 0);
        port.has_turn = port.take_turn(cx, &mut self.buffer);
        if port.has_turn {
            cx.senders.push_back(Token::Port(id));
        }
    }

    pub fn on_alarm(&mut self, cx: &mut Context) {
        let ends = self.ports.iter().filter_map(|(&id, port)| Some((id, port.lease?.end())));
        for (id, end) in ends.collect::<Vec<_>>() {
            if end <= cx.now { self.close(cx, id) } else { cx.wake_by(end) }
        }
        self.ports.shrink_to(2 * self.ports.len());
    }
}

/// The flow of a UDP datagram or an echo request, and what to send for it.
fn parse<'a>(packet: &Packet<'a>) -> Option<(Flow, &'a [u8])> {
    if packet.link == UNIX_SOCKETS {
        return None;
    }
    if packet.protocol == IpProtocol::Udp {
        let udp = UdpPacket::new_checked(packet.payload).ok()?;
        return Some((packet.flow(udp.src_port(), udp.dst_port()), udp.payload()));
    }
    let &[kind, code, _, _, id_high, id_low, _, _] = packet.payload.first_chunk()?;
    let is_ping = packet.protocol == icmp_for(packet.source)
        && (kind, code) == (echo_types(packet.protocol).0, 0);
    is_ping.then(|| (packet.flow(u16::from_be_bytes([id_high, id_low]), 0), packet.payload))
}

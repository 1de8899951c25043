//! Carries the guest's TCP: its listeners, and its connections in both directions.
//!
//! The host's kernel does the real TCP, and its sockets are the buffers. Towards the guest we
//! speak just enough to move bytes in and out of them, so an idle connection holds no buffer.

mod connection;
mod downstream;
mod segment;
mod upstream;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::{SocketType, sockopt};

use self::connection::Connection;
use self::segment::Segment;
use super::context::{Context, Id, Token};
use super::firewall::AllowedConnection;
use super::frame::{Binding, LOOPBACK, PortMessage, UNIX_SOCKETS};
use super::limits::{Budget, Limits};
use super::packet::{Flow, Packet};
use super::sockets;

const BACKLOG: i32 = 4096;
const ACCEPTS_PER_EVENT: usize = 16;
const CONNECTION_EVENTS: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::ET);

/// Identifies a connection by its two ends, and by whether it leads to a Unix socket. The link is
/// left out, because the guest may answer on another than it was called on.
type Key = (SocketAddr, SocketAddr, bool);

fn key(flow: Flow) -> Key {
    (flow.guest, flow.peer, flow.link == UNIX_SOCKETS)
}

/// A host socket that listens on behalf of one of the guest's.
struct Listener {
    socket: OwnedFd,
    binding: Binding,
}

/// The table of the guest's TCP listeners and connections, which passes each segment and socket
/// event to the right one.
pub struct Tcp {
    listeners: HashMap<Id, Listener>,
    connections: HashMap<Id, Connection>,
    by_flow: HashMap<Key, Id>,
    /// The firewall's state for the connections that it has let straight out.
    allowed: HashMap<Id, AllowedConnection>,
    /// Acknowledgments wait for the end of the loop's round, to be merged or to ride on data.
    owing_acks: Vec<Id>,
    socket_relay: Option<UnixStream>,
    max_connections: usize,
    upstream_budget: Budget,
    downstream_budget: Budget,
}

impl Tcp {
    pub fn new(limits: Limits, socket_relay: Option<UnixStream>) -> Self {
        Self {
            listeners: HashMap::new(),
            connections: HashMap::new(),
            by_flow: HashMap::new(),
            allowed: HashMap::new(),
            owing_acks: Vec::new(),
            socket_relay,
            max_connections: limits.connections,
            upstream_budget: Budget::new(limits.buffered_bytes),
            downstream_budget: Budget::new(limits.buffered_bytes),
        }
    }

    pub fn listen(&mut self, cx: &mut Context, claim: &PortMessage) -> Result<Token> {
        let socket = sockets::bind_like(claim, SocketType::STREAM, &cx.topology)?;
        // Accepted sockets inherit this.
        sockopt::set_tcp_nodelay(&socket, true)?;
        rustix::net::listen(&socket, BACKLOG)?;
        let id = cx.new_id();
        cx.watch(&socket, Token::Listener(id), EventFlags::IN)?;
        self.listeners.insert(id, Listener { socket, binding: claim.binding() });
        Ok(Token::Listener(id))
    }

    pub fn stop_listening(&mut self, id: Id) {
        if let Some(Listener { binding, .. }) = self.listeners.remove(&id) {
            log::debug!(target: "network", "port {} (TCP): closed", binding.address);
        }
    }

    pub fn accept(&mut self, cx: &mut Context, listener: Id) {
        for _ in 0..ACCEPTS_PER_EVENT {
            let Some(Listener { socket, .. }) = self.listeners.get(&listener) else { return };
            let Ok((socket, peer)) = rustix::net::acceptfrom_with(socket, sockets::FLAGS) else {
                return;
            };
            let guest = rustix::net::getsockname(&socket).ok().and_then(sockets::plain);
            let flow = guest.zip(peer.and_then(sockets::plain)).and_then(|(guest, peer)| {
                Some(Flow { link: cx.topology.link_between(guest.ip(), peer.ip())?, guest, peer })
            });
            match flow.filter(|_| self.has_room()).map(|flow| (flow, watch(cx, &socket))) {
                Some((flow, Ok(id))) => {
                    log::debug!(target: "network", "tcp {flow}: accepted for the guest");
                    let connection = Connection::inbound(cx, flow, socket);
                    self.insert(cx, id, connection);
                }
                _ => {
                    log::debug!(
                        target: "network",
                        "tcp: reset an incoming connection to {guest:?}; {} of {} are open",
                        self.connections.len(),
                        self.max_connections,
                    );
                    sockets::reset_on_close(&socket);
                }
            }
        }
    }

    pub fn on_packet(&mut self, cx: &mut Context, packet: &Packet<'_>) {
        let Some((flow, segment, data)) = Segment::parse(packet) else { return };
        let known = self.by_flow.get(&key(flow)).copied();
        match known.filter(|id| !self.connections[id].is_superseded_by(&segment)) {
            Some(id) => {
                let budget = self.upstream_budget.clone();
                self.update(cx, id, |known, cx| known.on_segment(cx, &budget, segment, data));
            }
            None if segment.opens() => {
                self.abandon(cx, flow);
                if let Err(errno) = self.dial(cx, flow, segment) {
                    log::debug!(target: "network", "tcp {flow}: cannot connect: {errno}");
                    segment.report_failure(&mut cx.outbox, flow, errno);
                }
            }
            None => {
                log::trace!(target: "network", "tcp {flow}: a segment belongs to no connection");
                segment.refuse(&mut cx.outbox, flow);
            }
        }
    }

    /// The one place where a connection leaves the guest.
    fn dial(&mut self, cx: &mut Context, flow: Flow, syn: Segment) -> Result<()> {
        // The guest has closed such a listener, or it would have kept the SYN to itself.
        let is_ours = |listener: &Listener| listener.binding.covers(flow.peer);
        if !self.has_room() {
            log::debug!(
                target: "network",
                "tcp {flow}: at the limit of {} connections",
                self.max_connections,
            );
            return Err(Errno::CONNREFUSED);
        }
        if flow.link == LOOPBACK && self.listeners.values().any(is_ours) {
            return Err(Errno::CONNREFUSED);
        }
        let (socket, allowed) = if flow.link == UNIX_SOCKETS {
            let relay = self.socket_relay.as_ref().ok_or(Errno::CONNREFUSED)?;
            (sockets::dial_relay(relay, flow.peer.port())?, None)
        } else if let Some(firewall) = &cx.firewall {
            firewall.dial(flow, cx.topology.link_of(flow.peer.ip()).is_some())?
        } else {
            (sockets::dial(flow)?, None)
        };
        let id = watch(cx, &socket)?;
        self.allowed.extend(allowed.map(|allowed| (id, allowed)));
        log::debug!(target: "network", "tcp {flow}: connecting");
        self.insert(cx, id, Connection::outbound(cx, flow, socket, syn));
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.connections.len() < self.max_connections
    }

    fn insert(&mut self, cx: &mut Context, id: Id, connection: Connection) {
        self.abandon(cx, connection.flow);
        if let Some(deadline) = connection.deadline() {
            cx.wake_by(deadline);
        }
        self.by_flow.insert(key(connection.flow), id);
        self.connections.insert(id, connection);
    }

    /// Makes way for a new connection between the same two ends.
    fn abandon(&mut self, cx: &mut Context, flow: Flow) {
        if let Some(&id) = self.by_flow.get(&key(flow)) {
            self.update(cx, id, |connection, _| connection.abandon());
        }
    }

    pub fn forget_guest(&mut self, cx: &mut Context) {
        self.listeners.clear();
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            self.update(cx, id, |connection, _| connection.abandon());
        }
    }

    pub fn on_socket_event(&mut self, cx: &mut Context, id: Id, events: EventFlags) {
        self.update(cx, id, |connection, cx| connection.on_socket_event(cx, events));
    }

    pub fn take_turn(&mut self, cx: &mut Context, id: Id) {
        let budget = self.downstream_budget.clone();
        self.update(cx, id, |connection, cx| {
            connection.has_turn = false;
            connection.take_turn(cx, &budget);
        });
    }

    pub fn send_acks(&mut self, cx: &mut Context) {
        for id in self.owing_acks.drain(..) {
            if let Some(connection) = self.connections.get_mut(&id).filter(|it| it.owes_ack) {
                connection.send_ack(cx);
            }
        }
    }

    pub fn on_alarm(&mut self, cx: &mut Context) {
        let deadlines = self.connections.iter().filter_map(|(&id, it)| Some((id, it.deadline()?)));
        for (id, deadline) in deadlines.collect::<Vec<_>>() {
            if deadline <= cx.now {
                self.update(cx, id, Connection::on_deadline);
            } else {
                cx.wake_by(deadline);
            }
        }
        self.connections.shrink_to(2 * self.connections.len());
        self.by_flow.shrink_to(2 * self.by_flow.len());
    }

    /// Changes a connection, and then sees to whatever it needs next.
    fn update(
        &mut self,
        cx: &mut Context,
        id: Id,
        change: impl FnOnce(&mut Connection, &mut Context),
    ) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let owed_ack = connection.owes_ack;
        match self.allowed.get_mut(&id) {
            None => change(connection, cx),
            Some(allowed) => change_allowed(allowed, connection, cx, change),
        }
        if connection.is_over() {
            return self.remove(cx, id);
        }
        if connection.owes_ack && !owed_ack {
            self.owing_acks.push(id);
        }
        if !connection.has_turn && connection.can_send(&self.downstream_budget) {
            connection.has_turn = true;
            cx.senders.push_back(Token::Connection(id));
        }
        if let Some(deadline) = connection.deadline() {
            cx.wake_by(deadline);
        }
    }

    fn remove(&mut self, cx: &mut Context, id: Id) {
        let Some(mut connection) = self.connections.remove(&id) else { return };
        log::trace!(target: "network", "tcp {}: closed", connection.flow);
        self.by_flow.remove(&key(connection.flow));
        self.allowed.remove(&id);
        if connection.has_turn {
            cx.cancel_turn(Token::Connection(id));
        }
        if connection.owes_ack {
            connection.send_ack(cx);
        }
    }
}

fn change_allowed(
    allowed: &mut AllowedConnection,
    connection: &mut Connection,
    cx: &mut Context,
    change: impl FnOnce(&mut Connection, &mut Context),
) {
    if allowed.is_revoked() {
        return connection.reset(cx);
    }
    let before = connection.progress();
    change(connection, cx);
    let after = connection.progress();
    allowed.counter.add(after.0.since(before.0).unwrap_or(0), after.1.since(before.1).unwrap_or(0));
}

fn watch(cx: &mut Context, socket: &OwnedFd) -> Result<Id> {
    let id = cx.new_id();
    cx.watch(socket, Token::Connection(id), CONNECTION_EVENTS)?;
    Ok(id)
}

//! Keeps track of the commands and exec proxies that are connected to the monitor.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use agentvm_protocol::{INIT, StreamId, Ticket};
use agentvm_sys::socket;

use super::{Reply, Request};

/// A peer that has stopped in the middle of a message is dropped after this.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Something that the guest does in its own time, for which a peer can wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Quiesced,
    OutOfMemory,
}

/// One connection to the monitor, and the event that it waits for.
struct Peer {
    socket: UnixStream,
    awaits: Option<Event>,
}

/// Accepts connections from commands and exec proxies, and reads and answers their requests. Each
/// connection has a ticket of its own.
pub struct Peers {
    listener: UnixListener,
    /// Holds a place for one caller, for when execs have taken all other descriptors.
    spare: Option<UnixListener>,
    connected: BTreeMap<Ticket, Peer>,
    last_ticket: Ticket,
    disconnected: Vec<Ticket>,
}

impl Peers {
    /// The command that made the sandbox has the first process's ticket.
    pub fn new(listener: UnixListener, creator: UnixStream) -> Self {
        let mut peers = Self {
            spare: listener.try_clone().ok(),
            listener,
            connected: BTreeMap::new(),
            last_ticket: INIT,
            disconnected: Vec::new(),
        };
        peers.admit(INIT, creator);
        peers
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    pub fn sockets(&self) -> impl Iterator<Item = (Ticket, BorrowedFd<'_>)> {
        self.connected.iter().map(|(&ticket, peer)| (ticket, peer.socket.as_fd()))
    }

    /// Returns the caller's ticket if it has taken the spare descriptor, and so cannot stay.
    pub fn accept(&mut self) -> Option<Ticket> {
        self.spare = self.spare.take().or_else(|| self.listener.try_clone().ok());
        let accepted = self.listener.accept().or_else(|_| {
            self.spare = None;
            self.listener.accept()
        });
        let (socket, _) = accepted.ok().filter(|_| self.last_ticket + 1 < StreamId::FILES.owner)?;
        self.last_ticket += 1;
        log::trace!(target: "monitor", "request {}: connected", self.last_ticket);
        self.admit(self.last_ticket, socket);
        self.spare.is_none().then_some(self.last_ticket)
    }

    fn admit(&mut self, ticket: Ticket, socket: UnixStream) {
        let is_bounded = socket
            .set_read_timeout(Some(TIMEOUT))
            .and(socket.set_write_timeout(Some(TIMEOUT)))
            .is_ok();
        self.connected.insert(ticket, Peer { socket, awaits: None });
        if !is_bounded {
            self.disconnect(ticket);
        }
    }

    /// The peer's next request, unless it has gone.
    pub fn receive(&mut self, ticket: Ticket) -> Option<(Request, Vec<OwnedFd>)> {
        let received =
            socket::receive_with(&self.connected.get(&ticket)?.socket).unwrap_or_default();
        if received.is_none() {
            self.disconnect(ticket);
        }
        received
    }

    pub fn reply(&mut self, ticket: Ticket, reply: &Reply) {
        self.reply_with(ticket, reply, &[]);
    }

    pub fn reply_with(&mut self, ticket: Ticket, reply: &Reply, fds: &[BorrowedFd<'_>]) {
        if self
            .connected
            .get(&ticket)
            .is_some_and(|peer| socket::send_with(&peer.socket, reply, fds).is_err())
        {
            self.disconnect(ticket);
        }
    }

    pub fn reply_to_all(&mut self, reply: &Reply) {
        self.connected.retain(|_, peer| socket::send(&peer.socket, reply).is_ok());
    }

    pub fn subscribe(&mut self, ticket: Ticket, event: Event) {
        self.connected.entry(ticket).and_modify(|peer| peer.awaits = Some(event));
    }

    /// Answers all who wait for the event.
    pub fn announce(&mut self, event: Event) {
        let waiting = self.connected.iter_mut().filter_map(|(&ticket, peer)| {
            peer.awaits.take_if(|awaited| *awaited == event).map(|_| ticket)
        });
        waiting.collect::<Vec<_>>().into_iter().for_each(|ticket| self.reply(ticket, &Reply::Done));
    }

    pub fn disconnect(&mut self, ticket: Ticket) {
        log::trace!(target: "monitor", "request {ticket}: disconnected");
        self.disconnected.extend(self.connected.remove(&ticket).map(|_| ticket));
    }

    /// Those who have gone since this was last called.
    pub fn take_disconnected(&mut self) -> Vec<Ticket> {
        std::mem::take(&mut self.disconnected)
    }
}

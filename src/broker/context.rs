//! Holds the state that the event loop shares with TCP, UDP and the mirror.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::firewall::Firewall;
use super::nic::Outbox;
use super::topology::Topology;

/// Identifies one of the broker's sockets. A number is never used again, so a late event cannot be
/// taken for another socket's.
pub type Id = u64;

/// Says which descriptor an epoll event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Nic,
    Service,
    Commands,
    Namespace,
    Firewall,
    Listener(Id),
    Connection(Id),
    Port(Id),
}

impl From<Token> for EventData {
    fn from(token: Token) -> Self {
        Self::new_u64(match token {
            Token::Nic => 0,
            Token::Service => 1,
            Token::Commands => 2,
            Token::Namespace => 3,
            Token::Firewall => 7,
            Token::Listener(id) => id << 3 | 4,
            Token::Connection(id) => id << 3 | 5,
            Token::Port(id) => id << 3 | 6,
        })
    }
}

impl From<EventData> for Token {
    fn from(data: EventData) -> Self {
        let id = data.u64() >> 3;
        match data.u64() & 7 {
            0 => Self::Nic,
            1 => Self::Service,
            2 => Self::Commands,
            3 => Self::Namespace,
            4 => Self::Listener(id),
            5 => Self::Connection(id),
            6 => Self::Port(id),
            _ => Self::Firewall,
        }
    }
}

/// The event loop's state that every handler may use: epoll, the queue to the guest, the clock and
/// the firewall.
pub struct Context {
    pub epoll: OwnedFd,
    pub outbox: Outbox,
    pub topology: Topology,
    /// When the loop last woke.
    pub now: Instant,
    /// When next to look for things that have waited too long. An idle broker has no alarm.
    pub alarm: Option<Instant>,
    /// Sockets with data for the guest. They take turns, while the NIC has room.
    pub senders: VecDeque<Token>,
    /// Present under a profile. It decides what leaves.
    pub firewall: Option<Firewall>,
    last_id: Id,
}

impl Context {
    pub fn new() -> rustix::io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            outbox: Outbox::default(),
            topology: Topology::default(),
            now: Instant::now(),
            alarm: None,
            senders: VecDeque::new(),
            firewall: None,
            last_id: 0,
        })
    }

    pub fn new_id(&mut self) -> Id {
        self.last_id += 1;
        self.last_id
    }

    pub fn watch(&self, fd: impl AsFd, token: Token, events: EventFlags) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, fd, token.into(), events)
    }

    /// Takes a socket that is being closed out of the queue of senders.
    pub fn cancel_turn(&mut self, token: Token) {
        self.senders.retain(|&sender| sender != token);
    }

    pub fn wake_by(&mut self, deadline: Instant) {
        self.alarm = Some(self.alarm.map_or(deadline, |alarm| alarm.min(deadline)));
    }
}

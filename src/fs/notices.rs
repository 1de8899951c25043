//! Tells the guest what the host has changed.
//!
//! virtio-fs has no way for a server to speak first. So notices wait here, a byte on the service
//! stream rings the guest, and its kernel fetches them with a request. The server never waits.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;

use libc::{
    IN_ATTRIB, IN_CLOSE_WRITE, IN_CREATE, IN_DELETE, IN_ISDIR, IN_MODIFY, IN_MOVED_FROM,
    IN_MOVED_TO,
};
use rustix::io::{Errno, Result};
use rustix::net::SendFlags;
use zerocopy::IntoBytes;

use super::message::Reply;
use super::name::Name;
use super::nodes::{CROWDED, NodeId};
use super::tree::Tree;
use super::watch::Change;
use super::wire::{Notice, notice};

const MAX_WAITING: usize = 16384;
/// fanotify merges the events of one name. These are the likeliest orders, by how it ended.
const IF_PRESENT: [u32; 7] =
    [IN_DELETE, IN_MOVED_FROM, IN_CREATE, IN_MOVED_TO, IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE];
const IF_ABSENT: [u32; 7] =
    [IN_CREATE, IN_MOVED_TO, IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_DELETE];
/// The most that one change takes in a reply.
const MAX_CHANGE_LEN: usize = IF_PRESENT.len() * (size_of::<Notice>() + 256);

pub struct Notices {
    doorbell: UnixStream,
    is_heeded: bool,
    has_rung: bool,
    changes: VecDeque<Change>,
    /// Notices about the whole tree, each kind at most once.
    general: Vec<u32>,
    /// How many nodes there may be before the guest is next asked to forget some.
    crowded_at: usize,
    /// Pairs the two halves of a rename. Odd while the second is awaited.
    cookie: u32,
}

impl Notices {
    pub fn new(doorbell: UnixStream) -> Self {
        Self {
            doorbell,
            is_heeded: false,
            has_rung: false,
            changes: VecDeque::new(),
            general: Vec::new(),
            crowded_at: CROWDED,
            cookie: 0,
        }
    }

    /// Starts afresh, for a guest that does or does not know about notices.
    pub fn reset(&mut self, is_heeded: bool) {
        self.changes.clear();
        self.general.clear();
        (self.is_heeded, self.has_rung) = (is_heeded, false);
    }

    pub fn are_waiting(&self) -> bool {
        !(self.changes.is_empty() && self.general.is_empty())
    }

    pub fn ring(&mut self) {
        if self.is_heeded && !self.has_rung && self.are_waiting() {
            // If the stream is full, the guest has been rung; if it is closed, no one listens.
            let _ =
                rustix::net::send(&self.doorbell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            self.has_rung = true;
        }
    }

    /// Takes in what the watches have heard, and says whether any of it was the host's doing.
    pub fn gather(&mut self, tree: &mut Tree, own_names: Option<&[Name]>) -> bool {
        let mut heard = tree.watches.read(own_names);
        if heard.has_unplaced() {
            tree.renew_overlay_watches();
            tree.watches.place(&mut heard);
        }
        if heard.has_overflowed {
            self.expire_all();
        }
        let heard_host = heard.changes.iter().any(|change| !change.is_own);
        heard.changes.into_iter().for_each(|change| self.push(change));
        heard_host
    }

    /// Has the guest drop a file's attributes and pages.
    pub fn invalidate(&mut self, node: NodeId) {
        self.push(Change { node, name: None, events: IN_MODIFY, is_own: true });
    }

    pub fn expire_all(&mut self) {
        self.announce(notice::EXPIRE_ALL);
    }

    pub fn expire_short(&mut self) {
        self.announce(notice::EXPIRE_SHORT);
    }

    pub fn check_crowding(&mut self, tree: &Tree) {
        let next = CROWDED.max(tree.nodes.len() + CROWDED / 10);
        if tree.nodes.len() >= self.crowded_at {
            self.announce(notice::SHRINK);
            self.crowded_at = next;
        }
        self.crowded_at = self.crowded_at.min(next);
    }

    fn announce(&mut self, kind: u32) {
        if !self.general.contains(&kind) {
            let request = match kind {
                notice::SHRINK => "forget the files that it does not use",
                notice::EXPIRE_SHORT => "drop what it has cached of unwatched files",
                _ => "drop all that it has cached",
            };
            log::debug!(target: "files", "asking the guest to {request}");
            self.general.push(kind);
        }
    }

    fn push(&mut self, change: Change) {
        if self.changes.len() == MAX_WAITING {
            self.expire_all();
        } else if self.changes.back() != Some(&change) {
            self.changes.push_back(change);
        }
    }

    /// Fills a reply of at most `size` bytes. The guest asks again until one is under half full.
    pub fn deliver(&mut self, tree: &mut Tree, size: usize, reply: &mut Reply<'_>) -> Result<()> {
        let room = size.min(reply.room());
        if room < 2 * MAX_CHANGE_LEN {
            return Err(Errno::INVAL);
        }
        let mut bytes = Vec::new();
        for kind in self.general.drain(..) {
            append(&mut bytes, Notice { kind, ..Notice::default() }, b"");
        }
        while bytes.len() + MAX_CHANGE_LEN <= room {
            let Some(change) = self.changes.pop_front() else { break };
            self.encode(tree, &change, &mut bytes);
        }
        self.has_rung = false;
        reply.put(bytes.as_slice())
    }

    fn encode(&mut self, tree: &mut Tree, change: &Change, bytes: &mut Vec<u8>) {
        let mut events = change.events;
        if let Some(name) = change.name.as_ref().filter(|name| !tree.shows(change.node, name)) {
            if !tree.forget_shown(change.node, name) {
                return;
            }
            // The guest had a file of its own there, which has gone or is now hidden.
            events = IN_DELETE;
        }
        if !change.is_own {
            log::debug!(
                target: "files",
                "the host changed /{} (inotify events {events:#x})",
                tree.path_in_view(change.node)
                    .and_then(|path| change.name.iter().try_fold(path, |it, name| it.join(name.as_bytes())))
                    .map_or_else(|_| "?".into(), |path| path.to_string())
            );
        }
        let (kind, name, found) = match &change.name {
            Some(name) => (notice::ENTRY, name.as_bytes(), tree.locate(change.node, name)),
            None => (notice::INODE, &b""[..], Ok(None)),
        };
        let order = if found.is_ok() { IF_PRESENT } else { IF_ABSENT };
        for event in order.into_iter().filter(|event| events & event != 0) {
            let record = Notice {
                kind: if change.is_own { kind | notice::QUIET } else { kind },
                events: event | change.events & IN_ISDIR,
                node: change.node,
                child: found.ok().flatten().unwrap_or(0),
                cookie: self.cookie_for(event),
                name_len: u32::try_from(name.len()).unwrap_or(0),
            };
            append(bytes, record, name);
        }
    }

    fn cookie_for(&mut self, event: u32) -> u32 {
        // The guest's own cookies count up from 1.
        const HOSTS: u32 = 1 << 31;
        let cookie = match event {
            IN_MOVED_FROM => self.cookie.wrapping_add(1) | 1,
            IN_MOVED_TO => self.cookie | 1,
            _ => return 0,
        };
        self.cookie = cookie.wrapping_add((event == IN_MOVED_TO).into());
        cookie | HOSTS
    }
}

fn append(bytes: &mut Vec<u8>, record: Notice, name: &[u8]) {
    bytes.extend(record.as_bytes());
    bytes.extend(name);
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
}

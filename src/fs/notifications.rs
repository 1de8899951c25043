//! Tells the guest what the host has changed.
//!
//! virtio-fs has no way for a server to speak first. So notifications wait here, a byte on the service
//! stream wakes the guest, and its kernel fetches them with a request. The server never waits.
//! The wire format and the kernel's patch shorten the word to `notice`.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use libc::{
    IN_ATTRIB, IN_CLOSE_WRITE, IN_CREATE, IN_DELETE, IN_ISDIR, IN_MODIFY, IN_MOVED_FROM,
    IN_MOVED_TO,
};
use rustix::io::{Errno, Result};
use rustix::net::SendFlags;
use zerocopy::IntoBytes;

use super::message::Reply;
use super::name::Name;
use super::nodes::{NodeId, SOFT_LIMIT};
use super::tree::Tree;
use super::watch::WatchEvent;
use super::wire::{Notice, notice};

const MAX_WAITING: usize = 16384;
/// fanotify merges the events of one name. These are the likeliest orders, by how it ended.
const IF_PRESENT: [u32; 7] =
    [IN_DELETE, IN_MOVED_FROM, IN_CREATE, IN_MOVED_TO, IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE];
const IF_ABSENT: [u32; 7] =
    [IN_CREATE, IN_MOVED_TO, IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_DELETE];
/// The most that one change takes in a reply.
const MAX_CHANGE_LEN: usize = IF_PRESENT.len() * (size_of::<Notice>() + 256);

/// A change, with what has become of its name.
pub struct LocatedChange {
    change: WatchEvent,
    /// What the guest is told has happened.
    events: u32,
    /// The node that has the name now, if the guest knows it, or an error if no file has.
    found: Result<Option<NodeId>>,
}

impl LocatedChange {
    /// Returns nothing for a change that is hidden from the guest.
    pub fn of(tree: &mut Tree<'_>, change: WatchEvent) -> Option<Self> {
        if change.name.as_ref().is_some_and(|it| tree.is_mount_point(change.node, it.as_bytes())) {
            return None;
        }
        let mut events = change.events;
        if let Some(name) = change.name.as_ref().filter(|name| !tree.shows(change.node, name)) {
            if !tree.forget_shown(change.node, name) {
                return None;
            }
            // The guest had a file of its own there, which has gone or is now hidden.
            events = IN_DELETE;
        }
        if !change.is_own {
            let path = || match &change.name {
                Some(name) => tree.path_in_view(change.node)?.join(name.as_bytes()),
                None => tree.path_in_view(change.node),
            };
            log::debug!(
                target: "files",
                "the host changed {} (inotify events {events:#x})",
                path().map_or_else(|_| "a file".into(), |path| format!("/{path}"))
            );
        }
        let found = change.name.as_ref().map_or(Ok(None), |name| tree.locate(change.node, name));
        Some(Self { change, events, found })
    }
}

/// Holds notifications of the host's changes to files until the guest fetches them.
pub struct NotificationQueue {
    wake_socket: Arc<UnixStream>,
    is_enabled: bool,
    has_woken_guest: bool,
    changes: VecDeque<WatchEvent>,
    /// Changes in remote mounts, which their workers have located.
    located: VecDeque<LocatedChange>,
    /// Notifications about the whole tree, each kind at most once.
    general: Vec<u32>,
    /// How many nodes there may be before the guest is next asked to forget some.
    shrink_at: usize,
    /// Pairs the two halves of a rename. Odd while the second is awaited.
    cookie: u32,
}

impl NotificationQueue {
    /// `is_enabled` says whether the guest knows about notifications.
    pub fn new(wake_socket: Arc<UnixStream>, is_enabled: bool) -> Self {
        Self {
            wake_socket,
            is_enabled,
            has_woken_guest: false,
            changes: VecDeque::new(),
            located: VecDeque::new(),
            general: Vec::new(),
            shrink_at: SOFT_LIMIT,
            cookie: 0,
        }
    }

    pub fn are_waiting(&self) -> bool {
        !(self.changes.is_empty() && self.located.is_empty() && self.general.is_empty())
    }

    pub fn wake_guest(&mut self) {
        if self.is_enabled && !self.has_woken_guest && self.are_waiting() {
            // If the stream is full, the guest has been woken; if it is closed, no one listens.
            let _ = rustix::net::send(
                &self.wake_socket,
                &[0],
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            );
            self.has_woken_guest = true;
        }
    }

    /// Takes in what the watches have reported, and says whether any of it was the host's doing.
    pub fn collect_events(&mut self, tree: &mut Tree<'_>, own_names: Option<&[Name]>) -> bool {
        let mut batch = tree.watches.read(own_names);
        if batch.has_unresolved() {
            tree.renew_overlay_watches();
            tree.watches.resolve(&mut batch);
        }
        if batch.has_overflowed {
            self.expire_all();
        }
        let has_host_changes = batch.changes.iter().any(|change| !change.is_own);
        for change in batch.changes {
            match tree.remote_mount(change.node).filter(|_| change.name.is_some()) {
                Some(mount) if tree.backlog(mount).events.len() == MAX_WAITING => self.expire_all(),
                Some(mount) => tree.backlog(mount).events.push(change),
                None => self.push(change),
            }
        }
        has_host_changes
    }

    /// Has the guest drop a file's attributes and pages.
    pub fn invalidate(&mut self, node: NodeId) {
        self.push(WatchEvent { node, name: None, events: IN_MODIFY, is_own: true });
    }

    pub fn expire_all(&mut self) {
        self.announce(notice::EXPIRE_ALL);
    }

    pub fn expire_short(&mut self) {
        self.announce(notice::EXPIRE_SHORT);
    }

    pub fn check_node_count(&mut self, tree: &Tree<'_>) {
        let next = SOFT_LIMIT.max(tree.nodes.len() + SOFT_LIMIT / 10);
        if tree.nodes.len() >= self.shrink_at {
            self.announce(notice::SHRINK);
            self.shrink_at = next;
        }
        self.shrink_at = self.shrink_at.min(next);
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

    fn push(&mut self, change: WatchEvent) {
        if self.changes.len() == MAX_WAITING {
            self.expire_all();
        } else if self.changes.back() != Some(&change) {
            self.changes.push_back(change);
        }
    }

    pub fn push_located(&mut self, change: LocatedChange) {
        if self.located.len() == MAX_WAITING {
            self.expire_all();
        } else {
            self.located.push_back(change);
        }
    }

    /// Fills a reply of at most `size` bytes. The guest asks again until one is under half full.
    pub fn deliver(
        &mut self,
        tree: &mut Tree<'_>,
        size: usize,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let room = size.min(reply.room());
        if room < 2 * MAX_CHANGE_LEN {
            return Err(Errno::INVAL);
        }
        let mut bytes = Vec::new();
        for kind in self.general.drain(..) {
            append(&mut bytes, Notice { kind, ..Notice::default() }, b"");
        }
        while bytes.len() + MAX_CHANGE_LEN <= room {
            let change = match self.located.pop_front() {
                None if self.changes.is_empty() => break,
                None => self.changes.pop_front().and_then(|it| LocatedChange::of(tree, it)),
                located => located,
            };
            change.iter().for_each(|change| self.encode(change, &mut bytes));
        }
        self.has_woken_guest = false;
        reply.put(bytes.as_slice())
    }

    fn encode(&mut self, located: &LocatedChange, bytes: &mut Vec<u8>) {
        let &LocatedChange { ref change, events, found } = located;
        let (kind, name) = match &change.name {
            Some(name) => (notice::ENTRY, name.as_bytes()),
            None => (notice::INODE, &b""[..]),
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

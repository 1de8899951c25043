//! Watches the host's files for changes.
//!
//! fanotify says which changes are the server's own, so it comes first. inotify stands in where
//! the kernel or the file system lacks it.

mod inotify;
mod notifiers;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentvm_sys::fanotify;
use rustix::event::epoll;
use rustix::io::Result;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::name::Name;
use super::nodes::NodeId;
use super::table::Table;
use notifiers::{Notifiers, WatchId, register};

/// The host allows each user only so many, which all of that user's programs and sandboxes share.
const MAX_WATCHES: usize = 100_000;
/// How long the guest's own changes pile up before they are read and thrown away.
const THROTTLE_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// A change that a watch has reported, to a node or to an entry in it.
#[derive(Clone, PartialEq, Eq)]
pub struct WatchEvent {
    pub node: NodeId,
    /// The entry that changed, if it was not the node itself.
    pub name: Option<Name>,
    pub events: u32,
    /// The guest made the change, but perhaps by way of another mount of the same directory.
    pub is_own: bool,
}

/// The events from one read of the watches.
#[derive(Default)]
pub struct EventBatch {
    pub changes: Vec<WatchEvent>,
    pub has_overflowed: bool,
    /// Changes to files that no key matches. overlayfs renames a directory when it copies it up.
    unresolved: Vec<RawEvent>,
}

impl EventBatch {
    pub fn has_unresolved(&self) -> bool {
        !self.unresolved.is_empty()
    }
}

/// An event from fanotify or inotify that has not yet been matched to nodes.
struct RawEvent {
    key: WatchId,
    name: Option<Name>,
    events: u32,
    is_own: bool,
}

/// The fanotify and inotify watches on the nodes that the guest knows.
pub struct Watches {
    pub notifiers: Arc<Notifiers>,
    timer: OwnedFd,
    nodes: Table<WatchId, Vec<NodeId>>,
    keys: Table<NodeId, WatchId>,
    is_busy: bool,
    is_throttled: bool,
}

impl Watches {
    /// `poller` is an epoll instance, which becomes readable when there is something to read.
    pub fn new(poller: Arc<OwnedFd>, is_enabled: bool) -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        register(&poller, &timer)?;
        Ok(Self {
            notifiers: Arc::new(Notifiers::new(poller, is_enabled)?),
            timer,
            nodes: Table::default(),
            keys: Table::default(),
            is_busy: false,
            is_throttled: false,
        })
    }

    pub fn covers(&self, id: NodeId) -> bool {
        self.keys.contains_key(&id)
    }

    pub fn covered(&self) -> Vec<NodeId> {
        self.keys.keys().copied().collect()
    }

    /// Whether two nodes have one watch, as when a directory is mounted twice.
    pub fn has_shared(&self) -> bool {
        self.keys.len() > self.nodes.len()
    }

    /// Whether some watch cannot tell the server's changes from the host's.
    pub fn confuses_own_changes(&self) -> bool {
        self.notifiers.inotify().is_some()
    }

    pub fn has_room_for(&self, id: NodeId) -> bool {
        self.keys.len() < MAX_WATCHES || self.covers(id)
    }

    pub fn insert(&mut self, id: NodeId, key: WatchId) {
        self.remove(id);
        self.nodes.entry(key.clone()).or_default().push(id);
        self.keys.insert(id, key);
    }

    /// Returns the node's watch if no other node has it.
    pub fn remove(&mut self, id: NodeId) -> Option<WatchId> {
        let key = self.keys.remove(&id)?;
        let sharers = self.nodes.get_mut(&key)?;
        sharers.retain(|&other| other != id);
        sharers.is_empty().then(|| self.nodes.remove_entry(&key))?.map(|(key, _)| key)
    }

    /// Reads what has happened. Under inotify, a change to one of `own_names` is taken for the
    /// server's, so those are given straight after a request, and the queue is emptied before it.
    pub fn read(&mut self, own_names: Option<&[Name]>) -> EventBatch {
        let mut batch = EventBatch::default();
        if let Some(fanotify) = &self.notifiers.fanotify {
            let (has_shared, mut has_own) = (self.has_shared(), false);
            let is_complete = fanotify.read(|event| match event.is_own && !has_shared {
                true => has_own = true,
                false => batch.unresolved.extend(self.split(event)),
            });
            self.is_busy |= has_own;
            batch.has_overflowed |= !is_complete;
        }
        if let Some(inotify) = self.notifiers.inotify() {
            let is_complete = inotify.read(|watch, name, events| {
                let is_own = own_names.is_some_and(|own| name.iter().all(|it| own.contains(it)));
                batch.unresolved.push(RawEvent {
                    key: WatchId::Inotify(watch),
                    name,
                    events,
                    is_own,
                });
            });
            batch.has_overflowed |= !is_complete;
        }
        self.is_busy |= batch.has_unresolved();
        self.resolve(&mut batch);
        batch
    }

    /// One fanotify event may concern both a watched file and its directory.
    fn split(&self, event: fanotify::Event<'_>) -> impl Iterator<Item = RawEvent> + use<> {
        let fanotify::Event { events, is_own, directory, name, file } = event;
        let name = name.and_then(|name| Name::try_from(name).ok());
        let is_watched = |key: &WatchId| self.nodes.contains_key(key);
        let file = file.map(WatchId::Fanotify).filter(is_watched);
        let directory =
            directory.map(WatchId::Fanotify).filter(|it| file.is_none() || is_watched(it));
        let of_file = file.map(|key| RawEvent { key, name: None, events, is_own });
        of_file.into_iter().chain(directory.map(|key| RawEvent { key, name, events, is_own }))
    }

    /// Turns the events whose keys are known into changes.
    pub fn resolve(&self, batch: &mut EventBatch) {
        for event in std::mem::take(&mut batch.unresolved) {
            let RawEvent { events, is_own, .. } = event;
            match self.nodes.get(&event.key) {
                Some(nodes) if is_own && nodes.len() == 1 => {}
                Some(nodes) => batch.changes.extend(nodes.iter().map(|&node| WatchEvent {
                    node,
                    name: event.name.clone(),
                    events,
                    is_own,
                })),
                None if is_own || matches!(event.key, WatchId::Inotify(_)) => {}
                None => batch.unresolved.push(event),
            }
        }
    }

    /// Stops listening for a moment if only the guest is changing files, so that its every write
    /// does not wake the server a second time.
    pub fn throttle(&mut self, has_host_changes: bool) {
        let is_throttled = std::mem::take(&mut self.is_busy) && !has_host_changes;
        let Some(fanotify) = &self.notifiers.fanotify else { return };
        self.poll_after(if is_throttled { THROTTLE_TIME } else { Timespec::default() });
        // With an empty set of events, epoll would still wake its thread for each of fanotify's.
        let poller = &self.notifiers.poller;
        let changed = match (self.is_throttled, is_throttled) {
            (false, true) => epoll::delete(poller, fanotify),
            (true, false) => register(poller, fanotify),
            _ => Ok(()),
        };
        match changed {
            Ok(()) => self.is_throttled = is_throttled,
            // The timer goes on standing in for epoll.
            Err(_) => self.poll_after(THROTTLE_TIME),
        }
    }

    /// No time at all stops the timer.
    fn poll_after(&self, it_value: Timespec) {
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // This cannot fail on a descriptor that is open.
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_nothing_more_is_watched_until_a_watch_is_removed() {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let mut watches = Watches::new(Arc::new(poller), true).unwrap();
        let last = MAX_WATCHES as NodeId;
        for id in 1..=last {
            assert!(watches.has_room_for(id));
            watches.insert(id, WatchId::Inotify(1));
        }
        assert_eq!([last + 1, last].map(|id| watches.has_room_for(id)), [false, true]);
        assert!(watches.remove(1).is_none());
        assert!(watches.has_room_for(last + 1));
    }
}

//! Watches the host's files for changes.
//!
//! fanotify says which changes are the server's own, so it comes first. inotify stands in where
//! the kernel or the file system lacks it.

mod inotify;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use agentvm_sys::fanotify::{self, Fanotify, FileId, FileSystemId};
use rustix::event::epoll;
use rustix::io::Result;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::name::Name;
use super::nodes::NodeId;
use inotify::Inotify;

/// The events that are watched for. fanotify, inotify and the guest's kernel number them alike.
const EVENTS: u32 = libc::IN_ATTRIB
    | libc::IN_CLOSE_WRITE
    | libc::IN_CREATE
    | libc::IN_DELETE
    | libc::IN_MODIFY
    | libc::IN_MOVED_FROM
    | libc::IN_MOVED_TO;
/// The host allows each user only so many, which all of that user's programs and sandboxes share.
const MAX_WATCHES: usize = 100_000;
/// How long the guest's own changes pile up before they are read and thrown away.
const THROTTLE_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// How fanotify or inotify names a watched file in its events.
#[derive(Clone, PartialEq, Eq, Hash)]
enum WatchId {
    Fanotify(FileId),
    Inotify(i32),
}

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
    poller: Arc<OwnedFd>,
    timer: OwnedFd,
    fanotify: Option<Fanotify>,
    /// Made when it is first needed, since a user may have only 128.
    inotify: Option<Inotify>,
    may_use_inotify: bool,
    nodes: HashMap<WatchId, Vec<NodeId>>,
    keys: HashMap<NodeId, WatchId>,
    is_busy: bool,
}

impl Watches {
    /// `poller` is an epoll instance, which becomes readable when there is something to read.
    pub fn new(poller: Arc<OwnedFd>, is_enabled: bool) -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        register(&poller, &timer)?;
        let fanotify = is_enabled.then(Fanotify::new);
        // Enough sandboxes to use up fanotify would use up inotify too, and starve the host.
        let is_exhausted =
            matches!(&fanotify, Some(Err(error)) if error.raw_os_error() == Some(libc::EMFILE));
        let fanotify = fanotify.and_then(|it| it.ok());
        fanotify.iter().try_for_each(|fanotify| register(&poller, fanotify))?;
        Ok(Self {
            poller,
            timer,
            fanotify,
            inotify: None,
            may_use_inotify: is_enabled && !is_exhausted,
            nodes: HashMap::new(),
            keys: HashMap::new(),
            is_busy: false,
        })
    }

    pub fn covers(&self, id: NodeId) -> bool {
        self.keys.contains_key(&id)
    }

    pub fn covered(&self) -> Vec<NodeId> {
        self.keys.keys().copied().collect()
    }

    /// Whether some watch cannot tell the server's changes from the host's.
    pub fn confuses_own_changes(&self) -> bool {
        self.inotify.is_some()
    }

    /// Watches a file, or a directory and its entries, and says whether it could.
    pub fn add(&mut self, id: NodeId, file: BorrowedFd<'_>, file_system: FileSystemId) -> bool {
        if self.keys.len() >= MAX_WATCHES && !self.covers(id) {
            return false;
        }
        let marked = self.fanotify.as_ref().map(|it| it.mark(file, file_system, EVENTS));
        let key = match marked {
            Some(Ok(file)) => Some(WatchId::Fanotify(file)),
            Some(Err(error)) if error.raw_os_error() == Some(libc::ENOSPC) => None,
            _ => self.inotify().and_then(|it| it.add(file, EVENTS).ok()).map(WatchId::Inotify),
        };
        let Some(key) = key else { return false };
        self.unlist(id);
        self.nodes.entry(key.clone()).or_default().push(id);
        self.keys.insert(id, key);
        true
    }

    fn inotify(&mut self) -> Option<&Inotify> {
        if std::mem::take(&mut self.may_use_inotify) {
            self.inotify = Inotify::new().ok().filter(|it| register(&self.poller, it).is_ok());
        }
        self.inotify.as_ref()
    }

    /// Without `file`, a fanotify mark stays until the file or the server goes.
    pub fn remove(&mut self, id: NodeId, file: Option<BorrowedFd<'_>>) {
        // Removal fails only if the watch has gone already.
        match (self.unlist(id), &self.fanotify, &self.inotify, file) {
            (Some(WatchId::Fanotify(_)), Some(group), _, Some(file)) => {
                drop(group.unmark(file, EVENTS))
            }
            (Some(WatchId::Inotify(watch)), _, Some(inotify), _) => drop(inotify.remove(watch)),
            _ => {}
        }
    }

    /// Returns the node's key if no other node has it.
    fn unlist(&mut self, id: NodeId) -> Option<WatchId> {
        let key = self.keys.remove(&id)?;
        let sharers = self.nodes.get_mut(&key)?;
        sharers.retain(|&other| other != id);
        sharers.is_empty().then(|| self.nodes.remove_entry(&key))?.map(|(key, _)| key)
    }

    /// Reads what has happened. Under inotify, a change to one of `own_names` is taken for the
    /// server's, so those are given straight after a request, and the queue is emptied before it.
    pub fn read(&mut self, own_names: Option<&[Name]>) -> EventBatch {
        let mut batch = EventBatch::default();
        if let Some(fanotify) = &self.fanotify {
            let is_complete = fanotify.read(|event| batch.unresolved.extend(self.split(event)));
            batch.has_overflowed |= !is_complete;
        }
        if let Some(inotify) = &self.inotify {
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
        let Some(fanotify) = &self.fanotify else { return };
        let (flags, it_value) = match is_throttled {
            true => (epoll::EventFlags::empty(), THROTTLE_TIME),
            false => (epoll::EventFlags::IN, Timespec::default()),
        };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        // Neither can fail on descriptors that are open and registered.
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        let _ = epoll::modify(&self.poller, fanotify, epoll::EventData::new_u64(0), flags);
    }
}

fn register(poller: &OwnedFd, source: impl AsFd) -> Result<()> {
    epoll::add(poller, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_nothing_more_is_watched_until_a_watch_is_removed() {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let mut watches = Watches::new(Arc::new(poller), true).unwrap();
        // All these nodes share one mark, which leaves the host its own.
        let folder = tempfile::tempdir().unwrap();
        let file = std::fs::File::open(&folder).unwrap();
        let system = FileSystemId::of(file.as_fd()).unwrap();
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).unwrap();
        crate::fs::prepare_process(std::fs::File::open("/proc/self/fd").unwrap().as_fd()).unwrap();
        let last = MAX_WATCHES as NodeId;
        assert!((1..=last).all(|id| watches.add(id, file.as_fd(), system)));
        assert_eq!([last + 1, last].map(|id| watches.add(id, file.as_fd(), system)), [false, true]);
        watches.remove(1, None);
        assert!(watches.add(last + 1, file.as_fd(), system));
    }
}

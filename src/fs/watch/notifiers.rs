//! Adds and removes watches in the host's kernel, with fanotify or else inotify.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use agentvm_sys::fanotify::{Fanotify, FileId, FileSystemId};
use rustix::event::epoll;
use rustix::io::Result;

use super::inotify::Inotify;

/// The events that are watched for. fanotify, inotify and the guest's kernel number them alike.
const EVENTS: u32 = libc::IN_ATTRIB
    | libc::IN_CLOSE_WRITE
    | libc::IN_CREATE
    | libc::IN_DELETE
    | libc::IN_MODIFY
    | libc::IN_MOVED_FROM
    | libc::IN_MOVED_TO;

/// How fanotify or inotify names a watched file in its events.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum WatchId {
    Fanotify(FileId),
    Inotify(i32),
}

/// The fanotify group and the inotify instance. They need no lock, since a call to either may wait
/// for the file's file system.
pub struct Notifiers {
    pub(super) poller: Arc<OwnedFd>,
    pub(super) fanotify: Option<Fanotify>,
    /// Made when it is first needed, since a user may have only 128.
    inotify: OnceLock<Option<Inotify>>,
}

impl Notifiers {
    pub(super) fn new(poller: Arc<OwnedFd>, is_enabled: bool) -> Result<Self> {
        let fanotify = is_enabled.then(Fanotify::new);
        // Enough sandboxes to use up fanotify would use up inotify too, and starve the host.
        let is_exhausted =
            matches!(&fanotify, Some(Err(error)) if error.raw_os_error() == Some(libc::EMFILE));
        let fanotify = fanotify.and_then(|it| it.ok());
        fanotify.iter().try_for_each(|fanotify| register(&poller, fanotify))?;
        let inotify =
            if is_enabled && !is_exhausted { OnceLock::new() } else { OnceLock::from(None) };
        Ok(Self { poller, fanotify, inotify })
    }

    pub(super) fn inotify(&self) -> Option<&Inotify> {
        self.inotify.get()?.as_ref()
    }

    /// Watches a file, or a directory and its entries, if it can.
    pub fn watch(&self, file: BorrowedFd<'_>, file_system: FileSystemId) -> Option<WatchId> {
        match self.fanotify.as_ref().map(|it| it.mark(file, file_system, EVENTS)) {
            Some(Ok(file)) => Some(WatchId::Fanotify(file)),
            Some(Err(error)) if error.raw_os_error() == Some(libc::ENOSPC) => None,
            _ => {
                let start = || Inotify::new().ok().filter(|it| register(&self.poller, it).is_ok());
                let inotify = self.inotify.get_or_init(start).as_ref()?;
                inotify.add(file, EVENTS).ok().map(WatchId::Inotify)
            }
        }
    }

    /// Without `file`, a fanotify mark stays until the file or the server goes.
    pub fn unwatch(&self, key: &WatchId, file: Option<BorrowedFd<'_>>) {
        // Removal fails only if the watch has gone already.
        match (key, &self.fanotify, self.inotify(), file) {
            (WatchId::Fanotify(_), Some(group), _, Some(file)) => drop(group.unmark(file, EVENTS)),
            (&WatchId::Inotify(watch), _, Some(inotify), _) => drop(inotify.remove(watch)),
            _ => {}
        }
    }
}

pub(super) fn register(poller: &OwnedFd, source: impl AsFd) -> Result<()> {
    epoll::add(poller, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
}

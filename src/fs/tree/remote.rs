//! Keeps a remote mount, such as NFS or FUSE, from holding up the rest of the tree.
//!
//! One worker at a time serves such a mount, and it unlocks the tables for each call to the host.
//! Operations within the mount therefore never overlap. Other threads make no call there, and leave
//! what needs one to the worker as its [`Backlog`].

use std::collections::HashSet;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use agentvm_sys::lock;
use rustix::io::{Errno, Result};

use super::{Tables, Tree};
use crate::fs::descriptors::Descriptor;
use crate::fs::nodes::NodeId;
use crate::fs::status::MountId;
use crate::fs::watch::WatchEvent;

/// How often a call is made before a file system that only ever says `EINTR` counts as broken.
const MAX_ATTEMPTS: usize = 100;

/// What other threads have left for a remote mount's worker to do.
#[derive(Default)]
pub struct Backlog {
    /// Nodes to remove, which takes their watches away.
    pub(super) unused: HashSet<NodeId>,
    /// Descriptors to close, which flushes their files.
    descriptors: Vec<Descriptor>,
    /// Changes to entries, which must be looked up before the guest is told.
    pub events: Vec<WatchEvent>,
    /// A job for this backlog has been handed out, and has not begun.
    is_scheduled: bool,
}

/// Repeats a call that a signal has interrupted. The signal was ours, and not the guest's.
pub fn uninterrupted<T>(call: impl FnMut() -> Result<T>) -> Result<T> {
    let mut attempts = std::iter::repeat_with(call).take(MAX_ATTEMPTS);
    attempts.find(|result| !matches!(result, Err(Errno::INTR))).unwrap_or(Err(Errno::IO))
}

impl<'a> Tree<'a> {
    /// Locks the tables, for the worker of a remote mount or for any other thread.
    pub fn lock(mutex: &'a Mutex<Tables>, worker_of: Option<MountId>) -> Self {
        Self { mutex, tables: Some(lock(mutex)), worker_of, wanted_worker: None, may_unlock: true }
    }

    /// Makes a call to the host about a node. Nodes of other mounts may change meanwhile.
    pub fn on_host<T>(&mut self, id: NodeId, call: impl FnMut() -> Result<T>) -> Result<T> {
        let mount = self.worker_of.and_then(|_| self.remote_mount(id));
        self.on_mount(mount, call)
    }

    /// Like `on_host`, but other vCPUs' requests go on meanwhile, so any node may change. It is for
    /// the calls that take most of a request's time, and that find no node by its place.
    pub fn on_host_unlocked<T>(
        &mut self,
        id: NodeId,
        call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        // What `hide` has checked must still hold, and inotify's events are told apart by when
        // they come.
        if self.worker_of.is_some()
            || !self.may_unlock
            || self.may_hide(id)
            || self.watches.confuses_own_changes()
        {
            return self.on_host(id, call);
        }
        self.unlocked(call)
    }

    pub(super) fn on_mount<T>(
        &mut self,
        mount: Option<MountId>,
        call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        // A mount that was new when its worker began may have turned out to be local.
        if !mount.is_some_and(|it| self.worker_of == Some(it) && !self.mounts.is_served_inline(it))
        {
            return uninterrupted(call);
        }
        self.unlocked(call)
    }

    fn unlocked<T>(&mut self, call: impl FnMut() -> Result<T>) -> Result<T> {
        self.tables = None;
        let result = uninterrupted(call);
        self.tables = Some(lock(self.mutex));
        result
    }

    /// Waits until the node's file system answers. This comes before work that cannot unlock the
    /// tables, so that only a mount which hangs in the middle of that work holds up the others.
    pub fn probe(&mut self, id: NodeId) {
        if let Ok(path) = self.path(id) {
            // An error is an answer too.
            let _ = self.on_host(id, || rustix::fs::fstatfs(&path));
        }
    }

    /// Refuses an operation on two mounts of which one has a worker.
    pub fn check_same_worker(&self, one: NodeId, other: NodeId) -> Result<()> {
        if self.remote_mount(one) == self.remote_mount(other) { Ok(()) } else { Err(Errno::XDEV) }
    }

    /// Removes the unused nodes and closes the descriptors in this worker's backlog, and returns
    /// its events.
    pub fn take_backlog(&mut self) -> Vec<WatchEvent> {
        let Some(mount) = self.worker_of else { return Vec::new() };
        for id in std::mem::take(&mut self.backlog(mount).unused) {
            self.prune(Some(id));
        }
        let Backlog { mut descriptors, events, unused, .. } =
            self.backlogs.remove(&mount).unwrap_or_default();
        if !unused.is_empty() {
            self.backlog(mount).unused = unused;
        }
        let _ = self.on_mount(Some(mount), || {
            descriptors.clear();
            Ok(())
        });
        events
    }
}

impl Tables {
    /// The node's mount, if that has a worker.
    pub fn remote_mount(&self, id: NodeId) -> Option<MountId> {
        let mount = self.nodes.get(id).ok()?.identity().mount;
        self.mounts.is_remote(mount).then_some(mount)
    }

    pub fn backlog(&mut self, mount: MountId) -> &mut Backlog {
        self.backlogs.entry(mount).or_default()
    }

    /// Lets go of one of a node's descriptors, without waiting for its file system.
    pub fn discard(&mut self, id: NodeId, descriptor: Descriptor) {
        if let Some(mount) = self.remote_mount(id) {
            self.backlog(mount).descriptors.push(descriptor);
        }
    }

    /// The mounts that have a backlog and no job for it. The caller must start one for each.
    pub fn schedule_backlogs(&mut self) -> Vec<MountId> {
        let schedule = |(&mount, backlog): (&MountId, &mut Backlog)| {
            (!std::mem::replace(&mut backlog.is_scheduled, true)).then_some(mount)
        };
        self.backlogs.iter_mut().filter_map(schedule).collect()
    }
}

const UNLOCKED: &str = "the tables are unlocked only while the tree is borrowed for a call";

impl Deref for Tree<'_> {
    type Target = Tables;

    fn deref(&self) -> &Tables {
        self.tables.as_ref().expect(UNLOCKED)
    }
}

impl DerefMut for Tree<'_> {
    fn deref_mut(&mut self) -> &mut Tables {
        self.tables.as_mut().expect(UNLOCKED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_call_is_repeated_but_not_for_ever() {
        let mut results = vec![Ok(7), Err(Errno::INTR), Err(Errno::INTR)];
        assert_eq!(uninterrupted(|| results.pop().unwrap()), Ok(7));
        assert_eq!(uninterrupted(|| Err::<(), _>(Errno::INTR)), Err(Errno::IO));
    }
}

//! Implements the FUSE operations, with one file for each family of them.

mod attributes;
mod data;
mod entries;
mod listing;
mod locking;
mod news;
mod own;
mod read;
mod recorded;
mod sync;
mod xattr;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

use agentvm_sys::lock;
use rustix::io::Result;

use super::change_recorder::ChangeRecorder;
use super::locks::Locks;
use super::message::{Reply, Request};
use super::name::Name;
use super::nodes::NodeId;
use super::notifications::{LocatedChange, NotificationQueue};
use super::owner::Owner;
use super::pending::PendingRequests;
use super::status::MountId;
use super::tree::{Tables, Tree};
use super::wire::{Additions, BatchForgetIn, ForgetOne, NoticesIn};
use read::ReadJob;
use sync::SyncJob;

/// The most data in one request or reply.
pub const MAX_TRANSFER: u32 = 1 << 20;

/// The server's state for one mount by the guest, from `INIT` to `DESTROY`.
///
/// `locks` and `notifications` are locked after `tables`, and never over a call to a remote mount.
pub struct Connection {
    pub tables: Mutex<Tables>,
    pub locks: Mutex<Locks>,
    pub notifications: Mutex<NotificationQueue>,
    pub server: Owner,
    pub recorder: ChangeRecorder,
    pub pending: PendingRequests,
    pub additions: Additions,
    /// Whether the guest has cached anything that no watch covers, since it last caught up.
    pub has_short_timeouts: AtomicBool,
    /// For how many more requests the server looks for the host's changes before it replies.
    pub requests_to_check: AtomicU32,
}

/// One thread's use of a connection, with its tables locked. The operations are its methods.
pub struct Session<'a> {
    pub tree: Tree<'a>,
    pub connection: &'a Connection,
    /// If an operation sets this, its result and its reply do not count.
    pub deferred: Option<Deferred>,
}

/// The work that a request leaves to another thread, with the mount that it waits for.
pub enum Deferred {
    /// All of it, for the worker of a remote mount.
    Request(MountId),
    Read(MountId, ReadJob),
    Sync(MountId, SyncJob),
    SyncAll(SyncJob),
}

impl Connection {
    pub fn session(&self, worker_of: Option<MountId>) -> Session<'_> {
        Session { tree: Tree::lock(&self.tables, worker_of), connection: self, deferred: None }
    }
}

impl<'a> Session<'a> {
    pub fn notifications(&self) -> MutexGuard<'a, NotificationQueue> {
        lock(&self.connection.notifications)
    }

    /// Takes in what the watches have reported, and says whether any of it was the host's doing.
    pub fn collect_events(&mut self) -> bool {
        let has_host_changes = self.notifications().collect_events(&mut self.tree, None);
        self.clear_backlog(&[]);
        has_host_changes
    }

    /// Does what was left for this thread, if it is a worker. Another thread may have read the events
    /// of its last request, and inotify does not say whose those are, so `own_names` does.
    pub fn clear_backlog(&mut self, own_names: &[Name]) {
        for event in self.tree.take_backlog() {
            if (event.is_own || !event.name.as_ref().is_some_and(|name| own_names.contains(name)))
                && let Some(change) = LocatedChange::of(&mut self.tree, event)
            {
                self.notifications().push_located(change);
            }
        }
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if self.tree.nodes.get(id).is_ok_and(|node| node.lookups <= lookups) {
            self.release_locks(id);
        }
        self.tree.forget(id, lookups);
    }

    pub fn forget_many(&mut self, request: &mut Request<'_>) -> Result<()> {
        for _ in 0..request.take::<BatchForgetIn>()?.count.min(MAX_TRANSFER) {
            let ForgetOne { node, lookups } = request.take()?;
            self.forget(node, lookups);
        }
        Ok(())
    }

    pub fn deliver_notifications(
        &mut self,
        request: NoticesIn,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let mut notifications = self.notifications();
        notifications.collect_events(&mut self.tree, None);
        if request.settle != 0 && self.connection.has_short_timeouts.swap(false, Ordering::Relaxed)
        {
            notifications.expire_short();
        }
        notifications.deliver(&mut self.tree, request.size as usize, reply)
    }

    /// The names under which a watch reports a request that concerned `id` and held `names`.
    pub fn names_touched(&self, id: NodeId, mut names: Vec<Name>) -> Vec<Name> {
        let place = self.tree.nodes.get(id).ok().and_then(|node| node.place());
        names.extend(place.map(|place| place.name.clone()));
        names
    }
}

//! Implements the FUSE operations, with one file for each family of them.

mod attributes;
mod data;
mod entries;
mod listing;
mod locking;
mod own;
mod recorded;
mod sync;
mod xattr;

use rustix::io::Result;

use super::change_recorder::ChangeRecorder;
use super::locks::Locks;
use super::message::{Reply, Request};
use super::name::Name;
use super::nodes::NodeId;
use super::notifications::NotificationQueue;
use super::owner::Owner;
use super::tree::Tree;
use super::wire::{Additions, BatchForgetIn, ForgetOne, NoticesIn};
pub use sync::SyncJob;

/// The most data in one request or reply.
pub const MAX_TRANSFER: u32 = 1 << 20;

/// The server's state for one mount by the guest, from `INIT` to `DESTROY`. The operations are its
/// methods.
pub struct Session {
    pub tree: Tree,
    pub locks: Locks,
    pub server: Owner,
    pub recorder: ChangeRecorder,
    pub additions: Additions,
    /// Whether the guest has cached anything that no watch covers, since it last caught up.
    pub has_short_timeouts: bool,
}

impl Session {
    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        self.tree.forget(id, lookups);
        if self.tree.nodes.get(id).is_err() {
            self.locks.release_all(id);
        }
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
        notifications: &mut NotificationQueue,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        notifications.collect_events(&mut self.tree, None);
        if request.settle != 0 && std::mem::take(&mut self.has_short_timeouts) {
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

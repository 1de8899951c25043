//! Caches open descriptors for the guest's files, within a limit.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::path::DecInt;
use rustix::process::{Resource, getrlimit};

use super::nodes::NodeId;
use super::table::Table;

/// The most that the server uses, however many the process may have.
const MAX_DESCRIPTORS: u64 = 4096;
/// The cache reads the limit again after this many descriptors, and whenever it is full.
const LIMIT_CHECK_INTERVAL: u64 = 16;

/// An open descriptor from the cache. It is shared, so that eviction cannot close it under an
/// operation that uses it.
pub type Descriptor = Arc<OwnedFd>;

/// The path that leads to a descriptor's file, from the working directory or `own_descriptors`.
/// It leads to a symbolic link itself, not to its target.
pub fn path_of(descriptor: impl AsFd) -> DecInt {
    DecInt::from_fd(descriptor)
}

/// How much is lost if the cache closes a node's descriptors. The cheapest comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionCost {
    /// It can be reopened by name.
    Cached,
    /// It can be reopened by name, unless the host removes it while the guest has it open.
    Open,
    /// It has no name, and the guest may still be using it.
    Unlinked,
    /// It has no name, and the guest has it open. Never closed.
    Irreplaceable,
}

/// The cached descriptors of one node, and when they were last used.
#[derive(Default)]
struct NodeDescriptors {
    descriptors: Vec<(OFlags, Descriptor)>,
    last_use: u64,
}

/// A quarter of the descriptors that the server allows itself. Locks get one and the cache three.
/// The limit is read each time, since it can be lowered from outside.
pub fn quarter_of_budget() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    usize::try_from((limit / 4 * 3).min(MAX_DESCRIPTORS) / 4).unwrap_or(0)
}

/// Keeps nodes' descriptors open, and closes the cheapest and oldest when it is full.
#[derive(Default)]
pub struct DescriptorCache {
    by_node: Table<NodeId, NodeDescriptors>,
    count: usize,
    budget: usize,
    clock: u64,
    /// How often room has been asked for.
    requests: u64,
}

impl DescriptorCache {
    /// Any descriptor for the node, which is enough to name it in a call.
    pub fn any(&mut self, id: NodeId) -> Option<Descriptor> {
        self.touch(id)?.first().map(|(_, descriptor)| descriptor.clone())
    }

    pub fn opened_with(&mut self, id: NodeId, flags: OFlags) -> Option<Descriptor> {
        self.touch(id)?.iter().find(|held| held.0 == flags).map(|held| held.1.clone())
    }

    fn touch(&mut self, id: NodeId) -> Option<&[(OFlags, Descriptor)]> {
        let held = self.by_node.get_mut(&id)?;
        self.clock += 1;
        held.last_use = self.clock;
        Some(&held.descriptors)
    }

    /// Fails if the cache is full. [`DescriptorCache::make_room`] comes first.
    pub fn insert(&mut self, id: NodeId, flags: OFlags, descriptor: Descriptor) -> Result<()> {
        if self.count >= self.budget {
            return Err(Errno::NFILE);
        }
        self.by_node.entry(id).or_default().descriptors.push((flags, descriptor));
        self.count += 1;
        self.touch(id);
        Ok(())
    }

    pub fn remove(&mut self, id: NodeId) -> impl Iterator<Item = Descriptor> + use<> {
        let descriptors = self.by_node.remove(&id).unwrap_or_default().descriptors;
        self.count -= descriptors.len();
        descriptors.into_iter().map(|(_, descriptor)| descriptor)
    }

    /// Gives up some descriptors if the cache is full. It frees an eighth of the budget at once, so
    /// that sorting costs little for each descriptor.
    pub fn make_room(
        &mut self,
        cost: impl Fn(NodeId) -> EvictionCost,
    ) -> Vec<(NodeId, Descriptor)> {
        if self.count >= self.budget || self.requests.is_multiple_of(LIMIT_CHECK_INTERVAL) {
            self.budget = 3 * quarter_of_budget();
        }
        self.requests += 1;
        let mut evicted = Vec::new();
        if self.count < self.budget {
            return evicted;
        }
        let mut candidates: Vec<_> =
            self.by_node.iter().map(|(&id, held)| (cost(id), held.last_use, id)).collect();
        candidates.sort_unstable();
        for (cost, _, id) in candidates {
            let wanted = if cost <= EvictionCost::Open { self.budget / 8 } else { 0 };
            if cost == EvictionCost::Irreplaceable || self.count + wanted < self.budget {
                break;
            }
            evicted.extend(self.remove(id).map(|descriptor| (id, descriptor)));
        }
        evicted
    }
}

//! A bounded cache of open descriptors.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::nodes::NodeId;

/// Shared, so that eviction cannot close a descriptor under an operation that uses it.
pub type Descriptor = Arc<OwnedFd>;

/// What is lost if a node's descriptors are closed, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// It can be reopened by name.
    Cached,
    /// It can be reopened by name, unless the host removes it while the guest has it open.
    Open,
    /// It has no name, and the guest may still be using it.
    Nameless,
    /// It has no name, and the guest has it open. Never closed.
    Irreplaceable,
}

#[derive(Default)]
struct Held {
    descriptors: Vec<(OFlags, Descriptor)>,
    last_use: u64,
}

pub struct Descriptors {
    by_node: HashMap<NodeId, Held>,
    count: usize,
    budget: usize,
    clock: u64,
}

impl Descriptors {
    pub fn new(budget: usize) -> Self {
        Self { by_node: HashMap::new(), count: 0, budget, clock: 0 }
    }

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

    pub fn insert(
        &mut self,
        id: NodeId,
        flags: OFlags,
        descriptor: Descriptor,
        worth: impl Fn(NodeId) -> Worth,
    ) -> Result<()> {
        if self.count >= self.budget {
            self.evict(worth);
        }
        if self.count >= self.budget {
            return Err(Errno::NFILE);
        }
        self.by_node.entry(id).or_default().descriptors.push((flags, descriptor));
        self.count += 1;
        self.touch(id);
        Ok(())
    }

    pub fn close(&mut self, id: NodeId) {
        self.count -= self.by_node.remove(&id).map_or(0, |held| held.descriptors.len());
    }

    /// Frees an eighth of the budget at once, so that sorting costs little for each descriptor.
    fn evict(&mut self, worth: impl Fn(NodeId) -> Worth) {
        let mut candidates: Vec<_> =
            self.by_node.iter().map(|(&id, held)| (worth(id), held.last_use, id)).collect();
        candidates.sort_unstable();
        for (worth, _, id) in candidates {
            let wanted = if worth <= Worth::Open { self.budget / 8 } else { 0 };
            if worth == Worth::Irreplaceable || self.count + wanted < self.budget {
                break;
            }
            self.close(id);
        }
    }
}

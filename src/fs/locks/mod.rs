//! The guest's locks, held on the host. Each holder has an open file description of its own.

mod ranges;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use agentvm_sys::record_lock::{self, Kind, Range};
use rustix::fs::{FlockOperation, OFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::descriptors::quarter_of_budget;
use super::message::errno;
use super::nodes::NodeId;
use super::tree::Tree;
use ranges::Ranges;

const MAX_RANGES_PER_HOLDER: usize = 1024;

/// Every connection to a SQLite database in WAL mode holds a shared lock on this byte of the `-shm`
/// file. They also share that file's memory, which two kernels cannot. So the server holds the byte
/// exclusively for the whole guest, and whichever side comes second is refused.
const WAL_PRESENCE: Range = Range { start: 128, end: 128 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holder {
    /// The guest as a whole, for `WAL_PRESENCE`.
    Guest,
    Flock(u64),
    Records(u64),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub holder: Holder,
    pub kind: Kind,
    pub range: Range,
}

struct Held {
    file: OwnedFd,
    is_writable: bool,
    ranges: Ranges,
}

#[derive(Default)]
pub struct Locks {
    held: BTreeMap<(NodeId, Holder), Held>,
}

impl Locks {
    /// The lock of another that keeps this one from being taken.
    pub fn conflict(
        &self,
        tree: &mut Tree,
        id: NodeId,
        claim: Claim,
    ) -> Result<Option<(Kind, Range)>> {
        let is_presence = is_wal_presence(tree, id, claim);
        let holder = if is_presence { Holder::Guest } else { claim.holder };
        let kind = if is_presence { Kind::Exclusive } else { claim.kind };
        let found = match self.held.get(&(id, holder)) {
            Some(held) => record_lock::conflict(held.file.as_fd(), kind, claim.range),
            None => {
                record_lock::conflict(tree.open(id, OFlags::RDONLY)?.as_fd(), kind, claim.range)
            }
        };
        let found = found.map_err(|error| errno(&error))?;
        Ok(if is_presence { found.map(|_| (Kind::Exclusive, WAL_PRESENCE)) } else { found })
    }

    /// Takes, changes or drops a lock, or fails with `EAGAIN`.
    pub fn set(&mut self, tree: &mut Tree, id: NodeId, claim: Claim) -> Result<()> {
        let is_presence = claim.kind != Kind::Unlocked && is_wal_presence(tree, id, claim);
        let result = if is_presence {
            let whole = Claim { holder: Holder::Guest, kind: Kind::Exclusive, ..claim };
            self.apply(tree, id, whole, true).and_then(|()| self.apply(tree, id, claim, false))
        } else {
            self.apply(tree, id, claim, true)
        };
        self.tidy(id);
        result
    }

    fn apply(&mut self, tree: &mut Tree, id: NodeId, claim: Claim, on_host: bool) -> Result<()> {
        let key = (id, claim.holder);
        let is_flock = matches!(claim.holder, Holder::Flock(_));
        let must_write = on_host && !is_flock && claim.kind == Kind::Exclusive;
        match self.held.get(&key) {
            None if claim.kind == Kind::Unlocked => return Ok(()),
            None if self.held.len() >= quarter_of_budget() => return Err(Errno::NOLCK),
            Some(held) if held.is_writable || !must_write => {}
            old => {
                let ranges = old.map(|held| held.ranges.clone()).unwrap_or_default();
                self.held.insert(key, reopen(tree, id, must_write, ranges)?);
            }
        }
        let held = self.held.get_mut(&key).ok_or(Errno::NOLCK)?;
        let mut ranges = held.ranges.clone();
        ranges.set(claim.kind, claim.range);
        if ranges.as_slice().len() > MAX_RANGES_PER_HOLDER {
            return Err(Errno::NOLCK);
        }
        if is_flock {
            // Linux drops the old lock even if it cannot grant the new one.
            flock(&held.file, claim.kind).inspect_err(|_| held.ranges = Ranges::default())?;
        } else if on_host {
            lock_range(&held.file, claim.kind, claim.range)?;
        }
        held.ranges = ranges;
        Ok(())
    }

    /// Closes the descriptions that hold nothing any more.
    fn tidy(&mut self, id: NodeId) {
        let is_present = |held: &Held| {
            let covers = |it: &Range| (it.start..=it.end).contains(&WAL_PRESENCE.start);
            held.ranges.as_slice().iter().any(|(_, range)| covers(range))
        };
        let records = (id, Holder::Records(0))..=(id, Holder::Records(u64::MAX));
        if !self.held.range(records).any(|(_, held)| is_present(held)) {
            self.held.remove(&(id, Holder::Guest));
        }
        self.held.extract_if(of_node(id), |_, held| held.ranges.as_slice().is_empty()).count();
    }

    /// Whether no one outside the guest can be using the file that this lock guards.
    pub fn is_guests_alone(&self, id: NodeId, claim: Claim) -> bool {
        claim.range != WAL_PRESENCE && self.held.contains_key(&(id, Holder::Guest))
    }

    pub fn release_all(&mut self, id: NodeId) {
        self.held.extract_if(of_node(id), |_, _| true).count();
    }

    /// What it takes to hold the same locks again.
    pub fn claims(&self) -> Vec<(NodeId, Claim)> {
        let owned = self.held.iter().filter(|((_, holder), _)| *holder != Holder::Guest);
        let claims = owned.flat_map(|(&(id, holder), held)| {
            held.ranges
                .as_slice()
                .iter()
                .map(move |&(kind, range)| (id, Claim { holder, kind, range }))
        });
        claims.collect()
    }
}

fn of_node(id: NodeId) -> std::ops::RangeInclusive<(NodeId, Holder)> {
    (id, Holder::Guest)..=(id, Holder::Records(u64::MAX))
}

fn is_wal_presence(tree: &Tree, id: NodeId, claim: Claim) -> bool {
    let place = tree.nodes.get(id).ok().and_then(|node| node.place());
    claim.range == WAL_PRESENCE && place.is_some_and(|it| it.name.as_bytes().ends_with(b"-shm"))
}

/// Opens a description for a holder, and moves to it the locks that the holder has. They are all
/// shared, or its old description would have been writable.
fn reopen(tree: &mut Tree, id: NodeId, is_writable: bool, ranges: Ranges) -> Result<Held> {
    let path = tree.path(id)?;
    let file = tree.reopen(id, &path, if is_writable { OFlags::RDWR } else { OFlags::RDONLY })?;
    for &(kind, range) in ranges.as_slice() {
        let whole = Claim { holder: Holder::Guest, kind, range };
        if !is_wal_presence(tree, id, whole) {
            lock_range(&file, kind, range)?;
        }
    }
    Ok(Held { file, is_writable, ranges })
}

fn lock_range(file: &OwnedFd, kind: Kind, range: Range) -> Result<()> {
    record_lock::set(file.as_fd(), kind, range).map_err(|error| errno(&error))
}

fn flock(file: &OwnedFd, kind: Kind) -> Result<()> {
    let operation = match kind {
        Kind::Shared => FlockOperation::NonBlockingLockShared,
        Kind::Exclusive => FlockOperation::NonBlockingLockExclusive,
        Kind::Unlocked => FlockOperation::Unlock,
    };
    rustix::fs::flock(file, operation)
}

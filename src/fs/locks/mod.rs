//! Holds the guest's file locks on the host. Each holder has an open file description of its own.

mod ranges;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use agentvm_sys::record_lock::{self, Kind, Range};
use rustix::fs::{FlockOperation, OFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::descriptors::{Descriptor, quarter_of_budget};
use super::message::errno;
use super::nodes::NodeId;
use super::tree::Tree;
use ranges::LockedRanges;

const MAX_RANGES_PER_HOLDER: usize = 1024;

/// Every connection to a SQLite database in WAL mode holds a shared lock on this byte of the `-shm`
/// file. They also share that file's memory, which two kernels cannot. So the server holds the byte
/// exclusively for the whole guest, and whichever side comes second is refused.
const WAL_PRESENCE: Range = Range { start: 128, end: 128 };

/// Identifies who in the guest holds a lock, and whether by `flock` or by byte range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LockHolder {
    /// The guest as a whole, for `WAL_PRESENCE`.
    Guest,
    Flock(u64),
    Records(u64),
}

/// A request to take, change or drop a lock on a range of a file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LockRequest {
    pub holder: LockHolder,
    pub kind: Kind,
    pub range: Range,
}

/// The locks that one holder has on one file, with the open file that holds them on the host.
struct HeldLocks {
    file: Descriptor,
    is_writable: bool,
    ranges: LockedRanges,
}

/// The table of all locks that the server holds on the host for the guest.
#[derive(Default)]
pub struct Locks {
    held: BTreeMap<(NodeId, LockHolder), HeldLocks>,
    /// How many holders stayed behind when this table was split off.
    others: usize,
}

impl Locks {
    /// Moves one file's locks to a table of their own.
    pub fn split_off(&mut self, id: NodeId) -> Self {
        let held = self.held.extract_if(of_node(id), |_, _| true).collect();
        Self { held, others: self.held.len() }
    }

    pub fn put_back(&mut self, part: Self) {
        self.held.extend(part.held);
    }

    /// The lock of another that keeps this one from being taken.
    pub fn conflict(
        &self,
        tree: &mut Tree<'_>,
        id: NodeId,
        wanted: LockRequest,
    ) -> Result<Option<(Kind, Range)>> {
        let is_presence = is_wal_presence(tree, id, wanted);
        let holder = if is_presence { LockHolder::Guest } else { wanted.holder };
        let kind = if is_presence { Kind::Exclusive } else { wanted.kind };
        let file = match self.held.get(&(id, holder)) {
            Some(held) => held.file.clone(),
            None => tree.open(id, OFlags::RDONLY)?,
        };
        let test =
            || record_lock::conflict(file.as_fd(), kind, wanted.range).map_err(|it| errno(&it));
        let found = tree.on_host(id, test)?;
        Ok(if is_presence { found.map(|_| (Kind::Exclusive, WAL_PRESENCE)) } else { found })
    }

    /// Takes, changes or drops a lock, or fails with `EAGAIN`.
    pub fn set(&mut self, tree: &mut Tree<'_>, id: NodeId, wanted: LockRequest) -> Result<()> {
        let is_presence = wanted.kind != Kind::Unlocked && is_wal_presence(tree, id, wanted);
        let result = if is_presence {
            let whole = LockRequest { holder: LockHolder::Guest, kind: Kind::Exclusive, ..wanted };
            self.apply(tree, id, whole, true).and_then(|()| self.apply(tree, id, wanted, false))
        } else {
            self.apply(tree, id, wanted, true)
        };
        self.close_unused(tree, id);
        result
    }

    fn apply(
        &mut self,
        tree: &mut Tree<'_>,
        id: NodeId,
        wanted: LockRequest,
        on_host: bool,
    ) -> Result<()> {
        let key = (id, wanted.holder);
        let is_flock = matches!(wanted.holder, LockHolder::Flock(_));
        let must_write = on_host && !is_flock && wanted.kind == Kind::Exclusive;
        match self.held.get(&key) {
            None if wanted.kind == Kind::Unlocked => return Ok(()),
            None if self.others + self.held.len() >= quarter_of_budget() => {
                return Err(Errno::NOLCK);
            }
            Some(held) if held.is_writable || !must_write => {}
            old => {
                let ranges = old.map(|held| held.ranges.clone()).unwrap_or_default();
                if let Some(old) = self.held.insert(key, reopen(tree, id, must_write, ranges)?) {
                    // Its shared locks would stand in the way of the new description's.
                    let _ = tree.on_host(id, || lock_range(&old.file, Kind::Unlocked, Range::ALL));
                    tree.discard(id, old.file);
                }
            }
        }
        let held = self.held.get_mut(&key).ok_or(Errno::NOLCK)?;
        let mut ranges = held.ranges.clone();
        ranges.set(wanted.kind, wanted.range);
        if ranges.as_slice().len() > MAX_RANGES_PER_HOLDER {
            return Err(Errno::NOLCK);
        }
        if is_flock {
            // Linux drops the old lock even if it cannot grant the new one.
            tree.on_host(id, || flock(&held.file, wanted.kind))
                .inspect_err(|_| held.ranges = LockedRanges::default())?;
        } else if on_host {
            tree.on_host(id, || lock_range(&held.file, wanted.kind, wanted.range))?;
        }
        held.ranges = ranges;
        Ok(())
    }

    /// Closes the descriptions that hold nothing any more.
    fn close_unused(&mut self, tree: &mut Tree<'_>, id: NodeId) {
        let is_present = |held: &HeldLocks| {
            let covers = |it: &Range| (it.start..=it.end).contains(&WAL_PRESENCE.start);
            held.ranges.as_slice().iter().any(|(_, range)| covers(range))
        };
        let records = (id, LockHolder::Records(0))..=(id, LockHolder::Records(u64::MAX));
        let has_left = !self.held.range(records).any(|(_, held)| is_present(held));
        let unused = self.held.extract_if(of_node(id), |(_, holder), held| {
            held.ranges.as_slice().is_empty() || has_left && *holder == LockHolder::Guest
        });
        unused.for_each(|(_, held)| tree.discard(id, held.file));
    }

    /// Whether no one outside the guest can be using the file that this lock guards.
    pub fn is_guests_alone(&self, id: NodeId, wanted: LockRequest) -> bool {
        wanted.range != WAL_PRESENCE && self.held.contains_key(&(id, LockHolder::Guest))
    }

    pub fn release_all(&mut self, tree: &mut Tree<'_>, id: NodeId) {
        self.held
            .extract_if(of_node(id), |_, _| true)
            .for_each(|(_, it)| tree.discard(id, it.file));
    }

    /// What it takes to hold the same locks again.
    pub fn requests(&self) -> Vec<(NodeId, LockRequest)> {
        let owned = self.held.iter().filter(|((_, holder), _)| *holder != LockHolder::Guest);
        let requests = owned.flat_map(|(&(id, holder), held)| {
            held.ranges
                .as_slice()
                .iter()
                .map(move |&(kind, range)| (id, LockRequest { holder, kind, range }))
        });
        requests.collect()
    }
}

fn of_node(id: NodeId) -> std::ops::RangeInclusive<(NodeId, LockHolder)> {
    (id, LockHolder::Guest)..=(id, LockHolder::Records(u64::MAX))
}

fn is_wal_presence(tree: &Tree<'_>, id: NodeId, wanted: LockRequest) -> bool {
    let place = tree.nodes.get(id).ok().and_then(|node| node.place());
    wanted.range == WAL_PRESENCE && place.is_some_and(|it| it.name.as_bytes().ends_with(b"-shm"))
}

/// Opens a description for a holder, and moves to it the locks that the holder has. They are all
/// shared, or its old description would have been writable.
fn reopen(
    tree: &mut Tree<'_>,
    id: NodeId,
    is_writable: bool,
    ranges: LockedRanges,
) -> Result<HeldLocks> {
    let path = tree.path(id)?;
    let file = tree.reopen(id, &path, if is_writable { OFlags::RDWR } else { OFlags::RDONLY })?;
    for &(kind, range) in ranges.as_slice() {
        let whole = LockRequest { holder: LockHolder::Guest, kind, range };
        if !is_wal_presence(tree, id, whole) {
            tree.on_host(id, || lock_range(&file, kind, range))?;
        }
    }
    Ok(HeldLocks { file: file.into(), is_writable, ranges })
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

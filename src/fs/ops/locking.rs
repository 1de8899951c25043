//! Answers lock requests. The guest's kernel settles conflicts among its own processes and does the
//! waiting; the server only takes the same locks on the host, and never blocks.

use agentvm_sys::lock;
use agentvm_sys::record_lock::{Kind, Range};
use rustix::io::{Errno, Result};

use super::Session;
use crate::fs::locks::{LockHolder, LockRequest, Locks};
use crate::fs::nodes::NodeId;
use crate::fs::tree::Tree;
use crate::fs::wire::{LOCK_IS_FLOCK, Lock, LockIn, LockOut};

impl Session<'_> {
    pub fn test_lock(&mut self, id: NodeId, request: LockIn) -> Result<Lock> {
        let wanted = parse(&request)?;
        Ok(match self.with_locks(id, |locks, tree| locks.conflict(tree, id, wanted))? {
            Some((kind, Range { start, end })) => Lock { start, end, kind: kind.to_raw(), pid: 0 },
            None => Lock { kind: Kind::Unlocked.to_raw(), ..request.lock },
        })
    }

    pub fn set_lock(&mut self, id: NodeId, request: LockIn) -> Result<LockOut> {
        let wanted = parse(&request)?;
        self.with_locks(id, |locks, tree| locks.set(tree, id, wanted))?;
        if wanted.kind == Kind::Unlocked || lock(&self.connection.locks).is_guests_alone(id, wanted)
        {
            return Ok(LockOut { notices: 0, alone: (wanted.kind != Kind::Unlocked).into() });
        }
        // The lock's new holder must see what its last holder wrote.
        self.collect_events();
        let (_, status) = self.tree.status(id)?;
        let is_watched = self.is_watched(id, &status)?;
        let stamp = std::mem::replace(&mut self.tree.nodes.get_mut(id)?.stamp, status.stamp());
        let mut notifications = self.notifications();
        if stamp != status.stamp() || !is_watched {
            notifications.invalidate(id);
        }
        Ok(LockOut { notices: notifications.are_waiting().into(), alone: 0 })
    }

    pub(super) fn release_locks(&mut self, id: NodeId) {
        lock(&self.connection.locks).release_all(&mut self.tree, id);
    }

    /// Takes one file's locks out of the table while `run` waits for the host.
    fn with_locks<T>(&mut self, id: NodeId, run: impl FnOnce(&mut Locks, &mut Tree<'_>) -> T) -> T {
        let mut locks = lock(&self.connection.locks).split_off(id);
        let result = run(&mut locks, &mut self.tree);
        lock(&self.connection.locks).put_back(locks);
        result
    }
}

fn parse(request: &LockIn) -> Result<LockRequest> {
    let LockIn { owner, lock: Lock { start, end, kind, .. }, .. } = *request;
    let is_flock = request.flags & LOCK_IS_FLOCK != 0;
    Ok(LockRequest {
        holder: if is_flock { LockHolder::Flock(owner) } else { LockHolder::Records(owner) },
        kind: Kind::from_raw(kind).ok_or(Errno::INVAL)?,
        range: if is_flock { Range::ALL } else { Range::new(start, end).ok_or(Errno::INVAL)? },
    })
}

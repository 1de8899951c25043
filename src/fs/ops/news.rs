//! Tells the guest, with each reply, whether its cache is current.
//!
//! The guest's kernel then skips requests whose answer it has, until it next hears from the host.
//! See "Fewer requests" in `docs/files.md`.

use std::sync::atomic::Ordering;

use super::Session;
use crate::fs::wire::{Additions, news, opcode};

/// Looking for changes costs a system call, and helps only a guest that is making files. So the
/// server stops looking this many requests after the last change.
const MAX_REQUESTS_AFTER_CHANGE: u32 = 32;

impl Session<'_> {
    /// The flags for the reply to a request that has just been served.
    pub fn news(&mut self, request: u32, has_succeeded: bool) -> u32 {
        use opcode::{
            BATCH_FORGET, CREATE, FORGET, LINK, MKDIR, MKNOD, NOTICES, RELEASE, RENAME, RENAME2,
            SETATTR, SYMLINK, UNLINK, WRITE,
        };
        if self.connection.additions < Additions::Current
            || self.tree.worker_of.is_some()
            || matches!(request, BATCH_FORGET | FORGET | NOTICES)
        {
            return 0;
        }
        let remaining = &self.connection.requests_to_check;
        if matches!(request, CREATE | LINK | MKDIR | MKNOD | RENAME | RENAME2 | SYMLINK | UNLINK) {
            remaining.store(MAX_REQUESTS_AFTER_CHANGE, Ordering::Relaxed);
        }
        // Making a name is not among these: its success says that the host has let go of a lock
        // file. And a change through one mount of a directory is news to another.
        let tells_nothing = has_succeeded
            && matches!(request, RELEASE | SETATTR | UNLINK | WRITE)
            && !self.tree.watches.has_shared();
        let take_one = |left: u32| left.checked_sub(1);
        if !tells_nothing {
            if remaining.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).is_err() {
                return 0;
            }
            self.collect_events();
        }
        match (self.notifications().are_waiting(), tells_nothing) {
            (true, _) => 0,
            (false, true) => news::NONE,
            (false, false) => news::CURRENT,
        }
    }
}

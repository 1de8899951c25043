//! Stops a guest for the length of a command, however that ends. Its engine is not told.

use std::io::{self, PipeWriter, Read};

use agentvm_sys::process::{Child, fork};
use anyhow::{Context, Result};
use nix::sys::signal::SigSet;

use super::{Container, Status};
use crate::snapshot::SnapshotStore;

/// A process that waits for this to be dropped, or for the command's death, and then puts the
/// container in order. It has the command's locks, so the next command comes after that.
pub struct Hold {
    lifeline: Option<PipeWriter>,
    warden: Child,
}

impl Container {
    /// Stops nothing by itself.
    pub(super) fn hold(&self) -> Result<Hold> {
        let (mut waiting, lifeline) = io::pipe()?;
        let mut lifeline = Some(lifeline);
        let warden = fork(|| {
            drop(lifeline.take());
            SigSet::all().thread_block()?;
            rustix::process::setsid()?;
            let _ = waiting.read(&mut [0]);
            // The command reports what has gone wrong, if it lives.
            Ok(self.put_in_order().is_err().into())
        });
        Ok(Hold { warden: warden.context("fork")?, lifeline })
    }

    /// Keeps the guest from touching any file until the hold is dropped.
    pub fn hold_still(&self) -> Result<Hold> {
        let hold = self.hold()?;
        // There is none after a rewind that was cut off, or before a suspended guest resumes.
        if let Ok(mut machine) = self.machine()
            && self.status() == Status::Running
            && let Err(error) = self.pause_at_rest(&hold)
        {
            log::debug!("pausing without the guest's help: {error:#}");
            machine.pause()?;
        }
        Ok(hold)
    }

    /// Stops the machine once the guest has written out its files. A guest that will not do that is
    /// stopped all the same, and that is an error too.
    pub(super) fn pause_at_rest(&self, _: &Hold) -> Result<()> {
        let mut machine = self.machine()?;
        if self.status() != Status::Running {
            return machine.pause();
        }
        // A command that was killed together with its warden has left it paused.
        machine.resume()?;
        let at_rest = self.quiesce().context("the guest did not come to rest");
        machine.pause().and(at_rest)
    }

    fn put_in_order(&self) -> Result<()> {
        let mut shelf = SnapshotStore::open(self.kept().path())?;
        if shelf.pending().is_none() {
            let _ = self.go_on();
        }
        self.tidy(&mut shelf)
    }

    /// Lets a guest that we have stopped run again, unless its engine has paused it.
    pub(super) fn go_on(&self) -> Result<()> {
        if self.status() == Status::Paused {
            return Ok(());
        }
        self.machine()?.resume()?;
        self.attach()
    }

    /// Frees what no snapshot needs, and gives the undo log what is then left of the disk limit.
    pub(super) fn tidy(&self, shelf: &mut SnapshotStore) -> Result<()> {
        shelf.sweep()?;
        self.kept().remove_if_empty();
        match self.machine() {
            Ok(mut machine) => machine.record(self.undo_log(shelf)?.as_ref()),
            // The next machine gets a log when it starts.
            Err(_) => Ok(()),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        drop(self.lifeline.take());
        let _ = self.warden.wait();
    }
}

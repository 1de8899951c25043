//! A container that has not stopped, and pausing its guest for the length of a command.

use std::io::{self, PipeWriter, Read};
use std::ops::Deref;

use agentvm_sys::process::{Child, fork};
use anyhow::{Context, Result};
use nix::sys::signal::SigSet;

use super::store::SnapshotStore;
use crate::container::{Container, ContainerData, Locked, Status};
use crate::fs::NewSegment;

/// A running or paused container whose state and data folder are both locked.
#[derive(Clone, Copy)]
pub struct LiveContainer<'a> {
    pub container: &'a Locked<Container>,
    pub data: &'a Locked<ContainerData>,
}

impl Deref for LiveContainer<'_> {
    type Target = Container;

    fn deref(&self) -> &Container {
        self.container
    }
}

/// Resumes the guest when it is dropped, or when the command is killed. It is a helper process that
/// shares the command's locks, so the next command comes after it. The engine is told nothing.
pub struct ResumeGuard {
    /// The helper acts once this is closed.
    pipe: Option<PipeWriter>,
    helper: Child,
}

impl ResumeGuard {
    fn new(resume: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (mut reader, pipe) = io::pipe()?;
        let mut pipe = Some(pipe);
        let helper = fork(|| {
            drop(pipe.take());
            SigSet::all().thread_block()?;
            rustix::process::setsid()?;
            let _ = reader.read(&mut [0]);
            // The command reports what has gone wrong, if it lives.
            Ok(resume().is_err().into())
        });
        Ok(Self { helper: helper.context("fork")?, pipe })
    }
}

impl LiveContainer<'_> {
    /// To be called before the guest is paused.
    pub fn resume_guard(self) -> Result<ResumeGuard> {
        ResumeGuard::new(|| self.recover())
    }

    /// Has the guest write out the pages that it has changed through mappings, and go on.
    pub fn flush_guest(self) -> Result<()> {
        if self.status() != Status::Running {
            return Ok(());
        }
        let _guard = ResumeGuard::new(|| self.resume_guest())?;
        self.quiesce().context("the guest did not quiesce")
    }

    /// Keeps the guest from touching any file until the guard is dropped.
    pub fn pause_guest(self) -> Result<ResumeGuard> {
        let guard = self.resume_guard()?;
        if let Some(mut machine) = self.find_machine()?
            && self.status() == Status::Running
            && let Err(error) = self.quiesce_and_pause(&guard)
        {
            log::debug!("pausing without the guest's help: {error:#}");
            machine.pause()?;
        }
        Ok(guard)
    }

    /// Stops the machine once the guest has written out its files. A guest that will not do that is
    /// stopped all the same, and that is an error too.
    pub fn quiesce_and_pause(self, _: &ResumeGuard) -> Result<()> {
        let mut machine = self.machine()?;
        if self.status() != Status::Running {
            return machine.pause();
        }
        // A command that was killed together with its guard has left it paused.
        machine.resume()?;
        let quiesced = self.quiesce().context("the guest did not quiesce");
        machine.pause().and(quiesced)
    }

    /// Lets a guest that we have paused run again, unless its engine has paused it.
    pub fn resume_guest(self) -> Result<()> {
        if self.status() == Status::Paused {
            return Ok(());
        }
        self.machine()?.resume()?;
        self.attach()
    }

    /// Frees what no snapshot needs, and gives the undo log what is then left of the disk limit.
    pub fn restart_undo_log(self, store: &mut SnapshotStore) -> Result<()> {
        store.sweep()?;
        self.data.remove_if_empty();
        match self.find_machine()? {
            Some(mut machine) => machine.record(new_undo_log(&self, store)?.as_ref()),
            // The next machine gets a log when it starts.
            None => Ok(()),
        }
    }

    fn recover(self) -> Result<()> {
        let mut store = SnapshotStore::open(self.data.path())?;
        if store.pending().is_none() {
            let _ = self.resume_guest();
        }
        self.restart_undo_log(&mut store)
    }
}

/// A new segment of the undo log, if any snapshot needs one.
pub fn new_undo_log(container: &Container, store: &SnapshotStore) -> Result<Option<NewSegment>> {
    let begin = || Ok(store.for_server(store.begin_segment()?.0, &container.record.settings));
    store.needs_log().then(begin).transpose()
}

impl Drop for ResumeGuard {
    fn drop(&mut self) {
        drop(self.pipe.take());
        let _ = self.helper.wait();
    }
}

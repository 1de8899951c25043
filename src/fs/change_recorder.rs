//! Passes each change to files through the undo log before it is made.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::Result;

use super::change::PendingChange;
use super::hide::HidePatterns;
use super::placeholder::ReviewedMount;
use super::undo_log::Recorder;

/// The optional features of a file server: hidden files, mounts under review and the undo log. Most
/// sandboxes have none.
#[derive(Debug, Default)]
pub struct ShareOptions {
    pub hidden: HidePatterns,
    pub reviewed: Vec<ReviewedMount>,
    /// An empty file for the undo log, and how large it may grow.
    pub undo_log: Option<(File, u64)>,
}

impl ShareOptions {
    pub fn descriptors(&self) -> Vec<RawFd> {
        let of_mount = |it: &ReviewedMount| [it.source.as_raw_fd(), it.journal.0.as_raw_fd()];
        let log = self.undo_log.iter().map(|(log, _)| log.as_raw_fd());
        self.reviewed.iter().flat_map(of_mount).chain(log).collect()
    }
}

/// A shared handle that logs each change to the undo log, while there is one. Other threads use it
/// to begin and end the log.
#[derive(Clone, Default)]
pub struct ChangeRecorder(Arc<Mutex<Option<Recorder>>>);

impl ChangeRecorder {
    /// Logs all later changes to an empty file, which may grow to the size given, or stops logging.
    pub fn record(&self, log: Option<(File, u64)>) -> Result<()> {
        self.use_recorder(log.map(|(file, room)| Recorder::new(file, room, true)).transpose()?);
        Ok(())
    }

    pub(super) fn use_recorder(&self, recorder: Option<Recorder>) {
        *self.recorder() = recorder;
    }

    /// The segment of the undo log that is being written.
    pub(super) fn undo_log(&self) -> Option<Arc<File>> {
        self.recorder().as_ref().map(Recorder::file)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.recorder().is_none()
    }

    /// Runs `make`, unless what it changes cannot be logged first.
    pub(super) fn record_change<T>(
        &self,
        change: &PendingChange<'_>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        match &mut *self.recorder() {
            Some(recorder) => recorder.record_change(change, make),
            None => make(),
        }
    }

    fn recorder(&self) -> MutexGuard<'_, Option<Recorder>> {
        agentvm_sys::lock(&self.0)
    }
}

//! Passes each change to files through the undo log before it is made.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::io::{Errno, Result};

use super::change::PendingChange;
use super::hide::HidePatterns;
use super::path::TreePath;
use super::placeholder::ReviewedMount;
use super::sockets::SocketOptions;
use super::undo_log::{Recorder, Scope, abandon};

/// The optional features of a file server: hidden files, mounts under review and the undo log. Most
/// sandboxes have none.
#[derive(Debug, Default)]
pub struct ShareOptions {
    pub hidden: HidePatterns,
    pub reviewed: Vec<ReviewedMount>,
    /// Each private folder in a mount, with the folder of the view that holds its mount point.
    pub mount_points: Vec<(PathBuf, PathBuf)>,
    pub undo_log: Option<NewSegment>,
    pub sockets: SocketOptions,
}

/// A segment of the undo log that a file server is to write.
#[derive(Debug)]
pub struct NewSegment {
    /// It is empty.
    pub file: File,
    /// How large it may grow.
    pub room: u64,
    /// Makes the log optional. It then covers only these mounts, and a change that it has no room
    /// for abandons the segment instead of failing.
    pub optional: Option<Scope>,
}

impl NewSegment {
    /// One that has every change, or else refuses it.
    pub fn required(file: File, room: u64) -> Self {
        Self { file, room, optional: None }
    }
}

impl ShareOptions {
    pub fn descriptors(&self) -> Vec<RawFd> {
        let of_mount = |it: &ReviewedMount| [it.source.as_raw_fd(), it.journal.0.as_raw_fd()];
        let log = self.undo_log.iter().map(|it| it.file.as_raw_fd());
        self.reviewed
            .iter()
            .flat_map(of_mount)
            .chain(log)
            .chain(self.sockets.descriptor())
            .collect()
    }
}

/// A shared handle that logs each change to the undo log, while there is one. Other threads use it
/// to begin and end the log.
#[derive(Clone, Default)]
pub struct ChangeRecorder(Arc<Mutex<Option<OpenSegment>>>);

/// The segment that is being written.
struct OpenSegment {
    recorder: Recorder,
    /// See [`NewSegment::optional`].
    optional: Option<Scope>,
}

impl ChangeRecorder {
    /// Logs all later changes to this segment, or stops logging.
    pub fn record(&self, segment: Option<NewSegment>) -> Result<()> {
        let open = |NewSegment { file, room, optional }| {
            Ok::<_, Errno>(OpenSegment { recorder: Recorder::new(file, room, true)?, optional })
        };
        *self.segment() = segment.map(open).transpose()?;
        Ok(())
    }

    pub(super) fn use_recorder(&self, recorder: Recorder) {
        *self.segment() = Some(OpenSegment { recorder, optional: None });
    }

    /// The segment of the undo log that is being written.
    pub(super) fn undo_log(&self) -> Option<Arc<File>> {
        self.segment().as_ref().map(|it| it.recorder.file())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.segment().is_none()
    }

    /// Whether changes at a path are logged. An optional log leaves out a path that is too long.
    pub(super) fn covers(&self, path: impl FnOnce() -> Result<TreePath>) -> bool {
        let is_in = |scope: &Scope| path().is_ok_and(|path| scope.includes(&path));
        self.segment().as_ref().is_some_and(|it| it.optional.as_ref().is_none_or(is_in))
    }

    /// Runs `make`, unless what it changes must be logged first and cannot be.
    pub(super) fn record_change<T>(
        &self,
        change: &PendingChange<'_>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut segment = self.segment();
        let Some(OpenSegment { recorder, .. }) = &mut *segment else { return make() };
        let mut make = Some(make);
        let result = recorder.record_change(change, || make.take().ok_or(Errno::IO)?());
        match (result, make) {
            (Err(errno), Some(make)) => give_up(&mut segment, errno).and_then(|()| make()),
            (result, _) => result,
        }
    }

    /// For a change that cannot even be described to the log. Succeeds if it may go ahead unlogged.
    pub(super) fn give_way(&self, cause: Errno) -> Result<()> {
        give_up(&mut self.segment(), cause)
    }

    fn segment(&self) -> MutexGuard<'_, Option<OpenSegment>> {
        agentvm_sys::lock(&self.0)
    }
}

/// Ends an optional segment that has met one of the log's limits. Otherwise returns `cause`.
fn give_up(segment: &mut Option<OpenSegment>, cause: Errno) -> Result<()> {
    let is_limit = matches!(cause, Errno::DQUOT | Errno::NOSPC | Errno::FBIG);
    let open = segment.as_ref().filter(|it| is_limit && it.optional.is_some()).ok_or(cause)?;
    abandon(&open.recorder.file())?;
    log::debug!(target: "files", "undo log: abandoning the segment: {cause}");
    *segment = None;
    Ok(())
}

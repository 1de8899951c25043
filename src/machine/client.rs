//! Sends commands to a running machine, which may be of an earlier release.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use agentvm_sys::{errors, socket};
use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::arch::layout;
use crate::debug_log::{Filter, Subscription};
use crate::fs::undo_log::{Reach, Scope};
use crate::fs::{NewSegment, TreePath};
use crate::plan::Shape;
use crate::progress::Progress;

/// A machine that has been taken over need not answer at all.
const TIMEOUT: Duration = Duration::from_secs(60);
const TIMEOUT_TO_SAVE: Duration = Duration::from_secs(3600);

/// A command to the machine process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Request {
    Pause,
    Resume,
    Grow(Shape),
    /// Comes with the file to write.
    Save,
    /// Comes with the same file at each stage.
    SaveStage(Stage),
    /// Comes with the image that the machine was restored from.
    NoteWorkingSet,
    /// Comes with a file for the undo log, if it says how large that may grow.
    Record(Option<u64>),
    /// Comes with a file for an [optional](NewSegment::optional) undo log of these mounts.
    RecordOptional {
        room: u64,
        mounts: Vec<(TreePath, Reach)>,
    },
    /// Names the snapshot that the machine was restored from, or has last saved.
    NoteBase(u64),
    /// Comes with the file to write. Fails unless the machine knows its changes since this base.
    SaveChanges(u64),
    /// Comes with the socket to log to.
    DebugLog(Filter),
}

impl Request {
    pub fn stops_guest(&self) -> bool {
        matches!(
            self,
            Self::Pause | Self::Save | Self::SaveChanges(_) | Self::SaveStage(Stage::Complete)
        )
    }
}

/// One step of a save that pauses the guest only for the pages that changed while the rest was
/// copied.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Stage {
    /// Fails unless the other stages are possible and worth it.
    #[serde(rename = "Weigh")]
    Check,
    /// Begins to track which pages change.
    #[serde(rename = "Watch")]
    TrackChanges,
    Copy {
        part: usize,
    },
    Complete,
}

impl Stage {
    /// RAM is copied in parts of this size, between which the machine serves its devices.
    pub const PART: usize = 16 << 20;
}

/// The machine's answer to a [`Request`]: success, or an error's text.
pub(super) type Reply = Result<(), String>;

/// A connection to a machine's `commands` socket.
#[derive(Debug)]
pub struct MachineClient(UnixStream);

impl MachineClient {
    pub fn new(connection: UnixStream) -> Self {
        Self(connection)
    }

    /// Stops the vCPUs, if they run.
    pub fn pause(&mut self) -> Result<()> {
        self.call(Request::Pause, &[], TIMEOUT).context("pause the machine")
    }

    pub fn resume(&mut self) -> Result<()> {
        self.call(Request::Resume, &[], TIMEOUT).context("resume the machine")
    }

    /// Lets the guest reach the RAM of this shape. It uses none of that until it is told to.
    pub fn grow(&mut self, shape: Shape) -> Result<()> {
        self.call(Request::Grow(shape), &[], TIMEOUT).context("add memory to the machine")
    }

    /// Pauses the machine, which writes an [`Image`](super::Image) to the empty `file`.
    pub fn save(&mut self, file: &File) -> Result<()> {
        self.call(Request::Save, &[file.as_fd()], TIMEOUT_TO_SAVE).context("save the machine")
    }

    /// Copies RAM to the empty `file` while the guest runs, for [`MachineClient::complete_save`].
    /// Returns false, with the file still empty, if the machine cannot or would not gain by it.
    /// One from an earlier release then also hangs up.
    pub fn save_ahead(
        &mut self,
        file: &File,
        shape: Shape,
        mut progress: Progress,
    ) -> Result<bool> {
        if [Stage::Check, Stage::TrackChanges].iter().any(|&it| self.save_stage(it, file).is_err())
        {
            return Ok(false);
        }
        let parts = layout::ram_size(shape).div_ceil(Stage::PART);
        for part in 0..parts {
            progress.show(part as u64, parts as u64);
            self.save_stage(Stage::Copy { part }, file)?;
        }
        Ok(true)
    }

    /// Pauses the machine, which makes an [`Image`](super::Image) of what it has saved ahead.
    pub fn complete_save(&mut self, file: &File) -> Result<()> {
        self.save_stage(Stage::Complete, file)
    }

    /// Tells the machine a name for the snapshot that it was restored from, or has last saved.
    /// One from an earlier release hangs up.
    pub fn note_base(&mut self, base: u64) -> Result<()> {
        self.call(Request::NoteBase(base), &[], TIMEOUT)
    }

    /// Like [`MachineClient::save`], but the image has only the chunks that may differ from that snapshot.
    /// Fails if the machine cannot tell which those are. One from an earlier release hangs up.
    pub fn save_changes(&mut self, file: &File, base: u64) -> Result<()> {
        self.call(Request::SaveChanges(base), &[file.as_fd()], TIMEOUT_TO_SAVE)
    }

    /// Notes in the image that the machine was restored from which pages it has used since, so that
    /// later machines can fetch those in bulk. Only the `kvm` backend can.
    pub fn note_working_set(&mut self, image: &File) -> Result<()> {
        self.call(Request::NoteWorkingSet, &[image.as_fd()], TIMEOUT).context("note a working set")
    }

    /// Has the file server log its changes to this segment, or no longer.
    pub fn record(&mut self, segment: Option<&NewSegment>) -> Result<()> {
        let file = segment.map(|it| it.file.as_fd());
        let request = match segment {
            Some(&NewSegment { room, optional: Some(Scope(ref mounts)), .. }) => {
                Request::RecordOptional { room, mounts: mounts.clone().into_iter().collect() }
            }
            _ => Request::Record(segment.map(|it| it.room)),
        };
        self.call(request, file.as_slice(), TIMEOUT).context("begin the undo log")
    }

    pub fn start_debug_log(
        &mut self,
        Subscription { filter, socket }: &Subscription,
    ) -> Result<()> {
        let request = Request::DebugLog(filter.clone());
        self.call(request, &[socket.as_fd()], TIMEOUT).context("turn on the machine's log")
    }

    fn save_stage(&mut self, stage: Stage, file: &File) -> Result<()> {
        let limit = if matches!(stage, Stage::Complete) { TIMEOUT_TO_SAVE } else { TIMEOUT };
        self.call(Request::SaveStage(stage), &[file.as_fd()], limit).context("save the machine")
    }

    fn call(&mut self, request: Request, fds: &[BorrowedFd<'_>], limit: Duration) -> Result<()> {
        self.0.set_read_timeout(Some(limit))?;
        socket::send_with(&self.0, &request, fds)?;
        let reply: Reply = socket::receive(&self.0)?.context("the machine has ended")?;
        reply.map_err(|reason| anyhow!(errors::printable(&reason)))
    }
}

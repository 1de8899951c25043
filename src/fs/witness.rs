//! Sees each change to files before it is made, for the undo log and for review.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use agentvm_sys::mount;
use rustix::io::{Errno, Result};

use super::bases::{Base, Bases};
use super::change::{Altered, Change};
use super::descriptors::path_of;
use super::hide::Hidden;
use super::message::errno;
use super::path::TreePath;
use super::status::Status;
use super::undo::Recorder;

/// Noting a path twice is harmless, so past this many they are forgotten.
const MAX_NOTED: usize = 100_000;

/// What stands between the guest and the files. Most sandboxes have none of it.
#[derive(Debug, Default)]
pub struct Guards {
    pub hidden: Hidden,
    /// The destination of each mount under review.
    pub reviewed: Vec<(PathBuf, Bases)>,
    /// An empty file for the undo log, and how large it may grow.
    pub undo_log: Option<(File, u64)>,
}

impl Guards {
    pub fn descriptors(&self) -> Vec<RawFd> {
        let bases = self.reviewed.iter().map(|(_, bases)| &bases.0);
        bases.chain(self.undo_log.iter().map(|(log, _)| log)).map(File::as_raw_fd).collect()
    }
}

/// A handle, which other threads use to begin and end the undo log.
#[derive(Clone, Default)]
pub struct Witness(Arc<Mutex<Notes>>);

#[derive(Default)]
struct Notes {
    recorder: Option<Recorder>,
    /// The path of each mount under review, with no link in it.
    reviewed: Vec<(TreePath, Bases)>,
    noted: HashSet<TreePath>,
}

impl Witness {
    pub(super) fn new(root: BorrowedFd<'_>, reviewed: Vec<(PathBuf, Bases)>) -> Result<Self> {
        let real_path = |file: BorrowedFd<'_>| {
            let path = rustix::fs::readlinkat(rustix::fs::CWD, path_of(file), Vec::new())?;
            TreePath::try_from(path.as_bytes().get(1..).unwrap_or_default().to_vec())
        };
        let locate = |(destination, bases): (PathBuf, Bases)| {
            let mount = mount::Tree::new(root).find(&destination)?;
            Ok((real_path(mount.as_fd())?.below(&real_path(root)?).ok_or(Errno::XDEV)?, bases))
        };
        let reviewed = reviewed.into_iter().map(locate).collect::<Result<_>>()?;
        Ok(Self(Arc::new(Mutex::new(Notes { reviewed, ..Notes::default() }))))
    }

    /// Logs all later changes to an empty file, which may grow to the size given, or stops logging.
    pub fn record(&self, log: Option<(File, u64)>) -> Result<()> {
        self.use_recorder(log.map(|(file, room)| Recorder::new(file, room, true)).transpose()?);
        Ok(())
    }

    pub(super) fn use_recorder(&self, recorder: Option<Recorder>) {
        self.notes().recorder = recorder;
    }

    pub(super) fn is_idle(&self) -> bool {
        let notes = self.notes();
        notes.recorder.is_none() && notes.reviewed.is_empty()
    }

    pub(super) fn reviews(&self, path: &TreePath) -> bool {
        self.notes().reviewed.iter().any(|(mount, _)| path.below(mount).is_some())
    }

    /// Runs `make`, unless what it changes cannot be noted first.
    pub(super) fn see<T>(
        &self,
        change: &Change<'_>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut notes = self.notes();
        if let Some(Altered { file, path: Some(path), .. }) = &change.altered {
            notes.note_base(path.clone(), || Status::of(file).map(Some))?;
        }
        for name in &change.names {
            notes.note_base(name.path()?, || Ok(name.find()?.map(|found| found.status)))?;
        }
        match &mut notes.recorder {
            Some(recorder) => recorder.see(change, make),
            None => make(),
        }
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        agentvm_sys::lock(&self.0)
    }
}

impl Notes {
    fn note_base(
        &mut self,
        path: TreePath,
        examine: impl Fn() -> Result<Option<Status>>,
    ) -> Result<()> {
        if self.reviewed.is_empty() || self.noted.contains(&path) {
            return Ok(());
        }
        let around = self.reviewed.iter().filter_map(|(at, bases)| Some((path.below(at)?, bases)));
        if let Some((inside, bases)) = around.min_by_key(|(inside, _)| inside.as_bytes().len()) {
            bases.note(inside, Base::of(examine()?.as_ref())).map_err(|error| errno(&error))?;
        }
        if self.noted.len() == MAX_NOTED {
            self.noted.clear();
        }
        self.noted.insert(path);
        Ok(())
    }
}

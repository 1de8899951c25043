//! Sets files back to how a snapshot found them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FallocateFlags, FileType, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::history::{FileId, History, OldFile, OriginalEntry};
use super::log::{Log, MAX_DATA_LEN};
use super::{Recorder, Scope, git};
use crate::fs::change::{FileChange, NameChange, PendingChange};
use crate::fs::change_recorder::ChangeRecorder;
use crate::fs::descriptors::path_of;
use crate::fs::message::errno;
use crate::fs::meta::{self, FileMetadata};
use crate::fs::path::{Found, TreePath};

/// What a rewind does to one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// It has been made since.
    Remove,
    /// It has been removed since.
    Restore,
    /// Its contents or attributes have changed.
    Revert,
    /// Something else has its name now.
    Replace,
}

/// The steps that a rewind would take, and the paths that stand in its way.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RewindPlan {
    /// In order of path.
    pub steps: Vec<(TreePath, Action)>,
    /// The paths that someone other than the guest has changed too.
    pub conflicts: Vec<TreePath>,
    /// The mounts in which the guest has changed something, but which cannot be reached.
    pub missing: Vec<TreePath>,
}

/// Plans and carries out one rewind of the files in a view.
///
/// The process must have been through [`prepare_process`](crate::fs::prepare_process).
pub struct Rewind<'a> {
    root: BorrowedFd<'a>,
    segments: &'a [File],
    history: History,
    recorder: ChangeRecorder,
    pub plan: RewindPlan,
    /// A path at which each of the log's files still is.
    survivors: HashMap<FileId, TreePath>,
    /// The git objects that the guest has made, and that stay.
    kept_objects: Vec<TreePath>,
}

impl<'a> Rewind<'a> {
    /// Like [`Rewind::plan_within`], for the whole view and a log that no power cut has torn.
    pub fn plan(root: BorrowedFd<'a>, segments: &'a [File], since: i64) -> Result<Self> {
        Self::plan_within(root, Log { segments, since, torn: 0 }, &Scope::whole_view())
    }

    /// Finds what differs from the snapshot at which `log` begins. Changes nothing.
    pub fn plan_within(root: BorrowedFd<'a>, log: Log<'a>, scope: &Scope) -> Result<Self> {
        let (history, segments) = (History::read(log)?, log.segments);
        let (recorder, plan, survivors, kept_objects) = Default::default();
        let mut rewind = Self { root, segments, history, recorder, plan, survivors, kept_objects };
        rewind.plan.missing = scope.missing(rewind.history.paths.keys());
        scope.narrow(&mut rewind.history);
        for path in rewind.untracked_paths()? {
            rewind.history.add_untracked_path(path);
        }
        rewind.find_other_links()?;
        scope.narrow(&mut rewind.history);
        rewind.kept_objects = git::protect(&mut rewind.history, root, segments)?;
        rewind.find_steps()?;
        Ok(rewind)
    }

    /// What others have put into directories that must go.
    fn untracked_paths(&self) -> Result<Vec<TreePath>> {
        let mut untracked_paths = Vec::new();
        for (path, path_history) in &self.history.paths {
            let found = path
                .find(self.root)?
                .filter(|_| !matches!(path_history.original, OriginalEntry::Directory(_)));
            for name in found.map_or(Ok(Vec::new()), |found| found.children())? {
                let child = path.join(&name)?;
                if !self.history.paths.contains_key(&child) {
                    for rest in child.descendants(self.root) {
                        untracked_paths.push(child.join(rest?.as_bytes())?);
                    }
                    untracked_paths.push(child);
                }
            }
        }
        Ok(untracked_paths)
    }

    /// Searches the view for files that were changed, lost the name that we know, and have another.
    fn find_other_links(&mut self) -> Result<()> {
        self.history.find_copies(self.root)?;
        let files = self.history.files.iter().enumerate();
        let mut unlocated: HashSet<_> =
            files.filter(|(_, it)| it.is_wanted && it.is_shared).map(|(id, _)| id).collect();
        let identify =
            |history: &History, path: &TreePath| history.identify(&path.find(self.root).ok()??);
        for path in self.history.paths.keys() {
            if unlocated.is_empty() {
                break;
            }
            identify(&self.history, path).map(|id| unlocated.remove(&id));
        }
        if unlocated.is_empty() {
            return Ok(());
        }
        for path in TreePath::default().descendants(self.root) {
            let path = path.context("search for hard links")?;
            if let Some(id) = identify(&self.history, &path).filter(|id| unlocated.contains(id)) {
                self.history.add_name(path, id);
            }
        }
        Ok(())
    }

    fn find_steps(&mut self) -> Result<()> {
        let (mut verified, mut without_parent) = (HashSet::new(), HashSet::new());
        let mut old_names = HashMap::<_, usize>::new();
        for path_history in self.history.paths.values() {
            if let OriginalEntry::File(id) = path_history.original {
                *old_names.entry(id).or_default() += 1;
            }
        }
        for (path, path_history) in &self.history.paths {
            let found = path.find(self.root).with_context(|| format!("examine /{path}"))?;
            let identity = found.as_ref().and_then(|found| self.history.identify(found));
            if let (&OriginalEntry::File(id), Some(same)) = (&path_history.original, identity)
                && id == same
            {
                self.survivors.insert(id, path.clone());
            }
            let mut action = self.action(&path_history.original, found.as_ref())?;
            let mut is_conflict = self.history.is_foreign(path_history, found.as_ref());
            // A copy of the old file is in its place, as after a `discard` or another rewind. Only
            // hard links could be a reason to make the file again.
            if let (Some(Action::Replace), &OriginalEntry::File(id), Some(found)) =
                (action, &path_history.original, &found)
                && (is_conflict
                    || found.status.links() == 1
                        && old_names[&id] == 1
                        && self.history.files[id].is_whole())
                && !self.differs(found, &self.history.files[id])?
            {
                action = None;
            }
            if matches!(action, Some(Action::Restore | Action::Replace))
                && !self.can_make(path, &path_history.original, &without_parent)?
            {
                without_parent.insert(path);
                (action, is_conflict) = (None, true);
            }
            if let (Some(_), &OriginalEntry::File(id)) = (action, &path_history.original)
                && verified.insert(id)
            {
                let pieces = &self.history.files[id].pieces;
                pieces.iter().try_for_each(|piece| piece.bytes(self.segments).map(drop))?;
            }
            // What is as it was needs no undoing, whoever has made it so.
            if is_conflict
                && !path_history.is_exempt
                && (action.is_some() || without_parent.contains(path))
            {
                self.plan.conflicts.push(path.clone());
            }
            self.plan.steps.extend(action.map(|action| (path.clone(), action)));
        }
        Ok(())
    }

    fn action(&self, original: &OriginalEntry, found: Option<&Found>) -> Result<Option<Action>> {
        let Some(found) = found else {
            return Ok((!matches!(original, OriginalEntry::Nothing)).then_some(Action::Restore));
        };
        Ok(match original {
            OriginalEntry::Nothing => Some(Action::Remove),
            OriginalEntry::Directory(meta) if found.is_directory() => {
                let mut now = FileMetadata::of(found.handle.as_fd(), &found.status)?;
                now.modified = meta.modified;
                (now != *meta).then_some(Action::Revert)
            }
            &OriginalEntry::File(id) if self.history.identify(found) == Some(id) => {
                self.differs(found, &self.history.files[id])?.then_some(Action::Revert)
            }
            _ => Some(Action::Replace),
        })
    }

    /// It cannot if someone else has removed its directory, or the file that had most of its bytes.
    fn can_make(
        &self,
        path: &TreePath,
        original: &OriginalEntry,
        without_parent: &HashSet<&TreePath>,
    ) -> Result<bool> {
        let Some((parent, _)) = path.split() else { return Ok(false) };
        let has_parent = match self.history.paths.get(&parent) {
            Some(path_history) => {
                matches!(path_history.original, OriginalEntry::Directory(_))
                    && !without_parent.contains(&parent)
            }
            None => parent.find(self.root)?.is_some_and(|found| found.is_directory()),
        };
        Ok(has_parent
            && !matches!(original, &OriginalEntry::File(id) if !self.history.files[id].is_whole()))
    }

    fn differs(&self, found: &Found, old: &OldFile) -> Result<bool> {
        if FileMetadata::of(found.handle.as_fd(), &found.status)? != old.meta {
            return Ok(true);
        }
        if old.pieces.is_empty() {
            return Ok(false);
        }
        let file = meta::reopen(found.handle.as_fd(), OFlags::RDONLY)?;
        for piece in &old.pieces {
            let Some(bytes) = piece.bytes(self.segments)? else { return Ok(true) };
            let mut now = vec![0; bytes.len()];
            if file.read_exact_at(&mut now, piece.range.start).is_err() || now != bytes {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Carries out the plan's steps, in spite of any conflict, and logs them to the empty `log`.
    /// The bytes that they overwrite are logged only if `keeps_bytes`, for other snapshots' sake.
    pub fn apply(
        mut self,
        (log, keeps_bytes): (File, bool),
        mut progress: impl FnMut(u64, u64),
    ) -> Result<RewindPlan> {
        let recorder = Recorder::new(log, u64::MAX, keeps_bytes).context("write the undo log")?;
        self.recorder.use_recorder(recorder);

        // Once nothing refers to them `git gc` may remove them, and a later snapshot needs them.
        for path in self.kept_objects.iter().filter(|_| keeps_bytes) {
            if let Some(found) = path.find(self.root)? {
                self.alter(path, &found, std::slice::from_ref(&(0..u64::MAX)), |_| Ok(()))
                    .with_context(|| format!("save /{path}"))?;
            }
        }

        let plan = std::mem::take(&mut self.plan);
        let total = 2 * plan.steps.len() as u64;
        let clearing = plan.steps.iter().rev().map(|step| (step, true));
        let filling = plan.steps.iter().map(|step| (step, false));
        for (done, ((path, action), is_clearing)) in (0..).zip(clearing.chain(filling)) {
            progress(done, total);
            match (action, is_clearing) {
                (Action::Remove | Action::Replace, true) => self.remove(path),
                (Action::Revert, true) => self.revert(path),
                (Action::Restore | Action::Replace, false) => self.make(path),
                _ => Ok(()),
            }
            .with_context(|| format!("rewind /{path}"))?;
        }
        for (path, &time) in &self.history.modified {
            if let Some(found) = path.find(self.root)?.filter(Found::is_directory)
                && found.status.modified() != time
            {
                // A directory that the guest failed to change may be read-only.
                let _ = self.alter(path, &found, &[], |file| meta::set_modified(file, time));
            }
        }
        Ok(plan)
    }

    fn revert(&self, path: &TreePath) -> Result<()> {
        let found = path.find(self.root)?.context("the file has gone")?;
        if let OriginalEntry::Directory(meta) = &self.history.paths[path].original {
            return Ok(self.alter(path, &found, &[], |file| meta.apply(file))?);
        }
        let id = self.history.identify(&found).context("the file has been replaced")?;
        let old = &self.history.files[id];
        let overwritten = old.pieces.iter().map(|piece| piece.range.clone());
        let bytes: Vec<_> = overwritten.chain(std::iter::once(old.meta.size..u64::MAX)).collect();
        Ok(self.alter(path, &found, &bytes, |file| self.fill(file, old))?)
    }

    fn remove(&self, path: &TreePath) -> Result<()> {
        let Some(found) = path.find(self.root)? else { return Ok(()) };
        // The guest may have changed an older file through this name, which has others.
        if let Some(old) = self.history.identify(&found).map(|id| &self.history.files[id])
            && old.is_wanted
            && found.status.links() > 1
            && self.differs(&found, old)?
        {
            self.alter(path, &found, std::slice::from_ref(&(0..u64::MAX)), |it| {
                self.fill(it, old)
            })?;
        }
        let flags = if found.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.rename(path, None, |directory, name| rustix::fs::unlinkat(directory, name, flags))
    }

    fn make(&mut self, path: &TreePath) -> Result<()> {
        let (meta, id) = match &self.history.paths[path].original {
            OriginalEntry::Nothing => return Ok(()),
            OriginalEntry::Directory(meta) => (meta, None),
            &OriginalEntry::File(id) => (&self.history.files[id].meta, Some(id)),
        };
        if let Some(other) = id.and_then(|id| self.survivors.get(&id))
            && self.link(other, path).is_ok()
        {
            return Ok(());
        }
        self.rename(path, None, |directory, name| {
            match meta.make(directory, name) {
                // The container may not make devices, and so could not have used this one.
                Err(Errno::PERM) if meta.kind() == FileType::CharacterDevice => return Ok(()),
                Err(Errno::PERM) if meta.kind() == FileType::BlockDevice => return Ok(()),
                made => made?,
            }
            let made = TreePath::try_from(name.to_vec())?.find(directory)?.ok_or(Errno::NOENT)?;
            match id {
                Some(id) => self.fill(made.handle.as_fd(), &self.history.files[id]),
                None => meta.apply(made.handle.as_fd()),
            }
        })?;
        self.survivors.extend(id.map(|id| (id, path.clone())));
        Ok(())
    }

    fn link(&self, existing: &TreePath, path: &TreePath) -> Result<()> {
        let found = existing.find(self.root)?.context("the file to link to has gone")?;
        let file = found.handle.as_fd();
        let altered = FileChange { file, path: Some(existing.clone()), bytes: &[] };
        self.rename(path, Some(altered), |directory, name| {
            rustix::fs::linkat(CWD, path_of(file), directory, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    /// Gives a file, which is new or has all the bytes that the log lacks, its old self.
    fn fill(&self, handle: BorrowedFd<'_>, old: &OldFile) -> rustix::io::Result<()> {
        if old.meta.kind() != crate::fs::FileStatus::of(handle)?.kind() {
            return Err(Errno::STALE);
        }
        if old.meta.kind() == FileType::RegularFile {
            let file = meta::reopen(handle, OFlags::WRONLY)?;
            rustix::fs::ftruncate(&file, old.meta.size)?;
            for piece in &old.pieces {
                match piece.bytes(self.segments).map_err(|_| Errno::IO)? {
                    Some(bytes) => file.write_all_at(&bytes, piece.range.start),
                    None => clear(&file, piece.range.start, piece.range.end),
                }
                .map_err(|error| errno(&error))?;
            }
        }
        old.meta.apply(handle)
    }

    fn alter(
        &self,
        path: &TreePath,
        found: &Found,
        bytes: &[std::ops::Range<u64>],
        make: impl FnOnce(BorrowedFd<'_>) -> rustix::io::Result<()>,
    ) -> rustix::io::Result<()> {
        let file = found.handle.as_fd();
        let altered = Some(FileChange { file, path: Some(path.clone()), bytes });
        self.recorder.record_change(&PendingChange { altered, names: Vec::new() }, || make(file))
    }

    fn rename(
        &self,
        path: &TreePath,
        altered: Option<FileChange<'_>>,
        make: impl FnOnce(BorrowedFd<'_>, &[u8]) -> rustix::io::Result<()>,
    ) -> Result<()> {
        let (parent, name) = path.split().context("the root directory cannot be replaced")?;
        let found = parent.find(self.root)?.context("the parent directory has gone")?;
        let directory = found.handle.as_fd();
        let names =
            vec![NameChange { directory, parent: &parent, rest: name.to_vec().try_into()? }];
        Ok(self
            .recorder
            .record_change(&PendingChange { altered, names }, || make(directory, name))?)
    }
}

/// Makes a hole, or writes zeros where the file system has none.
fn clear(file: &File, start: u64, end: u64) -> std::io::Result<()> {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    if rustix::fs::fallocate(file, punch, start, end - start).is_ok() {
        return Ok(());
    }
    let zeros = vec![0; MAX_DATA_LEN as usize];
    (start..end).step_by(zeros.len()).try_for_each(|at| {
        let len = usize::try_from(end - at).map_or(zeros.len(), |left| left.min(zeros.len()));
        file.write_all_at(&zeros[..len], at)
    })
}

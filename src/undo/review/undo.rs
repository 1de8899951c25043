//! Keeps what the last `accept` or `discard` replaced, and puts it back.
//!
//! The folder holds `record`, and a numbered file for each thing that was replaced or taken away.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::apply::{Source, Step, is_alike, state_at};
use super::base::{Entry, RepositoryBase};
use super::blob::Digest;
use super::listing::MAX_PATHS;
use super::{Review, Side, remove_all};
use crate::fs::copy::{copy_bytes, is_placeholder, mark_placeholder};
use crate::fs::{FileState, TreePath};
use crate::git::{DOT_GIT, ObjectId};
use crate::stored;

const FOLDER: &str = "undo";
const RECORD: &str = "record";
const VERSION: u32 = 1;

/// The command that an undo record can take back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Accept,
    Discard,
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Accept => "accept",
            Self::Discard => "discard",
        })
    }
}

impl Action {
    fn side(self) -> Side {
        match self {
            Self::Accept => Side::Owner,
            Self::Discard => Side::Guest,
        }
    }
}

/// A path's state before and after a command, and the number under which the old file is saved.
#[derive(Debug, Serialize, Deserialize)]
struct Replaced {
    before: Option<FileState>,
    after: Option<FileState>,
    number: u64,
}

/// A branch that `accept` made or moved in the owner's repository, with its old and new tips.
#[derive(Debug, Serialize, Deserialize)]
struct MovedBranch {
    repository: TreePath,
    name: String,
    old: Option<String>,
    new: String,
    commits: Vec<String>,
}

/// Records what the last `accept` or `discard` changed in one mount, so that it can be undone.
#[derive(Debug, Serialize, Deserialize)]
pub struct UndoRecord {
    pub action: Action,
    /// When the command began. The records that it wrote for several mounts share this.
    pub time: i64,
    is_finished: bool,
    files: BTreeMap<TreePath, Replaced>,
    bases: BTreeMap<TreePath, Option<Entry>>,
    repositories: BTreeMap<TreePath, RepositoryBase>,
    on_branch: BTreeMap<TreePath, Digest>,
    /// What `diff` had shown of the paths in `bases`.
    shown: BTreeMap<TreePath, Digest>,
    branches: Vec<MovedBranch>,
    /// What has been moved out of the guest's tree whole.
    taken: Vec<(TreePath, u64)>,
    /// The next number for a file.
    count: u64,
    /// Whether it has taken the place of the last command's, which it does only when it must.
    #[serde(skip)]
    is_stored: bool,
}

impl Review {
    pub fn has_undo_record(folder: &Path) -> bool {
        folder.join(FOLDER).join(RECORD).exists()
    }

    pub fn undo_record(&self) -> Result<Option<UndoRecord>> {
        Self::undo_record_in(&self.folder)
    }

    pub(super) fn undo_record_in(folder: &Path) -> Result<Option<UndoRecord>> {
        stored::read_compact(&folder.join(FOLDER).join(RECORD), VERSION)
    }

    /// A command that finishes one that was cut off adds to its record.
    pub fn begin(&self, action: Action, time: i64) -> UndoRecord {
        match self.undo_record() {
            Ok(Some(cut_off)) if !cut_off.is_finished && cut_off.action == action => {
                UndoRecord { time, is_stored: true, ..cut_off }
            }
            _ => UndoRecord {
                action,
                time,
                is_finished: false,
                files: BTreeMap::new(),
                bases: BTreeMap::new(),
                repositories: self.base.repositories.clone(),
                on_branch: self.base.on_branch.clone(),
                shown: BTreeMap::new(),
                branches: Vec::new(),
                taken: Vec::new(),
                count: 0,
                is_stored: false,
            },
        }
    }

    fn saved(&self, number: u64) -> PathBuf {
        self.folder.join(FOLDER).join(number.to_string())
    }

    /// The paths and branches that have changed since the command, and so keep it from being undone.
    pub fn undo_conflicts(&self, record: &UndoRecord) -> Result<Vec<TreePath>> {
        let (root, mut conflicts) = (self.tree(record.action.side())?, Vec::new());
        for (path, Replaced { before, after, .. }) in &record.files {
            let now = state_at(root, path)?;
            let is_known = |rest: &TreePath| {
                path.join(rest.as_bytes()).is_ok_and(|it| record.files.contains_key(&it))
            };
            let needs_room = before.is_some_and(|it| !it.is_directory());
            let is_crowded = needs_room && !path.walk(root, MAX_PATHS)?.iter().all(is_known);
            if !is_alike(now, *after) && !is_alike(now, *before) || is_crowded {
                conflicts.push(path.clone());
            }
        }
        for MovedBranch { repository, name, old, new, .. } in &record.branches {
            let owners = self.open_repository(repository)?;
            let now = owners.refs()?.0.remove(name);
            if now != *old && (now.as_ref() != Some(new) || owners.is_checked_out(name)) {
                conflicts.push(repository.join(DOT_GIT)?.join(name.as_bytes())?);
            }
        }
        for repository in record.cleared_repositories() {
            if self.has_own_history(&repository) {
                conflicts.push(repository.join(DOT_GIT)?);
            }
        }
        Ok(conflicts)
    }

    /// There are no [conflicts](Review::undo_conflicts). Returns how many changes are back.
    pub fn undo(&mut self, record: UndoRecord) -> Result<usize> {
        let (side, mut steps) = (record.action.side(), Vec::new());
        for (path, Replaced { before, number, .. }) in &record.files {
            let now = state_at(self.tree(side)?, path)?;
            let after = before.map(|state| (state, Source::Saved(self.saved(*number))));
            steps.extend((!is_alike(now, *before)).then(|| Step {
                path: path.clone(),
                before: now,
                after,
            }));
        }
        self.apply(&steps, side)?;
        for (path, number) in
            record.taken.iter().filter(|(_, it)| self.saved(*it).symlink_metadata().is_ok())
        {
            let (_parent, place) = self.place_of(path)?;
            remove_all(&place)?;
            fs::rename(self.saved(*number), place).with_context(|| format!("put {path} back"))?;
        }
        for repository in record.cleared_repositories() {
            self.base
                .repositories
                .extend(record.repositories.get(&repository).map(|it| (repository, it.clone())));
        }
        for MovedBranch { repository, name, old, commits, .. } in &record.branches {
            let base = self.base.repositories.entry(repository.clone()).or_default();
            base.unreferenced.extend(commits.iter().cloned());
            base.branches = record
                .repositories
                .get(repository)
                .map(|it| it.branches.clone())
                .unwrap_or_default();
            self.base.on_branch = record.on_branch.clone();
            self.save_base()?;
            let owners = self.open_repository(repository)?;
            let old = old.as_ref().map(|id| ObjectId::from_hex(id.as_bytes())).transpose()?;
            let now = owners.refs()?.resolve(name);
            if now != old {
                owners.set_branch(name, now, old)?;
            }
        }
        // A branch that has only the last commit of `--branch` counts too.
        let commits = record.branches.iter().map(|it| it.commits.len().max(1));
        let count = record.bases.len() + commits.sum::<usize>();
        record.bases.into_iter().for_each(|(path, entry)| self.base.set(path, entry));
        self.note_writes(&steps, record.action.side())?;
        self.save_base()?;
        // A script that runs no `diff` may accept whatever the guest writes next.
        if self.shown().is_relied_on() {
            self.restore_shown(record.shown)?;
        }
        self.drop_undo_record().map(|()| count)
    }

    pub fn drop_undo_record(&self) -> Result<()> {
        Self::drop_undo_record_in(&self.folder)
    }

    pub fn drop_undo_record_in(folder: &Path) -> Result<()> {
        remove_all(&folder.join(FOLDER).join(RECORD))?;
        remove_all(&folder.join(FOLDER))
    }
}

impl UndoRecord {
    /// Whether the command has changed anything.
    pub fn finish(mut self, review: &Review) -> Result<bool> {
        self.is_finished = true;
        if self.is_stored { self.store(review).map(|()| true) } else { Ok(false) }
    }

    fn cleared_repositories(&self) -> Vec<TreePath> {
        let is_cleared = |repository: &&TreePath| {
            repository
                .join(DOT_GIT)
                .is_ok_and(|git_dir| self.taken.iter().any(|(it, _)| it.starts_with(&git_dir)))
        };
        self.repositories.keys().filter(is_cleared).cloned().collect()
    }

    fn next_number(&mut self, review: &Review) -> Result<u64> {
        if !std::mem::replace(&mut self.is_stored, true) {
            review.drop_undo_record()?;
            fs::create_dir(review.folder.join(FOLDER))?;
        }
        self.count += 1;
        // A command that was cut off may have used it.
        remove_all(&review.saved(self.count)).map(|()| self.count)
    }

    fn store(&self, review: &Review) -> Result<()> {
        stored::write_compact(&review.folder.join(FOLDER).join(RECORD), VERSION, self)
    }

    pub(super) fn save_files<'a>(
        &mut self,
        review: &Review,
        steps: &[Step],
        paths: impl ExactSizeIterator<Item = &'a TreePath>,
    ) -> Result<()> {
        if paths.len() == 0 {
            return Ok(());
        }
        self.next_number(review)?;
        for path in paths {
            self.bases.entry(path.clone()).or_insert(review.base.get(path));
        }
        self.shown.extend(review.shown_of(self.bases.keys()));
        let (side, mut has_copies) = (self.action.side(), false);
        for Step { path, before, after } in steps {
            let after = after.as_ref().map(|(state, _)| *state);
            // The command that was cut off has saved and removed it.
            if let Some(earlier) = self.files.get_mut(path).filter(|_| before.is_none()) {
                earlier.after = after;
                continue;
            }
            let number = self.next_number(review)?;
            if let Some(found) =
                path.find(review.tree(side)?)?.filter(|it| before.is_some() && !it.is_directory())
            {
                save(&found, &review.saved(number), side)
                    .with_context(|| format!("keep {path} in data_dir"))?;
                has_copies = true;
            }
            self.files.insert(path.clone(), Replaced { before: *before, after, number });
        }
        if has_copies {
            rustix::fs::syncfs(File::open(&review.folder)?)?;
        }
        self.store(review)
    }

    /// The file system may keep times more coarsely than they were given.
    pub(super) fn note_outcome(&mut self, review: &Review, steps: &[Step]) -> Result<()> {
        let root = review.tree(self.action.side())?;
        for step in steps {
            let now = state_at(root, &step.path)?;
            if let Some((after, now)) =
                self.files.get_mut(&step.path).and_then(|it| it.after.as_mut()).zip(now)
                && now.size == after.size
                && now.modified <= after.modified
            {
                *after = now;
            }
        }
        Ok(())
    }

    pub(super) fn save_branch(
        &mut self,
        review: &Review,
        repository: &TreePath,
        name: &str,
        (old, new): (Option<ObjectId>, ObjectId),
        commits: Vec<String>,
    ) -> Result<()> {
        self.next_number(review)?;
        let is_same = |it: &MovedBranch| it.repository == *repository && it.name == name;
        let earlier = self.branches.extract_if(.., |it| is_same(it)).last();
        let old = earlier.map_or(old.map(|id| id.to_string()), |it| it.old);
        self.branches.push(MovedBranch {
            repository: repository.clone(),
            name: name.into(),
            old,
            new: new.to_string(),
            commits,
        });
        self.store(review)
    }

    /// Moves something out of the guest's tree, with all that is below it.
    pub(super) fn take_away(&mut self, review: &Review, path: &TreePath) -> Result<()> {
        ensure!(
            !review.description.is_overlay,
            "an older agentvm began this review; restart the container with no snapshots to discard {path}"
        );
        let number = self.next_number(review)?;
        // What a command that was cut off has put there is ours, and the guest's is saved already.
        let (_parent, place) = review.place_of(path)?;
        if self.taken.iter().any(|(it, number)| it == path && review.saved(*number).exists()) {
            return remove_all(&place);
        }
        self.taken.push((path.clone(), number));
        self.store(review)?;
        fs::rename(place, review.saved(number)).with_context(|| format!("keep {path} in data_dir"))
    }
}

fn save(found: &crate::fs::Found, place: &Path, side: Side) -> Result<()> {
    if found.status.kind() == FileType::Symlink {
        let target = rustix::fs::readlinkat(&found.handle, c"", Vec::new())?;
        return Ok(rustix::fs::symlink(target.as_c_str(), place)?);
    }
    // The guest's file is about to lose its only name, and is on the same disk.
    let (cwd, follow) = (rustix::fs::CWD, rustix::fs::AtFlags::SYMLINK_FOLLOW);
    if side == Side::Guest
        && found.status.links() == 1
        && rustix::fs::linkat(cwd, found.proc_path(), cwd, place, follow).is_ok()
    {
        return Ok(());
    }
    let (original, copy) = (found.open()?, File::create_new(place)?);
    if is_placeholder(&original) {
        mark_placeholder(&copy)?;
    }
    Ok(copy_bytes(&original, &copy).map(drop)?)
}

//! Chooses the changes that an `accept` may apply, and merges them into the owner's tree.

use std::collections::BTreeSet;
use std::fmt;
use std::os::fd::AsFd;

use anyhow::Result;

use super::base::{self, below};
use super::blob::Blob;
use super::merge::{Merge, merge};
use super::plan::{Incoming, MergePlan};
use super::{Change, Changes, Pathspec, Review, Shown, Side, UndoRecord, risk};
use crate::fs::{Owner, TreePath};
use crate::git::{is_dot_git, is_git_dir};

/// A file that is open for writing, and was written this lately, may be half of two versions.
const WRITING_TIME: i64 = 5_000_000_000;

/// What the owner has asked for.
pub struct Wanted<'a> {
    pub paths: &'a Pathspec,
    pub flagged: bool,
    pub ignored: bool,
}

/// Why a path that was asked for is not applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeldBack {
    Changed,
    NotShown,
    BeingWritten,
    Flagged(&'static str),
    /// It is one of the files of a bare repository of the owner's, or the like.
    InRepository,
}

impl fmt::Display for HeldBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed => f.write_str("changed since the last diff"),
            Self::NotShown => f.write_str("not in the last diff"),
            Self::BeingWritten => f.write_str("still being written"),
            Self::InRepository => {
                f.write_str("part of a git repository's own folder, which is never written")
            }
            Self::Flagged(risk) => write!(f, "flagged, since {risk}"),
        }
    }
}

/// Which of one mount's changes an `accept` has chosen, and which it has held back.
#[derive(Debug, Default)]
pub struct Acceptance {
    pub chosen: BTreeSet<TreePath>,
    pub held_back: Vec<(TreePath, HeldBack)>,
    /// How many ignored files were not asked for.
    pub ignored: usize,
}

impl Review {
    /// Hands each change that may be applied to `take`, with the very bytes that were checked.
    pub(super) fn choose(
        &self,
        changes: &Changes,
        wanted: &Wanted<'_>,
        mut take: impl FnMut(&TreePath, &Change, Option<Blob>) -> Result<()>,
    ) -> Result<Acceptance> {
        let (shown, mut acceptance) = (self.shown(), Acceptance::default());
        let is_selected = |path: &_, change: &_| {
            self.is_wanted(changes, wanted.paths, wanted.ignored, path, change)
        };
        for (path, change) in changes.files.iter().filter(|(_, it)| !it.is_directory()) {
            match is_selected(path, change) {
                Some(true) => {}
                Some(false) => {
                    acceptance.ignored += 1;
                    continue;
                }
                None => continue,
            }
            let blob = Blob::read(&self.guest, path)?;
            if let Some(reason) = self.objection(path, change, blob.as_ref(), wanted, &shown)? {
                acceptance.held_back.push((path.clone(), reason));
            } else {
                take(path, change, blob)?;
                acceptance.chosen.insert(path.clone());
            }
        }
        // A directory comes with the first file in it, and goes with the last.
        for (path, change) in changes.files.iter().rev().filter(|(_, it)| it.is_directory()) {
            let mut inside = below(&changes.files, path).peekable();
            let is_chosen = |path: &TreePath| acceptance.chosen.contains(path);
            let blob = Blob::read(&self.guest, path)?;
            let is_taken = if change.guest.is_some() && inside.peek().is_some() {
                inside.any(|(path, _)| is_chosen(path))
            } else {
                is_selected(path, change) == Some(true)
                    && inside
                        .all(|(path, it)| is_chosen(path) || it.is_ignored && !change.is_ignored)
                    && self.objection(path, change, blob.as_ref(), wanted, &shown)?.is_none()
            };
            if is_taken && blob.as_ref().is_none_or(|it| it.state.is_directory()) {
                take(path, change, blob)?;
                acceptance.chosen.insert(path.clone());
            }
        }
        Ok(acceptance)
    }

    /// `None` if `paths` do not cover the change, and false if it is ignored and not asked for.
    pub fn is_wanted(
        &self,
        changes: &Changes,
        paths: &Pathspec,
        with_ignored: bool,
        path: &TreePath,
        change: &Change,
    ) -> Option<bool> {
        let is_asked =
            || with_ignored || self.names(paths, path, |it| self.is_ignored(changes, it));
        // A repository in an ignored folder is compared as files, and never applied.
        let is_in_git = path.names().any(is_dot_git);
        (!is_in_git && paths.matches(&self.in_view(path))).then(|| !change.is_ignored || is_asked())
    }

    fn is_ignored(&self, changes: &Changes, path: &TreePath) -> bool {
        changes
            .files
            .get(path)
            .map(|it| it.is_ignored)
            .or(self.base.get(path).map(|it| it.is_ignored))
            == Some(true)
    }

    /// Whether the owner has named this very path, or a folder around it that `is_alike`.
    fn names(
        &self,
        paths: &Pathspec,
        path: &TreePath,
        is_alike: impl Fn(&TreePath) -> bool,
    ) -> bool {
        paths.names(&self.in_view(path))
            || path.ancestors().any(|it| paths.names(&self.in_view(&it)) && is_alike(&it))
    }

    fn objection(
        &self,
        path: &TreePath,
        change: &Change,
        blob: Option<&Blob>,
        wanted: &Wanted<'_>,
        shown: &Shown,
    ) -> Result<Option<HeldBack>> {
        if self.is_in_git_dir(path) {
            return Ok(Some(HeldBack::InRepository));
        }
        match shown.matches(path, change, blob) {
            Some(true) => {}
            Some(false) => return Ok(Some(HeldBack::Changed)),
            None if change.is_ignored && !shown.has_counted(blob) => {
                return Ok(Some(HeldBack::Changed));
            }
            None if shown.is_relied_on() && !self.may_go_unshown(path, change, wanted) => {
                return Ok(Some(HeldBack::NotShown));
            }
            None => {}
        }
        let is_named = || self.names(wanted.paths, path, |it| risk::by_name(it).is_some());
        if let Some(risk) = change.risk.filter(|_| !wanted.flagged && !is_named()) {
            return Ok(Some(HeldBack::Flagged(risk)));
        }
        let is_fresh = blob.is_some_and(|it| it.changed > base::now() - WRITING_TIME);
        Ok((is_fresh && self.has_writers(path)?).then_some(HeldBack::BeingWritten))
    }

    /// Ignored files are only counted. That is not enough for one that replaces or removes a file
    /// of the owner's, which git does not keep, unless the owner names it.
    fn may_go_unshown(&self, path: &TreePath, change: &Change, wanted: &Wanted<'_>) -> bool {
        change.is_ignored && (change.base.is_none() || self.names(wanted.paths, path, |_| true))
    }

    pub(super) fn is_in_git_dir(&self, path: &TreePath) -> bool {
        path.ancestors().any(|it| is_git_dir(&self.description.source.join(it.as_path())))
    }

    fn has_writers(&self, path: &TreePath) -> Result<bool> {
        let found = path
            .find(self.overlay.as_ref().unwrap_or(&self.guest))?
            .filter(|it| !it.is_directory());
        let Some((Ok(file), (uid, gid))) = found.map(|it| (it.open(), it.status.owner())) else {
            return Ok(false);
        };
        // A file system without leases cannot tell, and there the digest is the only check.
        let ask = || Ok(agentvm_sys::lease::has_writers(file.as_fd()).unwrap_or(false));
        Ok(Owner { uid, gid }.create(Owner::of_process(), ask)?)
    }

    pub fn plan_accept(
        &self,
        changes: &Changes,
        wanted: &Wanted<'_>,
    ) -> Result<(MergePlan, Acceptance)> {
        let mut plan = MergePlan::new(Side::Owner);
        let acceptance = self.choose(changes, wanted, |path, change, blob| {
            self.plan_merge(
                &mut plan,
                Incoming {
                    path: path.clone(),
                    blob,
                    is_ignored: change.is_ignored,
                    is_lazy: false,
                },
            )
        })?;
        self.find_obstructions(&mut plan).map(|()| (plan, acceptance))
    }

    pub fn accept(&mut self, plan: MergePlan, record: &mut UndoRecord) -> Result<()> {
        self.carry_out(plan, Some(record))
    }

    /// The two sides of a change, as they are now.
    pub fn sides(&self, path: &TreePath, change: &Change) -> Result<[Option<Blob>; 2]> {
        let base = change.base.map(|entry| self.base_blob(path, entry)).transpose()?;
        Ok([base, Blob::read(&self.guest, path)?])
    }

    /// Whether the owner has changed the path too, in a way that cannot be merged.
    pub fn is_conflict(
        &self,
        path: &TreePath,
        change: &Change,
        guest: Option<&Blob>,
    ) -> Result<bool> {
        let Some(owner) = &self.owner else { return Ok(false) };
        let (base, ours) =
            (change.base.map(|it| self.contents.blob(it)).transpose()?, Blob::read(owner, path)?);
        Ok(matches!(merge(base.as_ref(), ours.as_ref(), guest)?, Merge::Conflict))
    }
}

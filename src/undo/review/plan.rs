//! Works out how one tree is to take over files from the other, before anything changes.

use std::collections::BTreeMap;

use anyhow::Result;

use super::apply::{Source, Step};
use super::base::{self, Entry};
use super::blob::Blob;
use super::listing::MAX_PATHS;
use super::merge::{Merge, merge};
use super::undo::UndoRecord;
use super::{Review, Side};
use crate::fs::{FileState, TreePath};

/// The steps that are to change one tree and the base, and the paths that are in conflict.
pub struct MergePlan {
    /// The tree that changes.
    side: Side,
    steps: BTreeMap<TreePath, Step>,
    /// What each path's base becomes.
    bases: BTreeMap<TreePath, Option<Entry>>,
    pub conflicts: Vec<TreePath>,
}

/// What the other tree has at a path.
pub(super) struct Incoming {
    pub path: TreePath,
    pub blob: Option<Blob>,
    pub is_ignored: bool,
    /// Whether the guest gets only a placeholder for it.
    pub is_lazy: bool,
}

impl MergePlan {
    pub(super) fn new(side: Side) -> Self {
        Self { side, steps: BTreeMap::new(), bases: BTreeMap::new(), conflicts: Vec::new() }
    }

    /// The paths that it settles.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &TreePath> {
        self.bases.keys()
    }

    pub(super) fn has(&self, path: &TreePath) -> bool {
        self.bases.contains_key(path)
    }

    pub(super) fn forget(&mut self, path: TreePath) {
        self.bases.insert(path, None);
    }
}

impl Review {
    /// The file is to be merged with what the plan's side has made of the base.
    pub(super) fn plan_merge(&self, plan: &mut MergePlan, incoming: Incoming) -> Result<()> {
        let ours = Blob::read(self.tree(plan.side)?, &incoming.path)?;
        let base =
            self.base.get(&incoming.path).map(|entry| self.contents.blob(entry)).transpose()?;
        let outcome = merge(base.as_ref(), ours.as_ref(), incoming.blob.as_ref())?;
        // As after git's own merges, a build tool must find the file newer than what it has built.
        self.plan_outcome(plan, incoming, ours.map(|it| it.state), outcome, Some(base::now()))
    }

    /// The file is to take the place of whatever the plan's side has.
    pub(super) fn plan_replacement(&self, plan: &mut MergePlan, incoming: Incoming) -> Result<()> {
        let ours = super::apply::state_at(self.tree(plan.side)?, &incoming.path)?;
        let is_moot = ours
            .zip(incoming.blob.as_ref())
            .map_or(ours.is_none() && incoming.blob.is_none(), |(ours, theirs)| {
                ours.is_directory() && theirs.state.is_directory()
            });
        self.plan_outcome(
            plan,
            incoming,
            ours,
            if is_moot { Merge::Agreed } else { Merge::Theirs },
            None,
        )
    }

    fn plan_outcome(
        &self,
        plan: &mut MergePlan,
        incoming: Incoming,
        before: Option<FileState>,
        outcome: Merge,
        time: Option<i64>,
    ) -> Result<()> {
        let Incoming { path, blob, is_ignored, is_lazy } = incoming;
        if matches!(outcome, Merge::Conflict) {
            plan.conflicts.push(path);
            return Ok(());
        }
        let bytes = blob.as_ref().and_then(Blob::bytes).filter(|_| !is_ignored && !is_lazy);
        let offset = bytes.map(|bytes| self.contents.append(bytes)).transpose()?;
        let entry =
            blob.as_ref().map(|it| Entry { state: it.state, offset, is_ignored, changed: 0 });
        plan.bases.insert(path.clone(), entry);
        let after = match (outcome, blob) {
            (Merge::Agreed | Merge::Conflict, _) => return Ok(()),
            (Merge::Theirs, None) => None,
            (Merge::Theirs, Some(Blob { state, changed, .. })) => Some(match offset {
                Some(offset) => (
                    FileState { modified: time.unwrap_or(state.modified), ..state },
                    Source::Kept(offset),
                ),
                // A file whose bytes the base does not keep is known by its time.
                None if is_lazy => (state, Source::Placeholder),
                None => (state, Source::OtherTree(changed)),
            }),
            (Merge::Merged { mode, bytes }, _) => {
                let state = FileState { mode, size: bytes.len() as u64, modified: base::now() };
                Some((state, Source::Kept(self.contents.append(&bytes)?)))
            }
        };
        plan.steps.insert(path.clone(), Step { path, before, after });
        Ok(())
    }

    /// Adds a conflict wherever a file that is to stay stands in a directory's way, or the reverse.
    pub(super) fn find_obstructions(&self, plan: &mut MergePlan) -> Result<()> {
        let root = self.tree(plan.side)?;
        for (path, step) in &plan.steps {
            let Some((state, _)) = &step.after else { continue };
            let mut is_obstructed = false;
            for ancestor in path.ancestors() {
                if let Some(found) = ancestor.find(root)? {
                    is_obstructed = !found.is_directory() && !plan.steps.contains_key(&ancestor);
                    break;
                }
            }
            if !state.is_directory() && step.before.is_some_and(FileState::is_directory) {
                let stays = |rest: &TreePath| {
                    path.join(rest.as_bytes()).is_ok_and(|it| !plan.steps.contains_key(&it))
                };
                is_obstructed |= path.walk(root, MAX_PATHS)?.iter().any(stays);
            }
            plan.conflicts.extend(is_obstructed.then(|| path.clone()));
        }
        plan.conflicts.sort();
        Ok(())
    }

    /// The plan has no conflicts. What it replaces goes into `record` first.
    pub(super) fn carry_out(
        &mut self,
        plan: MergePlan,
        mut record: Option<&mut UndoRecord>,
    ) -> Result<()> {
        let steps: Vec<_> = plan.steps.into_values().collect();
        if let Some(record) = &mut record {
            record.save_files(self, &steps, plan.bases.keys())?;
        }
        self.apply(&steps, plan.side)?;
        if let Some(record) = record {
            record.note_outcome(self, &steps)?;
        }
        plan.bases.into_iter().for_each(|(path, entry)| self.base.set(path, entry));
        self.note_writes(&steps, plan.side)?;
        self.save_base()
    }

    /// Has the base remember what `steps` have left in the guest's tree, for a rewind past them.
    pub(super) fn note_writes(&mut self, steps: &[Step], side: Side) -> Result<()> {
        for Step { path, .. } in steps.iter().filter(|_| side == Side::Guest) {
            self.base.note_write(path.clone(), super::apply::state_at(&self.guest, path)?);
        }
        Ok(())
    }
}

//! Merges the owner's newer work into the guest's tree and its repositories.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::base::RepositoryBase;
use super::blob::Blob;
use super::plan::{Incoming, MergePlan};
use super::scan::{Scan, Scanned};
use super::{Change, Changes, Review, Side, UndoRecord};
use crate::fs::TreePath;
use crate::git::{GuestDir, Repository};

impl Review {
    pub fn plan_refresh(&self) -> Result<MergePlan> {
        ensure!(
            !self.description.is_overlay,
            "an older agentvm began this review; restart the container with no snapshots first"
        );
        self.plan_for(&self.scan_owner()?, true)
    }

    /// Returns the repositories in which the guest has moved a branch, and so keeps its own.
    pub fn refresh(&mut self, plan: MergePlan) -> Result<Vec<TreePath>> {
        self.carry_out(plan, None)?;
        let mut diverged = Vec::new();
        for (path, owners) in &self.scan_owner()?.repositories {
            if self.has_own_history(path) {
                self.guest_dir(path, owners)?.map_or(Ok(()), |it| it.fetch())?;
                diverged.push(path.clone());
            } else {
                self.check_out(path, owners)?;
            }
        }
        self.save_base().map(|()| diverged)
    }

    /// Makes a tree that has no changes left like the owner's, with its repositories.
    pub(super) fn start_afresh(&mut self, mut record: Option<&mut UndoRecord>) -> Result<()> {
        let scan = self.scan_owner()?;
        // A placeholder has no bytes that an undo record could keep.
        let plan = self.plan_for(&scan, record.is_none())?;
        if plan.conflicts.is_empty() {
            self.carry_out(plan, record.as_deref_mut())?;
        }
        for (path, owners) in &scan.repositories {
            let is_current = self.base.repositories.get(path).zip(owners.refs().ok()).is_some_and(
                |(base, mut refs)| {
                    refs.0.remove(crate::git::Refs::STASH);
                    base.refs == refs
                },
            );
            let is_intact =
                || matches!(self.open_reader(path), Ok(Some(_))) && !self.has_own_history(path);
            if record.is_none() || !is_current || !is_intact() {
                self.clear_repository(path, record.as_deref_mut())?;
                self.check_out(path, owners)?;
                // The guest's history no longer has what was accepted, so it must not replace that.
                self.base.repositories.entry(path.clone()).or_default().branches.clear();
            }
        }
        self.base.on_branch.clear();
        self.save_base()
    }

    /// For a start that finds nothing left to review, and an undo record worth keeping. The guest
    /// goes on from where it was if its work is only on a branch, and not in the owner's files.
    pub fn restart(&mut self) -> Result<()> {
        if !self.changes()?.files.is_empty() {
            return Ok(());
        }
        let entries =
            self.base.entries().iter().filter(|(_, it)| it.is_ignored && it.state.is_directory());
        let is_outermost = |path: &TreePath| {
            path.ancestors()
                .next()
                .and_then(|it| self.base.get(&it))
                .is_none_or(|it| !it.is_ignored)
        };
        let filled: Vec<_> = entries.map(|(path, _)| path.clone()).filter(is_outermost).collect();
        filled.iter().try_for_each(|path| self.drop_from_guest(path))?;
        self.start_afresh(None)
    }

    /// For a start that is to see the owner's present work, and lose none of the guest's. If the
    /// guest's is all accepted, but for ignored and flagged files, it gets the owner's history too.
    /// Returns the conflicts, in which case nothing has changed.
    pub fn catch_up(&mut self) -> Result<Vec<TreePath>> {
        let changes = self.changes()?;
        let has_history_to_lose = self.has_history_to_lose(&changes);
        if changes.files.is_empty() && !has_history_to_lose {
            return self.restart().map(|()| Vec::new());
        }
        let plan = self.plan_refresh()?;
        if !plan.conflicts.is_empty() {
            return Ok(plan.conflicts);
        }
        let is_minor = |it: &Change| it.is_ignored || it.risk.is_some() || it.is_directory();
        if changes.files.values().all(is_minor) && !has_history_to_lose {
            self.start_afresh(None)?;
        } else if changes.repositories.is_empty() {
            self.refresh(plan)?;
        } else {
            // The owner may have made a repository in the same place as the guest.
            self.carry_out(plan, None).and_then(|_| self.save_base())?;
        }
        Ok(Vec::new())
    }

    /// Whether a repository of the guest's may hold something that `accept` has not taken.
    pub(super) fn has_history_to_lose(&self, changes: &Changes) -> bool {
        let has_side_refs = |(path, base): (&TreePath, &RepositoryBase)| {
            let reader = self.open_reader(path);
            reader.map_or(true, |it| it.is_some_and(|it| it.refs.has_stash_or_new_tag(&base.refs)))
        };
        !changes.repositories.is_empty()
            || !changes.unreadable.is_empty()
            || self.base.repositories.iter().any(has_side_refs)
            || self.base.repositories.keys().any(|it| self.has_nested_git_dirs(it).unwrap_or(true))
            || self.new_commits(changes).iter().any(|(_, it)| !it.as_ref().is_ok_and(Vec::is_empty))
    }

    /// Whether the guest has added a worktree or a submodule, whose state git keeps in this `.git`.
    fn has_nested_git_dirs(&self, repository: &TreePath) -> Result<bool> {
        for name in ["worktrees", "modules"] {
            if repository.join(b".git")?.join(name.as_bytes())?.find(&self.guest)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn plan_for(&self, scan: &Scan, with_ignored: bool) -> Result<MergePlan> {
        let (mut plan, owner) = (MergePlan::new(Side::Guest), self.tree(Side::Owner)?);
        // An ignored folder stays as the guest has seen it.
        let is_in_ignored = |path: &TreePath| {
            path.ancestors().any(|it| self.base.get(&it).is_some_and(|it| it.is_ignored))
        };
        let mut add = |incoming: Incoming| -> Result<()> {
            let (count, is_ignored) = (plan.conflicts.len(), incoming.is_ignored);
            if (with_ignored || !is_ignored) && !is_in_ignored(&incoming.path) {
                self.plan_merge(&mut plan, incoming)?;
            }
            if is_ignored {
                plan.conflicts.truncate(count);
            }
            Ok(())
        };
        for scanned @ Scanned { path, state, is_ignored, .. } in &scan.entries {
            let base = self.base.get(path);
            if base.is_some_and(|it| super::apply::is_alike(Some(it.state), Some(*state))) {
                continue;
            }
            let blob = Blob::read(owner, path)?;
            if !Blob::is_same(
                base.map(|it| self.contents.blob(it)).transpose()?.as_ref(),
                blob.as_ref(),
            )? {
                let (max_kept, is_lazy) = self.treatment(scanned);
                let is_lazy = is_lazy && (state.is_directory() || state.size > max_kept);
                add(Incoming { path: path.clone(), blob, is_ignored: *is_ignored, is_lazy })?;
            }
        }
        let present: HashSet<_> = scan.entries.iter().map(|it| &it.path).collect();
        for (path, entry) in self
            .base
            .entries()
            .iter()
            .filter(|(it, _)| !present.contains(it) && !self.is_excluded(it))
        {
            add(Incoming {
                path: path.clone(),
                blob: None,
                is_ignored: entry.is_ignored,
                is_lazy: false,
            })?;
        }
        self.find_obstructions(&mut plan).map(|()| plan)
    }

    /// Whether the guest has moved a branch or made a tag, or may have.
    pub(super) fn has_own_history(&self, repository: &TreePath) -> bool {
        match (self.open_reader(repository), self.base.repositories.get(repository)) {
            (Ok(None), _) => false,
            (Ok(Some(reader)), Some(base)) => {
                !reader.refs.has_same_tips(&base.refs)
                    || reader.refs.has_stash_or_new_tag(&base.refs)
            }
            _ => true,
        }
    }

    /// `None` if the guest has removed the working tree.
    pub(super) fn guest_dir<'a>(
        &self,
        path: &TreePath,
        owners: &'a Repository,
    ) -> Result<Option<GuestDir<'a>>> {
        let work_tree = path.find(&self.guest)?.filter(|it| it.is_directory());
        work_tree.map(|it| GuestDir::open(owners, it.handle)).transpose()
    }

    pub(super) fn check_out(&mut self, path: &TreePath, owners: &Repository) -> Result<()> {
        let Some(git_dir) = self.guest_dir(path, owners)? else { return Ok(()) };
        let (refs, old) = (git_dir.check_out()?, self.base.repositories.remove(path));
        let is_sha256 = owners.hash == gix_hash::Kind::Sha256;
        let base = RepositoryBase {
            refs,
            is_sha256,
            exclude: owners.exclude(),
            ..old.unwrap_or_default()
        };
        self.base.repositories.insert(path.clone(), base);
        Ok(())
    }
}

//! Drops the guest's changes, by giving it what the owner has now.

use anyhow::{Context, Result};

use super::base::below;
use super::blob::Blob;
use super::plan::{Incoming, MergePlan};
use super::{Change, Changes, Pathspec, Review, Side, UndoRecord};
use crate::fs::TreePath;
use crate::git::{DOT_GIT, is_dot_git};

impl Review {
    /// Returns how many changes have been dropped. Without paths, the guest's commits go too, and
    /// its whole tree becomes like the owner's.
    pub fn discard(
        &mut self,
        changes: &Changes,
        paths: &Pathspec,
        record: &mut UndoRecord,
    ) -> Result<usize> {
        let is_selected = |path: &TreePath| paths.matches(&self.in_view(path));
        let repositories: Vec<_> =
            changes.repositories.iter().filter(|it| is_selected(it)).cloned().collect();
        let (mut plan, mut count) = (MergePlan::new(Side::Guest), repositories.len());
        for (path, change) in &changes.files {
            // A path needs its folders back, whatever the guest has put in their place.
            let was_directory = change.base.is_some_and(|it| it.state.is_directory());
            let is_needed =
                was_directory && below(&changes.files, path).any(|(it, _)| is_selected(it));
            if !is_selected(path) && !is_needed {
                continue;
            }
            count += 1;
            if plan.has(path) {
                continue;
            }
            let blob = self.owners_version(path, change)?;
            let is_gone_folder =
                change.guest.is_none() && blob.as_ref().is_some_and(|it| it.state.is_directory());
            let is_lazy = self.description.is_lazy && change.is_ignored && is_gone_folder;
            if is_lazy {
                below(self.base.entries(), path)
                    .for_each(|(inside, _)| plan.forget(inside.clone()));
            }
            self.plan_replacement(
                &mut plan,
                Incoming { path: path.clone(), blob, is_ignored: change.is_ignored, is_lazy },
            )?;
        }
        let dropped: Vec<_> = changes.files.keys().filter(|it| is_selected(it)).collect();
        dropped.into_iter().for_each(|path| self.keep_branch_with(path));
        for git_dir in &repositories {
            record.take_away(self, git_dir)?;
        }
        self.carry_out(plan, Some(record))?;
        if paths.is_empty() && !self.description.is_overlay {
            count += self
                .new_commits(changes)
                .iter()
                .flat_map(|(_, it)| it)
                .flatten()
                .map(|it| it.commits.len())
                .sum::<usize>();
            self.start_afresh(Some(record))?;
        }
        Ok(count)
    }

    /// What the guest is to have in the place of a change. That it has made a file of some name
    /// must not get it the owner's hidden file of that name.
    pub(super) fn owners_version(&self, path: &TreePath, change: &Change) -> Result<Option<Blob>> {
        let is_in_git = || path.names().any(is_dot_git) || self.is_in_git_dir(path);
        if self.is_hidden(path) || change.base.is_none() && is_in_git() {
            return Ok(None);
        }
        Blob::read(self.tree(Side::Owner)?, path)
    }

    /// Moves all of a repository but its objects and settings out of the guest's reach.
    pub(super) fn clear_repository(
        &self,
        repository: &TreePath,
        mut record: Option<&mut UndoRecord>,
    ) -> Result<()> {
        let git_dir = repository.join(DOT_GIT)?;
        let Some(found) = git_dir.find(&self.guest)? else { return Ok(()) };
        let mut paths = vec![git_dir.clone()];
        if found.is_directory() {
            let is_kept = |name: &[u8], kind| {
                crate::fs::FileStatus::of_entry(&found.handle, name)
                    .is_ok_and(|it| it.kind() == kind)
            };
            let mut names = found.children()?;
            names.retain(|name| match &name[..] {
                b"objects" => !is_kept(name, rustix::fs::FileType::Directory),
                b"config" => !is_kept(name, rustix::fs::FileType::RegularFile),
                _ => true,
            });
            paths = names.iter().map(|name| git_dir.join(name)).collect::<Result<_, _>>()?;
        }
        paths.iter().try_for_each(|path| match &mut record {
            Some(record) => record.take_away(self, path),
            None => self.place_of(path).and_then(|(_parent, place)| super::remove_all(&place)),
        })
    }

    /// A path by which a name in the guest's tree can be moved or removed, while the first lives.
    pub(super) fn place_of(
        &self,
        path: &TreePath,
    ) -> Result<(crate::fs::Found, std::path::PathBuf)> {
        let (parent, _) = path.split().context("the mount itself cannot be moved")?;
        let parent = super::apply::make_directory(&parent, None, &self.guest)?;
        let place = parent.proc_path().join(path.as_path().file_name().unwrap_or_default());
        Ok((parent, place))
    }
}

//! `accept --branch`: commits the guest's uncommitted changes, and leaves the owner's files alone.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::blob::Blob;
use super::{Acceptance, Branch, Change, Changes, NewCommits, Review, UndoRecord, Wanted};
use crate::fs::TreePath;
use crate::git::{MAX_OBJECT_LEN, Refs, Repository, TreeEdit};

const MESSAGE: &str = "Add what was left uncommitted";

impl Review {
    /// The innermost repository that a path is in.
    fn repository_of(&self, path: &TreePath) -> Option<TreePath> {
        path.ancestors().find(|it| self.base.repositories.contains_key(it))
    }

    /// Keeps later accepts from replacing the branch that has an earlier edit to this path.
    pub(super) fn keep_branch_with(&mut self, path: &TreePath) {
        let top = self.base.on_branch.remove(path).and_then(|_| self.repository_of(path));
        if let Some(repository) = top.and_then(|top| self.base.repositories.get_mut(&top)) {
            repository.branches.clear();
        }
    }

    /// Refuses what `--branch` cannot do, before anything is written.
    pub fn check_branch(&self, changes: &Changes, wanted: &Wanted<'_>) -> Result<()> {
        let mut files = changes.files.iter().filter(|(path, it)| {
            !it.is_directory()
                && self.is_wanted(changes, wanted.paths, wanted.ignored, path, it) == Some(true)
        });
        if let Some((path, _)) = files.find(|(path, _)| self.repository_of(path).is_none()) {
            anyhow::bail!(
                "/{} is in no git repository; accept it without --branch",
                self.in_view(path)
            );
        }
        Ok(())
    }

    /// Gives each repository what the guest has checked out, and a last commit with the changes.
    pub fn accept_to_branch(
        &mut self,
        changes: &Changes,
        wanted: &Wanted<'_>,
        container: &str,
        record: &mut UndoRecord,
    ) -> Result<(Acceptance, Vec<Branch>)> {
        let (mut work, mut digests) = (BTreeMap::new(), Vec::new());
        for path in self.base.repositories.keys() {
            let mut reader = self.open_reader(path)?;
            let new = reader
                .as_mut()
                .map(|it| self.list_commits(path, it, changes))
                .transpose()?
                .unwrap_or_default();
            let source = reader
                .as_ref()
                .and_then(|it| it.refs.follow(Refs::HEAD))
                .unwrap_or(Refs::HEAD)
                .to_owned();
            let none = NewCommits { branch: None, source, commits: Vec::new(), paths: Vec::new() };
            let new = new.into_iter().find(|it| it.branch.is_none()).unwrap_or(none);
            ensure!(
                self.may_accept(&new),
                "the guest has committed since the last diff; run `agentvm diff` again"
            );
            if let Some(ignored) = new.replaced_ignored().filter(|_| !wanted.ignored) {
                anyhow::bail!(
                    "merging the guest's commits would overwrite your {ignored}, which git ignores; \
                     move that file away, or add --ignored"
                );
            }
            let head = reader
                .as_ref()
                .map_or(&self.base.repositories[path].refs, |it| &it.refs)
                .resolve(Refs::HEAD);
            work.insert(path.clone(), (self.open_repository(path)?, new, head, Vec::new()));
        }
        let mut take = |path: &TreePath, change: &Change, blob: Option<Blob>| {
            digests.push((path.clone(), change.digest(blob.as_ref())));
            if let Some(top) = self.repository_of(path)
                && let Some((owners, .., edits)) = work.get_mut(&top)
                && !change.is_directory()
            {
                edits.push(edit(owners, path.below(&top).unwrap_or_default(), blob)?);
            }
            Ok(())
        };
        let acceptance = self.choose(changes, wanted, &mut take)?;
        // The new last commit replaces the old one, and must not drop what that had.
        let mut outdated = Vec::new();
        for (path, &digest) in &self.base.on_branch {
            if acceptance.chosen.contains(path) {
                continue;
            }
            let blob = Blob::read(&self.guest, path)?;
            match changes.files.get(path) {
                Some(change) if change.digest(blob.as_ref()) == digest => take(path, change, blob)?,
                _ => outdated.push(path.clone()),
            }
        }
        outdated.iter().for_each(|path| self.keep_branch_with(path));

        let mut branches = Vec::new();
        for (path, (owners, new, head, mut edits)) in work
            .into_iter()
            .filter(|(_, (_, new, _, edits))| !new.commits.is_empty() || !edits.is_empty())
        {
            head.map_or(Ok(()), |head| self.import(&path, &owners, head, &new.commits))?;
            // What the guest has committed and then put back is no change, but is uncommitted.
            let start = self.base.repositories[&path].refs.resolve(Refs::HEAD);
            let start =
                start.filter(|&id| owners.kind_of(id).is_ok_and(|it| it.is_some())).or(head);
            for committed in owners.changed_paths(start, head)? {
                let whole = path.join(committed.as_bytes())?;
                let entry = self.base.get(&whole).filter(|it| !it.state.is_directory());
                let is_known =
                    entry.is_none_or(|it| it.offset.is_some()) && !self.is_excluded(&whole);
                if is_known
                    && !changes.files.contains_key(&whole)
                    && wanted.paths.matches(&self.in_view(&whole))
                {
                    edits.push(edit(
                        &owners,
                        committed,
                        entry.map(|it| self.contents.blob(it)).transpose()?,
                    )?);
                }
            }
            let last = owners.commit(head, &edits, MESSAGE)?;
            if let Some(tip) = last.or(head).filter(|_| last.is_some() || !new.commits.is_empty()) {
                let branch = self.write_branch(
                    &path,
                    &owners,
                    (&new.name_for(container), tip),
                    &new,
                    record,
                )?;
                branches.push(Branch {
                    commits: branch.commits + usize::from(last.is_some()),
                    ..branch
                });
            }
        }
        self.base.on_branch = digests.into_iter().collect();
        self.save_base().map(|()| (acceptance, branches))
    }
}

fn edit(owners: &Repository, path: TreePath, blob: Option<Blob>) -> Result<TreeEdit> {
    let Some(blob) = blob.filter(|it| !it.state.is_directory()) else { return Ok((path, None)) };
    ensure!(
        blob.state.size <= MAX_OBJECT_LEN as u64,
        "{path} is too large to commit; leave it out with ':!{path}'"
    );
    let mut bytes = blob.reader().with_context(|| format!("read {path}"))?;
    Ok((path, Some((blob.state.mode, owners.write_blob(blob.state.size, &mut bytes)?))))
}

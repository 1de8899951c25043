//! The guest's new commits, and the branches under which the owner gets them.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use super::changes::Change;
use super::{Changes, CommittedPath, Review, UndoRecord};
use crate::fs::TreePath;
use crate::git::{Commit, DOT_GIT, Import, ObjectId, Reader, Refs, Repository};

/// More branches than this with new commits are no work of anyone's.
const MAX_BRANCHES: usize = 1000;

/// The commits that one ref of the guest's has, and the owner lacks.
#[derive(Clone, Debug)]
pub struct NewCommits {
    /// The guest's name for it. `None` for what is checked out.
    pub branch: Option<String>,
    /// The full name of the guest's ref, also of one that is checked out.
    pub(super) source: String,
    /// Newest first, and never empty.
    pub commits: Vec<Commit>,
    /// What the patch does not tell of them.
    pub paths: Vec<CommittedPath>,
}

/// A branch that has been written in one of the owner's repositories.
#[derive(Clone, Debug)]
pub struct Branch {
    pub repository: TreePath,
    /// Without `refs/heads/`.
    pub name: String,
    pub commits: usize,
    /// The flagged paths that those commits change, each with the reason.
    pub flagged: Vec<(TreePath, &'static str)>,
}

impl NewCommits {
    /// The first ignored file of the owner's that merging them would overwrite.
    pub fn replaced_ignored(&self) -> Option<&TreePath> {
        self.paths.iter().find(|it| it.replaces_ignored).map(|it| &it.path)
    }

    /// The owner's branch for them, for the container of this name.
    pub fn name_for(&self, container: &str) -> String {
        let name = gix_validate::reference::name_partial_or_sanitize(container.into());
        format!(
            "agentvm/{name}{}",
            self.branch.as_ref().map(|it| format!("@{it}")).unwrap_or_default()
        )
    }
}

impl Review {
    /// For each repository of the base.
    pub fn new_commits(&self, changes: &Changes) -> Vec<(TreePath, Result<Vec<NewCommits>>)> {
        let find = |path: &TreePath| {
            let Some(mut reader) = self.open_reader(path)? else { return Ok(Vec::new()) };
            self.list_commits(path, &mut reader, changes)
        };
        self.base.repositories.keys().map(|path| (path.clone(), find(path))).collect()
    }

    /// `None` if the guest has removed its repository.
    pub(super) fn open_reader(&self, repository: &TreePath) -> Result<Option<Reader>> {
        let Some(git_dir) = repository.join(DOT_GIT)?.find(&self.guest)? else { return Ok(None) };
        ensure!(git_dir.is_directory(), "the guest's .git is not a folder");
        let hash = self
            .base
            .repositories
            .get(repository)
            .and_then(|base| base.is_sha256.then_some(gix_hash::Kind::Sha256));
        Reader::open(git_dir.handle, hash.unwrap_or(gix_hash::Kind::Sha1)).map(Some)
    }

    /// The owner's files that the guest has removed, and that git neither tracks nor ignores.
    pub fn removed_untracked<'a>(&self, changes: &'a Changes) -> Vec<&'a TreePath> {
        let is_removed = |it: &Change| it.guest.is_none() && !it.is_ignored && !it.is_directory();
        let mut removed: Vec<_> =
            changes.files.iter().filter(|(_, it)| is_removed(it)).map(|(path, _)| path).collect();
        for top in self.base.repositories.keys() {
            if removed.is_empty() {
                break;
            }
            let tracked = self.open_repository(top).and_then(|it| it.tracked()).unwrap_or_default();
            let tracked: HashSet<_> = tracked.into_iter().map(|(path, _)| path).collect();
            removed.retain(|path| path.below(top).is_none_or(|it| !tracked.contains(&it)));
        }
        removed
    }

    pub(super) fn open_repository(&self, path: &TreePath) -> Result<Repository> {
        let work_tree = self.description.source.join(path.as_path());
        Repository::open(&work_tree)?
            .with_context(|| format!("{} is no longer a git repository", work_tree.display()))
    }

    pub(super) fn list_commits(
        &self,
        path: &TreePath,
        reader: &mut Reader,
        changes: &Changes,
    ) -> Result<Vec<NewCommits>> {
        let base = &self.base.repositories[path];
        let mut known: HashSet<_> =
            base.refs.0.keys().filter_map(|name| base.refs.resolve(name)).collect();
        let tips: Vec<_> = reader
            .refs
            .tips()
            .filter(|(_, id)| !known.contains(id))
            .map(|(name, id)| {
                (name.to_owned(), reader.refs.follow(name).unwrap_or(name).to_owned(), id)
            })
            .collect();
        if tips.is_empty() {
            return Ok(Vec::new());
        }
        ensure!(tips.len() <= MAX_BRANCHES, "the guest has over {MAX_BRANCHES} new branches");
        let (owners, mut all) = (self.open_repository(path)?, Vec::new());
        let mut import = Import::new(reader, &owners);
        for (name, source, tip) in tips {
            let is_new = |id: ObjectId| {
                Ok(!known.contains(&id)
                    && (base.unreferenced.contains(&id.to_string())
                        || owners.kind_of(id)?.is_none()))
            };
            let commits = import.list(tip, is_new)?;
            known.extend(commits.iter().map(|commit| commit.id));
            let short = name.strip_prefix(Refs::BRANCHES).or(name.strip_prefix("refs/"));
            // A name with a slash could stand in the way of another.
            let branch = short.map(|it| it.replace('/', "-"));
            if !commits.is_empty() {
                let paths = self.notable_paths(path, import.files_of(&commits)?, changes)?;
                all.push(NewCommits { branch, source, commits, paths });
            }
        }
        Ok(all)
    }

    /// Whether the owner has seen these commits, or goes by no `diff`.
    pub fn may_accept(&self, new: &NewCommits) -> bool {
        let shown = self.shown();
        new.commits.iter().all(|commit| shown.allows_commit(commit.id))
    }

    pub fn accept_commits(
        &mut self,
        path: &TreePath,
        new: &NewCommits,
        container: &str,
        record: &mut UndoRecord,
    ) -> Result<Branch> {
        let (owners, tip) = (self.open_repository(path)?, new.commits[0].id);
        if new.branch.is_none() {
            // These commits must not replace the one that has the uncommitted edits.
            let edits = self.base.on_branch.keys().filter(|file| file.starts_with(path));
            edits.cloned().collect::<Vec<_>>().iter().for_each(|file| self.keep_branch_with(file));
        }
        self.import(path, &owners, tip, &new.commits)?;
        self.write_branch(path, &owners, (&new.name_for(container), tip), new, record)
    }

    pub(super) fn import(
        &mut self,
        path: &TreePath,
        owners: &Repository,
        tip: ObjectId,
        commits: &[Commit],
    ) -> Result<()> {
        // They must still count as new if this is killed before a branch has them.
        let unreferenced =
            &mut self.base.repositories.entry(path.clone()).or_default().unreferenced;
        unreferenced.extend(commits.iter().map(|commit| commit.id.to_string()));
        self.save_base()?;
        let Some(mut reader) = self.open_reader(path)? else { return Ok(()) };
        Import::new(&mut reader, owners).copy(tip)
    }

    /// Never takes a branch that a working tree is on, or that would lose commits other than those
    /// which the same ref of the guest's had.
    pub(super) fn write_branch(
        &mut self,
        path: &TreePath,
        owners: &Repository,
        (wanted, tip): (&str, ObjectId),
        NewCommits { source, commits, paths, .. }: &NewCommits,
        record: &mut UndoRecord,
    ) -> Result<Branch> {
        let (refs, base) = (owners.refs()?, &self.base.repositories[path]);
        let is_free = |name: &String| {
            let is_ours = |old: ObjectId| {
                old == tip
                    || base.branches.get(name) == Some(&(old.to_string(), source.clone()))
                    || commits.iter().any(|it| it.parents.contains(&old))
            };
            refs.follow(name).is_none()
                && refs.resolve(name).is_none_or(is_ours)
                && !owners.is_checked_out(name)
        };
        let wanted = match refs.0.contains_key("refs/heads/agentvm") {
            true => format!("{}{}", Refs::BRANCHES, wanted.replacen('/', "-", 1)),
            false => format!("{}{wanted}", Refs::BRANCHES),
        };
        let numbered = (2..=MAX_BRANCHES).map(|number| format!("{wanted}-{number}"));
        let name = [wanted.clone()]
            .into_iter()
            .chain(numbered)
            .find(is_free)
            .context("no branch name is free")?;
        let (old, ids) = (refs.resolve(&name), commits.iter().map(|it| it.id.to_string()));
        record.save_branch(self, path, &name, (old, tip), ids.clone().collect())?;
        owners.set_branch(&name, old, Some(tip))?;
        let base = self.base.repositories.entry(path.clone()).or_default();
        base.branches.insert(name.clone(), (tip.to_string(), source.clone()));
        ids.for_each(|id| _ = base.unreferenced.remove(&id));
        self.save_base()?;
        let name = name.trim_start_matches(Refs::BRANCHES).to_owned();
        let flagged = paths.iter().filter_map(|it| Some((it.path.clone(), it.risk?))).collect();
        Ok(Branch { repository: path.clone(), name, commits: commits.len(), flagged })
    }
}

//! Lists the paths in the owner's tree, the folder on the host, that the guest's copy is to have.

use std::collections::BTreeMap;

use anyhow::Result;

use super::base::below;
use super::blob::Blob;
use super::ignore::{GITIGNORE, Rules};
use super::listing::{self, Listed};
use super::{Review, Side};
use crate::fs::{FileState, TreePath};
use crate::git::{DOT_GIT, Repository, is_dot_git};

/// One path in a [`Scan`], with its state and whether git tracks or ignores it.
pub struct Scanned {
    pub path: TreePath,
    pub state: FileState,
    pub is_ignored: bool,
    pub is_tracked: bool,
}

/// The paths and repositories in the owner's tree that the guest is to be given.
#[derive(Default)]
pub struct Scan {
    /// A directory comes before its entries, which are together.
    pub entries: Vec<Scanned>,
    pub repositories: Vec<(TreePath, Repository)>,
}

impl Review {
    /// Leaves out hidden files and, where placeholders stand for them, ignored folders' entries.
    pub(super) fn scan_owner(&self) -> Result<Scan> {
        let root = self.tree(Side::Owner)?;
        let (mut scan, mut rules, mut tracked) =
            (Scan::default(), Rules::default(), BTreeMap::new());
        listing::walk(root, |listing, is_in_ignored: bool, waiting| {
            let directory = &listing.directory;
            let work_tree = || self.description.source.join(directory.as_path());
            if listing.has(DOT_GIT)
                && let Some(repository) = Repository::open(&work_tree())?
            {
                rules.add_repository(directory, &repository.exclude());
                let paths = repository.tracked()?.into_iter();
                tracked.extend(
                    paths.filter_map(|(path, _)| Some((directory.join(path.as_bytes()).ok()?, ()))),
                );
                scan.repositories.push((directory.clone(), repository));
            }
            if listing.has(GITIGNORE)
                && let Some(file) = Blob::read(root, &directory.join(GITIGNORE)?)?
            {
                rules.add_gitignore(directory, file.bytes().unwrap_or_default());
            }
            for Listed { path, state, .. } in listing.entries {
                let is_git = path.names().next_back().is_some_and(is_dot_git);
                if is_git || self.is_hidden(&path) || self.is_excluded(&path) {
                    continue;
                }
                let is_directory = state.is_directory();
                let is_tracked = tracked.contains_key(&path)
                    || is_directory && below(&tracked, &path).next().is_some();
                let is_matched = || is_in_ignored || rules.matches(&path, is_directory);
                let is_ignored = !is_tracked && is_matched();
                if is_directory && !(is_ignored && self.description.is_lazy) {
                    waiting.push((path.clone(), !tracked.contains_key(&path) && is_matched()));
                }
                scan.entries.push(Scanned { path, state, is_ignored, is_tracked });
            }
            Ok(())
        })?;
        // A repository's own folder need not be named .git.
        let inside = scan
            .repositories
            .iter()
            .filter_map(|(_, it)| it.common_dir().strip_prefix(&self.description.source).ok());
        let git_dirs: Vec<_> =
            inside.filter(|it| !it.ends_with(".git")).flat_map(TreePath::from_path).collect();
        scan.entries.retain(|entry| !git_dirs.iter().any(|it| entry.path.starts_with(it)));
        Ok(scan)
    }
}

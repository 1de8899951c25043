//! Compares the guest's tree with the base.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;

use anyhow::{Context, Result};

use super::base::{self, Entry};
use super::blob::{Blob, Content};
use super::ignore::{GITIGNORE, Rules};
use super::listing::{self, Listed};
use super::{Review, risk};
use crate::fs::copy::is_placeholder;
use crate::fs::{FileState, TreePath};
use crate::git::is_dot_git;

/// A file that was written this shortly before it was read could be written again unnoticed.
const CLOCK_SLACK: i64 = 2_000_000_000;
/// Fewer files than this are read again sooner than the base is saved.
const WORTH_SAVING: usize = 200;

/// How one path in the guest's tree differs from the base.
#[derive(Clone, Debug)]
pub struct Change {
    pub(super) base: Option<Entry>,
    pub(super) guest: Option<FileState>,
    /// By the base's rules.
    pub is_ignored: bool,
    /// How it could make something run on the host.
    pub risk: Option<&'static str>,
}

impl Change {
    /// Whether a directory comes or goes, and no file.
    pub fn is_directory(&self) -> bool {
        [self.base.map(|it| it.state), self.guest]
            .into_iter()
            .flatten()
            .all(FileState::is_directory)
    }
}

/// All the differences that were found between the guest's tree and the base.
#[derive(Debug, Default)]
pub struct Changes {
    pub files: BTreeMap<TreePath, Change>,
    /// Each `.git` that the guest has made. None is ever copied.
    pub repositories: Vec<TreePath>,
    /// The directories that could not be read whole.
    pub unreadable: Vec<TreePath>,
}

impl Review {
    pub fn changes(&mut self) -> Result<Changes> {
        let mut changes = self.compare()?;
        for (path, change) in changes.files.iter_mut().filter(|(_, it)| !it.is_directory()) {
            change.risk = risk::assess(path, change.guest, self.guest.as_fd());
        }
        Ok(changes)
    }

    /// Finds the changes, but not their risks. Reads only the files that the guest has touched,
    /// and of a large one no more than it must.
    fn compare(&mut self) -> Result<Changes> {
        let (rules, began) = (self.ignore_rules()?, base::now());
        let mut unseen: HashMap<_, _> = self.base.entries().iter().collect();
        let (mut changes, mut placeholders, mut confirmed) =
            (Changes::default(), Vec::new(), Vec::new());
        let walked = listing::walk(&self.guest, |listing, is_in_ignored: bool, waiting| {
            changes.unreadable.extend(listing.is_incomplete.then(|| listing.directory.clone()));
            if listing.is_placeholder || listing.is_incomplete && listing.entries.is_empty() {
                placeholders.push(listing.directory);
                return Ok(());
            }
            for listed in listing.entries {
                let (path, is_directory) = (&listed.path, listed.state.is_directory());
                let base = unseen.remove(path).copied();
                if path.names().next_back().is_some_and(is_dot_git) {
                    let is_known =
                        base.is_some() || self.base.repositories.contains_key(&listing.directory);
                    changes.repositories.extend(
                        (!is_known && !is_in_ignored && is_directory).then(|| path.clone()),
                    );
                    if !is_in_ignored {
                        continue;
                    }
                }
                if self.is_excluded(path) {
                    continue;
                }
                let is_matched = || is_in_ignored || rules.matches(path, is_directory);
                let is_ignored = base.map_or_else(is_matched, |it| it.is_ignored);
                if is_directory {
                    let is_repository = self.base.repositories.contains_key(path);
                    waiting.push((path.clone(), is_ignored || !is_repository && is_matched()));
                }
                if !self.is_unchanged(&listed, base, is_ignored)? {
                    let change = Change { base, guest: Some(listed.state), is_ignored, risk: None };
                    changes.files.insert(listed.path, change);
                } else if let Some(base) =
                    base.filter(|it| it.offset.is_some() && it.changed != listed.changed)
                    && listed.changed < began - CLOCK_SLACK
                {
                    confirmed.push((listed.path, Entry { changed: listed.changed, ..base }));
                }
            }
            Ok(())
        });
        walked.with_context(|| format!("compare {}", self.description.destination.display()))?;

        placeholders.sort();
        for (path, &base) in unseen {
            let is_unfilled = path.ancestors().any(|it| placeholders.binary_search(&it).is_ok());
            if !is_unfilled && !self.is_excluded(path) {
                let Entry { is_ignored, .. } = base;
                let change = Change { base: Some(base), guest: None, is_ignored, risk: None };
                changes.files.insert(path.clone(), change);
            }
        }
        if confirmed.len() >= WORTH_SAVING {
            self.base.extend(confirmed);
            // On a full disk they are read again next time.
            let _ = self.save_base();
        }
        Ok(changes)
    }

    fn is_unchanged(&self, listed: &Listed, base: Option<Entry>, is_ignored: bool) -> Result<bool> {
        let Listed { path, state, changed } = listed;
        let Some(base) = base else {
            let leads_to_mount = || self.description.excluded.iter().any(|it| it.starts_with(path));
            // The file server may have copied it since its journal was read.
            let is_copy = || {
                let original = self.owner.as_ref().and_then(|owner| path.find(owner).ok()?);
                original.and_then(|it| FileState::of(&it.status)) == Some(*state)
            };
            return Ok(state.is_directory() && leads_to_mount() || is_ignored && is_copy());
        };
        if state.is_directory() || base.state.is_directory() {
            return Ok(state.kind() == base.state.kind());
        }
        let is_alike = (state.mode, state.size) == (base.state.mode, base.state.size);
        if is_alike && *changed == base.changed {
            return Ok(true);
        }
        if base.offset.is_none() {
            if *state == base.state && (is_ignored || base.changed == 0) {
                return Ok(true);
            }
            let file = path.find(&self.guest)?.and_then(|found| found.open().ok());
            if file.is_some_and(is_placeholder) {
                return Ok(true);
            }
        }
        Ok(is_alike
            && Blob::is_same(
                Some(&self.base_blob(path, base)?),
                Blob::read(&self.guest, path)?.as_ref(),
            )?)
    }

    /// Bytes that the base does not keep are the owner's, if that file is still the same.
    pub(super) fn base_blob(&self, path: &TreePath, entry: Entry) -> Result<Blob> {
        let kept = self.contents.blob(entry)?;
        let owner = self.owner.as_ref().filter(|_| matches!(kept.content, Content::Unknown));
        let owners = owner.map(|owner| Blob::read(owner, path)).transpose()?.flatten();
        Ok(owners.filter(|it| it.state == entry.state).unwrap_or(kept))
    }

    pub(super) fn ignore_rules(&self) -> Result<Rules> {
        let mut rules = Rules::default();
        for (path, repository) in &self.base.repositories {
            rules.add_repository(path, &repository.exclude);
        }
        for (path, entry) in
            self.base.entries().iter().filter(|(it, _)| it.as_bytes().ends_with(GITIGNORE))
        {
            if let Some(((directory, GITIGNORE), offset)) = path.split().zip(entry.offset) {
                rules.add_gitignore(&directory, &self.contents.read(offset, entry.state.size)?);
            }
        }
        Ok(rules)
    }

    /// Whether the guest has nothing that the owner lacks. In doubt, it has.
    pub fn is_settled(&mut self) -> Result<bool> {
        let changes = self.compare()?;
        for (path, change) in &changes.files {
            let Some(&committed) = self.base.on_branch.get(path) else { return Ok(false) };
            if committed != change.digest(Blob::read(&self.guest, path)?.as_ref()) {
                return Ok(false);
            }
        }
        Ok(!self.has_history_to_lose(&changes))
    }
}

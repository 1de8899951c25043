//! Counts the paths that a part of the undo log has changed, without looking at the files.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Scope;
use super::log::{self, FileKey, Log, PathEntry, Payload, Record};
use crate::fs::path::TreePath;

const MAX_NAMED: usize = 20;
const MAX_NAME_LEN: usize = 256;
/// What the tables may take of memory. Later paths are not counted.
const MAX_REMEMBERED_LEN: usize = 64 << 20;
/// Roughly what a table needs for an entry, besides its path.
const ENTRY_LEN: usize = 128;

/// What has become of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Modified,
    Removed,
}

/// A path from the container's root, as text for people, and what has become of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangedPath {
    pub path: String,
    pub change: ChangeKind,
}

/// The net changes in a part of the undo log. All that is in a `.git` counts as that one path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub added: usize,
    pub modified: usize,
    pub removed: usize,
    /// The first few, in order. A folder that was added or removed stands for all that is in it.
    pub paths: Vec<ChangedPath>,
    /// Whether the guest touched too many paths for all of them to be counted.
    pub partial: bool,
}

impl Summary {
    pub fn of(Log { segments, torn, .. }: Log<'_>, scope: &Scope) -> Result<Self> {
        let mut tally = Tally::default();
        for (index, segment) in segments.iter().enumerate() {
            log::read(segment, index < torn, |record, payload| tally.add(record, &payload, scope))
                .context("cannot use the undo log")?;
        }
        Ok(tally.summarize())
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && !self.partial
    }
}

/// Whether the path is git's index or among its objects. Even `git status` writes the first, and a
/// rewind leaves the others, so neither is a change that anyone would ask to undo by itself.
pub fn is_git_bookkeeping(path: &TreePath) -> bool {
    let inside: Vec<_> = path.names().skip_while(|name| *name != b".git").skip(1).collect();
    let is_ref = matches!(inside[..], [b"refs" | b"logs", ..]);
    !is_ref && (matches!(inside[..], [.., b"index"]) || inside.contains(&&b"objects"[..]))
}

/// What the records so far say of each path and file.
#[derive(Default)]
struct Tally {
    /// What each path first held, and what it was last left with.
    paths: BTreeMap<TreePath, [PathEntry; 2]>,
    /// The files whose bytes or attributes have changed.
    altered: HashSet<FileKey>,
    remembered_len: usize,
}

impl Tally {
    fn add(&mut self, record: Record, payload: &Payload, scope: &Scope) {
        let has_room = self.remembered_len < MAX_REMEMBERED_LEN;
        match (record, payload) {
            (Record::Found(path, entry, _), _)
                if has_room && scope.includes(&path) && !is_git_bookkeeping(&path) =>
            {
                let len = ENTRY_LEN + path.as_bytes().len();
                self.paths.entry(path).or_insert_with(|| {
                    self.remembered_len += len;
                    [entry; 2]
                });
            }
            (Record::Left(path, entry), _) => {
                self.paths.entry(path).and_modify(|[_, last]| *last = entry);
            }
            (Record::File { key, stamp, .. }, Payload::VersionSlot(slot))
                if has_room && slot.stamp != stamp =>
            {
                self.remembered_len += ENTRY_LEN * usize::from(self.altered.insert(key));
            }
            _ => {}
        }
    }

    fn change(&self, ends: [PathEntry; 2]) -> Option<ChangeKind> {
        match ends {
            [PathEntry::Nothing, PathEntry::Nothing] => None,
            [PathEntry::Nothing, _] => Some(ChangeKind::Added),
            [_, PathEntry::Nothing] => Some(ChangeKind::Removed),
            [PathEntry::File(key), _] if self.altered.contains(&key) => Some(ChangeKind::Modified),
            [first, last] => (first != last).then_some(ChangeKind::Modified),
        }
    }

    fn summarize(&self) -> Summary {
        let mut changes = BTreeMap::new();
        for (path, &ends) in &self.paths {
            let Some(change) = self.change(ends) else { continue };
            match path.ancestors().filter(|it| it.names().next_back() == Some(b".git")).last() {
                Some(repository) => changes.entry(repository).or_insert(ChangeKind::Modified),
                None => changes.entry(path.clone()).or_insert(change),
            };
        }
        let is_implied = |path: &TreePath, change: ChangeKind| {
            change != ChangeKind::Modified
                && path.split().is_some_and(|(parent, _)| changes.get(&parent) == Some(&change))
        };
        let name = |(path, &change): (&TreePath, _)| {
            let mut path = format!("/{path}");
            path.truncate(path.floor_char_boundary(MAX_NAME_LEN));
            ChangedPath { path, change }
        };
        let outermost = changes.iter().filter(|&(path, &change)| !is_implied(path, change));
        let count = |kind| changes.values().filter(|&&change| change == kind).count();
        Summary {
            added: count(ChangeKind::Added),
            modified: count(ChangeKind::Modified),
            removed: count(ChangeKind::Removed),
            paths: outermost.take(MAX_NAMED).map(name).collect(),
            partial: self.remembered_len >= MAX_REMEMBERED_LEN,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_index_and_objects_of_a_repository_are_bookkeeping() {
        let is = |path: &str| is_git_bookkeeping(&path.as_bytes().to_vec().try_into().unwrap());
        for path in ["w/.git/index", "w/.git/objects/ab/cd", "w/.git/modules/lib/index"] {
            assert!(is(path), "{path}");
        }
        for path in ["w/index", "w/objects/a", "w/.git", "w/.git/HEAD", "w/.git/refs/heads/index"] {
            assert!(!is(path), "{path}");
        }
    }
}

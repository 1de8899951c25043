//! Compares two trees, wherever their objects are.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gix_hash::ObjectId;
use gix_object::Tree;

use crate::fs::TreePath;

/// A few trees that name each other can stand for any number of paths.
const MAX_PATHS: usize = 1_000_000;
const MAX_PATH_BYTES: usize = 128 << 20;

/// Each changed file or link, with the object that the new tree has for it.
pub type ChangedFiles = BTreeMap<TreePath, Option<ObjectId>>;

/// Finds the files that differ between two git trees. It counts the paths of all its comparisons
/// against one limit.
pub struct Comparer {
    paths_left: usize,
    bytes_left: usize,
}

impl Default for Comparer {
    fn default() -> Self {
        Self { paths_left: MAX_PATHS, bytes_left: MAX_PATH_BYTES }
    }
}

impl Comparer {
    pub fn compare(
        &mut self,
        trees: [ObjectId; 2],
        mut read: impl FnMut(ObjectId) -> Result<Tree>,
    ) -> Result<ChangedFiles> {
        let (mut waiting, mut changed) = (vec![(TreePath::default(), trees)], BTreeMap::new());
        while let Some((directory, trees)) = waiting.pop() {
            let mut pairs = BTreeMap::<_, [Option<_>; 2]>::new();
            for (side, tree) in trees.into_iter().enumerate() {
                for entry in read(tree)?.entries {
                    pairs.entry(entry.filename).or_default()[side] = Some((entry.mode, entry.oid));
                }
            }
            for (name, pair) in pairs.into_iter().filter(|(_, [old, new])| old != new) {
                let too_many = || format!("the guest's commits change over {MAX_PATHS} paths");
                self.paths_left = self.paths_left.checked_sub(1).with_context(too_many)?;
                let path = directory.join(&name)?;
                let bytes_left = self.bytes_left.checked_sub(path.as_bytes().len());
                self.bytes_left =
                    bytes_left.context("the guest's commits change too many long paths")?;
                let subtrees = pair.map(|it| it.filter(|it| it.0.is_tree()).map(|it| it.1));
                if let Some(either) = subtrees[0].or(subtrees[1]) {
                    let empty = either.kind().empty_tree();
                    waiting.push((path.clone(), subtrees.map(|it| it.unwrap_or(empty))));
                }
                let [old, new] = pair.map(|it| it.filter(|it| it.0.is_blob_or_symlink()));
                if old.or(new).is_some() {
                    changed.insert(path, new.map(|it| it.1));
                }
            }
        }
        Ok(changed)
    }
}

#[cfg(test)]
mod tests {
    use gix_object::tree::{Entry, EntryKind};

    use super::*;

    #[test]
    fn a_few_trees_that_stand_for_many_long_paths_are_refused() {
        let (empty, level) = (gix_hash::Kind::Sha1.empty_tree(), |it| ObjectId::from([it; 20]));
        // Fourteen folders, one in the other, and then 700 with 700 files each.
        let read = |id: ObjectId| {
            let depth = id.as_bytes()[0];
            let count = if id == empty {
                0
            } else if depth < 14 {
                1
            } else {
                700
            };
            let kind = if depth < 15 { EntryKind::Tree } else { EntryKind::Blob };
            let entry = |index| Entry {
                mode: kind.into(),
                filename: format!("{index:0200}").into(),
                oid: level(depth + 1),
            };
            Ok(Tree { entries: (0..count).map(entry).collect() })
        };
        let error = Comparer::default().compare([empty, level(0)], read).unwrap_err();
        assert!(error.to_string().contains("too many long paths"), "{error}");
    }
}

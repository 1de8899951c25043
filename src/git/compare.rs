//! Compares two trees, wherever their objects are.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use gix_hash::ObjectId;
use gix_object::Tree;

use crate::fs::TreePath;

/// A few trees that name each other can stand for any number of paths.
const MAX_PATHS: usize = 1_000_000;

/// Each changed file or link, with the object that the new tree has for it.
pub type ChangedFiles = BTreeMap<TreePath, Option<ObjectId>>;

/// Finds the files that differ between two git trees. It counts the paths of all its comparisons
/// against one limit.
pub struct Comparer {
    paths_left: usize,
}

impl Default for Comparer {
    fn default() -> Self {
        Self { paths_left: MAX_PATHS }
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

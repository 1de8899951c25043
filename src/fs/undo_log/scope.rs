//! Decides which mounts of the view a rewind or a comparison covers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::history::History;
use crate::fs::path::TreePath;

/// Whether a rewind or a comparison covers one mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    Included,
    Excluded,
    /// It would be included, but its source cannot be found.
    Missing,
}

/// The mounts that a rewind or a comparison covers, by their paths in the view. A path belongs to
/// the innermost, and is excluded if to none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope(pub BTreeMap<TreePath, Reach>);

impl Scope {
    pub fn whole_view() -> Self {
        Self([(TreePath::default(), Reach::Included)].into())
    }

    fn mount_of(&self, path: &TreePath) -> Option<(&TreePath, Reach)> {
        let mut mounts = self.0.range::<TreePath, _>(..=path).rev();
        mounts.find(|(mount, _)| path.below(mount).is_some()).map(|(mount, &reach)| (mount, reach))
    }

    pub(in crate::fs) fn includes(&self, path: &TreePath) -> bool {
        matches!(self.mount_of(path), Some((_, Reach::Included)))
    }

    /// The missing mounts to which any of these paths belong.
    pub(super) fn missing<'a>(&self, paths: impl Iterator<Item = &'a TreePath>) -> Vec<TreePath> {
        let mounts = paths.filter_map(|path| self.mount_of(path));
        let missing: BTreeSet<_> =
            mounts.filter(|it| it.1 == Reach::Missing).map(|it| it.0).collect();
        missing.into_iter().cloned().collect()
    }

    /// Forgets the paths that are not included.
    pub(super) fn narrow(&self, history: &mut History) {
        history.paths.retain(|path, _| self.includes(path));
        history.modified.retain(|path, _| self.includes(path));
    }
}

//! What `diff` has shown, so that `accept` applies nothing else.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::base;
use super::blob::{Blob, Digest};
use super::{Change, Review};
use crate::fs::TreePath;
use crate::git::ObjectId;
use crate::stored;

const SHOWN: &str = "shown";
const VERSION: u32 = 1;

/// Records the changes and commits that `diff` has shown, for `accept` to check against.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Shown {
    /// When the last `diff` began, unless an `accept` has applied all of it since.
    since: Option<i64>,
    digests: BTreeMap<TreePath, Digest>,
    commits: BTreeSet<String>,
}

impl Change {
    pub(super) fn digest(&self, guest: Option<&Blob>) -> Digest {
        Blob::digest(self.base.map(|it| it.state), guest)
    }
}

impl Shown {
    pub fn add(&mut self, path: &TreePath, change: &Change, guest: Option<&Blob>) {
        self.digests.insert(path.clone(), change.digest(guest));
    }

    pub fn add_commit(&mut self, id: ObjectId) {
        self.commits.insert(id.to_string());
    }

    /// Whether the owner goes by a `diff`. A script that runs none takes what there is.
    pub fn is_relied_on(&self) -> bool {
        self.since.is_some()
    }

    /// `None` if no `diff` has shown the path.
    pub(super) fn matches(
        &self,
        path: &TreePath,
        change: &Change,
        guest: Option<&Blob>,
    ) -> Option<bool> {
        self.digests.get(path).map(|shown| *shown == change.digest(guest))
    }

    /// Ignored files are only counted, so it is enough that they have stayed as they were.
    pub(super) fn has_counted(&self, guest: Option<&Blob>) -> bool {
        self.since
            .zip(guest)
            .is_none_or(|(since, blob)| blob.changed <= since - TICK || blob.state.is_directory())
    }

    pub(super) fn allows_commit(&self, id: ObjectId) -> bool {
        !self.is_relied_on() || self.commits.contains(&id.to_string())
    }
}

/// Files take their times from a clock that may be this far behind, in nanoseconds.
const TICK: i64 = 10_000_000;

impl Review {
    /// Whether the owner goes by a `diff` of the review in `folder`.
    pub fn is_relied_on(folder: &std::path::Path) -> bool {
        let stored = stored::read_compact::<Shown>(&folder.join(SHOWN), VERSION);
        stored.map_or(true, |shown| shown.is_some_and(|it| it.is_relied_on()))
    }

    /// A record that cannot be read has shown nothing.
    pub fn shown(&self) -> Shown {
        let stored = stored::read_compact(&self.folder.join(SHOWN), VERSION);
        stored.map_or(Shown { since: Some(0), ..Shown::default() }, Option::unwrap_or_default)
    }

    /// A `diff` begins. If it gets no further, it has shown nothing new.
    pub fn begin_showing(&self) -> Result<()> {
        self.save_shown(&Shown { since: Some(base::now()), ..self.shown() })
    }

    pub fn finish_showing(&self, added: Shown) -> Result<()> {
        let mut shown = self.shown();
        shown.digests.extend(added.digests);
        shown.commits.extend(added.commits);
        self.save_shown(&shown)
    }

    /// After an `accept`. If that has left nothing but flagged and ignored paths, the next one
    /// needs no `diff`, though those paths must still be as they were shown.
    pub fn settle_shown(&self, accepted: &BTreeSet<TreePath>, is_complete: bool) -> Result<()> {
        let mut shown = self.shown();
        accepted.iter().for_each(|path| _ = shown.digests.remove(path));
        if is_complete {
            shown.since = None;
            shown.commits.clear();
        }
        self.save_shown(&shown)
    }

    /// What the last `diff` showed of these paths.
    pub(super) fn shown_of<'a>(
        &self,
        paths: impl Iterator<Item = &'a TreePath>,
    ) -> BTreeMap<TreePath, Digest> {
        let shown = self.shown();
        paths.filter_map(|path| Some((path.clone(), *shown.digests.get(path)?))).collect()
    }

    /// Has changes whose `accept` was undone count as shown again.
    pub(super) fn restore_shown(&self, digests: BTreeMap<TreePath, Digest>) -> Result<()> {
        self.finish_showing(Shown { digests, ..Shown::default() })
    }

    fn save_shown(&self, shown: &Shown) -> Result<()> {
        stored::write_compact(&self.folder.join(SHOWN), VERSION, shown)
    }
}

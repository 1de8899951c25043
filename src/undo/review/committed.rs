//! What the guest's commits hold that the patch does not show. They can hold anything, since the
//! guest may have committed a file and then removed it, or committed it on another branch.

use std::collections::BTreeSet;

use anyhow::Result;

use super::blob::Blob;
use super::ignore::Rules;
use super::{Changes, Review, risk};
use crate::fs::TreePath;
use crate::git::{CommittedFiles, ObjectId};

/// A path in some commits that the owner should hear of.
#[derive(Clone, Debug)]
pub struct CommittedPath {
    /// From the top of its repository.
    pub path: TreePath,
    /// How it could make something run on the host, once it is checked out.
    pub risk: Option<&'static str>,
    /// Whether the owner has an ignored file there, which git overwrites without asking.
    pub replaces_ignored: bool,
}

impl Review {
    /// Leaves out the ordinary paths that end up as the patch shows them.
    pub(super) fn notable_paths(
        &self,
        repository: &TreePath,
        CommittedFiles { touched, net }: CommittedFiles,
        changes: &Changes,
    ) -> Result<Vec<CommittedPath>> {
        let (rules, mut notable) = (self.ignore_rules()?, Vec::new());
        let globally_ignored = self.globally_ignored(repository, &touched)?;
        for path in touched {
            let whole = repository.join(path.as_bytes())?;
            let risk = risk::by_name(&whole);
            let replaces_ignored =
                globally_ignored.contains(&path) || self.replaces_ignored(&whole, &rules)?;
            let is_in_patch = match net.get(&path).zip(changes.files.get(&whole)) {
                Some((id, change)) if !change.is_ignored => self.guest_has(&whole, *id)?,
                _ => false,
            };
            if !is_in_patch || risk.is_some() || replaces_ignored {
                notable.push(CommittedPath { path, risk, replaces_ignored });
            }
        }
        Ok(notable)
    }

    /// Those of `paths` at which the owner has an untracked file that their global rules ignore.
    fn globally_ignored(
        &self,
        repository: &TreePath,
        paths: &BTreeSet<TreePath>,
    ) -> Result<BTreeSet<TreePath>> {
        let (owners, mut rules) = (self.open_repository(repository)?, Rules::default());
        rules.add_repository(&TreePath::default(), &owners.global_ignore());
        let top = self.description.source.join(repository.as_path());
        let is_ignored = |path: &&TreePath| {
            let mut folders = path.ancestors().filter(|it| !it.as_bytes().is_empty());
            (rules.matches(path, false) || folders.any(|it| rules.matches(&it, true)))
                && top.join(path.as_path()).symlink_metadata().is_ok()
        };
        let mut ignored: BTreeSet<_> = paths.iter().filter(is_ignored).cloned().collect();
        if !ignored.is_empty() {
            owners.tracked()?.iter().for_each(|(path, _)| _ = ignored.remove(path));
        }
        Ok(ignored)
    }

    /// Whether checking out a file at `path` would cost the owner something that git does not keep.
    fn replaces_ignored(&self, path: &TreePath, rules: &Rules) -> Result<bool> {
        let Some(owner) = &self.owner else { return Ok(false) };
        let known = self.base.get(path).filter(|it| !it.state.is_directory());
        if known.is_some_and(|it| !it.is_ignored) {
            return Ok(false);
        }
        for place in [path.clone()].into_iter().chain(path.ancestors()) {
            let Some(found) = place.find(owner)? else { continue };
            if found.is_directory() {
                // A file in a folder's place removes all that is in it.
                let inside = super::base::below(self.base.entries(), &place);
                let mut entries = inside.map(|(_, it)| *it).chain(self.base.get(&place));
                return Ok(place == *path && entries.any(|it| it.is_ignored));
            }
            // A hidden file is in no base, and is likely to be ignored.
            return Ok(self.is_hidden(&place)
                || rules.matches(&place, false)
                || place
                    .ancestors()
                    .any(|it| !it.as_bytes().is_empty() && rules.matches(&it, true)));
        }
        Ok(false)
    }

    /// Whether the guest's tree has this object at `path`, or nothing if there is none.
    fn guest_has(&self, path: &TreePath, id: Option<ObjectId>) -> Result<bool> {
        let blob = Blob::read(&self.guest, path)?.filter(|it| !it.state.is_directory());
        Ok(match (blob.as_ref().map(Blob::bytes), id) {
            (Some(Some(bytes)), Some(id)) => {
                gix_object::compute_hash(id.kind(), gix_object::Kind::Blob, bytes)? == id
            }
            (bytes, id) => bytes.is_none() && id.is_none(),
        })
    }
}

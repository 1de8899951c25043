//! Pairs the two sides of each changed file, for showing.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::blob::Blob;
use super::patch::FileDiff;
use super::{Change, Changes, Review, Shown};
use crate::fs::TreePath;

impl Review {
    /// Hands over one file at a time, by its path from the container's root, until `visit` returns
    /// false. `shown` learns of the very bytes that were handed over.
    pub fn for_each_diff(
        &self,
        changes: &Changes,
        is_chosen: impl Fn(&TreePath, &Change) -> bool,
        shown: &mut Shown,
        mut visit: impl FnMut(FileDiff) -> Result<bool>,
    ) -> Result<bool> {
        let chosen: Vec<_> =
            changes.files.iter().filter(|(path, change)| is_chosen(path, change)).collect();
        let origins = self.find_renames(&chosen)?;
        let moved: HashSet<_> = origins.values().map(|(path, _)| *path).collect();
        for &(path, change) in chosen.iter().filter(|(path, _)| !moved.contains(path)) {
            let [mut old, new] = self.sides(path, change)?;
            let is_file =
                |blob: &Option<Blob>| blob.as_ref().is_some_and(|it| !it.state.is_directory());
            // The guest has put a file in a directory's place since the tree was compared.
            if change.is_directory() && is_file(&new) {
                continue;
            }
            let mut is_conflict = self.is_conflict(path, change, new.as_ref())?;
            shown.add(path, change, new.as_ref());
            let (mut old_path, mut risk) = (path, change.risk);
            if let Some(&(origin, removal)) = origins.get(path) {
                old = removal.base.map(|entry| self.contents.blob(entry)).transpose()?;
                is_conflict |= self.is_conflict(origin, removal, None)?;
                shown.add(origin, removal, None);
                (old_path, risk) = (origin, risk.or(removal.risk));
            }
            let shown_path = if is_file(&new) { path } else { old_path };
            if let Some(file) = FileDiff::new(self.in_view(shown_path), [old, new])
                && !visit(FileDiff { old_path: self.in_view(old_path), risk, is_conflict, ..file })?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// For each new file that has the bytes of one that has gone, that one.
    fn find_renames<'a>(
        &self,
        chosen: &[(&'a TreePath, &'a Change)],
    ) -> Result<HashMap<&'a TreePath, (&'a TreePath, &'a Change)>> {
        let added = chosen
            .iter()
            .filter(|(_, it)| it.base.is_none())
            .filter_map(|(path, it)| Some((*path, it.guest?.size)));
        let sizes: HashSet<_> =
            added.clone().map(|(_, size)| size).filter(|&size| size > 0).collect();
        let (mut removed, mut removed_sizes) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        for &(path, change) in chosen.iter().rev().filter(|(_, it)| it.guest.is_none()) {
            if let Some(entry) =
                change.base.filter(|it| it.offset.is_some() && sizes.contains(&it.state.size))
            {
                let digest = Blob::digest(None, Some(&self.contents.blob(entry)?));
                removed.entry(digest).or_default().push((path, change));
                removed_sizes.insert(entry.state.size);
            }
        }
        let mut origins = HashMap::new();
        for (path, _) in added.filter(|(_, size)| removed_sizes.contains(size)) {
            let digest = Blob::digest(None, Blob::read(&self.guest, path)?.as_ref());
            origins
                .extend(removed.get_mut(&digest).and_then(Vec::pop).map(|origin| (path, origin)));
        }
        Ok(origins)
    }
}

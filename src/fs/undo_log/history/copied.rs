//! Recognises the log's files after an engine's store has been moved to another disk.
//!
//! Each is then a new inode. One counts as the same file if it is where we left that, with the same
//! size and time of modification. This holds only across a [`Record::Copied`](super::Record).

use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};

use super::{
    FileId, FileKey, History, PathEntry, ResolvedEntry, SavedRange, TreePath, VersionSlot,
};

/// Files take their times from a clock that may be this far behind, in nanoseconds.
const CLOCK_LAG: i64 = 1_000_000_000;

/// The size and times by which a copied file is matched to its original.
struct CopyAttributes {
    size: u64,
    modified: i64,
    changed: i64,
}

impl History {
    /// Any file that the log knows so far may since have been replaced by a copy.
    pub(super) fn expect_copies(&mut self) {
        let known = |(&key, &stamp)| Some((*self.by_key.get(&key)?, VersionSlot { key, stamp }));
        self.copied = self.stamps.iter().filter_map(known).collect();
    }

    /// Joins a file that the log has just introduced at `path` to its original, if it has one.
    pub(super) fn join_copy(&mut self, path: &TreePath, entry: PathEntry) {
        let PathEntry::File(key) = entry else { return };
        let Some(&copy) = self.by_key.get(&key) else { return };
        let file = &self.files[copy];
        let attributes = CopyAttributes {
            size: file.meta.apparent_size(),
            modified: file.meta.modified,
            changed: file.changed,
        };
        let is_unknown = !file.is_wanted && !self.copied.contains_key(&copy);
        let Some(id) = self.original_at(path, &attributes).filter(|_| is_unknown) else { return };
        self.assign_key(id, key);
        let (pieces, is_shared) =
            (std::mem::take(&mut self.files[copy].pieces), self.files[copy].is_shared);
        let file = &mut self.files[id];
        file.is_shared |= is_shared;
        for piece in pieces {
            for range in file.covered.gaps(piece.range.start..piece.range.end.min(file.meta.size)) {
                file.covered.insert(range.clone());
                file.pieces.push(SavedRange { range, ..piece.clone() });
            }
        }
    }

    /// Finds the copies that the guest has not touched since they were made.
    pub fn find_copies(&mut self, root: BorrowedFd<'_>) -> Result<()> {
        if self.copied.is_empty() {
            return Ok(());
        }
        for path in self.paths.keys().cloned().collect::<Vec<_>>() {
            let found = path.find(root).with_context(|| format!("examine /{path}"))?;
            let Some(found) = found.filter(|it| !it.is_directory() && self.identify(it).is_none())
            else {
                continue;
            };
            let status = &found.status;
            let attributes = CopyAttributes {
                size: status.size(),
                modified: status.modified(),
                changed: status.changed(),
            };
            if let Some(id) = self.original_at(&path, &attributes) {
                self.assign_key(id, FileKey::of(&found.handle, status));
            }
        }
        Ok(())
    }

    /// The file that we left at `path`, if it may have been copied and was like this.
    fn original_at(&self, path: &TreePath, copy: &CopyAttributes) -> Option<FileId> {
        let Some(ResolvedEntry::Known(id)) = self.paths.get(path)?.left else { return None };
        let slot = self.copied.get(&id).filter(|it| self.stamps.get(&it.key) == Some(&it.stamp))?;
        // The stamp also holds the time of our last change, which a copy does not keep. With another
        // size or time of modification, what comes out is far from any time at which we made one.
        let changed = slot.time_of_change(copy.size, copy.modified);
        let possible = self.since.saturating_sub(CLOCK_LAG)..=copy.changed;
        (possible.contains(&changed) || changed == self.files[id].changed).then_some(id)
    }

    fn assign_key(&mut self, id: FileId, key: FileKey) {
        if let Some(original) = self.copied.remove(&id) {
            self.stamps.remove(&original.key);
        }
        self.by_key.insert(key, id);
    }
}

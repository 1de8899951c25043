//! Removes snapshots, and the files that only they needed.

use std::fs;

use anyhow::Result;

use super::{CATALOGUE, Catalogue, Snapshot, SnapshotStore, log};
use crate::fs::undo_log::ABANDONED_LEN;

impl SnapshotStore {
    /// Needs no free space on the disk.
    pub fn remove(&mut self, labels: &[String]) -> Result<()> {
        let numbers = labels.iter().map(|label| Ok(self.find(label)?.number));
        let numbers = numbers.collect::<Result<Vec<_>>>()?;
        self.forget(&numbers);
        // With none left, the catalogue goes too.
        if !self.snapshots().is_empty() && self.save().is_err() {
            numbers.iter().try_for_each(|&number| self.mark_as_gone(number))?;
        }
        self.sweep()
    }

    /// Stores the list as it is in memory, and frees what is no longer on it.
    pub fn commit(&mut self) -> Result<()> {
        // With none left, the catalogue goes too, which works on a full disk.
        if !self.snapshots().is_empty() {
            self.save()?;
        }
        self.sweep()
    }

    /// Renaming the index takes neither a block nor an inode.
    fn mark_as_gone(&self, number: u32) -> Result<()> {
        let gone = self.path(number, "gone");
        let _ = fs::rename(self.path(number, "index"), &gone);
        self.create(&gone).map(drop)
    }

    /// Drops from the catalogue, in memory, the snapshots that are marked as gone.
    pub(super) fn forget_gone(&mut self) {
        let gone = self.files().filter(|(.., kind)| kind == "gone").map(|(_, number, _)| number);
        self.forget(&gone.collect::<Vec<_>>());
    }

    fn forget(&mut self, numbers: &[u32]) {
        self.forget_where(|snapshot| numbers.contains(&snapshot.number));
    }

    /// Drops snapshots from the catalogue, in memory.
    pub(super) fn forget_where(&mut self, is_dropped: impl Fn(&Snapshot) -> bool) {
        while let Some(index) = self.snapshots().iter().position(&is_dropped) {
            let Catalogue { snapshots, pending, unfinished, .. } = &mut self.catalogue;
            let snapshot = snapshots.remove(index);
            pending.take_if(|it| it.label == snapshot.label);
            unfinished.take_if(|it| it.saved == snapshot.label);
            self.unlink_turn(&snapshot);
        }
    }

    /// Frees the disk of memory that could not be stored whole.
    pub fn remove_unlisted_pages(&self) {
        let number = self.last_number("pages");
        if !self.catalogue.pages.contains_key(&number) {
            let _ = fs::remove_file(self.path(number, "pages"));
        }
    }

    /// Removes the files that no snapshot needs, such as those of a command that was killed.
    pub fn sweep(&mut self) -> Result<()> {
        let Catalogue { snapshots, pages, pending, .. } = &mut self.catalogue;
        let count = snapshots.len();
        snapshots
            .retain(|it| it.log.is_some() || pending.as_ref().is_some_and(|p| p.label == it.label));
        pages.retain(|number, _| snapshots.iter().any(|snapshot| snapshot.uses.contains(number)));
        if self.snapshots().is_empty() {
            let _ = fs::remove_file(self.folder.join(CATALOGUE));
            let _ = fs::remove_dir_all(&self.folder);
            return Ok(());
        }
        // An abandoned segment is the only sign that the turns before it have gone.
        let is_abandoned = |&(_, size): &(u32, u64)| size == ABANDONED_LEN;
        if self.snapshots().len() < count || self.segment_sizes().iter().any(is_abandoned) {
            self.save()?;
        }
        let is_needed = |number: u32, kind: &str| {
            self.snapshots().iter().any(|snapshot| match kind {
                "undo" | log::TORN => snapshot.log.is_some_and(|start| start.segment <= number),
                "pages" => snapshot.uses.contains(&number),
                _ => kind == "gone" || kind.starts_with(log::OPEN) || snapshot.number == number,
            })
        };
        let mut unneeded = self.files().filter(|(_, number, kind)| !is_needed(*number, kind));
        unneeded.try_for_each(|(path, ..)| fs::remove_file(path))?;

        let gone: Vec<_> = self.files().filter(|(.., kind)| kind == "gone").collect();
        if !gone.is_empty() && self.save().and_then(|()| self.sync_folder()).is_ok() {
            gone.into_iter().try_for_each(|(path, ..)| fs::remove_file(path))?;
        }
        Ok(())
    }
}

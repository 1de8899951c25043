//! The snapshots that a rewind takes of the state that it leaves.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{LogStart, PendingStart, Snapshot, SnapshotStore};
use crate::plan::Settings;

const PREFIX: &str = "before-rewind-";
const MAX_AUTOMATIC: usize = 5;

/// A rewind that has saved what it leaves, and has not ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unfinished {
    /// The label of the automatic snapshot.
    pub saved: String,
    /// The label that it goes to, if it leaves the guest running.
    pub files_of: Option<String>,
}

impl Snapshot {
    fn is_from_rewind(&self) -> bool {
        self.is_automatic && self.turn.is_none()
    }
}

impl SnapshotStore {
    pub fn next_automatic_label(&self) -> String {
        let number = |snapshot: &Snapshot| snapshot.label.strip_prefix(PREFIX)?.parse::<u32>().ok();
        let last = self.snapshots().iter().filter_map(number).max().unwrap_or(0);
        let mut labels = (u64::from(last) + 1..).map(|number| format!("{PREFIX}{number}"));
        labels.find(|label| self.find(label).is_err()).unwrap_or_default()
    }

    pub fn unfinished(&self) -> Option<&Unfinished> {
        self.catalogue.unfinished.as_ref()
    }

    /// It is stored with the next change to the catalogue.
    pub fn set_unfinished(&mut self, unfinished: Option<Unfinished>) {
        self.catalogue.unfinished = unfinished;
    }

    /// An automatic snapshot that is yet to be stored. Old ones make way for it when it is, but
    /// never `target`.
    pub fn automatic_snapshot(&mut self, start: LogStart, target: &str) -> Snapshot {
        let label = self.next_automatic_label();
        while self.snapshots().iter().filter(|it| it.is_from_rewind()).count() >= MAX_AUTOMATIC
            && self.drop_oldest_automatic(&[target])
        {}
        Snapshot { log: Some(start), is_automatic: true, ..Snapshot::new(label) }
    }

    /// Stores a snapshot of the files alone, which is no more than a place in the undo log.
    pub fn add_files(&mut self, snapshot: Snapshot, pending: Option<PendingStart>) -> Result<()> {
        self.push_files(snapshot)?;
        self.set_pending(pending)
    }

    pub(super) fn push_files(&mut self, mut snapshot: Snapshot) -> Result<()> {
        snapshot.number = self.next_number()?;
        // Removing it on a full disk takes a file to rename.
        self.create(&self.path(snapshot.number, "index"))?;
        self.push(snapshot);
        Ok(())
    }

    /// Drops automatic snapshots, but not these, until half of the disk limit is free. Each keeps
    /// the log from its time on, and the guest's changes are refused when that has no room.
    pub fn make_room(&mut self, spared: &[&str], settings: &Settings) -> Result<()> {
        while self.room(settings) < self.size_without_turns() && self.drop_oldest_automatic(spared)
        {
            self.save()?;
            self.sweep()?;
        }
        Ok(())
    }

    /// The rewind has ended.
    pub fn finish(&mut self) -> Result<()> {
        let has_news = self.catalogue.unfinished.take().is_some()
            || self.snapshots().iter().any(|it| it.turn.is_some());
        if has_news { self.save() } else { Ok(()) }
    }

    fn drop_oldest_automatic(&mut self, spared: &[&str]) -> bool {
        let in_use = [self.pending().map(|it| &*it.label), self.unfinished().map(|it| &*it.saved)];
        let is_spared = |label: &str| spared.contains(&label) || in_use.contains(&Some(label));
        let oldest =
            self.snapshots().iter().position(|it| it.is_from_rewind() && !is_spared(&it.label));
        oldest.map(|index| self.catalogue.snapshots.remove(index)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::undo::store::MAX_SNAPSHOTS;

    fn add_automatic(store: &mut SnapshotStore, target: &str) {
        let snapshot = store.automatic_snapshot(store.begin_segment().unwrap().1, target);
        store.add_files(snapshot, None).unwrap();
    }

    fn add_own(store: &mut SnapshotStore) -> Result<()> {
        let log = Some(store.begin_segment()?.1);
        store.add_files(Snapshot { log, ..Snapshot::new(store.new_label(None, false)?) }, None)
    }

    #[test]
    fn they_are_few_and_count_neither_for_the_limit_nor_for_the_numbers() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = SnapshotStore::open(folder.path()).unwrap();
        add_automatic(&mut store, "");
        add_automatic(&mut store, "");
        (0..MAX_SNAPSHOTS).for_each(|_| add_own(&mut store).unwrap());
        assert!(add_own(&mut store).unwrap_err().to_string().contains("100 snapshots already"));

        store.set_unfinished(Some(Unfinished { saved: format!("{PREFIX}2"), files_of: None }));
        (0..7).for_each(|_| add_automatic(&mut store, "before-rewind-1"));
        let store = SnapshotStore::open(folder.path()).unwrap();
        let (automatic, own): (Vec<_>, Vec<_>) =
            store.snapshots().iter().partition(|it| it.is_automatic);
        let numbers: Vec<_> = automatic.iter().map(|it| &it.label[PREFIX.len()..]).collect();
        assert_eq!(
            (numbers, &*own[MAX_SNAPSHOTS - 1].label),
            (vec!["1", "2", "7", "8", "9"], "100")
        );
    }
}

//! The snapshots that are taken at an agent's turns, their order, and the space that they hold.
//!
//! Turns form a tree, since the agent goes on after an `undo`. Each snapshot names the turn that it
//! came after, and the catalogue names the one that the present files come after.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::thinning::{self, Held};
use super::{LogStart, Snapshot, SnapshotStore};
use crate::container::ContainerData;
use crate::fs::undo_log::{ABANDONED_LEN, Summary};
use crate::plan::Settings;

/// What makes a snapshot the end of a turn.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub number: u32,
    /// `None` for a starting point.
    pub changes: Option<Summary>,
}

/// What the catalogue holds about turns, besides their snapshots.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Turns {
    next: u32,
    /// The turn that the present files come after.
    pub current: Option<u32>,
    /// The segments that a turn has ended while other snapshots needed them. They count against the
    /// turns' allowance, so that the guest has all the room that it would have without turns.
    pinned: BTreeSet<u32>,
    /// Whether the latest changes got no turn of their own, for lack of room.
    has_skipped: bool,
}

impl Snapshot {
    pub(super) fn turn_number(&self) -> Option<u32> {
        self.turn.as_ref().map(|turn| turn.number)
    }

    fn segment(&self) -> Option<u32> {
        self.log.map(|start| start.segment)
    }
}

impl SnapshotStore {
    /// Whether all of the container's snapshots have [only the project](Snapshot::is_project_only).
    pub fn has_only_turns(data: &ContainerData) -> bool {
        Self::open(data.path()).is_ok_and(|it| it.snapshots().iter().all(|it| it.is_project_only))
    }

    /// The turn that the present files come after, the one before that, and so on.
    pub fn past_turns(&self) -> impl Iterator<Item = &Snapshot> {
        let find = |number: Option<u32>| {
            self.snapshots().iter().find(|it| number.is_some() && it.turn_number() == number)
        };
        let turns = std::iter::successors(find(self.catalogue.turns.current), move |it| {
            find(it.after_turn)
        });
        turns.take(self.snapshots().len())
    }

    pub fn has_skipped_turns(&self) -> bool {
        self.catalogue.turns.has_skipped
    }

    /// Decides whether a turn may end the open segment, and if so charges that to the turns. It
    /// may not if other snapshots pin so much that the allowance would be exceeded for good.
    pub fn admit_turn(&mut self, settings: &Settings) -> Result<bool> {
        let (held, open) = (self.held(), self.segment_sizes().pop());
        let Some((number, size)) = open.filter(|&(number, _)| number >= held.pinned_from) else {
            return Ok(true);
        };
        let fits = held.can_pin(size, self.allowance(settings, &held));
        let turns = &mut self.catalogue.turns;
        if fits {
            turns.pinned.insert(number);
        } else if !std::mem::replace(&mut turns.has_skipped, true) {
            self.save()?;
        }
        Ok(fits)
    }

    /// Lists the end of a turn, or a starting point, and thins the older turns, all in memory.
    pub fn add_turn(
        &mut self,
        start: LogStart,
        changes: Option<Summary>,
        settings: &Settings,
    ) -> Result<()> {
        let label = |number: u32| format!("turn-{number}");
        let number = (self.catalogue.turns.next..u32::MAX)
            .find(|&number| self.find(&label(number)).is_err())
            .context("there have been too many turns")?;
        self.push_files(Snapshot {
            log: Some(start),
            is_automatic: true,
            is_project_only: true,
            turn: Some(Turn { number, changes }),
            ..Snapshot::new(label(number))
        })?;
        let turns = &mut self.catalogue.turns;
        (turns.next, turns.current, turns.has_skipped) = (number + 1, Some(number), false);

        let latest: Vec<_> = self.past_turns().take(2).filter_map(Snapshot::turn_number).collect();
        let is_thinned = |it: u32| !thinning::is_kept(it, number) && !latest.contains(&it);
        self.forget_where(|it| it.turn_number().is_some_and(is_thinned));
        self.forget_past_allowance(settings);
        self.set_unfinished(None);
        Ok(())
    }

    /// Notes that the guest has left the files as the current turn has them until `time`. What the
    /// owner has changed meanwhile then counts as part of that turn, and is no conflict later.
    pub fn prolong_turn(&mut self, time: i64) -> Result<()> {
        let current = self.catalogue.turns.current;
        let snapshots = self.catalogue.snapshots.iter_mut();
        let of_turn = snapshots.filter(|it| current.is_some() && it.turn_number() == current);
        of_turn.filter_map(|it| it.log.as_mut()).for_each(|start| start.time = time);
        self.save()
    }

    /// The project's files are as this snapshot has them again. If they are so exactly, `start` is
    /// where the log goes on. It is stored with the next change to the catalogue.
    pub fn return_to(&mut self, label: &str, start: Option<LogStart>) {
        let catalogue = &mut self.catalogue;
        for snapshot in catalogue.snapshots.iter_mut().filter(|it| it.label == label) {
            catalogue.turns.current = snapshot.turn_number().or(snapshot.after_turn);
            if snapshot.turn.is_some() {
                snapshot.log = start.or(snapshot.log);
            }
        }
    }

    /// Drops the oldest turns, in memory, until the rest fit. Returns whether that, or a segment
    /// that has been abandoned, leaves anything to free.
    pub fn forget_past_allowance(&mut self, settings: &Settings) -> bool {
        let (held, count) = (self.held(), self.snapshots().len());
        let latest = self.past_turns().take(2).filter_map(Snapshot::segment).min().unwrap_or(0);
        self.forget_project_before(held.first_kept(self.allowance(settings, &held), latest));
        self.catalogue.turns.pinned.retain(|&number| number >= held.pinned_from);
        let is_abandoned =
            |&(number, size): &(u32, u64)| size == ABANDONED_LEN && number < held.pinned_from;
        self.snapshots().len() < count || held.segments.iter().any(is_abandoned)
    }

    /// Drops, in memory, the snapshots that needed a segment which the file server has abandoned.
    pub(super) fn forget_abandoned(&mut self) {
        if self.snapshots().iter().any(|it| it.is_project_only) {
            let last = self.segment_sizes().into_iter().rfind(|&(_, size)| size == ABANDONED_LEN);
            self.forget_project_before(last.map_or(0, |(number, _)| number.saturating_add(1)));
        }
    }

    fn forget_project_before(&mut self, first_kept: u32) {
        self.forget_where(|it| it.is_project_only && it.segment() < Some(first_kept));
    }

    /// Has whatever came after a turn that is being removed come after that one's predecessor.
    pub(super) fn unlink_turn(&mut self, removed: &Snapshot) {
        let Some(number) = removed.turn_number() else { return };
        let catalogue = &mut self.catalogue;
        let links = catalogue.snapshots.iter_mut().map(|it| &mut it.after_turn);
        for link in links.chain([&mut catalogue.turns.current]).filter(|it| **it == Some(number)) {
            *link = removed.after_turn;
        }
    }

    /// How many bytes of the undo log are there for the sake of turns.
    pub(super) fn size_of_turns(&self) -> u64 {
        self.held().size()
    }

    /// How many more bytes turns may take.
    pub(super) fn room_for_turns(&self, settings: &Settings) -> u64 {
        let held = self.held();
        let first = self.snapshots().iter().filter_map(Snapshot::segment).min().unwrap_or(0);
        let kept = held.segments.iter().filter(|&&(number, _)| number >= first);
        self.allowance(settings, &held).saturating_sub(kept.map(|&(_, size)| size).sum())
    }

    /// The first segment that must hold every change, if any must.
    pub(super) fn first_required_segment(&self) -> Option<u32> {
        let others = self.snapshots().iter().filter(|it| !it.is_project_only);
        others.filter_map(Snapshot::segment).min()
    }

    fn held(&self) -> Held {
        let pinned_from = self.first_required_segment().unwrap_or(u32::MAX);
        let mut segments = self.segment_sizes();
        segments.retain(|(it, _)| *it < pinned_from || self.catalogue.turns.pinned.contains(it));
        Held { segments, pinned_from }
    }

    fn allowance(&self, settings: &Settings, held: &Held) -> u64 {
        // Some file systems report no size at all.
        let disk = rustix::fs::statvfs(&self.folder).ok().filter(|it| it.f_blocks > 0);
        let free = disk.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize));
        thinning::allowance(u64::from(settings.snapshot_limit_mib) << 20, free, held.size())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::plan::BackendKind;

    const MIB: u64 = 1 << 20;

    /// A store whose turns may take 8 MiB, and the segment that a file server would be writing.
    struct Fixture {
        folder: tempfile::TempDir,
        store: SnapshotStore,
        settings: Settings,
        open: Option<File>,
    }

    impl Fixture {
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let (kernel, qemu, cache_dir, data_dir) = Default::default();
            let settings = Settings {
                backend: BackendKind::Emulator,
                kernel,
                qemu,
                cache_dir,
                data_dir,
                snapshot_limit_mib: 16,
                templates: false,
                max_vcpus: 1,
                default_memory_mib: None,
                separate_network_stacks: false,
                sockets: Vec::new(),
                page_cache_timeout: std::time::Duration::ZERO,
                profile: None,
            };
            Self {
                store: SnapshotStore::open(folder.path()).unwrap(),
                folder,
                settings,
                open: None,
            }
        }

        fn log(&self, len: u64) {
            use std::io::Write;
            let bytes = vec![1; len.try_into().unwrap()];
            self.open.iter().for_each(|mut file| file.write_all(&bytes).unwrap());
        }

        fn turn(&mut self, logged: u64) {
            self.log(logged);
            if self.store.admit_turn(&self.settings).unwrap() {
                let (file, start) = self.store.begin_segment().unwrap();
                self.store.add_turn(start, None, &self.settings).unwrap();
                self.store.commit().unwrap();
                self.open = Some(file);
            }
        }

        fn name(&mut self, label: &str) {
            let (file, start) = self.store.begin_segment().unwrap();
            let snapshot = Snapshot { log: Some(start), ..Snapshot::new(label.into()) };
            self.store.add_files(snapshot, None).unwrap();
            self.open = Some(file);
        }

        fn past(&self) -> Vec<u32> {
            let store = SnapshotStore::open(self.folder.path()).unwrap();
            store.past_turns().filter_map(Snapshot::turn_number).collect()
        }
    }

    #[test]
    fn a_turn_that_was_taken_back_is_not_in_the_past_even_when_its_neighbours_go() {
        let mut it = Fixture::new();
        (0..4).for_each(|_| it.turn(0));
        it.store.return_to("turn-1", None);
        (0..2).for_each(|_| it.turn(0));
        assert_eq!(it.past(), [5, 4, 1, 0]);
        it.store.remove(&["turn-4".into(), "turn-1".into()]).unwrap();
        assert_eq!(it.past(), [5, 0]);
    }

    #[test]
    fn the_oldest_turns_make_room_and_an_abandoned_segment_takes_all_before_it() {
        let mut it = Fixture::new();
        (0..10).for_each(|_| it.turn(MIB));
        assert_eq!((it.past(), it.store.log_size()), (vec![9, 8, 7, 6, 5], 4 * MIB));
        it.open.as_ref().unwrap().set_len(ABANDONED_LEN).unwrap();
        assert_eq!(it.past(), [0; 0]);
    }

    #[test]
    fn turns_take_no_room_from_the_guest_and_never_remove_a_named_snapshot() {
        let mut it = Fixture::new();
        (0..3).for_each(|_| it.turn(MIB));
        it.name("turn-3");
        (0..8).for_each(|_| it.turn(MIB));
        assert!(it.store.room(&it.settings) > 15 * MIB && !it.store.has_skipped_turns());
        it.turn(MIB);
        assert!(it.store.has_skipped_turns() && it.store.find("turn-3").unwrap().turn.is_none());
        assert_eq!(it.past(), [11, 10, 9, 8, 7, 6, 5, 4]);
    }
}

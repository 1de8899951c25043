//! Ends a turn with a snapshot, if the guest has changed the project's files.

use std::fs::File;
use std::os::fd::AsRawFd;

use agentvm_sys::process::fork;
use anyhow::Result;
use rustix::thread::CapabilitySet;

use crate::container::enter::in_helper;
use crate::fs::undo_log::{Scope, Summary};
use crate::jail::{Jail, LandlockPolicy, Root, Syscalls};
use crate::undo::live::LiveContainer;
use crate::undo::review;
use crate::undo::snapshots::{check_mounts, mounts_of};
use crate::undo::store::{LogStart, Mounts, SnapshotStore};

/// The first call makes a starting point. The guest is held only while it writes out its pages.
pub fn take(live: LiveContainer<'_>) -> Result<()> {
    // A guest that has been suspended, or given up by a rewind, must stay paused.
    if SnapshotStore::open(live.data.path())?.pending().is_some() {
        return Ok(());
    }
    check_mounts(&live)?;
    // A guest that will not help gets its snapshot all the same, with what it has written.
    let flushed = live.flush_guest();
    let mut store = SnapshotStore::open(live.data.path())?;
    store.claim(&live.record.rootfs)?;
    let (mounts, now) = (mounts_of(&live)?, review::now());
    let project = mounts.project();
    let current = store.past_turns().next().and_then(|turn| turn.log);
    let changes = current.map(|start| summarize(&store, start, &project)).transpose()?;
    let has_same_mounts = store.mounts().map(Mounts::project).as_ref() == Some(&project);
    let settings = &live.record.settings;

    if has_same_mounts && changes.as_ref().is_some_and(Summary::is_empty) {
        store.prolong_turn(now)?;
    } else if store.admit_turn(settings)? {
        store.set_mounts(mounts);
        let (log, start) = store.begin_segment()?;
        store.add_turn(start, changes, settings)?;
        live.machine()?.record(Some(&store.for_server(log, settings)))?;
        store.commit()?;
    }
    flushed
}

/// Drops the turns that no longer fit, as the disk fills or the open segment grows.
pub fn make_room(live: LiveContainer<'_>) -> Result<()> {
    let mut store = SnapshotStore::open(live.data.path())?;
    if store.pending().is_none() && store.forget_past_allowance(&live.record.settings) {
        store.commit()?;
        live.restart_undo_log(&mut store)?;
    }
    Ok(())
}

/// The machine wrote the log, so it is read in a jail.
fn summarize(store: &SnapshotStore, start: LogStart, project: &Scope) -> Result<Summary> {
    let segments = store.segments_from(start)?;
    if segments.is_empty() {
        return Ok(Summary::default());
    }
    let jailed = |answer| {
        let descriptors: Vec<_> =
            segments.files.iter().map(File::as_raw_fd).chain([answer]).collect();
        Jail {
            root: Root::Empty,
            descriptors: &descriptors,
            capabilities: CapabilitySet::empty(),
            landlock: LandlockPolicy::Closed,
            syscalls: Syscalls::basic().allow(&[libc::SYS_lseek, libc::SYS_statx]),
        }
        .enter()?;
        Summary::of(segments.log(), project)
    };
    in_helper(|body| Ok(fork(body)?), || Ok(()), jailed)
}

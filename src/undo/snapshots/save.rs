//! Saves a running guest as a snapshot, and removes snapshots.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};

use super::mounts::{check_mounts, mounts_of};
use crate::container::{ContainerData, Locked, Status, remove_all};
use crate::fs::NewSegment;
use crate::progress::Progress;
use crate::undo::live::LiveContainer;
use crate::undo::store::{PendingStart, Snapshot, SnapshotStore};

/// The label of a snapshot that is kept only until the container next starts.
pub const SUSPENDED: &str = "(suspended)";

/// Saves a snapshot to rewind to, and lets the guest run on.
pub fn take(live: LiveContainer<'_>, label: Option<&str>, may_replace: bool) -> Result<Snapshot> {
    let mut store = open_for_adding(live)?;
    let label = store.new_label(label, may_replace)?;
    ensure!(label != SUSPENDED, "that label is for `agentvm suspend`; choose another");
    store.set_mounts(mounts_of(&live)?);
    store.set_unfinished(None);
    let _guard = live.resume_guard()?;
    let (draft, mut snapshot) = save_guest(live, &store, label)?;
    let (log, start) = store.begin_segment()?;
    live.machine()?.record(Some(&NewSegment::required(log, store.room(&live.record.settings))))?;
    live.resume_guest()?;
    snapshot.log = Some(start);
    let snapshot = store.add(snapshot, None, (draft, live.record.shape), &live.record.settings)?;
    note_base(live, &store);
    Ok(snapshot)
}

/// Tells the machine that the store's base is the guest that it has just saved or restored.
/// If that fails, the next rewind only takes longer to save the guest.
pub fn note_base(live: LiveContainer<'_>, store: &SnapshotStore) {
    if let (Some(base), Ok(mut machine)) = (store.base(), live.machine()) {
        let _ = machine.note_base(base);
    }
}

/// Saves the guest for the container's next start, and leaves it stopped for good.
/// The caller then has the container killed.
pub fn suspend(live: LiveContainer<'_>) -> Result<Snapshot> {
    ensure!(live.status() != Status::Paused, "the container is paused; unpause it first");
    let mut store = open_for_adding(live)?;
    let _guard = live.resume_guard()?;
    let (draft, snapshot) = save_guest(live, &store, SUSPENDED.into())?;
    let pending = PendingStart { label: SUSPENDED.into(), ..PendingStart::default() };
    store.add(snapshot, Some(pending), (draft, live.record.shape), &live.record.settings)
}

/// Opens the snapshots of a container that has been started, and that no rewind is pending for.
pub fn open_for_adding(live: LiveContainer<'_>) -> Result<SnapshotStore> {
    match live.status() {
        Status::Running => {}
        Status::Paused if live.record.was_started => {}
        _ => bail!("the container is not running; start it first"),
    }
    check_mounts(&live)?;
    let mut store = SnapshotStore::open(live.data.path())?;
    store.claim(&live.record.rootfs)?;
    if let Some(PendingStart { label, has_begun, .. }) = store.pending() {
        ensure!(!has_begun, "the rewind to {label:?} has not finished; run that again");
        // A suspension that was cut off.
        store.set_pending(None)?;
    }
    Ok(store)
}

/// Leaves the machine paused, with its image in the file returned.
pub fn save_guest(
    live: LiveContainer<'_>,
    store: &SnapshotStore,
    label: String,
) -> Result<(File, Snapshot)> {
    let (draft, mut machine) = (store.draft(&live.record.labels)?, live.machine()?);
    if live.status() == Status::Running {
        // A command that was killed together with its guard has left it paused.
        machine.resume()?;
    }
    let copying = Progress::new("copying memory");
    let is_ahead = live.machine()?.save_ahead(&draft, live.record.shape, copying)?;
    let mut snapshot = Snapshot::new(label);
    snapshot.needed_bytes = live.needed_bytes();
    live.quiesce().context("the guest did not quiesce")?;
    snapshot.execs = (live.record.created.clone(), live.monitor()?.execs()?);
    Progress::new("saving memory").during(|| match is_ahead {
        true => machine.complete_save(&draft),
        false => machine.save(&draft),
    })?;
    Ok((draft, snapshot))
}

/// Removes these snapshots, or all, even if they cannot be read.
pub fn remove(
    data: &Locked<ContainerData>,
    live: Option<LiveContainer<'_>>,
    labels: Option<&[String]>,
) -> Result<()> {
    let opened = SnapshotStore::open(data.path());
    if let Some(PendingStart { label, .. }) = opened.as_ref().ok().and_then(SnapshotStore::pending)
        && labels.is_none_or(|labels| labels.contains(label))
    {
        ensure!(live.is_none(), "the container is starting from {label:?}; stop it first");
    }
    match labels {
        Some(labels) => opened?.remove(labels)?,
        None => remove_all(&SnapshotStore::folder_in(data.path()))?,
    }
    data.remove_if_empty();
    let Some(live) = live else { return Ok(()) };
    let mut store = SnapshotStore::open(data.path())?;
    match live.restart_undo_log(&mut store) {
        // The disk has no room for a new segment, so the machine goes on with the one it has.
        Err(_) if store.needs_log() => Ok(()),
        tidied => tidied,
    }
}

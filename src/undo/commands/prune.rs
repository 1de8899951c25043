//! `prune`, which removes what is kept of containers that are not running.

use std::path::Path;

use anyhow::Result;

use crate::container::{ContainerData, ContainerInfo, Locked, remove_all};
use crate::engine::{self, Presence};
use crate::private::{DiskStore, StoredDisk, Use};
use crate::sandboxes;
use crate::undo::review::{self, ReviewStore};
use crate::undo::startup::{has_saved_guest, has_work};
use crate::undo::store::SnapshotStore;
use crate::undo::{fork, snapshots};

/// What became of one kind of thing in a container's folder.
pub enum Pruned {
    Removed(Leftover),
    /// Only `force` removes it.
    Kept(Leftover),
    /// The engine cannot tell whether the container is gone, so nothing was touched.
    Unknown(anyhow::Error),
    /// The image of a copy that is gone, and why the engine still has it.
    ImageStays(anyhow::Error),
}

/// A kind of thing that a container leaves behind.
#[derive(Clone, Copy)]
pub enum Leftover {
    Snapshots,
    Edits,
    /// What `accept --undo` or `discard --undo` needs.
    UndoRecord,
    AuditLog,
    Image,
}

/// Prunes the containers that had this name, or all. Without `force`, it loses no work.
/// Each step is reported as it is done, so that a later failure hides none.
pub fn prune(
    data_dir: &Path,
    name: Option<&str>,
    force: bool,
    mut report: impl FnMut(&ContainerInfo, Pruned) -> Result<()>,
) -> Result<()> {
    let all = match name {
        Some(name) => sandboxes::stopped::find(data_dir, name)?,
        None => ContainerData::all(data_dir),
    };
    for (data, info) in all {
        // Before the lock is taken, since the engine may be waiting for a start that needs it.
        let presence = engine::of(&info).map(|engine| engine.exists(&info));
        let data = data.lock()?;
        if !data.has_stopped() {
            continue;
        }
        fork::staging_in(&data).remove()?;
        let mut report = |pruned| report(&info, pruned);
        let is_gone = matches!(presence, Some(Presence::Gone));
        // With no engine, a container is only its id, and a new one that takes it starts afresh.
        let can_start_again = !is_gone && (presence.is_some() || info.id.is_generated());
        if let Some(Presence::Unknown(cause)) = presence.filter(|_| !force) {
            data.remove_if_empty();
            if data.exists() {
                report(Pruned::Unknown(cause))?;
            }
            continue;
        }
        prune_work(&data, is_gone, force, &mut report)?;
        if is_gone {
            prune_image(&data, &info, &mut report)?;
        }
        // Whoever resumes it, or reviews its edits, will want to know what it did.
        if data.audit_folder().exists() && !has_work(&data) {
            remove_all(&data.audit_folder())?;
            report(Pruned::Removed(Leftover::AuditLog))?;
        }
        // A container that can run again must find its `deny` rules, and a snapshot its CA.
        if !can_start_again && data.holds_only(&data.policy_folder()) {
            remove_all(&data.policy_folder())?;
        }
        data.remove_if_empty();
    }
    Ok(())
}

/// Which of the free disks of private folders are to be removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DiskChoice {
    /// Those whose project, or whose container if they have no project, is gone.
    Orphaned,
    All,
    /// They are only reported.
    Nothing,
}

/// What became of one disk of private folders.
pub struct PrunedDisk<'a> {
    pub disk: &'a StoredDisk,
    pub size: u64,
    pub is_removed: bool,
    pub used_by: Option<Use>,
}

/// Prunes the disks that the container of this name has had last, or all.
pub fn prune_disks(
    data_dir: &Path,
    name: Option<&str>,
    choice: DiskChoice,
    mut report: impl FnMut(PrunedDisk<'_>) -> Result<()>,
) -> Result<()> {
    let list = || DiskStore::open(data_dir)?.map_or(Ok(Vec::new()), |store| store.disks());
    // Before the store is locked, since the engine may be waiting for a start that needs it.
    let mut gone = list()?;
    gone.retain(|disk| {
        choice == DiskChoice::Orphaned
            && disk.project().is_none()
            && sandboxes::stopped::is_removed(&disk.description.user)
    });
    let Some(store) = DiskStore::open(data_dir)? else { return Ok(()) };
    for disk in &store.disks()? {
        let user = &disk.description.user;
        if name.is_some_and(|name| !sandboxes::surely_names(name, user.id.as_str(), &user.name)) {
            continue;
        }
        let (size, used_by) = (disk.size(), store.use_of(disk, has_saved_guest));
        let is_removed = used_by.is_none()
            && match (choice, disk.project()) {
                (DiskChoice::Orphaned, Some(_)) => disk.is_orphaned(),
                (DiskChoice::Orphaned, None) => gone.iter().any(|it| it.description.user == *user),
                _ => choice == DiskChoice::All,
            };
        if is_removed {
            disk.remove()?;
        }
        report(PrunedDisk { disk, size, is_removed, used_by })?;
    }
    Ok(())
}

type Report<'a> = &'a mut dyn FnMut(Pruned) -> Result<()>;

fn prune_work(
    data: &Locked<ContainerData>,
    is_gone: bool,
    force: bool,
    report: Report<'_>,
) -> Result<()> {
    if SnapshotStore::exists_in(data) && (force || is_gone) {
        snapshots::remove(data, None, None)?;
        report(Pruned::Removed(Leftover::Snapshots))?;
    } else if SnapshotStore::exists_in(data) {
        report(Pruned::Kept(Leftover::Snapshots))?;
    }
    if force && review::has_edits(data) {
        return ReviewStore(data)
            .remove_all()
            .and_then(|()| report(Pruned::Removed(Leftover::Edits)));
    }
    ReviewStore(data).close_settled()?;
    if review::has_edits(data) {
        return report(Pruned::Kept(Leftover::Edits));
    }
    // All that can be left is the means to undo the last `accept` or `discard`.
    if (force || is_gone) && review::exists_in(data) {
        let can_undo = ReviewStore(data).has_undo_record();
        ReviewStore(data).remove_all()?;
        if can_undo {
            report(Pruned::Removed(Leftover::UndoRecord))?;
        }
    }
    Ok(())
}

fn prune_image(
    data: &Locked<ContainerData>,
    info: &ContainerInfo,
    report: Report<'_>,
) -> Result<()> {
    let client = engine::of(info).and_then(|engine| engine.client());
    let Some((client, image)) = client.zip(fork::image_of(data)?) else { return Ok(()) };
    match client.remove_image(&image) {
        Ok(()) => fork::forget_origin(data).and_then(|()| report(Pruned::Removed(Leftover::Image))),
        Err(cause) => report(Pruned::ImageStays(cause)),
    }
}

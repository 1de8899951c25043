//! Undo's part in creating a container, and in cleaning up after it has ended.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::fork;
use super::live::new_undo_log;
use super::review::{self, ReviewStore};
use super::snapshots::SUSPENDED;
use super::store::SnapshotStore;
use crate::container::{Container, ContainerData, ContainerInfo, Id, Locked};
use crate::engine::{self, Presence};
use crate::fs::{ShareOptions, TreePath};
use crate::plan::private::Disk;
use crate::plan::{Plan, Settings, Shape, ViewSource};

/// What a container that is being created takes over from its earlier runs, and its mounts under
/// review. It keeps the container's data folder locked.
#[derive(Default)]
pub struct Startup {
    /// The shape of the snapshot from which the container is to go on when it is started.
    pub pending_shape: Option<Shape>,
    /// The folders of its reviews.
    pub reviewed: Vec<PathBuf>,
    /// The mounts under review, by their place in the view, with what is mounted instead.
    pub replaced_mounts: Vec<(usize, ViewSource)>,
    /// The paths that kept the owner's newer work out of a mount.
    pub conflicts: Vec<TreePath>,
    stored: Option<(SnapshotStore, Locked<ContainerData>)>,
}

impl Startup {
    /// With `refreshes`, the owner's newer work is merged into mounts that have edits from an
    /// earlier run. A container with no review and no snapshots pays for two calls of `stat`.
    pub fn prepare(
        id: &Id,
        bundle: &Path,
        (plan, disks): (&Plan, &[Disk]),
        settings: &Settings,
        refreshes: bool,
    ) -> Result<Self> {
        let data = ContainerData::new(&settings.data_dir, id);
        fork::check_copy(&data, id, bundle, settings)?;
        let reviewing = settings.profile.as_ref().filter(|profile| profile.reviews());
        if reviewing.is_none() && !data.exists() {
            return Ok(Self::default());
        }
        let data = data.lock()?;
        // It is in another state root, and its reviews and audit log are in this folder.
        if let Some(other) = data.live_container() {
            let bundle = other.record.bundle.display();
            bail!("the running container in {bundle} has the id {id} too; choose another id");
        }
        let advice = || format!("to start afresh, run `agentvm snapshot --rm --all {id}`");
        let mut store = SnapshotStore::open(data.path()).with_context(advice)?;
        store.claim(&plan.view.root)?;
        let load = |label: &str| store.load(store.find(label)?, settings).with_context(advice);
        let pending_shape =
            store.pending().map(|it| load(&it.label)).transpose()?.map(|(shape, _)| shape);
        // A saved guest goes on with the files that it had.
        let refreshes = refreshes && pending_shape.is_none();
        let prepare =
            |profile| ReviewStore(&data).prepare_mounts((plan, disks), profile, refreshes);
        let mut startup = Self { pending_shape, ..Self::default() };
        for mount in reviewing.map(prepare).transpose()?.into_iter().flatten() {
            startup.reviewed.push(mount.folder);
            startup.replaced_mounts.push((mount.index, mount.source));
            startup.conflicts.extend(mount.conflicts);
        }
        Ok(Self { stored: Some((store, data)), ..startup })
    }

    /// What the container's first file server is to enforce and record.
    pub fn share_options(&self, container: &Container) -> Result<ShareOptions> {
        let undo_log = self.stored.as_ref().map(|(store, _)| new_undo_log(container, store));
        review::share_options(container, undo_log.transpose()?.flatten())
    }
}

/// Removes what a container that has just ended leaves and nobody can want.
pub fn after_exit(data: &ContainerData) {
    // A command that has the lock may be waiting for this one.
    // And the folder may be that of a container with the same id in another state root.
    let Some(data) = data.try_lock().filter(|data| data.has_stopped()) else { return };
    // If this fails, a rewind after the next boot says that the log may be incomplete.
    let _ = SnapshotStore::open(data.path()).and_then(|store| store.close_log());
    let _ = fork::staging_in(&data).remove();
    if ReviewStore(&data).close_settled().is_ok() {
        data.remove_if_empty();
    }
}

/// Whether the folder holds snapshots or edits that its owner could go on with.
pub fn has_work(data: &ContainerData) -> bool {
    SnapshotStore::exists_in(data) || review::has_edits(data)
}

/// Whether the folder has snapshots that cover the container's private folders, or may have.
pub fn has_saved_guest(data: &ContainerData) -> bool {
    SnapshotStore::exists_in(data) && !SnapshotStore::has_only_turns(data)
}

/// Whether the container's next start resumes the guest that `suspend` saved.
pub fn is_suspended(data: &ContainerData) -> bool {
    let store = SnapshotStore::open(data.path());
    store.is_ok_and(|store| store.pending().is_some_and(|it| it.label == SUSPENDED))
}

/// The stopped containers that their engine still has, and that [have work](has_work).
pub fn with_work(data_dir: &Path) -> Vec<(ContainerData, ContainerInfo)> {
    let is_present = |info: &ContainerInfo| {
        engine::of(info).is_some_and(|engine| matches!(engine.exists(info), Presence::Present))
    };
    let mut all = ContainerData::all(data_dir);
    all.retain(|(data, info)| {
        has_work(data) && data.live_container().is_none() && is_present(info)
    });
    all
}

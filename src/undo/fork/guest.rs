//! Saves a guest for a copy, and hands it to the copy's container once that exists.

use std::fs::File;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::origin;
use crate::container::{ContainerData, ContainerInfo, Locked};
use crate::private;
use crate::undo::live::{LiveContainer, ResumeGuard};
use crate::undo::review::{self, ReviewStore};
use crate::undo::snapshots::{SUSPENDED, open_for_adding, save_guest};
use crate::undo::store::{PendingStart, Snapshot, SnapshotStore};

/// Where a copy's data folder is put together. A `fork` that was killed leaves it behind.
pub fn staging_in(original: &ContainerData) -> ContainerData {
    ContainerData::at(original.path().join("fork"))
}

/// A saved copy of a guest that has no container yet. It is removed if it is dropped before then.
pub struct ForkedGuest<'a> {
    original: LiveContainer<'a>,
    image: File,
    snapshot: Snapshot,
    /// What becomes the new container's data folder.
    staging: Locked<ContainerData>,
    _guard: ResumeGuard,
}

impl<'a> ForkedGuest<'a> {
    /// Runs `copy_rootfs` while the guest is paused.
    pub fn save(
        original: LiveContainer<'a>,
        copy_rootfs: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let store = open_for_adding(original)?;
        let staging = staging_in(original.data);
        staging.remove()?;
        let _guard = original.resume_guard()?;
        let (image, snapshot) = save_guest(original, &store, SUSPENDED.into())?;
        let forked = Self { original, image, snapshot, staging: staging.lock()?, _guard };
        let folders = [review::folder_in(original.data), original.data.policy_folder()];
        for folder in folders.iter().filter(|it| it.exists()) {
            let mut copy = Command::new("cp");
            let output = copy
                .args(["-a", "--"])
                .arg(folder)
                .arg(forked.staging.path())
                .output()
                .context("run cp")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        }
        ReviewStore(&forked.staging).drop_undo_records()?;
        private::copy_for_fork(&original, &forked.staging)?;
        copy_rootfs()?;
        original.resume_guest().map(|()| forked)
    }

    /// Has the container that `info` names, which has never run, start from this guest.
    /// `rootfs_image` is the engine's image that was made for it.
    pub fn assign_to(self, info: &ContainerInfo, rootfs_image: &str) -> Result<()> {
        let record = &self.original.record;
        let pending =
            PendingStart { label: SUSPENDED.into(), is_copy: true, ..PendingStart::default() };
        let guest = (self.image.try_clone()?, record.shape);
        let mut store = SnapshotStore::open(self.staging.path())?;
        store.add(self.snapshot.clone(), Some(pending), guest, &record.settings)?;
        origin::set_origin(&self.staging, &self.original, rootfs_image)?;
        self.staging.set_info(info)?;
        let data = ContainerData::new(&record.settings.data_dir, &info.id);
        Ok(std::fs::rename(self.staging.path(), data.path())?)
    }
}

impl Drop for ForkedGuest<'_> {
    fn drop(&mut self) {
        let _ = self.staging.remove();
    }
}

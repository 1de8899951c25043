//! Takes snapshots: to rewind to, to resume from, or to start a copy from.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};

use super::data::remove_folder;
use super::hold::Hold;
use super::{Container, ContainerData, ContainerInfo, Status, guard, review};
use crate::progress::Progress;
use crate::snapshot::{PendingStart, Snapshot, SnapshotStore};

/// The label of a snapshot that is kept only until the container next starts.
const SUSPENDED: &str = "(suspended)";

/// The caller holds the container's lock, and that of its [`ContainerData`] folder.
impl Container {
    pub fn snapshot(&self, label: Option<&str>, may_replace: bool) -> Result<Snapshot> {
        let mut shelf = self.shelf_to_add_to()?;
        let label = shelf.new_label(label, may_replace)?;
        ensure!(label != SUSPENDED, "that label is for `agentvm suspend`; choose another");
        shelf.set_mounts(self.mounts()?);
        shelf.set_unfinished(None);
        let _hold = self.hold()?;
        let (draft, mut point) = self.freeze(&shelf, label)?;
        let (log, start) = shelf.begin_segment()?;
        self.machine()?.record(Some(&(log, shelf.room(&self.record.settings))))?;
        self.go_on()?;
        point.log = Some(start);
        let point = shelf.add(point, None, (draft, self.record.shape), &self.record.settings)?;
        self.note_base(&shelf);
        Ok(point)
    }

    /// Tells the machine that the shelf's base is the guest that it has just saved or restored.
    /// If that fails, the next rewind only takes longer to save the guest.
    pub(super) fn note_base(&self, shelf: &SnapshotStore) {
        if let (Some(base), Ok(mut machine)) = (shelf.base(), self.machine()) {
            let _ = machine.note_base(base);
        }
    }

    /// Saves the guest for the container's next start, and leaves it stopped for good.
    /// The caller then has the container killed.
    pub fn suspend(&self) -> Result<Snapshot> {
        ensure!(self.status() != Status::Paused, "it is paused; unpause it first");
        let mut shelf = self.shelf_to_add_to()?;
        let _hold = self.hold()?;
        let (draft, point) = self.freeze(&shelf, SUSPENDED.into())?;
        let pending = PendingStart { label: SUSPENDED.into(), ..PendingStart::default() };
        shelf.add(point, Some(pending), (draft, self.record.shape), &self.record.settings)
    }

    /// Saves the guest for a copy, and runs `copy_rootfs` before it goes on.
    pub fn fork<T>(&self, copy_rootfs: impl FnOnce() -> Result<T>) -> Result<(Offspring<'_>, T)> {
        let shelf = self.shelf_to_add_to()?;
        let nursery = ContainerData::at(self.kept().path().join("fork"));
        nursery.remove()?;
        let hold = self.hold()?;
        let (draft, point) = self.freeze(&shelf, SUSPENDED.into())?;
        let offspring = Offspring { parent: self, draft, point, nursery, _hold: hold };
        offspring.nursery.copy_from(&self.kept(), &[review::FOLDER, guard::POLICY_FOLDER])?;
        offspring.nursery.drop_undo_records()?;
        let rootfs = copy_rootfs()?;
        self.go_on().map(|()| (offspring, rootfs))
    }

    pub(super) fn shelf_to_add_to(&self) -> Result<SnapshotStore> {
        match self.status() {
            Status::Running => {}
            Status::Paused if self.record.was_started => {}
            _ => bail!("it is not running; start it first"),
        }
        let mut shelf = SnapshotStore::open(self.kept().path())?;
        shelf.claim(&self.record.rootfs)?;
        if let Some(PendingStart { label, has_begun, .. }) = shelf.pending() {
            ensure!(!has_begun, "its rewind to {label:?} has not finished; run that again");
            // A suspension that was cut off.
            shelf.set_pending(None)?;
        }
        Ok(shelf)
    }

    /// Leaves the machine paused, with its image in the file returned.
    fn freeze(&self, shelf: &SnapshotStore, label: String) -> Result<(File, Snapshot)> {
        let (draft, mut machine) = (shelf.draft()?, self.machine()?);
        if self.status() == Status::Running {
            // A command that was killed together with its warden has left it paused.
            machine.resume()?;
        }
        let copying = Progress::new("copying memory");
        let is_ahead = self.machine()?.save_ahead(&draft, self.record.shape, copying)?;
        self.quiesce().context("the guest did not come to rest")?;
        let mut point = Snapshot::new(label);
        point.execs = (self.record.created.clone(), self.monitor()?.execs()?);
        Progress::new("saving memory").during(|| match is_ahead {
            true => machine.complete_save(&draft),
            false => machine.save(&draft),
        })?;
        Ok((draft, point))
    }

    /// A new segment of the undo log and how large it may grow, if any snapshot needs one.
    pub(super) fn undo_log(&self, shelf: &SnapshotStore) -> Result<Option<(File, u64)>> {
        let begin = || Ok((shelf.begin_segment()?.0, shelf.room(&self.record.settings)));
        shelf.needs_log().then(begin).transpose()
    }
}

/// A copy of a guest that has no container yet.
pub struct Offspring<'a> {
    parent: &'a Container,
    draft: File,
    point: Snapshot,
    /// What becomes the new container's folder.
    nursery: ContainerData,
    _hold: Hold,
}

impl Offspring<'_> {
    /// Has the container that `label` names, which has never run, start from this guest.
    /// `image` is the one that was made for it.
    pub fn bequeath(self, label: &ContainerInfo, image: &str) -> Result<()> {
        let record = &self.parent.record;
        let pending =
            PendingStart { label: SUSPENDED.into(), is_copy: true, ..PendingStart::default() };
        let guest = (self.draft.try_clone()?, record.shape);
        let mut shelf = SnapshotStore::open(self.nursery.path())?;
        shelf.add(self.point.clone(), Some(pending), guest, &record.settings)?;
        self.nursery.set_origin(self.parent, image)?;
        self.nursery.set_label(label)?;
        let kept = ContainerData::new(&record.settings.data_dir, &label.id);
        Ok(std::fs::rename(self.nursery.path(), kept.path())?)
    }
}

impl Drop for Offspring<'_> {
    fn drop(&mut self) {
        let _ = self.nursery.remove();
    }
}

/// The caller holds the folder's lock.
impl ContainerData {
    pub fn has_snapshots(&self) -> bool {
        SnapshotStore::folder_in(self.path()).exists()
    }

    /// Whether it holds anything that its owner could go on with.
    pub fn has_work(&self) -> bool {
        self.has_snapshots() || self.has_review()
    }

    /// Removes these snapshots, or all, even if they cannot be read.
    pub fn remove_snapshots(&self, labels: Option<&[String]>) -> Result<()> {
        let container = self.live_container();
        let opened = SnapshotStore::open(self.path());
        if let Some(PendingStart { label, .. }) =
            opened.as_ref().ok().and_then(SnapshotStore::pending)
            && labels.is_none_or(|labels| labels.contains(label))
        {
            ensure!(container.is_none(), "it is on its way to {label:?}; stop it first");
        }
        match labels {
            Some(labels) => opened?.remove(labels)?,
            None => remove_folder(&SnapshotStore::folder_in(self.path()))?,
        }
        self.remove_if_empty();
        let Some(container) = container else { return Ok(()) };
        let mut shelf = SnapshotStore::open(self.path())?;
        match container.tidy(&mut shelf) {
            // The disk has no room for a new segment, so the machine goes on with the one it has.
            Err(_) if shelf.needs_log() => Ok(()),
            tidied => tidied,
        }
    }
}

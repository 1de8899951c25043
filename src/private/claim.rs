//! Chooses the disks for a container that is being created.
//!
//! Two kernels must never have one ext4, and a saved guest counts as a kernel. So a container gets
//! its own last disk, or else a free one of the project's. Failing those it gets a new one, which is
//! a copy of one that no guest is writing, or else is empty.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::checkpoint;
use super::store::{
    Description, DiskStore, IsPinned, Key, StoredDisk, Use, file_system_of, identity_of,
};
use crate::container::{Container, ContainerData, Locked, PrivateDisk};
use crate::plan::private::{Disk, is_volume};
use crate::plan::{IdMaps, Plan};
use crate::{atomic_file, sandboxes};

/// In the data folder of a fork's copy, until that is created.
const FORKED: &str = "private";

/// Where a new container's guest comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start<'a> {
    Afresh,
    /// One of its snapshots, or a fork.
    Snapshot,
    Checkpoint(&'a Path),
}

/// Returns each disk with its file, and notes them in the container's record. `root` is its state
/// root. A saved guest gets only the disks that it had.
pub fn claim(
    (container, root): (&mut Locked<Container>, &Path),
    (plan, disks): (&Plan, Vec<Disk>),
    start: Start<'_>,
    is_pinned: IsPinned,
) -> Result<Vec<(Disk, PathBuf)>> {
    if disks.is_empty() {
        return Ok(Vec::new());
    }
    let store = DiskStore::create(&container.record.settings.data_dir)?;
    let (user, mut claimed) = (sandboxes::stopped::describe(container, root), Vec::new());
    for disk in disks {
        let project = |source: &PathBuf| -> Result<_> {
            Ok((source.canonicalize()?.to_string_lossy().into_owned().into(), identity_of(source)?))
        };
        let key = Key {
            project: disk.source.as_ref().map(project).transpose()?,
            profile: container.record.settings.profile.as_ref().map(|it| it.name.clone()),
            uid: plan.guest.process.uid,
        };
        let file_system = key.project.as_ref().and_then(|(path, _)| file_system_of(path));
        let wanted = Description { key, file_system, user: user.clone(), name: disk.name() };
        let Some(file) = claim_one(&store, wanted, &container.data(), start, is_pinned)? else {
            continue;
        };
        open_to_sandbox(&file, plan.namespaces.id_maps.as_ref())?;
        container.record.private_disks.push(PrivateDisk {
            name: disk.name(),
            file: file.clone(),
            folders: disk.folders.iter().map(|it| it.destination.clone()).collect(),
            mount_points: plan.mount_points(&disk),
        });
        claimed.push((disk, file));
    }
    let _ = fs::remove_dir(container.data().path().join(FORKED));
    Ok(claimed)
}

fn claim_one(
    store: &DiskStore,
    wanted: Description,
    data: &ContainerData,
    start: Start<'_>,
    is_pinned: IsPinned,
) -> Result<Option<PathBuf>> {
    let mut all = store.disks()?;
    let is_free = |disk: &StoredDisk| store.use_of(disk, is_pinned).is_none();
    let is_own = |disk: &StoredDisk| {
        let Description { user, name, .. } = &disk.description;
        (&user.id, &user.root, name) == (&wanted.user.id, &wanted.user.root, &wanted.name)
    };
    let is_alike =
        |disk: &StoredDisk| disk.project().is_some() && disk.description.key == wanted.key;
    // An id that was typed may now be another container's.
    let is_same = wanted.user.id.is_generated() || start != Start::Afresh || is_pinned(data);
    // Engines remove a container's volumes after they have last called us.
    let is_stale = |disk: &StoredDisk| match disk.project() {
        Some(path) => is_volume(path) && is_free(disk) && disk.is_orphaned(),
        None => is_own(disk) && !is_same,
    };
    all.extract_if(.., |disk| is_stale(disk)).try_for_each(|disk| disk.remove())?;

    let has_key = |disk: &StoredDisk| disk.description.key == wanted.key;
    let is_known = wanted.user.id.is_generated() || start == Start::Snapshot;
    let own = all.iter().position(|disk| is_own(disk) && has_key(disk));
    let own = own.or_else(|| all.iter().position(|disk| is_known && is_own(disk)));
    ensure!(
        own.is_some() || !all.iter().any(is_own) || !is_pinned(data),
        "the snapshots under this id need the private folders of another project, profile or \
         user; choose another id, or remove them with `agentvm prune {}`",
        wanted.user.id
    );
    let forked = Some(data.path().join(FORKED).join(&wanted.name)).filter(|it| it.exists());
    let has_nothing = match start {
        Start::Afresh => false,
        Start::Snapshot => own.is_none() && forked.is_none(),
        Start::Checkpoint(folder) => !folder.join(checkpoint::file_name(&wanted.name)).exists(),
    };
    if has_nothing {
        return Ok(None);
    }
    // A fork's or a checkpoint's copy would replace what another container has left.
    let may_take_turn = start == Start::Afresh && forked.is_none();
    let found = own
        .or_else(|| all.iter().position(|disk| may_take_turn && is_alike(disk) && is_free(disk)));
    let mut disk =
        found.map_or_else(|| store.add(wanted.clone()), |index| Ok(all.remove(index)))?;
    let file = disk.file();
    let is_still =
        |it: &&StoredDisk| is_alike(it) && store.use_of(it, is_pinned) != Some(Use::Running);
    match (start, forked) {
        (Start::Checkpoint(folder), _) => checkpoint::restore(folder, &wanted.name, &file)?,
        (_, Some(forked)) => fs::rename(forked, &file)?,
        _ if file.exists() => {}
        // Without room for a copy, the container can still start.
        _ if all.iter().find(is_still).is_some_and(|it| copy(&it.file(), &file).is_ok()) => {}
        _ => drop(File::create(&file)?),
    }
    disk.description = wanted;
    disk.save().map(|()| Some(file))
}

/// The file server works as the root of the container's user namespace, whose id is not always
/// known. The folders above the file keep everyone else out. What is right already is left alone,
/// since the undo log would take that for a change from outside.
fn open_to_sandbox(file: &Path, id_maps: Option<&IdMaps>) -> Result<()> {
    let status = fs::metadata(file)?;
    if status.mode() & 0o666 != 0o666 {
        fs::set_permissions(file, Permissions::from_mode(0o666))?;
    }
    let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let (uid, gid) = id_maps.and_then(IdMaps::root).unwrap_or(own);
    if (status.uid(), status.gid()) != (uid, gid) {
        // Only a rewind needs this, to set the file's times.
        let _ = chown(file, Some(uid), Some(gid));
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
    atomic_file::replace(to, &to.with_extension("new"), 0o600, |copy| {
        crate::fs::copy::copy_bytes(&File::open(from)?, copy)?;
        copy.sync_data()
    })
}

/// Copies the disks of a paused container into the data folder of its copy.
pub fn copy_for_fork(original: &Container, data: &ContainerData) -> Result<()> {
    let folder = data.path().join(FORKED);
    for disk in &original.record.private_disks {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        copy(&disk.file, &folder.join(&disk.name)).context("copy the private folders")?;
    }
    Ok(())
}

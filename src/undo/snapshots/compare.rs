//! Gives two plain folders that hold what differs between snapshots.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use agentvm_sys::mount;
use anyhow::{Context, Result};

use super::files::{Files, power_cut_warning};
use super::mounts::check_mounts;
use crate::container::host_process::raise_descriptor_limit;
use crate::container::{ContainerData, ContainerInfo, Locked};
use crate::fs::TreePath;
use crate::fs::undo_log::{self, Differences, SIDES};
use crate::undo::live::LiveContainer;
use crate::undo::store::SnapshotStore;

const PREFIX: &str = "compare-";

/// What differs between two snapshots, as two folders. They are removed
/// when this is dropped. It needs no lock on the container.
pub struct Comparison {
    /// The changed paths, from the root of the view and in order.
    pub paths: Vec<TreePath>,
    /// Holds those of the paths that existed at the first end, and the folders above them.
    pub old: PathBuf,
    /// The same for the second end.
    pub new: PathBuf,
    /// What the comparison could not cover.
    pub warnings: Vec<String>,
    _scratch: Scratch,
}

/// A private folder. It is locked while in use, which tells it from one that a killed command left.
struct Scratch {
    path: PathBuf,
    _lock: File,
}

impl Scratch {
    fn make(parent: &Path) -> Result<Self> {
        for entry in fs::read_dir(parent)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
            {
                let _ = crate::removal::remove_all(&entry.path());
            }
        }
        let path = parent.join(format!("{PREFIX}{}", agentvm_protocol::wall_clock().as_nanos()));
        DirBuilder::new().mode(0o700).create(&path)?;
        let scratch = Self { _lock: File::open(&path)?, path };
        scratch._lock.lock()?;
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = crate::removal::remove_all(&self.path);
    }
}

/// Compares two snapshots, or one with the present. That covers the rootfs only while the
/// container runs.
pub fn compare(
    data: &Locked<ContainerData>,
    (info, container): (&ContainerInfo, Option<LiveContainer<'_>>),
    (from, to): (&str, Option<&str>),
    is_wanted: &dyn Fn(&TreePath) -> bool,
) -> Result<Comparison> {
    container.iter().try_for_each(|it| check_mounts(it))?;
    let store = SnapshotStore::open(data.path())?;
    raise_descriptor_limit();
    let (mut warnings, mut is_project_only) = (Vec::new(), false);
    let mut open = |label: &str| {
        let snapshot = store.find(label)?;
        let start = snapshot.log.with_context(|| format!("{label} has no files to compare"))?;
        is_project_only |= snapshot.is_project_only;
        warnings.extend(power_cut_warning(&store, snapshot)?);
        store.segments_from(start)
    };
    let (from, to) = (open(from)?, to.map(open).transpose()?);
    let files = match container {
        _ if is_project_only => Files::of_project(data, container, &store)?,
        Some(container) => Files::all_of(container),
        None => Files::left_by(data, info, &store)?,
    };
    let files = files.without_disks(store.mounts());

    let _scratch =
        Scratch::make(&SnapshotStore::folder_in(data.path())).context("make a temporary folder")?;
    let out = _scratch.path.join("files");
    fs::create_dir(&out)?;
    // The helper may be another user, and only it gets past the private folder above.
    fs::set_permissions(&out, Permissions::from_mode(0o777))?;
    // A mount of its own, so that `..` does not lead the helper out of it.
    let mounted = mount::clone(rustix::fs::CWD, &out, false)?;

    let _hold = container.map(LiveContainer::pause_guest).transpose()?;
    let segments = from.files.iter().chain(to.iter().flat_map(|it| &it.files));
    let keep = segments.map(File::as_raw_fd).chain([mounted.as_raw_fd()]).collect();
    let Differences { paths, unknown, missing } = files.in_jail(keep, |root| {
        let ends = (from.log(), to.as_ref().map(|it| it.log()));
        undo_log::compare(root, ends, &files.scope, is_wanted, mounted.as_fd())
    })?;
    warnings.extend(missing.iter().map(|path| {
        format!("the mount at /{path} is left out, since its source cannot be found on the host")
    }));
    warnings.extend(unknown.iter().map(|path| {
        format!("/{path} is left out, since a change from outside has taken its old bytes")
    }));
    let [old, new] = SIDES.map(|side| out.join(side));
    Ok(Comparison { paths, old, new, warnings, _scratch })
}

//! The folder in `data_dir` that holds every disk, and what is known of each.
//!
//! A disk has a folder of its own there, with the sparse file and its [`Description`]. It exists
//! from when that does.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use agentvm_sys::mount;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::container::{
    ContainerData, ContainerInfo, FolderLock, NotFound, Status, Store, remove_all,
};
use crate::fs::FileStatus;
use crate::plan::private::is_volume;
use crate::{stalls, stored};

/// No container's id has this name.
const FOLDER: &str = "@private";
const DESCRIPTION: &str = "disk.json";
const FILE: &str = "disk.ext4";
const VERSION: u32 = 1;

/// Says whether a container has a saved guest, which needs its disks to stay as it left them.
pub type IsPinned = fn(&ContainerData) -> bool;

/// Containers take turns on a disk only if all of this is the same for them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// The host's folder, with its inode number and time of birth, which tell it from another that
    /// has taken its place. `None` for a container's own disk.
    pub project: Option<(PathBuf, (u64, i64))>,
    /// One profile's sandbox must neither read what another's has built nor plant files for it.
    pub profile: Option<String>,
    pub uid: u32,
}

/// What a disk is for, and which container has had it last.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub key: Key,
    /// The identity of the root of the project's file system.
    pub file_system: Option<(u64, i64)>,
    pub user: ContainerInfo,
    /// The disk's name in that container.
    pub name: String,
}

/// Why a disk is not free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Running,
    Snapshots,
}

/// One disk in the [`DiskStore`].
pub struct StoredDisk {
    folder: PathBuf,
    pub description: Description,
}

/// All the disks, locked against other commands.
pub struct DiskStore {
    data_dir: PathBuf,
    _lock: FolderLock,
}

pub(super) fn identity_of(folder: &Path) -> std::io::Result<(u64, i64)> {
    let status = FileStatus::of(mount::locate(folder)?)?;
    Ok((status.identity().inode, status.birth()))
}

/// The identity of the root of the file system that has `path`, or would have it if it existed.
pub(super) fn file_system_of(path: &Path) -> Option<(u64, i64)> {
    let mut existing = path.ancestors().filter_map(|it| Some((it, fs::metadata(it).ok()?.dev())));
    let (nearest, device) = existing.next()?;
    let root = existing.take_while(|it| it.1 == device).last().map_or(nearest, |it| it.0);
    identity_of(root).ok()
}

impl DiskStore {
    /// `None` if there has never been a disk.
    pub fn open(data_dir: &Path) -> Result<Option<Self>> {
        data_dir.join(FOLDER).exists().then(|| Self::create(data_dir)).transpose()
    }

    pub(super) fn create(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join(FOLDER);
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            let folder = File::open(&path)?;
            let status = folder.metadata()?;
            ensure!(
                status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o077 == 0,
                "it is not private to this user; run `chmod 700` on it"
            );
            Ok(FolderLock::wait(&folder)?)
        };
        let _lock = open().with_context(|| format!("open {}", path.display()))?;
        Ok(Self { data_dir: data_dir.to_owned(), _lock })
    }

    /// The most recently written comes first. One that a newer release describes is left out, and
    /// what a killed command has left is removed.
    pub fn disks(&self) -> Result<Vec<StoredDisk>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(self.data_dir.join(FOLDER))? {
            let folder = entry?.path();
            match stored::read(&folder.join(DESCRIPTION), VERSION) {
                Ok(Some(description)) => all.push(StoredDisk { folder, description }),
                Ok(None) => remove_all(&folder)?,
                Err(error) => log::warn!("{}", agentvm_sys::errors::one_line(&error)),
            }
        }
        let written =
            |disk: &StoredDisk| fs::metadata(disk.file()).and_then(|it| it.modified()).ok();
        all.sort_by_cached_key(|disk| std::cmp::Reverse(written(disk)));
        Ok(all)
    }

    /// A disk that has no file yet, and that is not stored until it is [saved](StoredDisk::save).
    pub(super) fn add(&self, description: Description) -> Result<StoredDisk> {
        let name = agentvm_protocol::wall_clock().as_nanos().to_string();
        let folder = self.data_dir.join(FOLDER).join(name);
        DirBuilder::new().mode(0o700).create(&folder)?;
        Ok(StoredDisk { folder, description })
    }

    /// `None` if the disk is free. In doubt, it is not.
    pub fn use_of(&self, disk: &StoredDisk, is_pinned: IsPinned) -> Option<Use> {
        let user = &disk.description.user;
        let is_running = match Store::new(user.root.clone()).open(&user.id) {
            Ok(it) => it.record.status == Status::Creating || it.status() != Status::Stopped,
            Err(error) => !error.is::<NotFound>(),
        };
        match is_running {
            true => Some(Use::Running),
            false => {
                is_pinned(&ContainerData::new(&self.data_dir, &user.id)).then_some(Use::Snapshots)
            }
        }
    }
}

impl StoredDisk {
    pub(super) fn file(&self) -> PathBuf {
        self.folder.join(FILE)
    }

    pub(super) fn save(&self) -> Result<()> {
        stored::write(&self.folder.join(DESCRIPTION), VERSION, &self.description)
    }

    /// The host's folder that it belongs to.
    pub fn project(&self) -> Option<&Path> {
        self.description.key.project.as_ref().map(|(path, _)| &**path)
    }

    /// What it takes of the host's disk.
    pub fn size(&self) -> u64 {
        fs::metadata(self.file()).map_or(0, |it| it.blocks() * 512)
    }

    /// Whether its project has been removed, or replaced by another folder. One whose file system
    /// may only be away, or does not answer, has not.
    pub fn is_orphaned(&self) -> bool {
        let Some((path, identity)) = &self.description.key.project else { return false };
        let holder = path.ancestors().nth(if is_volume(path) { 2 } else { 1 });
        stalls::check_paths([path.clone()]).is_ok()
            && file_system_of(path).is_some_and(|it| Some(it) == self.description.file_system)
            && match identity_of(path) {
                Ok(found) => found != *identity,
                Err(error) => {
                    error.kind() == ErrorKind::NotFound && holder.is_some_and(Path::exists)
                }
            }
    }

    /// The caller has the store locked, and knows the disk to be free.
    pub fn remove(&self) -> Result<()> {
        fs::remove_file(self.folder.join(DESCRIPTION))?;
        remove_all(&self.folder)
    }
}

//! What outlives a container: one private folder for each, in `data_dir`.
//!
//! Engines do not tell a runtime when they remove a container, so the folder stays for as long as
//! it holds anything. Each kind of thing has a subfolder.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::id::Id;
use super::lock::{FolderLock, Locked};
use super::record::Status;
use super::store::{Container, NotFound, Store};
use crate::{removal, stored};

const INFO: &str = "container.json";
const VERSION: u32 = 1;

/// Says which container a data folder belongs to, also after that has been removed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContainerInfo {
    pub id: Id,
    /// What its user called it, or else its id.
    pub name: String,
    pub engine: Option<String>,
    /// Tells the engine that made it from another of the same kind.
    #[serde(default)]
    pub engine_id: Option<String>,
    /// RFC 3339, of its latest start.
    pub created: String,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    /// The state root, in which it is while it runs.
    pub root: PathBuf,
}

/// A container's private folder in `data_dir`, for its audit log, snapshots and reviews. It
/// outlives the container, and need not exist.
#[derive(Clone, Debug)]
pub struct ContainerData {
    path: PathBuf,
}

impl ContainerData {
    pub fn new(data_dir: &Path, id: &Id) -> Self {
        Self { path: data_dir.join(id.as_str()) }
    }

    pub fn at(path: PathBuf) -> Self {
        Self { path }
    }

    /// Every folder whose [`ContainerInfo`] can be read, oldest first.
    pub fn all(data_dir: &Path) -> Vec<(Self, ContainerInfo)> {
        let folders = fs::read_dir(data_dir).into_iter().flatten().flatten();
        let described = |data: Self| data.info().ok().flatten().map(|info| (data, info));
        let mut all: Vec<_> =
            folders.filter_map(|it| described(Self { path: it.path() })).collect();
        all.sort_by(|a, b| a.1.created.cmp(&b.1.created));
        all
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn exists(&self) -> bool {
        self.path.is_absolute() && self.path.exists()
    }

    /// Makes the folder if need be, and waits until no other command is using it.
    pub fn lock(&self) -> Result<Locked<Self>> {
        ensure!(self.path.is_absolute(), "an older agentvm started the container; restart it");
        let name = self.path.display();
        loop {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.path);
            let folder = made.and_then(|()| File::open(&self.path));
            let folder = folder
                .map_err(|error| anyhow!("make {name}: {error}; set data_dir to another folder"))?;
            let lock = FolderLock::wait(&folder)?;
            let status = folder.metadata()?;
            ensure!(
                status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o077 == 0,
                "{name} is not private to this user; run `chmod 700` on it"
            );
            // The command before us may have removed it.
            if status.nlink() > 0 {
                return Ok(Locked::new(self.clone(), lock));
            }
        }
    }

    /// `None` if there is no folder, or another command has it.
    pub fn try_lock(&self) -> Option<Locked<Self>> {
        let folder = File::open(&self.path).ok().filter(|_| self.path.is_absolute())?;
        Some(Locked::new(self.clone(), FolderLock::attempt(folder)?))
    }

    /// Waits until no command on any container is writing to a folder under review. Several
    /// containers may have the same one.
    pub fn lock_host_folders(&self) -> Result<FolderLock> {
        let data_dir = File::open(self.path.parent().context("data_dir has no parent")?)?;
        Ok(FolderLock::wait(&data_dir)?)
    }

    pub fn info(&self) -> Result<Option<ContainerInfo>> {
        stored::read(&self.path.join(INFO), VERSION)
    }

    pub fn set_info(&self, info: &ContainerInfo) -> Result<()> {
        if self.info().is_ok_and(|old| old.as_ref() == Some(info)) {
            return Ok(());
        }
        stored::write(&self.path.join(INFO), VERSION, info)
    }

    /// The container, if it has not stopped.
    pub fn live_container(&self) -> Option<Container> {
        let info = self.info().ok()??;
        let container = Store::new(info.root).open(&info.id).ok()?;
        (container.status() != Status::Stopped).then_some(container)
    }

    /// Whether the container is known not to run. A state that cannot be read proves nothing.
    pub fn has_stopped(&self) -> bool {
        let Ok(info) = self.info() else { return false };
        let Some(info) = info else { return true };
        let opened = Store::new(info.root).open(&info.id);
        opened.map_or_else(|error| error.is::<NotFound>(), |it| it.status() == Status::Stopped)
    }

    /// Removes the folder if it holds nothing but its [`ContainerInfo`].
    pub fn remove_if_empty(&self) {
        if self.holds_only(&self.path.join(INFO)) {
            let _ = fs::remove_file(self.path.join(INFO));
            let _ = fs::remove_dir(&self.path);
        }
    }

    pub fn audit_folder(&self) -> PathBuf {
        self.path.join("audit")
    }

    /// Holds the CA's key and the added rules, which a restart or a restore must find again.
    pub fn policy_folder(&self) -> PathBuf {
        self.path.join("policy")
    }

    /// Whether it has nothing but its [`ContainerInfo`] and `subfolder`.
    pub fn holds_only(&self, subfolder: &Path) -> bool {
        let is_known = |entry: fs::DirEntry| entry.file_name() == INFO || entry.path() == subfolder;
        fs::read_dir(&self.path).is_ok_and(|mut all| all.all(|it| it.is_ok_and(is_known)))
    }

    pub fn remove(&self) -> Result<()> {
        remove_all(&self.path)
    }
}

/// Removes whatever is at `path`, following no link there.
pub fn remove_all(path: &Path) -> Result<()> {
    removal::remove_all(path).with_context(|| format!("remove {}", path.display()))
}

impl Container {
    /// Its folder in `data_dir`.
    pub fn data(&self) -> ContainerData {
        ContainerData::new(&self.record.settings.data_dir, &self.record.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_whose_record_is_damaged_is_not_known_to_have_stopped() {
        let folder = tempfile::tempdir().unwrap();
        let data = ContainerData::new(folder.path(), &"box".parse().unwrap());
        assert!(data.has_stopped());
        fs::create_dir(data.path()).unwrap();
        fs::write(data.path().join(INFO), "{").unwrap();
        assert!(!data.has_stopped());
    }
}

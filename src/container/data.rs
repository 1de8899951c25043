//! What outlives a container: one private folder for each, in `data_dir`.
//!
//! Engines do not tell a runtime when they remove a container, so the folder stays for as long as
//! it holds anything. Each kind of thing has a subfolder.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Container, Id, Status, Store};
use crate::snapshot::SnapshotStore;
use crate::stored;

const LABEL: &str = "container.json";
const VERSION: u32 = 1;

/// Says whose a folder is, once the container has gone.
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

/// A container's folder, which need not exist.
#[derive(Clone, Debug)]
pub struct ContainerData {
    path: PathBuf,
}

/// Keeps other commands out of a folder.
#[derive(Debug)]
pub struct Lock(File);

impl Drop for Lock {
    /// Closing would not be enough while a forked child still has the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl ContainerData {
    pub fn new(data_dir: &Path, id: &Id) -> Self {
        Self { path: data_dir.join(id.as_str()) }
    }

    pub(super) fn at(path: PathBuf) -> Self {
        Self { path }
    }

    /// Every folder whose label can be read, oldest first.
    pub fn all(data_dir: &Path) -> Vec<(Self, ContainerInfo)> {
        let folders = fs::read_dir(data_dir).into_iter().flatten().flatten();
        let labelled = |kept: Self| kept.label().ok().flatten().map(|label| (kept, label));
        let mut all: Vec<_> = folders.filter_map(|it| labelled(Self { path: it.path() })).collect();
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
    pub fn lock(&self) -> Result<Lock> {
        ensure!(self.path.is_absolute(), "an older agentvm started the container; restart it");
        let name = self.path.display();
        loop {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.path);
            let folder = made.and_then(|()| File::open(&self.path)).map_err(|error| {
                let error = anyhow::Error::new(error).context(format!("make {name}"));
                anyhow::anyhow!(
                    "{}; set data_dir to another folder",
                    agentvm_sys::errors::host_fault(error)
                )
            })?;
            folder.lock()?;
            let status = folder.metadata()?;
            ensure!(
                status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o077 == 0,
                "{name} is not private to this user; run `chmod 700` on it"
            );
            // The command before us may have removed it.
            if status.nlink() > 0 {
                return Ok(Lock(folder));
            }
        }
    }

    /// Waits until no command on any container is writing to a folder under review. Several
    /// containers may have the same one.
    pub fn lock_host_folders(&self) -> Result<Lock> {
        let data_dir = File::open(self.path.parent().context("data_dir has no parent")?)?;
        Ok(data_dir.lock().map(|()| Lock(data_dir))?)
    }

    pub fn label(&self) -> Result<Option<ContainerInfo>> {
        stored::read(&self.path.join(LABEL), VERSION)
    }

    pub fn set_label(&self, label: &ContainerInfo) -> Result<()> {
        if self.label().is_ok_and(|old| old.as_ref() == Some(label)) {
            return Ok(());
        }
        stored::write(&self.path.join(LABEL), VERSION, label)
    }

    /// The container, if it has not stopped.
    pub fn live_container(&self) -> Option<Container> {
        let label = self.label().ok()??;
        let container = Store::new(label.root).open(&label.id).ok()?;
        (container.status() != Status::Stopped).then_some(container)
    }

    /// Removes the folder if it holds nothing but its label.
    pub fn remove_if_empty(&self) {
        if self.holds_only(&self.path.join(LABEL)) {
            let _ = fs::remove_file(self.path.join(LABEL));
            let _ = fs::remove_dir(&self.path);
        }
    }

    /// Makes the folder, with a copy of those of these subfolders that `other` has.
    pub(super) fn copy_from(&self, other: &Self, subfolders: &[&str]) -> Result<()> {
        DirBuilder::new().mode(0o700).create(&self.path)?;
        for source in subfolders.iter().map(|it| other.path.join(it)).filter(|it| it.exists()) {
            let mut copy = std::process::Command::new("cp");
            let output =
                copy.args(["-a", "--"]).arg(&source).arg(&self.path).output().context("run cp")?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        }
        Ok(())
    }

    /// Removes what a container that has just ended leaves and nobody can want.
    pub(super) fn tidy(&self) {
        if !self.exists() {
            return;
        }
        // A command that has the lock may be waiting for this one.
        let folder = File::open(&self.path).ok().filter(|it| it.try_lock().is_ok());
        if folder.is_some() && self.live_container().is_none() {
            // If this fails, a rewind after the next boot says that the log may be incomplete.
            let _ = SnapshotStore::open(&self.path).and_then(|shelf| shelf.close_log());
        }
        if folder.is_some() && self.close_settled_reviews().is_ok() {
            self.remove_if_empty();
        }
    }

    /// Whether it has nothing but its label and `subfolder`.
    pub fn holds_only(&self, subfolder: &Path) -> bool {
        let is_known =
            |entry: fs::DirEntry| entry.file_name() == LABEL || entry.path() == subfolder;
        fs::read_dir(&self.path).is_ok_and(|mut all| all.all(|it| it.is_ok_and(is_known)))
    }

    pub fn remove(&self) -> Result<()> {
        remove_folder(&self.path)
    }
}

/// Removes a folder and all that is in it, if there is one.
pub(super) fn remove_folder(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("remove {}", path.display())),
    }
}

impl Container {
    pub fn kept(&self) -> ContainerData {
        ContainerData::new(&self.record.settings.data_dir, &self.record.id)
    }
}

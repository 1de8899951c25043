//! Mounts a container's disks before it is built, and writes them out when it ends.
//!
//! guest-init mounts them itself, since the container's device rules may forbid loop devices.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use agentvm_protocol::spec::Container;
use agentvm_sys::mount::{self, Tree};
use anyhow::{Context, Result};
use rustix::mount::UnmountFlags;

use super::{private, storage};
use crate::paths::{DISKS, HOST_TREE};

/// A container that is killed has only seconds to write its disks out, so little may be left to
/// write.
const SYSCTLS: [(&str, &str); 2] =
    [("dirty_expire_centisecs", "500"), ("dirty_background_bytes", "67108864")];

/// The root folders of a container's disks, each with where guest-init has mounted it.
#[derive(Default)]
pub struct Disks(Vec<(PathBuf, File)>);

impl Disks {
    pub fn mount(container: &Container, host: Tree<'_>) -> Result<Self> {
        let mut disks = Self::default();
        for (index, spec) in container.mounts.iter().enumerate() {
            let mounted = storage::disk_for(container, spec, host)
                .with_context(|| format!("error mounting {:?} in the guest", spec.destination))?;
            mounted.into_iter().try_for_each(|it| disks.add(place("engine", index), &it))?;
        }
        for (index, disk) in container.private_disks.iter().enumerate() {
            let file = Path::new(HOST_TREE).join(disk.file.strip_prefix("/")?);
            let mounted = private::mount_disk(&file).context(
                "cannot use the disk of the private folders; free some space in data_dir, or run \
                 `agentvm prune --private` to start afresh",
            )?;
            disks.add(place("private", index), &mounted)?;
        }
        for (name, value) in SYSCTLS.iter().filter(|_| !disks.0.is_empty()) {
            fs::write(format!("/proc/sys/vm/{name}"), value)?;
        }
        Ok(disks)
    }

    fn add(&mut self, place: PathBuf, mounted: &OwnedFd) -> Result<()> {
        fs::create_dir_all(&place)?;
        mount::attach(mounted.as_fd(), mount::locate(&place)?)?;
        let root = File::open(&place)?;
        self.0.push((place, root));
        Ok(())
    }

    /// Writes the disks out, and unmounts those that nothing else uses.
    pub fn close(&mut self) {
        for (place, root) in self.0.drain(..) {
            if let Err(errno) = rustix::fs::syncfs(&root) {
                crate::kernel::log_error(&anyhow::Error::from(errno).context("write out a disk"));
            }
            let _ = rustix::mount::unmount(place, UnmountFlags::DETACH);
        }
    }
}

fn place(kind: &str, index: usize) -> PathBuf {
    format!("{DISKS}/{kind}-{index}").into()
}

/// The disk that takes the place of the container's mount with this index.
pub fn engine_storage(index: usize) -> Option<OwnedFd> {
    mount::locate(place("engine", index)).ok()
}

/// Puts the private folders in their places in the container's `tree`.
pub fn mount_private_folders(container: &Container, tree: Tree<'_>) -> Result<()> {
    for (index, disk) in container.private_disks.iter().enumerate() {
        for folder in &disk.folders {
            private::mount_folder(&place("private", index), folder, &container.process, tree)
                .with_context(|| format!("mount the private folder {:?}", folder.destination))?;
        }
    }
    Ok(())
}

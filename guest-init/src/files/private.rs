//! Makes the folders on a private disk, and mounts them in the container.

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::Path;

use agentvm_protocol::spec::{PrivateFolder, Process};
use agentvm_sys::guest_ioctl::MOUNT_ATTR_KEEP;
use agentvm_sys::mount::{self, Attributes, Tree};
use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, FlockOperation};

use super::copy::copy_tree;
use super::disk::{self, GROUPS};
use super::ext4::{self, DiskState};
use crate::paths::path_of;

/// Where on the disk a folder is filled, before it gets its name.
const DRAFT: &str = "draft";

pub fn mount_disk(path: &Path) -> Result<OwnedFd> {
    let file = File::options().read(true).write(true).open(path)?;
    // The host gives a disk to one sandbox at a time. This holds even if that goes wrong.
    rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).context("lock it")?;
    match ext4::examine(&file, GROUPS)? {
        DiskState::Formatted => {}
        DiskState::Blank => ext4::format(&file, GROUPS).context("format it")?,
        DiskState::Damaged { .. } => bail!("it has lost its superblock"),
    }
    disk::mount(&file)
}

/// `disk` is where the folder's disk is mounted.
pub fn mount_folder(
    disk: &Path,
    folder: &PrivateFolder,
    process: &Process,
    tree: Tree<'_>,
) -> Result<()> {
    let mut ancestors = folder.destination.ancestors().skip(1).enumerate();
    let nearest = ancestors.find_map(|(missing, path)| Some((missing, tree.find(path).ok()?)));
    let (missing, nearest) = nearest.context("the root cannot be read")?;
    if missing > 0 && !folder.makes_parents {
        return Ok(());
    }
    let around = rustix::fs::fstat(nearest)?;
    let hidden = tree.find(&folder.destination).ok().filter(|_| folder.copy_up);
    let target = tree.owned_by(around.st_uid, around.st_gid).make(&folder.destination, true)?;

    let source = disk.join(&folder.path);
    if !source.exists() {
        // A container that starts as root often works as the owner of its project.
        let owner = match process.uid {
            0 => (around.st_uid, around.st_gid),
            uid => (uid, process.gid),
        };
        let draft = disk.join(DRAFT);
        fill(&draft, owner, hidden)?;
        let parent = source.parent().context("the folder has no name")?;
        fs::DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
        fs::rename(draft, &source)?;
    }
    let mounted = mount::clone(CWD, &source, false)?;
    let (set, clear) = (folder.attributes, libc::MOUNT_ATTR__ATIME);
    Attributes { set, clear, ..Attributes::default() }.apply(&mounted)?;
    // A kernel that `agentvm setup` has yet to rebuild does not know it.
    let _ = Attributes { set: MOUNT_ATTR_KEEP, ..Attributes::default() }.apply(&mounted);
    Ok(mount::attach(mounted, target)?)
}

/// Makes a folder that is like `original`, or else is empty and belongs to `owner`.
fn fill(draft: &Path, owner: (u32, u32), original: Option<OwnedFd>) -> Result<()> {
    if draft.exists() {
        fs::remove_dir_all(draft)?;
    }
    fs::create_dir(draft)?;
    let ((uid, gid), mode) = match original {
        Some(original) => {
            copy_tree(&path_of(&original), draft).context("copy what the image has there")?;
            let status = rustix::fs::fstat(original)?;
            ((status.st_uid, status.st_gid), status.st_mode & 0o7777)
        }
        None => (owner, 0o755),
    };
    chown(draft, Some(uid), Some(gid))?;
    Ok(fs::set_permissions(draft, Permissions::from_mode(mode))?)
}

//! Provides a disk for a container engine that runs inside the sandbox.
//!
//! overlayfs cannot keep upper layers on virtio-fs. So a mount at an engine's storage path holds
//! one sparse file, and the container sees the ext4 inside it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use agentvm_protocol::spec::{Container, ENGINE_DISK as DISK, Mount, MountSource};
use agentvm_sys::mount::{self, Tree};
use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, Dir, FlockOperation, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

use super::disk::{self, GROUPS};
use super::ext4::{self, DiskState};

const STORAGE_PATHS: [&str; 6] = [
    "/var/lib/buildkit",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/containers/storage",
    "/var/lib/docker",
    "/var/lib/rancher/k3s",
];
/// Those of rootless engines, in any home.
const ROOTLESS_PATHS: [&str; 5] = [
    ".local/share/buildkit",
    ".local/share/containerd",
    ".local/share/containers",
    ".local/share/containers/storage",
    ".local/share/docker",
];

/// The file system to put in the place of a mount, if an engine is to keep storage there.
pub fn disk_for(container: &Container, spec: &Mount, host: Tree<'_>) -> Result<Option<OwnedFd>> {
    let may_mount = container.process.capabilities.bounding & CapabilitySet::SYS_ADMIN.bits() != 0;
    let is_rootless = ROOTLESS_PATHS.iter().any(|path| spec.destination.ends_with(path));
    let is_wanted = (is_rootless
        || may_mount && STORAGE_PATHS.iter().any(|path| spec.destination == Path::new(path)))
        && spec.source == MountSource::Host
        && spec.attributes & libc::MOUNT_ATTR_RDONLY == 0;
    if !is_wanted {
        return Ok(None);
    }
    let directory = host.find(&spec.destination)?;
    if !mount::is_directory(&directory)? {
        return Ok(None);
    }
    let Some(file) = open_disk(&directory, &spec.destination)? else { return Ok(None) };
    let mounted = disk::mount(&file);
    let mounted =
        mounted.with_context(|| format!("mount {DISK}; check it with e2fsck on the host"))?;
    if is_rootless {
        hand_over(&mounted, &directory, container)?;
    }
    Ok(Some(mounted))
}

/// Gives a new disk to the volume's owner, or to the container's user if the volume is root's.
fn hand_over(root: &OwnedFd, volume: &OwnedFd, container: &Container) -> Result<()> {
    if rustix::fs::fstat(root)?.st_uid != 0 {
        return Ok(());
    }
    let (uid, gid) = match rustix::fs::fstat(volume)? {
        status if status.st_uid != 0 => (status.st_uid, status.st_gid),
        _ => (container.process.uid, container.process.gid),
    };
    // The engine could neither read nor remove it. One that holds files stays.
    let _ = rustix::fs::unlinkat(root, "lost+found", AtFlags::REMOVEDIR);
    let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    Ok(rustix::fs::chownat(root, "", uid, gid, AtFlags::EMPTY_PATH)?)
}

/// A directory that holds other files is left as it is, since a disk would hide them.
fn open_disk(directory: &OwnedFd, destination: &Path) -> Result<Option<File>> {
    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let exists = rustix::fs::statat(directory, DISK, AtFlags::SYMLINK_NOFOLLOW).is_ok();
    let listing = rustix::fs::openat(directory, ".", OFlags::CLOEXEC, Mode::empty())?;
    if !exists && Dir::new(listing)?.nth(2).is_some() {
        return Ok(None);
    }
    let mode = Mode::RUSR | Mode::WUSR;
    let disk = File::from(rustix::fs::openat(directory, DISK, flags | OFlags::CREATE, mode)?);
    match rustix::fs::flock(&disk, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK) => {
            bail!("another container is using this engine storage; give each its own volume")
        }
        locked => locked?,
    }
    let place = destination.display();
    match ext4::examine(&disk, GROUPS).with_context(|| format!("read {DISK}"))? {
        DiskState::Formatted => {}
        DiskState::Blank => {
            ext4::format(&disk, GROUPS).with_context(|| format!("format {DISK}"))?;
        }
        DiskState::Damaged { backup } => {
            let fault = format!("the engine disk for {place} has lost its superblock");
            let appended = || ext4::append_backup(&disk, GROUPS).context(fault.clone());
            let Some(block) = backup.map_or_else(appended, |block| Ok(Some(block)))? else {
                bail!(
                    "{fault}, and too much else for e2fsck to repair it; restore {DISK} from a \
                     copy, or move it out of the volume to start afresh"
                )
            };
            bail!(
                "{fault}; in the volume's folder on the host, run `e2fsck -y -B {} -b {block} {DISK}`",
                ext4::BLOCK
            )
        }
    }
    Ok(Some(disk))
}

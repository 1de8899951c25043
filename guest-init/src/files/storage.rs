//! Provides a disk for a container engine that runs inside the sandbox.
//!
//! overlayfs cannot keep upper layers on virtio-fs. So a mount at an engine's storage path holds
//! one sparse file, and the container sees the ext4 inside it. Freed blocks become holes again.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use agentvm_protocol::spec::{Container, Mount};
use agentvm_sys::{check, mount};
use anyhow::{Context, Result, bail};
use rustix::fs::{AtFlags, Dir, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags;
use rustix::thread::CapabilitySet;

use super::ext4::{self, DiskState};

const STORAGE_PATHS: [&str; 6] = [
    "/var/lib/buildkit",
    "/var/lib/containerd",
    "/var/lib/containers",
    "/var/lib/containers/storage",
    "/var/lib/docker",
    "/var/lib/rancher/k3s",
];
/// Its name carries the version of the arrangement.
const DISK: &str = "agentvm-disk-v1.ext4";
/// 256 GiB, of which the host stores only what is in use.
const DISK_GROUPS: u32 = 2048;

const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const LOOP_AUTOCLEAR: u32 = 4;
/// Keeps the disk's blocks from being cached twice in the guest.
const LOOP_DIRECT_IO: u32 = 16;

/// Linux's `loop_config`, which attaches a file to a loop device.
#[repr(C)]
struct LoopConfig {
    file: i32,
    block_size: u32,
    before_flags: [u32; 13],
    flags: u32,
    after_flags: [u64; 30],
}

/// The mount to put in the place of `directory`, the host's, if an engine is to keep storage there.
pub fn disk_for(
    container: &Container,
    spec: &Mount,
    directory: &OwnedFd,
) -> Result<Option<OwnedFd>> {
    let attributes = MountAttrFlags::from_bits_retain(spec.attributes.try_into()?);
    let is_wanted = STORAGE_PATHS.iter().any(|path| spec.destination == Path::new(path))
        && container.process.capabilities.bounding & CapabilitySet::SYS_ADMIN.bits() != 0
        && !attributes.contains(MountAttrFlags::MOUNT_ATTR_RDONLY)
        && mount::is_directory(directory)?;
    if !is_wanted {
        return Ok(None);
    }
    let control = match File::open("/dev/loop-control") {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
        control => control?,
    };
    let Some(disk) = open_disk(directory, &spec.destination)? else { return Ok(None) };
    let (path, _device) = attach(&control, &disk).context("set up a loop device")?;
    let options = [&format!("source={path}"), "discard", "no_prefetch_block_bitmaps"];
    let mounted = mount::create("ext4", &options, attributes);
    mounted.map(Some).with_context(|| format!("mount {DISK}; check it with e2fsck on the host"))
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
    match ext4::examine(&disk, DISK_GROUPS).with_context(|| format!("read {DISK}"))? {
        DiskState::Formatted => {}
        DiskState::Blank => {
            ext4::format(&disk, DISK_GROUPS).with_context(|| format!("format {DISK}"))?;
        }
        DiskState::Damaged { backup } => {
            let fault = format!("the engine disk for {place} has lost its superblock");
            let appended = || ext4::append_backup(&disk, DISK_GROUPS).context(fault.clone());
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

/// Returns the device's path, and a descriptor that keeps it until it is mounted.
fn attach(control: &File, disk: &File) -> io::Result<(String, File)> {
    // SAFETY: this request takes no argument.
    let number = check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
    let path = format!("/dev/loop{number}");
    let device = File::options().read(true).write(true).open(&path)?;
    let config = LoopConfig {
        file: disk.as_raw_fd(),
        block_size: ext4::BLOCK,
        before_flags: [0; 13],
        flags: LOOP_AUTOCLEAR | LOOP_DIRECT_IO,
        after_flags: [0; 30],
    };
    // SAFETY: the kernel reads one `loop_config`, which outlives the call.
    check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) })?;
    Ok((path, device))
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

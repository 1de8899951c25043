//! Mounts the ext4 that is in a sparse file of the host's. Freed blocks become holes again.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use agentvm_sys::{check, mount};
use anyhow::{Context, Result};
use rustix::mount::MountAttrFlags;

use super::ext4;

/// 256 GiB, of which the host stores only what is in use.
pub const GROUPS: u32 = 2048;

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

/// Returns the file system, not yet attached.
pub fn mount(disk: &File) -> Result<OwnedFd> {
    let (path, _device) = attach(disk).context("set up a loop device")?;
    let options = [&format!("source={path}"), "discard", "no_prefetch_block_bitmaps"];
    Ok(mount::create("ext4", &options, MountAttrFlags::empty())?)
}

/// Returns the device's path, and a descriptor that keeps it until it is mounted.
fn attach(disk: &File) -> io::Result<(String, File)> {
    let control = File::open("/dev/loop-control")?;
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

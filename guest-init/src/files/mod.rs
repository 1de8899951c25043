//! Makes the host's changes to files visible in the guest. Our kernel patch does the work; this
//! says when.

pub mod disks;

mod private;
mod storage;

pub mod copy;
mod disk;
mod ext4;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use agentvm_sys::guest_ioctl::CATCH_UP;
use anyhow::{Context, Result};

use crate::paths::HOST_TREE;

/// Applies the server's notices of changes on the host, whenever it rings.
pub fn serve(mut doorbell: UnixStream, mount: BorrowedFd<'_>) -> Result<()> {
    while doorbell.read(&mut [0; 64])? > 0 {
        catch_up(mount, false).context("apply the host's changes to files")?;
    }
    Ok(())
}

/// Returns once every change that the host has made so far can be seen.
pub fn settle() -> Result<()> {
    let settled = File::open(HOST_TREE).and_then(|mount| catch_up(mount.as_fd(), true));
    settled.context("catch up with the host's changes to files")
}

fn catch_up(mount: BorrowedFd<'_>, unwatched_too: bool) -> io::Result<()> {
    let argument = libc::c_ulong::from(unwatched_too);
    // SAFETY: the argument is an integer.
    match agentvm_sys::check(unsafe { libc::ioctl(mount.as_raw_fd(), CATCH_UP, argument) }) {
        // A kernel without the patch caches nothing for longer than a second.
        Err(error) if error.raw_os_error() == Some(libc::ENOTTY) => Ok(()),
        result => result.map(drop),
    }
}

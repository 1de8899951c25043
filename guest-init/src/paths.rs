//! Names the mount points in guest-init's own root, and the files that it has open.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

/// Where the host's tree is mounted, and stays as the host made it.
pub const HOST_TREE: &str = "/host";
/// Where the container's root is put together.
pub const CONTAINER_ROOT: &str = "/container";
/// Where disks are mounted until the container has them.
pub const DISKS: &str = "/disks";

pub fn path_of(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

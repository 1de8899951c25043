//! Tells cgroup v1 from v2, by what the host has mounted.

use std::path::Path;

use rustix::fs::{FsWord, statfs};
use serde::{Deserialize, Serialize};

pub const MOUNT: &str = "/sys/fs/cgroup";
pub const CGROUP1_MAGIC: FsWord = 0x0027_e0eb;
pub const CGROUP2_MAGIC: FsWord = 0x6367_7270;

/// The version of cgroups that a host uses.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Version {
    /// With or without an empty cgroup2 hierarchy beside the others.
    V1,
    V2,
}

pub fn is_mounted(path: &Path, magic: FsWord) -> bool {
    statfs(path).is_ok_and(|found| found.f_type == magic)
}

impl Version {
    pub fn of_host() -> Self {
        if is_mounted(Path::new(MOUNT), CGROUP2_MAGIC) { Self::V2 } else { Self::V1 }
    }
}

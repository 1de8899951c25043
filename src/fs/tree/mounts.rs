//! Remembers what kind of file system each mount in the view has.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use agentvm_sys::fanotify::FileSystemId;
use rustix::fs::FileType;
use rustix::io::Result;
use rustix::time::ClockId;

use crate::fs::message::errno;
use crate::fs::status::{FileIdentity, FileStatus};

const BCACHEFS: i64 = 0xca45_1a4e;
const ZFS: i64 = 0x2fc1_2fc1;
/// File systems that only this kernel changes. Others, such as NFS, change behind a watch's back.
const LOCAL: [i64; 8] = [
    BCACHEFS,
    libc::BTRFS_SUPER_MAGIC,
    libc::EXT4_SUPER_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    libc::OVERLAYFS_SUPER_MAGIC,
    libc::TMPFS_MAGIC,
    libc::XFS_SUPER_MAGIC,
    ZFS,
];

/// The properties of one mount's file system that matter for watching it.
#[derive(Clone, Copy)]
pub struct FileSystem {
    pub id: FileSystemId,
    pub reports_every_change: bool,
    is_overlay: bool,
}

/// The file systems of the mounts that the guest has reached, by mount id.
pub struct Mounts {
    rootfs: u64,
    known: HashMap<u64, FileSystem>,
    started: SystemTime,
}

impl Mounts {
    pub fn new(rootfs: u64) -> Self {
        // Files take their times from the coarse clock.
        let now = rustix::time::clock_gettime(ClockId::RealtimeCoarse);
        let started = SystemTime::UNIX_EPOCH + now.try_into().unwrap_or(Duration::ZERO);
        Self { rootfs, known: HashMap::new(), started }
    }

    pub fn learn(&mut self, file: FileIdentity, descriptor: impl AsFd) -> Result<FileSystem> {
        let is_private = self.is_private(file);
        match self.known.entry(file.mount) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(unknown) => {
                let kind = rustix::fs::fstatfs(&descriptor)?.f_type;
                Ok(*unknown.insert(FileSystem {
                    id: FileSystemId::of(descriptor.as_fd()).map_err(|error| errno(&error))?,
                    reports_every_change: is_private || LOCAL.contains(&kind),
                    is_overlay: kind == libc::OVERLAYFS_SUPER_MAGIC,
                }))
            }
        }
    }

    /// Whether a file is in the container's own root file system, and not in a bind mount.
    pub fn is_private(&self, file: FileIdentity) -> bool {
        file.mount == self.rootfs
    }

    /// Whether this may be a hard link in a lower layer, which a change parts from its other names.
    pub fn is_link_in_image(&self, status: &FileStatus) -> bool {
        status.links() > 1
            && status.kind() != FileType::Directory
            && self.is_overlay(status.identity())
            && status.changed_before(self.started)
    }

    pub fn is_overlay(&self, file: FileIdentity) -> bool {
        self.known.get(&file.mount).is_some_and(|known| known.is_overlay)
    }
}

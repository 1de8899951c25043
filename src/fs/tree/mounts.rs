//! Remembers what kind of file system each mount in the view has.

use std::os::fd::BorrowedFd;
use std::time::{Duration, SystemTime};

use agentvm_sys::fanotify::FileSystemId;
use rustix::fs::FileType;
use rustix::io::Result;
use rustix::time::ClockId;

use crate::fs::message::errno;
use crate::fs::status::{FileIdentity, FileStatus, MountId};
use crate::fs::table::Table;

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

/// Those that can read without waiting, and so can tell whether they have the bytes cached.
const WITH_NOWAIT: [i64; 4] = [
    libc::BTRFS_SUPER_MAGIC,
    libc::EXT4_SUPER_MAGIC,
    libc::F2FS_SUPER_MAGIC,
    libc::XFS_SUPER_MAGIC,
];

/// What the server needs to know of one mount's file system.
#[derive(Clone, Copy)]
pub struct FileSystem {
    pub id: FileSystemId,
    kind: i64,
    device: u64,
}

impl FileSystem {
    pub fn of(file: BorrowedFd<'_>, identity: FileIdentity) -> Result<Self> {
        let id = FileSystemId::of(file).map_err(|error| errno(&error))?;
        Ok(Self { id, kind: rustix::fs::fstatfs(file)?.f_type, device: identity.device })
    }

    fn is_local(&self) -> bool {
        LOCAL.contains(&self.kind)
    }
}

/// The file systems of the mounts that the guest has reached, by mount id.
pub struct Mounts {
    rootfs: MountId,
    known: Table<MountId, FileSystem>,
    started: SystemTime,
}

impl Mounts {
    pub fn new(rootfs: MountId) -> Self {
        // Files take their times from the coarse clock.
        let now = rustix::time::clock_gettime(ClockId::RealtimeCoarse);
        let started = SystemTime::UNIX_EPOCH + now.try_into().unwrap_or(Duration::ZERO);
        Self { rootfs, known: Table::default(), started }
    }

    pub fn get(&self, mount: MountId) -> Option<FileSystem> {
        self.known.get(&mount).copied()
    }

    pub fn insert(&mut self, mount: MountId, file_system: FileSystem) {
        self.known.insert(mount, file_system);
    }

    pub fn is_local(&self, mount: MountId) -> bool {
        self.known.get(&mount).is_some_and(FileSystem::is_local)
    }

    /// Whether others may change the mount unseen, and its calls may hang. The container's root
    /// never counts, since no one else changes it, and nothing can run without it.
    pub fn is_remote(&self, mount: MountId) -> bool {
        mount != self.rootfs && self.known.get(&mount).is_some_and(|it| !it.is_local())
    }

    pub fn is_served_inline(&self, mount: MountId) -> bool {
        mount == self.rootfs || self.is_local(mount)
    }

    /// Whether a file's mount is remote, or is new and could be. Even asking that may hang.
    pub fn may_block(&self, file: FileIdentity) -> bool {
        if self.known.contains_key(&file.mount) {
            return self.is_remote(file.mount);
        }
        let is_on_disk = rustix::fs::major(file.device) != 0;
        !is_on_disk && !self.known.values().any(|it| it.device == file.device && it.is_local())
    }

    pub fn can_read_cached(&self, mount: MountId) -> bool {
        self.known.get(&mount).is_some_and(|known| WITH_NOWAIT.contains(&known.kind))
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
        self.known.get(&file.mount).is_some_and(|known| known.kind == libc::OVERLAYFS_SUPER_MAGIC)
    }
}

//! Reads a file's status from the host, and derives its identity from that.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;
use std::time::SystemTime;

use rustix::fs::{AtFlags, FileType, Statx, StatxFlags, StatxTimestamp};
use rustix::io::Result;

use super::name::Name;
use super::wire::Attr;

/// The host's number for a mount.
pub type MountId = u64;

/// Identifies a file as seen through one mount. The same file through another may have other
/// rights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    pub mount: MountId,
    pub device: u64,
    pub inode: u64,
    /// Tells apart names of one inode that must not share a node. Otherwise 0.
    pub alias: u64,
}

/// A value that changes whenever a file's contents may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ContentStamp(u64);

/// The result of `statx` for one file.
pub struct FileStatus(Statx);

impl FileStatus {
    pub fn of(file: impl AsFd) -> Result<Self> {
        Self::get(file, c"", AtFlags::EMPTY_PATH)
    }

    pub fn at(directory: impl AsFd, name: &Name) -> Result<Self> {
        Self::get(directory, name.as_c_str(), AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT)
    }

    /// What the host has cached of an entry, or of the file itself. It asks no remote file system.
    pub fn cached(file: impl AsFd, entry: Option<&Name>) -> Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        Self::get(file, entry.map_or(c"", Name::as_c_str), flags | AtFlags::STATX_DONT_SYNC)
    }

    /// Like [`FileStatus::at`], for a name that the directory has listed.
    pub fn of_entry(directory: impl AsFd, name: &[u8]) -> Result<Self> {
        Self::get(directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT)
    }

    fn get(start: impl AsFd, path: impl rustix::path::Arg, flags: AtFlags) -> Result<Self> {
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
        rustix::fs::statx(start, path, flags, wanted).map(Self)
    }

    pub fn identity(&self) -> FileIdentity {
        let device = rustix::fs::makedev(self.0.stx_dev_major, self.0.stx_dev_minor);
        FileIdentity { mount: self.0.stx_mnt_id, device, inode: self.0.stx_ino, alias: 0 }
    }

    /// Tells a file from an earlier one that had its inode number.
    pub fn birth(&self) -> i64 {
        nanoseconds(self.0.stx_btime)
    }

    /// In nanoseconds since the Unix epoch.
    pub fn modified(&self) -> i64 {
        nanoseconds(self.0.stx_mtime)
    }

    pub fn changed(&self) -> i64 {
        nanoseconds(self.0.stx_ctime)
    }

    pub fn owner(&self) -> (u32, u32) {
        (self.0.stx_uid, self.0.stx_gid)
    }

    /// The device that a special file stands for.
    pub fn special_device(&self) -> u64 {
        rustix::fs::makedev(self.0.stx_rdev_major, self.0.stx_rdev_minor)
    }

    pub fn changed_before(&self, time: SystemTime) -> bool {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        i128::from(nanoseconds(self.0.stx_ctime)) < since_epoch.as_nanos().cast_signed()
    }

    pub fn stamp(&self) -> ContentStamp {
        let mut hasher = DefaultHasher::new();
        let Statx { stx_mtime, stx_ctime, stx_size, .. } = self.0;
        (nanoseconds(stx_mtime), nanoseconds(stx_ctime), stx_size).hash(&mut hasher);
        ContentStamp(hasher.finish())
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode())
    }

    pub fn mode(&self) -> u32 {
        self.0.stx_mode.into()
    }

    pub fn size(&self) -> u64 {
        self.0.stx_size
    }

    pub fn links(&self) -> u32 {
        self.0.stx_nlink
    }

    pub fn to_attr(&self, ino: u64, flags: u32) -> Attr {
        let host = &self.0;
        let (major, minor) = (host.stx_rdev_major, host.stx_rdev_minor);
        Attr {
            ino,
            size: host.stx_size,
            blocks: host.stx_blocks,
            atime: host.stx_atime.tv_sec,
            mtime: host.stx_mtime.tv_sec,
            ctime: host.stx_ctime.tv_sec,
            atime_nsec: host.stx_atime.tv_nsec,
            mtime_nsec: host.stx_mtime.tv_nsec,
            ctime_nsec: host.stx_ctime.tv_nsec,
            mode: self.mode(),
            nlink: host.stx_nlink,
            uid: host.stx_uid,
            gid: host.stx_gid,
            rdev: (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12),
            block_size: host.stx_blksize,
            flags,
        }
    }
}

fn nanoseconds(time: StatxTimestamp) -> i64 {
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
}

//! Reads a file's status from the host, and derives its identity from that.

use std::hash::BuildHasher;
use std::os::fd::AsFd;
use std::time::SystemTime;

use foldhash::quality::FixedState;
use rustix::fs::{AtFlags, FileType, StatxFlags};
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

/// What the host says of one file.
pub struct FileStatus {
    identity: FileIdentity,
    birth: i64,
    special_device: u64,
    /// Without the inode number and the flags, which are the guest's.
    attr: Attr,
}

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
        let host = rustix::fs::statx(start, path, flags, wanted)?;
        let device = rustix::fs::makedev(host.stx_dev_major, host.stx_dev_minor);
        Ok(Self {
            identity: FileIdentity {
                mount: host.stx_mnt_id,
                device,
                inode: host.stx_ino,
                alias: 0,
            },
            birth: nanoseconds(host.stx_btime.tv_sec, host.stx_btime.tv_nsec),
            special_device: rustix::fs::makedev(host.stx_rdev_major, host.stx_rdev_minor),
            attr: Attr {
                size: host.stx_size,
                blocks: host.stx_blocks,
                atime: host.stx_atime.tv_sec,
                mtime: host.stx_mtime.tv_sec,
                ctime: host.stx_ctime.tv_sec,
                atime_nsec: host.stx_atime.tv_nsec,
                mtime_nsec: host.stx_mtime.tv_nsec,
                ctime_nsec: host.stx_ctime.tv_nsec,
                mode: host.stx_mode.into(),
                nlink: host.stx_nlink,
                uid: host.stx_uid,
                gid: host.stx_gid,
                block_size: host.stx_blksize,
                ..Attr::default()
            },
        })
    }

    /// Like [`FileStatus::of`], for a file whose mount and time of birth are known. That leaves
    /// `fstat`, which takes under half as long since it has no path.
    pub fn of_known(file: impl AsFd, mount: MountId, birth: i64) -> Result<Self> {
        fn narrow(value: impl TryInto<u32>) -> u32 {
            value.try_into().unwrap_or(u32::MAX)
        }
        let host = rustix::fs::fstat(file)?;
        Ok(Self {
            identity: FileIdentity { mount, device: host.st_dev, inode: host.st_ino, alias: 0 },
            birth,
            special_device: host.st_rdev,
            attr: Attr {
                size: host.st_size.cast_unsigned(),
                blocks: host.st_blocks.cast_unsigned(),
                atime: host.st_atime,
                mtime: host.st_mtime,
                ctime: host.st_ctime,
                atime_nsec: narrow(host.st_atime_nsec),
                mtime_nsec: narrow(host.st_mtime_nsec),
                ctime_nsec: narrow(host.st_ctime_nsec),
                mode: host.st_mode,
                nlink: narrow(host.st_nlink),
                uid: host.st_uid,
                gid: host.st_gid,
                block_size: narrow(host.st_blksize),
                ..Attr::default()
            },
        })
    }

    pub fn identity(&self) -> FileIdentity {
        self.identity
    }

    /// Tells a file from an earlier one that had its inode number.
    pub fn birth(&self) -> i64 {
        self.birth
    }

    /// In nanoseconds since the Unix epoch.
    pub fn modified(&self) -> i64 {
        nanoseconds(self.attr.mtime, self.attr.mtime_nsec)
    }

    pub fn changed(&self) -> i64 {
        nanoseconds(self.attr.ctime, self.attr.ctime_nsec)
    }

    pub fn owner(&self) -> (u32, u32) {
        (self.attr.uid, self.attr.gid)
    }

    /// The device that a special file stands for.
    pub fn special_device(&self) -> u64 {
        self.special_device
    }

    pub fn changed_before(&self, time: SystemTime) -> bool {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        i128::from(self.changed()) < since_epoch.as_nanos().cast_signed()
    }

    pub fn stamp(&self) -> ContentStamp {
        ContentStamp(FixedState::default().hash_one((self.modified(), self.changed(), self.size())))
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode())
    }

    pub fn mode(&self) -> u32 {
        self.attr.mode
    }

    pub fn size(&self) -> u64 {
        self.attr.size
    }

    pub fn links(&self) -> u32 {
        self.attr.nlink
    }

    pub fn to_attr(&self, ino: u64, flags: u32) -> Attr {
        let [major, minor] =
            [rustix::fs::major, rustix::fs::minor].map(|it| it(self.special_device));
        let rdev = (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12);
        Attr { ino, rdev, flags, ..self.attr }
    }
}

fn nanoseconds(seconds: i64, fraction: u32) -> i64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(fraction.into())
}

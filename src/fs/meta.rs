//! Reads a file's metadata, and sets a file back to it.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::File;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::descriptors::path_of;
use super::owner::Owner;
use super::status::FileStatus;

/// Linux's limit for a value, and for a list of names.
pub const MAX_XATTR: usize = 65536;
/// The host's to choose, and none of the guest's business.
pub const SELINUX_LABEL: &CStr = c"security.selinux";
const NANOSECONDS: i64 = 1_000_000_000;

/// All of a file but its contents: mode, owner, size, time, link target and extended attributes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileMetadata {
    mode: u32,
    uid: u32,
    gid: u32,
    device: u64,
    /// 0 for all but regular files.
    pub size: u64,
    pub modified: i64,
    target: Vec<u8>,
    xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl FileMetadata {
    pub fn of(file: BorrowedFd<'_>, status: &FileStatus) -> Result<Self> {
        let target = match status.kind() {
            FileType::Symlink => rustix::fs::readlinkat(file, c"", Vec::new())?.into_bytes(),
            _ => Vec::new(),
        };
        let (uid, gid) = status.owner();
        Ok(Self {
            mode: status.mode(),
            uid,
            gid,
            device: status.special_device(),
            size: if status.kind() == FileType::RegularFile { status.size() } else { 0 },
            modified: status.modified(),
            target,
            xattrs: xattrs(file)?,
        })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    /// As `stat` gives it, for which a link is as long as its target.
    pub fn apparent_size(&self) -> u64 {
        self.size + self.target.len() as u64
    }

    /// Without the setuid, setgid and sticky bits.
    pub fn permissions(&self) -> Mode {
        Mode::from_raw_mode(self.mode & 0o777)
    }

    /// Whether the kind, the permissions, the size and a link's target are the same.
    pub fn looks_like(&self, other: &Self) -> bool {
        (self.kind(), self.permissions(), self.size, &self.target)
            == (other.kind(), other.permissions(), other.size, &other.target)
    }

    /// Makes an empty file of this kind, which only its owner can use so far.
    pub fn make(&self, directory: BorrowedFd<'_>, name: &[u8]) -> Result<()> {
        match self.kind() {
            FileType::Directory => rustix::fs::mkdirat(directory, name, Mode::RWXU),
            FileType::Symlink => rustix::fs::symlinkat(self.target.as_slice(), directory, name),
            kind => {
                rustix::fs::mknodat(directory, name, kind, Mode::RUSR | Mode::WUSR, self.device)
            }
        }
    }

    /// Gives a file these attributes. An owner or capability that is not ours to give is left out.
    pub fn apply(&self, file: BorrowedFd<'_>) -> Result<()> {
        let unless_forbidden = |result| match result {
            Err(Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP) => Ok(()),
            result => result,
        };
        // A change of owner clears privilege bits and capabilities, so it comes first.
        if FileStatus::of(file)?.owner() != (self.uid, self.gid) {
            unless_forbidden(Owner { uid: self.uid, gid: self.gid }.take(file))?;
        }
        let present = xattrs(file)?;
        for name in present.keys().filter(|name| !self.xattrs.contains_key(*name)) {
            unless_forbidden(rustix::fs::removexattr(path_of(file), name.as_slice()))?;
        }
        for (name, value) in self.xattrs.iter().filter(|it| present.get(it.0) != Some(it.1)) {
            let flags = XattrFlags::empty();
            unless_forbidden(rustix::fs::setxattr(path_of(file), name.as_slice(), value, flags))?;
        }
        if FileStatus::of(file)?.mode() != self.mode && self.kind() != FileType::Symlink {
            rustix::fs::chmodat(
                CWD,
                path_of(file),
                Mode::from_raw_mode(self.mode),
                AtFlags::empty(),
            )?;
        }
        set_modified(file, self.modified)
    }
}

pub fn set_modified(file: BorrowedFd<'_>, time: i64) -> Result<()> {
    rustix::fs::utimensat(CWD, path_of(file), &timestamps(time), AtFlags::empty())
}

/// For setting a file's time of modification, in nanoseconds since the Unix epoch, and no other.
pub fn timestamps(time: i64) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
        last_modification: Timespec {
            tv_sec: time.div_euclid(NANOSECONDS),
            tv_nsec: time.rem_euclid(NANOSECONDS),
        },
    }
}

/// Opens a regular file that is held.
pub fn reopen(file: BorrowedFd<'_>, access: OFlags) -> Result<File> {
    let flags = access | OFlags::CLOEXEC | OFlags::NONBLOCK;
    rustix::fs::openat(CWD, path_of(file), flags, Mode::empty()).map(File::from)
}

fn xattrs(file: BorrowedFd<'_>) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    if matches!(rustix::fs::listxattr(path_of(file), &mut [0u8; 1]), Ok(0) | Err(Errno::OPNOTSUPP))
    {
        return Ok(BTreeMap::new());
    }
    let (mut list, mut value) = (vec![0; MAX_XATTR], vec![0; MAX_XATTR]);
    let len = rustix::fs::listxattr(path_of(file), &mut list)?;
    let names = list[..len]
        .split(|&byte| byte == 0)
        .filter(|&it| !it.is_empty() && it != SELINUX_LABEL.to_bytes());
    let read = |name: &[u8]| {
        let len = rustix::fs::getxattr(path_of(file), name, &mut value).ok()?;
        Some((name.to_vec(), value[..len].to_vec()))
    };
    Ok(names.filter_map(read).collect())
}

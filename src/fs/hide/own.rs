//! Tells the guest's own files from the host's, among those whose names are hidden.
//!
//! The guest's file carries a mark: an extended attribute with the SHA-256 of what the guest wrote.
//! The file is visible for as long as its contents have that digest, so a write from outside hides
//! it. A forged mark would gain nothing, since making one takes knowing the contents. The mark
//! stays with the file through restarts and forks, and the undo log restores it with the bytes.
//!
//! Reads are answered from the bytes that were checked, and a new digest comes from those bytes and
//! the guest's. Neither reads the disk again, where the host may have written meanwhile.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::io::Read;
use std::os::fd::BorrowedFd;

use rustix::fs::{FileType, OFlags, XattrFlags};
use rustix::io::{Errno, Result};
use sha2::{Digest, Sha256};

use crate::fs::descriptors::path_of;
use crate::fs::message::errno;
use crate::fs::meta;
use crate::fs::status::{ContentStamp, FileIdentity, FileStatus};

/// The guest can neither see nor set this attribute.
pub const MARK: &CStr = c"user.agentvm.guest.v1";
/// A directory's mark. Each file in it has its own.
const DIRECTORY: &[u8] = b"directory";
/// Such a file is held in memory whole.
const MAX_SIZE: usize = 16 << 20;
/// Enough for a copy from one such file to another.
const MAX_CACHED: usize = 2;

/// The verified contents of a file that the guest made under a hidden name.
#[derive(Default)]
pub struct OwnFile {
    bytes: Vec<u8>,
    /// Has taken in `bytes`, so that appending does not hash them again.
    hasher: Sha256,
    /// The file as it was when it held these bytes.
    version: (FileIdentity, i64, ContentStamp),
}

fn version(status: &FileStatus) -> (FileIdentity, i64, ContentStamp) {
    (status.identity(), status.birth(), status.stamp())
}

impl OwnFile {
    /// Reads a regular file, whoever wrote it.
    fn read(file: BorrowedFd<'_>, status: &FileStatus) -> Result<Self> {
        if status.kind() != FileType::RegularFile {
            return Err(Errno::ACCESS);
        }
        let mut bytes = Vec::with_capacity(within_limit(status.size())?);
        let mut reader = meta::reopen(file, OFlags::RDONLY)?.take(status.size());
        reader.read_to_end(&mut bytes).map_err(|error| errno(&error))?;
        Ok(Self { hasher: Sha256::new_with_prefix(&bytes), bytes, version: version(status) })
    }

    /// `None` unless the file is the guest's.
    fn verify(file: BorrowedFd<'_>, status: &FileStatus) -> Option<Self> {
        let mark = mark_of(file)?;
        Self::read(file, status).ok().filter(|it| it.hasher.clone().finalize()[..] == mark)
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Up to `len` bytes from `offset` on.
    pub fn bytes(&self, offset: u64, len: usize) -> &[u8] {
        let rest = usize::try_from(offset).ok().and_then(|it| self.bytes.get(it..));
        rest.map_or(&[], |rest| &rest[..len.min(rest.len())])
    }

    /// Returns how many of the bytes were written.
    pub fn write(&mut self, file: BorrowedFd<'_>, offset: u64, data: &[u8]) -> Result<usize> {
        let start = within_limit(offset.saturating_add(data.len() as u64))? - data.len();
        let data = &data[..rustix::io::pwrite(file, data, offset)?];
        if start == self.bytes.len() || data.is_empty() {
            self.bytes.extend(data);
            self.hasher.update(data);
        } else {
            self.bytes.resize(self.bytes.len().max(start + data.len()), 0);
            self.bytes[start..][..data.len()].copy_from_slice(data);
            self.hasher = Sha256::new_with_prefix(&self.bytes);
        }
        self.mark(file).map(|()| data.len())
    }

    pub fn truncate(&mut self, file: BorrowedFd<'_>, size: u64) -> Result<()> {
        self.bytes.resize(within_limit(size)?, 0);
        self.hasher = Sha256::new_with_prefix(&self.bytes);
        rustix::fs::ftruncate(file, size)?;
        self.mark(file)
    }

    fn mark(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        set_mark(file, &self.hasher.clone().finalize())?;
        self.version = version(&FileStatus::of(file)?);
        Ok(())
    }
}

/// Caches the contents of the last files that the guest used under hidden names. One whose times or
/// size have changed is checked again.
#[derive(Default)]
pub struct OwnFiles(VecDeque<OwnFile>);

impl OwnFiles {
    /// Fails with `ESTALE` unless the file is the guest's. The caller should [`keep`] the result.
    ///
    /// [`keep`]: Self::keep
    pub fn take(&mut self, file: BorrowedFd<'_>) -> Result<OwnFile> {
        let status = FileStatus::of(file)?;
        let cached = self.forget(&status).filter(|it| it.version == version(&status));
        cached.or_else(|| OwnFile::verify(file, &status)).ok_or(Errno::STALE)
    }

    pub fn keep(&mut self, file: OwnFile) {
        self.0.truncate(MAX_CACHED - 1);
        self.0.push_front(file);
    }

    /// Goes by the disk alone, since times are too coarse to show every write.
    pub fn is_own(&mut self, file: BorrowedFd<'_>, status: &FileStatus) -> bool {
        if status.kind() == FileType::Directory {
            return mark_of(file).is_some_and(|mark| mark == DIRECTORY);
        }
        self.forget(status);
        OwnFile::verify(file, status).map(|it| self.keep(it)).is_some()
    }

    fn forget(&mut self, status: &FileStatus) -> Option<OwnFile> {
        self.0.remove(self.0.iter().position(|it| it.version.0 == status.identity())?)
    }
}

/// Marks an empty file or directory that the guest has just made.
pub fn mark_new(file: BorrowedFd<'_>) -> Result<()> {
    match FileStatus::of(file)?.kind() {
        FileType::Directory => set_mark(file, DIRECTORY),
        _ => OwnFile::default().mark(file),
    }
}

/// Marks a regular file that the guest can read as it is, before it gets a hidden name.
pub fn mark_visible(file: BorrowedFd<'_>) -> Result<()> {
    OwnFile::read(file, &FileStatus::of(file)?)?.mark(file)
}

fn mark_of(file: BorrowedFd<'_>) -> Option<Vec<u8>> {
    let mut value = [0; 32];
    let len = rustix::fs::getxattr(path_of(file), MARK, &mut value).ok()?;
    Some(value[..len].to_vec())
}

fn set_mark(file: BorrowedFd<'_>, value: &[u8]) -> Result<()> {
    match rustix::fs::setxattr(path_of(file), MARK, value, XattrFlags::empty()) {
        // On such a file system the guest cannot have the name.
        Err(Errno::OPNOTSUPP) => Err(Errno::ACCESS),
        result => result,
    }
}

fn within_limit(size: u64) -> Result<usize> {
    usize::try_from(size).ok().filter(|&size| size <= MAX_SIZE).ok_or(Errno::FBIG)
}

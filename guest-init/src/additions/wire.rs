//! Reads and writes the FUSE messages that the [server](super::server) needs, as `linux/fuse.h`
//! lays them out.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Stat, StatVfs};
use rustix::io::{Errno, Result};

use super::directory::Entry;

pub const MAX_WRITE: u32 = 64 << 10;
pub const MAX_REQUEST_LEN: usize = MAX_WRITE as usize + 4096;

/// The requests that are answered. For the others, the kernel falls back on these or on itself.
pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const BATCH_FORGET: u32 = 42;
}

/// The bits that say what a `SETATTR` changes.
pub mod change {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
}

/// In a `GETATTR`: it is for an open file.
pub const GETATTR_HANDLE: u32 = 1;

/// The part of a request that has not been read yet.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(Errno::INVAL)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_ne_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_ne_bytes)
    }

    pub fn name(&mut self) -> Result<&'a OsStr> {
        let len = self.0.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?;
        Ok(OsStr::from_bytes(&self.bytes(len + 1)?[..len]))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| Errno::INVAL)
    }
}

/// Linux's `fuse_in_header`.
pub struct Header {
    pub opcode: u32,
    pub unique: u64,
    pub node: u64,
    pub uid: u32,
    pub gid: u32,
}

impl Header {
    pub fn read(fields: &mut Fields<'_>) -> Result<Self> {
        let (_len, opcode, unique, node) =
            (fields.u32()?, fields.u32()?, fields.u64()?, fields.u64()?);
        let (uid, gid, _process) = (fields.u32()?, fields.u32()?, fields.u64()?);
        Ok(Self { opcode, unique, node, uid, gid })
    }
}

/// Linux's `fuse_read_in` and `fuse_write_in`.
pub struct Transfer {
    pub handle: u64,
    pub offset: u64,
    pub len: usize,
}

impl Transfer {
    pub fn read(fields: &mut Fields<'_>) -> Result<Self> {
        let (handle, offset, len) = (fields.u64()?, fields.u64()?, fields.u32()? as usize);
        fields.bytes(20).map(|_| Self { handle, offset, len })
    }
}

/// Linux's `fuse_setattr_in`.
pub struct NewAttributes {
    /// Bits of [`change`].
    pub changes: u32,
    pub size: u64,
    /// The seconds and nanoseconds of the last access, and of the last modification.
    pub times: [(u64, u32); 2],
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl NewAttributes {
    pub fn read(fields: &mut Fields<'_>) -> Result<Self> {
        let (changes, _, size, _) =
            (fields.u32()?, fields.bytes(12)?, fields.u64()?, fields.u64()?);
        let (accessed, modified, _) = (fields.u64()?, fields.u64()?, fields.u64()?);
        let times = [(accessed, fields.u32()?), (modified, fields.u32()?)];
        let (_, mode, _) = (fields.u32()?, fields.u32()?, fields.u32()?);
        Ok(Self { changes, size, times, mode, uid: fields.u32()?, gid: fields.u32()? })
    }
}

/// Lays out a structure whose 64-bit fields come before its 32-bit ones.
#[expect(clippy::cast_possible_truncation, reason = "the callers give these fields 32 bits")]
fn pack(wide: &[u64], narrow: &[u64]) -> Vec<u8> {
    let wide = wide.iter().flat_map(|field| field.to_ne_bytes());
    wide.chain(narrow.iter().flat_map(|&field| (field as u32).to_ne_bytes())).collect()
}

pub fn reply(unique: u64, outcome: std::result::Result<Vec<u8>, i32>) -> Vec<u8> {
    let (error, body) = outcome.map_or_else(|errno| (-errno, Vec::new()), |body| (0, body));
    let start = pack(&[], &[16 + body.len() as u64, error.cast_unsigned().into()]);
    [start, pack(&[unique], &[]), body].concat()
}

pub fn init() -> Vec<u8> {
    let (major, minor, big_writes, has_more_flags, direct_io_allows_mmap) =
        (7, 39, 1 << 5, 1 << 30, 1 << 4);
    let flags = big_writes | has_more_flags;
    let mut reply =
        pack(&[], &[major, minor, 0, flags, 0, MAX_WRITE.into(), 1, 0, direct_io_allows_mmap]);
    reply.resize(64, 0);
    reply
}

/// In this and the next, the times for which the kernel may cache the answer are zero.
pub fn entry(node: u64, status: &Stat) -> Vec<u8> {
    [pack(&[node, 0, 0, 0], &[0, 0]), file_attributes(status)].concat()
}

pub fn attributes(status: &Stat) -> Vec<u8> {
    [pack(&[0], &[0, 0]), file_attributes(status)].concat()
}

fn file_attributes(it: &Stat) -> Vec<u8> {
    let wide = [it.st_size, it.st_blocks, it.st_atime, it.st_mtime, it.st_ctime];
    let nanoseconds = [it.st_atime_nsec, it.st_mtime_nsec, it.st_ctime_nsec];
    let (mode, uid, gid) = (it.st_mode.into(), it.st_uid.into(), it.st_gid.into());
    let rest = [mode, widen(it.st_nlink), uid, gid, it.st_rdev, MAX_WRITE.into(), 0];
    [pack(&[it.st_ino], &[]), pack(&wide.map(i64::cast_unsigned), &nanoseconds), pack(&[], &rest)]
        .concat()
}

/// For a field whose width depends on the architecture.
fn widen(number: impl Into<u64>) -> u64 {
    number.into()
}

/// A file is opened for direct I/O, because its readers and its writers see different contents.
pub fn opened(handle: u64, is_file: bool) -> Vec<u8> {
    pack(&[handle], &[is_file.into(), 0])
}

pub fn written(len: usize) -> Vec<u8> {
    pack(&[], &[len as u64, 0])
}

pub fn file_system_status(it: &StatVfs) -> Vec<u8> {
    let counts = [it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree];
    pack(&counts, &[it.f_bsize, it.f_namemax, it.f_frsize, 0, 0, 0, 0, 0, 0, 0])
}

/// `next` is the offset of the entry after this one.
pub fn directory_entry(entry: &Entry, next: u64) -> Vec<u8> {
    let (name, kind) = (entry.name.as_bytes(), entry.kind.as_raw_mode() >> 12);
    let mut record = pack(&[entry.inode, next], &[name.len() as u64, kind.into()]);
    record.extend(name);
    record.resize(record.len().next_multiple_of(8), 0);
    record
}

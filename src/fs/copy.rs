//! Copies single files into the private tree of a mount under review, or leaves placeholders there.
//!
//! A placeholder is an empty directory, or a sparse file of the right size, with a mark. It stands
//! for whatever the owner's folder has at the same path.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::meta::timestamps;
use super::status::FileStatus;

/// The extended attribute that marks a placeholder. The guest can neither see nor set it.
pub const PLACEHOLDER_MARK: &CStr = c"user.agentvm.placeholder";
/// Copying a file up to this size costs about as much as making its placeholder.
pub const SMALL_FILE_LEN: u64 = 64 << 10;

/// A file's mode, size and time of modification, which tell its versions apart without reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileState {
    /// Its kind and permissions, without the setuid, setgid and sticky bits.
    pub mode: u32,
    /// 0 for a directory, like `modified`.
    pub size: u64,
    pub modified: i64,
}

impl FileState {
    /// `None` for a socket, a FIFO or a device, none of which is ever copied.
    pub fn of(status: &FileStatus) -> Option<Self> {
        let mode = status.mode() & (libc::S_IFMT | 0o777);
        match status.kind() {
            FileType::Directory => Some(Self { mode, size: 0, modified: 0 }),
            FileType::RegularFile | FileType::Symlink => {
                Some(Self { mode, size: status.size(), modified: status.modified() })
            }
            _ => None,
        }
    }

    pub fn kind(self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_directory(self) -> bool {
        self.kind() == FileType::Directory
    }
}

pub fn is_placeholder(file: impl AsFd) -> bool {
    rustix::fs::fgetxattr(file, PLACEHOLDER_MARK, &mut [0u8; 0]).is_ok()
}

pub fn mark_placeholder(file: impl AsFd) -> rustix::io::Result<()> {
    rustix::fs::fsetxattr(file, PLACEHOLDER_MARK, b"", XattrFlags::empty())
}

/// Opens a directory for reading, following no link.
pub fn open_directory(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty()).map(File::from)
}

/// Makes an empty regular file that only its owner can use so far.
pub fn create_file(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
}

/// The result of copying one file into a mount under review.
pub struct Copied {
    /// The original's, as it was copied.
    pub state: FileState,
    /// The copy's time of change, if it is a regular file with all its bytes.
    pub changed: i64,
    /// A link's target, or the bytes of a file no longer than was asked for.
    pub bytes: Option<Vec<u8>>,
}

/// Copies the file or link `name` with its mode, owner and time. `None` if it has just gone, or
/// is closed to us.
/// Bytes up to `max_read` are also returned. A longer file becomes a placeholder if `is_lazy`.
pub fn copy_file(
    (from, to): (BorrowedFd<'_>, BorrowedFd<'_>),
    name: &[u8],
    max_read: u64,
    is_lazy: bool,
) -> io::Result<Option<Copied>> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let original = match rustix::fs::openat(from, name, flags, Mode::empty()) {
        Err(Errno::NOENT | Errno::ACCESS) => return Ok(None),
        Err(Errno::LOOP) => return copy_link((from, to), name),
        opened => File::from(opened?),
    };
    let status = FileStatus::of(&original)?;
    let Some(mut state) = FileState::of(&status).filter(|it| !it.is_directory()) else {
        return Ok(None);
    };
    let (copy, mut bytes) = (create_file(to, name)?, None);
    let is_lazy = is_lazy && state.size > max_read;
    if is_lazy {
        mark_placeholder(&copy)?;
        copy.set_len(state.size)?;
    } else if state.size > max_read {
        state.size = copy_bytes(&original, &copy)?;
    } else {
        let read = bytes.insert(Vec::with_capacity(state.size.try_into().unwrap_or(0)));
        state.size = original.take(state.size).read_to_end(read)? as u64;
        write_sparsely(&copy, read, 0)?;
    }
    copy_attributes(&copy, &status)?;
    let changed = if is_lazy { 0 } else { FileStatus::of(&copy)?.changed() };
    Ok(Some(Copied { state, changed, bytes }))
}

fn copy_link(
    (from, to): (BorrowedFd<'_>, BorrowedFd<'_>),
    name: &[u8],
) -> io::Result<Option<Copied>> {
    let status = FileStatus::of_entry(from, name)?;
    let target = rustix::fs::readlinkat(from, name, Vec::new())?.into_bytes();
    rustix::fs::symlinkat(target.as_slice(), to, name)?;
    give(to, name, status.owner());
    rustix::fs::utimensat(to, name, &timestamps(status.modified()), AtFlags::SYMLINK_NOFOLLOW)?;
    let (size, modified) = (target.len() as u64, status.modified());
    let state = FileState { mode: libc::S_IFLNK | 0o777, size, modified };
    Ok(Some(Copied { state, changed: 0, bytes: Some(target) }))
}

/// Gives an open file or directory another's owner, mode and time of modification.
pub fn copy_attributes(copy: &File, original: &FileStatus) -> io::Result<()> {
    give(copy, b"", original.owner());
    rustix::fs::fchmod(copy, Mode::from_raw_mode(original.mode()))?;
    Ok(rustix::fs::futimens(copy, &timestamps(original.modified()))?)
}

/// Sets an owner. One that has no id in our user namespace is left as it is.
pub fn give(directory: impl AsFd, name: &[u8], (uid, gid): (u32, u32)) {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    let _ = rustix::fs::chownat(directory, name, uid, gid, flags);
}

/// Copies all bytes, and returns how many. Holes stay holes, so that a sparse file cannot fill the
/// disk, and a file system that can share blocks does so.
pub fn copy_bytes(mut from: &File, mut to: &File) -> io::Result<u64> {
    let (size, mut end) = (FileStatus::of(from)?.size(), 0);
    while end < size {
        let start = match rustix::fs::seek(from, rustix::fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = rustix::fs::seek(from, rustix::fs::SeekFrom::Hole(start))?.max(start + 1);
        from.seek(SeekFrom::Start(start))?;
        to.seek(SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
    }
    to.set_len(size).map(|()| size)
}

/// Writes past a file's end, and leaves holes for long runs of zeros.
pub fn write_sparsely(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    const CHUNK: usize = 64 << 10;
    for (at, chunk) in (offset..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
        let is_last = at + chunk.len() as u64 == offset + bytes.len() as u64;
        if is_last || chunk.iter().any(|&byte| byte != 0) {
            file.write_all_at(chunk, at)?;
        }
    }
    Ok(())
}

//! One version of one file, link or directory, with its bytes if they are few enough to hold.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::FileType;
use sha2::{Digest as _, Sha256};

use crate::fs::{FileState, TreePath};

/// A larger file is never held in memory, kept in the base, merged, or shown as text.
pub const MAX_LEN: u64 = 16 << 20;

pub type Digest = [u8; 32];

/// One version of a file, link or directory, with its state and its content.
pub struct Blob {
    pub state: FileState,
    /// The file's time of change, which nobody can set. 0 in the base.
    pub(super) changed: i64,
    pub(super) content: Content,
}

/// A blob's bytes, which are in memory, in an open file, or not available.
pub(super) enum Content {
    Bytes(Vec<u8>),
    File(File),
    /// A directory has none, and the base does not keep every file's.
    Unknown,
}

impl Blob {
    /// What is at `path` below `root`. A socket, a FIFO or a device counts as nothing.
    pub fn read(root: impl AsFd, path: &TreePath) -> Result<Option<Self>> {
        let read = || -> io::Result<_> {
            let Some(found) = path.find(&root)? else { return Ok(None) };
            let Some(mut state) = FileState::of(&found.status) else { return Ok(None) };
            let content = match state.kind() {
                FileType::Directory => Content::Unknown,
                FileType::Symlink => Content::Bytes(
                    rustix::fs::readlinkat(&found.handle, c"", Vec::new())?.into_bytes(),
                ),
                _ if state.size > MAX_LEN => Content::File(found.open()?),
                _ => {
                    let mut bytes = Vec::with_capacity(state.size.try_into().unwrap_or(0));
                    found.open()?.take(state.size).read_to_end(&mut bytes)?;
                    Content::Bytes(bytes)
                }
            };
            if let Content::Bytes(bytes) = &content {
                state.size = bytes.len() as u64;
            }
            Ok(Some(Self { state, changed: found.status.changed(), content }))
        };
        read().with_context(|| format!("read {path}"))
    }

    pub(super) fn bytes(&self) -> Option<&[u8]> {
        if let Content::Bytes(bytes) = &self.content { Some(bytes) } else { None }
    }

    /// Reads its bytes from the start, unless they are unknown.
    pub(super) fn reader(&self) -> Option<Box<dyn Read + '_>> {
        match &self.content {
            Content::Bytes(bytes) => Some(Box::new(&bytes[..])),
            Content::File(file) => Some(Box::new(ReadAt(file, 0).take(self.state.size))),
            Content::Unknown => None,
        }
    }

    /// Where one side's bytes are unknown, this goes by size and time.
    pub(super) fn has_same_content(&self, other: &Self) -> io::Result<bool> {
        if (self.state.kind(), self.state.size) != (other.state.kind(), other.state.size) {
            return Ok(false);
        }
        if let Some((ours, theirs)) = self.bytes().zip(other.bytes()) {
            return Ok(ours == theirs);
        }
        let Some((mut ours, mut theirs)) = self.reader().zip(other.reader()) else {
            return Ok(self.state.modified == other.state.modified);
        };
        let next = |reader: &mut dyn Read| {
            let mut chunk = Vec::with_capacity(1 << 20);
            reader.take(1 << 20).read_to_end(&mut chunk).map(|_| chunk)
        };
        loop {
            let (left, right) = (next(&mut ours)?, next(&mut theirs)?);
            if left != right || left.is_empty() {
                return Ok(left == right);
            }
        }
    }

    /// A directory's permissions are no part of a review.
    pub fn is_same(ours: Option<&Self>, theirs: Option<&Self>) -> io::Result<bool> {
        match (ours, theirs) {
            (Some(a), Some(b)) if a.state.mode == b.state.mode || a.state.is_directory() => {
                a.has_same_content(b)
            }
            _ => Ok(ours.is_none() && theirs.is_none()),
        }
    }

    /// Tells a change from any other to the same path. A file that is too large to hold goes by
    /// its time of change, since a sparse one could take days to read.
    pub(super) fn digest(base: Option<FileState>, guest: Option<&Self>) -> Digest {
        let mut hasher = Sha256::new();
        let base = base.filter(|it| !it.is_directory()).map(|it| (it.mode, it.size, it.modified));
        hasher.update(format!("{base:?}"));
        match guest.map(|it| (it, it.state, it.bytes())) {
            None => {}
            Some((_, state, _)) if state.is_directory() => hasher.update("directory"),
            Some((_, state, Some(bytes))) => {
                hasher.update(format!("bytes {}:", state.mode));
                hasher.update(bytes);
            }
            Some((blob, state, None)) => {
                hasher.update(format!("large {} {} {}", state.mode, state.size, blob.changed))
            }
        }
        hasher.finalize().into()
    }
}

/// Reads a file from an offset of its own, without moving the file's position.
struct ReadAt<'a>(&'a File, u64);

impl Read for ReadAt<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|len| self.1 += *len as u64)
    }
}

//! Reads and writes the stored format of one segment of the undo log.
//!
//! ```text
//! | "agentvm undo log" | version, u64 | committed length, u64 | entries |
//! entry: | record's length, u32 | its CRC-32, u32 | record | a slot or a file's bytes |
//! ```
//! Nothing past the committed length counts, so a writer may be killed at any point.
//! A segment of one byte has been abandoned, and the log cannot be followed across it.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fs::message::errno;
use crate::fs::meta::FileMetadata;
use crate::fs::path::{Found, TreePath};
use crate::fs::status::{FileIdentity, FileStatus};

const MAGIC: [u8; 16] = *b"agentvm undo log";
const VERSION: u64 = 1;
const CUT_OFF: &str = "a segment is cut off";
const MAX_RECORD_LEN: u32 = 16 << 20;
/// The most bytes of a file in one entry.
pub const MAX_DATA_LEN: u32 = 1 << 20;
/// The size of a segment that has no entries.
pub const EMPTY_LEN: u64 = size_of::<Header>() as u64;
/// The size of a segment that lacks some of the changes that were made in its time.
pub const ABANDONED_LEN: u64 = 1;

/// The start of a segment's file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 16],
    version: u64,
    committed: u64,
}

/// Identifies a file in the log, whatever its names and however often it is mounted anew.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
pub struct FileKey {
    file_system: u64,
    inode: u64,
    birth: i64,
}

impl FileKey {
    pub fn of(file: impl AsFd, status: &FileStatus) -> Self {
        let (FileIdentity { device, inode, .. }, birth) = (status.identity(), status.birth());
        // overlayfs and its like get another device number each time that they are mounted. Inode
        // and birth alone will not do: a btrfs snapshot has the same as its original.
        let file_system = match rustix::fs::major(device) == 0 && birth != 0 {
            true => rustix::fs::fstatvfs(file).map_or(0, |it| it.f_fsid),
            false => device,
        };
        Self { file_system, inode, birth }
    }
}

/// The version in which we last left a file. It is rewritten in place, so writing to a file does
/// not grow the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct VersionSlot {
    /// It differs from the record's once overlayfs has copied the file up.
    pub key: FileKey,
    /// [`VersionSlot::CHANGING`] in the middle of a change.
    pub stamp: u64,
}

impl VersionSlot {
    pub const CHANGING: u64 = 0;

    pub fn of(file: impl AsFd, status: &FileStatus) -> Self {
        let stamp = status.changed().cast_unsigned() ^ Self::mix(status.size(), status.modified());
        Self { key: FileKey::of(file, status), stamp: stamp.max(1) }
    }

    /// When the file's status last changed, if it had this size and time of modification.
    pub fn time_of_change(&self, size: u64, modified: i64) -> i64 {
        (self.stamp ^ Self::mix(size, modified)).cast_signed()
    }

    fn mix(size: u64, modified: i64) -> u64 {
        modified.cast_unsigned().rotate_left(21) ^ size.rotate_left(42)
    }
}

/// What a path holds at one moment, as the log stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PathEntry {
    Nothing,
    Directory { mode: u32, owner: (u32, u32) },
    File(FileKey),
}

impl PathEntry {
    pub fn of(file: impl AsFd, status: &FileStatus) -> Self {
        match status.kind() {
            FileType::Directory => Self::Directory { mode: status.mode(), owner: status.owner() },
            _ => Self::File(FileKey::of(file, status)),
        }
    }

    pub fn found(found: Option<&Found>) -> Self {
        found.map_or(Self::Nothing, |it| Self::of(&it.handle, &it.status))
    }
}

/// One entry of the undo log.
#[derive(Debug, Serialize, Deserialize)]
pub enum Record {
    /// A path is about to change. A directory comes with its attributes.
    Found(TreePath, PathEntry, Option<FileMetadata>),
    /// It has changed, or has failed to.
    Left(TreePath, PathEntry),
    /// A directory's time, before its entries changed.
    Modified(TreePath, i64),
    /// A file other than a directory, as this segment first met it. Its [`VersionSlot`] follows.
    File {
        key: FileKey,
        meta: FileMetadata,
        changed: i64,
        stamp: u64,
    },
    /// Old bytes, which follow.
    Data {
        key: FileKey,
        offset: u64,
        len: u32,
        checksum: u32,
    },
    Hole(FileKey, Range<u64>),
    /// The file is about to change, and has a name other than the one that it was reached by.
    Shared(FileKey),
    /// Someone else has changed the file since we did.
    Foreign(FileKey),
    /// The file is no more, and another may get its key.
    Gone(FileKey),
    /// The engine's store has moved, so its files may now be copies with other keys.
    Copied,
}

/// The segments of the undo log from one snapshot on.
#[derive(Clone, Copy)]
pub struct Log<'a> {
    pub segments: &'a [File],
    /// When the snapshot was taken, in nanoseconds since the Unix epoch.
    pub since: i64,
    /// How many of the first segments a power cut may have torn. Each counts as far as it is sound.
    pub torn: usize,
}

/// Appends records to one segment, and commits them.
pub struct Writer {
    file: Arc<File>,
    end: u64,
    committed: u64,
}

impl Writer {
    /// `file` is empty.
    pub fn new(file: File) -> Result<Self> {
        let mut writer = Self { file: file.into(), end: EMPTY_LEN, committed: 0 };
        writer.commit().map(|()| writer)
    }

    pub fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    pub fn size(&self) -> u64 {
        self.end
    }

    /// Returns where `payload` is in the file.
    pub fn append(&mut self, record: &Record, payload: &[u8]) -> Result<u64> {
        let bytes = postcard::to_extend(record, Vec::new()).map_err(|_| Errno::IO)?;
        let len = u32::try_from(bytes.len()).ok().filter(|&len| len <= MAX_RECORD_LEN);
        let head = [len.ok_or(Errno::TOOBIG)?, crc32fast::hash(&bytes)];
        let entry = [head.as_bytes(), &bytes, payload].concat();
        self.write(&entry, self.end)?;
        self.end += entry.len() as u64;
        Ok(self.end - payload.len() as u64)
    }

    pub fn rewrite(&self, at: u64, slot: VersionSlot) -> Result<()> {
        self.write(slot.as_bytes(), at)
    }

    pub fn commit(&mut self) -> Result<()> {
        if self.committed != self.end {
            let header = Header { magic: MAGIC, version: VERSION, committed: self.end };
            self.write(header.as_bytes(), 0)?;
            self.committed = self.end;
        }
        Ok(())
    }

    fn write(&self, bytes: &[u8], at: u64) -> Result<()> {
        self.file.write_all_at(bytes, at).map_err(|error| errno(&error))
    }
}

/// Fills an empty segment with the one fact that the files may have been copied to another disk.
pub fn note_copying(segment: File) -> Result<()> {
    let mut writer = Writer::new(segment)?;
    writer.append(&Record::Copied, &[])?;
    writer.commit()?;
    rustix::fs::fdatasync(&writer.file)
}

/// Frees a segment's space and marks it as incomplete, in one step that works on a full disk.
pub fn abandon(segment: &File) -> Result<()> {
    rustix::fs::ftruncate(segment, ABANDONED_LEN)
}

/// The data that follows a record in a segment.
pub enum Payload {
    Nothing,
    VersionSlot(VersionSlot),
    /// Where its bytes are in the file.
    Data(u64),
}

fn take_plain<T: FromBytes + IntoBytes>(reader: &mut impl Read) -> anyhow::Result<T> {
    let mut value = T::new_zeroed();
    reader.read_exact(value.as_mut_bytes()).ok().context(CUT_OFF).map(|()| value)
}

/// Hands over each record. A machine that a guest has taken over can have written anything.
pub fn read(file: &File, is_torn: bool, take: impl FnMut(Record, Payload)) -> anyhow::Result<()> {
    match read_until_damage(file, is_torn, take) {
        Err(error) if is_torn && !error.is::<OtherVersion>() => Ok(()),
        outcome => outcome,
    }
}

/// The error for a segment whose format has another version.
#[derive(Debug, thiserror::Error)]
#[error("a segment's format is version {0}, and this agentvm reads {VERSION}")]
struct OtherVersion(u64);

fn read_until_damage(
    file: &File,
    is_torn: bool,
    mut take: impl FnMut(Record, Payload),
) -> anyhow::Result<()> {
    let size = file.metadata()?.len();
    // No writer ever had it.
    if size == 0 {
        return Ok(());
    }
    let mut reader = BufReader::with_capacity(64 << 10, file);
    reader.rewind()?;
    let Header { magic, version, committed } = take_plain(&mut reader)?;
    ensure!(magic == MAGIC, "a segment is not an undo log");
    ensure!(version == VERSION, OtherVersion(version));
    ensure!(is_torn || committed <= size, CUT_OFF);

    let (mut position, mut bytes) = (EMPTY_LEN, Vec::new());
    while position < committed {
        let head: [u32; 2] = take_plain(&mut reader)?;
        let [len, checksum] = head;
        ensure!(len <= MAX_RECORD_LEN, "a record is damaged");
        bytes.resize(len as usize, 0);
        reader.read_exact(&mut bytes).ok().context(CUT_OFF)?;
        ensure!(crc32fast::hash(&bytes) == checksum, "a record is damaged");
        position += (size_of_val(&head) + bytes.len()) as u64;
        let record = postcard::from_bytes(&bytes).context("a record is malformed")?;
        let (payload, len) = match record {
            Record::File { .. } => {
                (Payload::VersionSlot(take_plain(&mut reader)?), size_of::<VersionSlot>() as u64)
            }
            Record::Data { offset, len, checksum, .. } => {
                ensure!(len <= MAX_DATA_LEN && offset <= u64::MAX / 2, "a record is malformed");
                if is_torn {
                    bytes.resize(len as usize, 0);
                    reader.read_exact(&mut bytes)?;
                    ensure!(crc32fast::hash(&bytes) == checksum, "a record is damaged");
                } else {
                    reader.seek_relative(len.into())?;
                }
                (Payload::Data(position), len.into())
            }
            _ => (Payload::Nothing, 0),
        };
        position += len;
        take(record, payload);
    }
    Ok(())
}

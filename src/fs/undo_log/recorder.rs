//! Writes the undo log.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{FileType, OFlags, SeekFrom};
use rustix::io::{Errno, Result};

use super::git;
use super::log::{FileKey, MAX_DATA_LEN, PathEntry, Record, VersionSlot, Writer};
use super::ranges::RangeSet;
use crate::fs::change::{FileChange, NameChange, PendingChange};
use crate::fs::message::errno;
use crate::fs::meta::{self, FileMetadata};
use crate::fs::path::{Found, TreePath};
use crate::fs::status::FileStatus;

/// Old bytes are saved in aligned blocks, so that small writes do not each cost an entry.
const BLOCK: u64 = 16 << 10;
/// Past this many entries in the tables they are emptied. That costs only bytes saved twice.
const MAX_REMEMBERED: usize = 500_000;

/// Saves what each change is about to overwrite or remove into the current segment of the undo log.
pub struct Recorder {
    log: Writer,
    /// From this size on, changes are refused.
    room: u64,
    keeps_bytes: bool,
    files: HashMap<FileKey, TrackedFile>,
    /// Hashes of the facts about paths that need to be logged only once.
    logged_once: HashSet<u64>,
    hasher: RandomState,
    /// How often a range has been added to any of `files`.
    pieces: usize,
}

/// A file that the current segment has a record of, and which of its bytes are saved there.
struct TrackedFile {
    /// Bytes past the size that it had are new, and need no saving.
    size: u64,
    saved: RangeSet,
    slot: VersionSlot,
    slot_at: u64,
}

impl Recorder {
    pub fn new(file: File, room: u64, keeps_bytes: bool) -> Result<Self> {
        Ok(Self {
            log: Writer::new(file)?,
            room,
            keeps_bytes,
            files: HashMap::new(),
            logged_once: HashSet::new(),
            hasher: RandomState::new(),
            pieces: 0,
        })
    }

    /// The segment, for syncing.
    pub fn file(&self) -> Arc<File> {
        self.log.file()
    }

    /// Logs what `make` is about to change, runs it, and logs what it left.
    pub fn record_change<T>(
        &mut self,
        change: &PendingChange<'_>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.files.len() + self.logged_once.len() + self.pieces > MAX_REMEMBERED {
            (self.files, self.logged_once, self.pieces) = Default::default();
        }
        let altered = change.altered.as_ref().map(|it| self.before_altering(it)).transpose()?;
        let (mut named, mut held) = (0, Vec::new());
        let ready = change.names.iter().try_for_each(|name| {
            held.extend(self.before_renaming(name)?);
            named += 1;
            Ok(())
        });
        let result = ready.and_then(|()| self.log.commit()).and_then(|()| make());

        // The change stands even if this fails. Its paths then count as still changing.
        if let Some((altered, before)) = change.altered.as_ref().zip(altered) {
            let _ = self.after_altering(altered, &before);
        }
        for Found { handle, status } in &held {
            let _ = self.mark_changed(handle.as_fd(), status);
        }
        for name in &change.names[..named] {
            let _ = self.after_renaming(name);
        }
        let _ = self.log.commit();
        result
    }

    fn before_altering(
        &mut self,
        FileChange { file, path, bytes }: &FileChange<'_>,
    ) -> Result<FileStatus> {
        let status = FileStatus::of(file)?;
        if status.links() == 0 {
            return Ok(status);
        }
        if status.kind() == FileType::Directory {
            return path
                .as_ref()
                .map_or(Ok(()), |it| self.found(it, *file, &status))
                .map(|()| status);
        }
        let key = self.track(*file, &status)?;
        if status.links() > 1 || path.is_none() {
            self.once(key, |this| this.append(&Record::Shared(key), &[]))?;
        }
        if let Some(path) = path {
            let entry = PathEntry::File(key);
            self.once((path, key), |this| {
                this.append(&Record::Found(path.clone(), entry, None), &[])?;
                this.log.append(&Record::Left(path.clone(), entry), &[]).map(drop)
            })?;
        }
        bytes.iter().try_for_each(|range| self.save(*file, key, range.clone()))?;
        self.mark_changing(key).map(|()| status)
    }

    fn after_altering(&mut self, altered: &FileChange<'_>, before: &FileStatus) -> Result<()> {
        match &altered.path {
            Some(path) if before.kind() == FileType::Directory => {
                let entry = PathEntry::of(altered.file, &FileStatus::of(altered.file)?);
                self.log.append(&Record::Left(path.clone(), entry), &[]).map(drop)
            }
            _ if before.links() == 0 => Ok(()),
            _ => self.mark_changed(altered.file, before),
        }
    }

    /// Returns the file that has the name, if the operation itself acts on that.
    fn before_renaming(&mut self, name: &NameChange<'_>) -> Result<Option<Found>> {
        self.once(name.parent, |this| {
            let modified = FileStatus::of(name.directory)?.modified();
            this.append(&Record::Modified(name.parent.clone(), modified), &[])
        })?;
        let path = name.path()?;
        let Some(found) = name.find()? else {
            return self.append(&Record::Found(path, PathEntry::Nothing, None), &[]).map(|()| None);
        };
        let (file, status) = (found.handle.as_fd(), &found.status);
        if found.is_directory() {
            return self.found(&path, file, status).map(|()| None);
        }
        let key = self.track(file, status)?;
        self.save(file, key, 0..u64::MAX)?;
        // Bytes that are newer than the segment need no saving, unless others can refer to them.
        if self.tracked(key)?.size < status.size() && git::may_be_referred_to(&path) {
            self.files.remove(&key);
            self.track(file, status)?;
            self.save(file, key, 0..u64::MAX)?;
        }
        self.found(&path, file, status)?;
        let is_direct = name.rest.names().count() == 1;
        if is_direct { self.mark_changing(key).map(|()| Some(found)) } else { Ok(None) }
    }

    fn after_renaming(&mut self, name: &NameChange<'_>) -> Result<()> {
        let found = name.find()?;
        if let Some(found) = found.as_ref().filter(|found| !found.is_directory()) {
            self.register_file(found.handle.as_fd(), &found.status)?;
            // A directory that is moved file by file changes each of them.
            let slot = VersionSlot::of(&found.handle, &found.status);
            if self.tracked(slot.key)?.slot != slot {
                self.mark_changed(found.handle.as_fd(), &found.status)?;
            }
        }
        let entry = PathEntry::found(found.as_ref());
        self.log.append(&Record::Left(name.path()?, entry), &[]).map(drop)
    }

    fn found(&mut self, path: &TreePath, file: BorrowedFd<'_>, status: &FileStatus) -> Result<()> {
        let meta = (status.kind() == FileType::Directory).then(|| FileMetadata::of(file, status));
        let entry = PathEntry::of(file, status);
        self.append(&Record::Found(path.clone(), entry, meta.transpose()?), &[])
    }

    fn register_file(&mut self, file: BorrowedFd<'_>, status: &FileStatus) -> Result<()> {
        let slot = VersionSlot::of(file, status);
        if let Entry::Vacant(unknown) = self.files.entry(slot.key) {
            let meta = FileMetadata::of(file, status)?;
            let (size, changed) = (meta.size, status.changed());
            let record = Record::File { key: slot.key, meta, changed, stamp: slot.stamp };
            let slot_at = self.log.append(&record, zerocopy::IntoBytes::as_bytes(&slot))?;
            unknown.insert(TrackedFile { size, saved: RangeSet::default(), slot, slot_at });
        }
        Ok(())
    }

    /// Makes sure that the file is in the log, and that nobody else has changed it unnoticed.
    fn track(&mut self, file: BorrowedFd<'_>, status: &FileStatus) -> Result<FileKey> {
        let slot = VersionSlot::of(file, status);
        if !self.files.contains_key(&slot.key) {
            self.check_room(0)?;
            self.register_file(file, status)?;
        } else if self.tracked(slot.key)?.slot != slot {
            self.append(&Record::Foreign(slot.key), &[])?;
            self.tracked(slot.key)?.slot = slot;
        }
        Ok(slot.key)
    }

    fn mark_changing(&mut self, key: FileKey) -> Result<()> {
        let at = self.tracked(key)?.slot_at;
        self.log.rewrite(at, VersionSlot { key, stamp: VersionSlot::CHANGING })
    }

    fn mark_changed(&mut self, file: BorrowedFd<'_>, before: &FileStatus) -> Result<()> {
        let (status, old_key) = (FileStatus::of(file)?, FileKey::of(file, before));
        let Some(tracked) = self.files.remove(&old_key) else { return Ok(()) };
        let (slot, at) = (VersionSlot::of(file, &status), tracked.slot_at);
        if status.links() == 0 {
            self.log.append(&Record::Gone(old_key), &[])?;
            return Ok(());
        }
        self.files.insert(slot.key, TrackedFile { slot, ..tracked });
        self.log.rewrite(at, slot)
    }

    /// Logs the old bytes in `range` that are not in the log yet.
    fn save(&mut self, file: BorrowedFd<'_>, key: FileKey, range: Range<u64>) -> Result<()> {
        let keeps_bytes = self.keeps_bytes;
        let TrackedFile { size, saved, .. } = self.tracked(key)?;
        if !keeps_bytes || range.is_empty() || range.start >= *size {
            return Ok(());
        }
        let end = range.end.min(*size).next_multiple_of(BLOCK).min(*size);
        let gaps = saved.gaps(range.start / BLOCK * BLOCK..end);
        if gaps.is_empty() {
            return Ok(());
        }
        let file = meta::reopen(file, OFlags::RDONLY)?;
        for Range { mut start, end } in gaps {
            while start < end {
                let next = self.save_some(&file, key, start..end)?;
                self.tracked(key)?.saved.insert(start..next);
                self.pieces += 1;
                start = next;
            }
        }
        Ok(())
    }

    /// Logs one entry's worth, and returns how far that reaches.
    fn save_some(
        &mut self,
        file: &File,
        key: FileKey,
        Range { start, end }: Range<u64>,
    ) -> Result<u64> {
        let data_at = match rustix::fs::seek(file, SeekFrom::Data(start)) {
            Err(Errno::NXIO) => end,
            found => found.unwrap_or(start).min(end),
        };
        if data_at > start {
            return self.append(&Record::Hole(key, start..data_at), &[]).map(|()| data_at);
        }
        let hole_at = rustix::fs::seek(file, SeekFrom::Hole(start)).unwrap_or(end);
        let len = (hole_at.clamp(start + 1, end) - start).min(MAX_DATA_LEN.into());
        let len = u32::try_from(len).map_err(|_| Errno::IO)?;
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, start).map_err(|error| errno(&error))?;
        let record = Record::Data { key, offset: start, len, checksum: crc32fast::hash(&bytes) };
        self.append(&record, &bytes).map(|()| start + u64::from(len))
    }

    fn once(
        &mut self,
        fact: impl std::hash::Hash,
        say: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let hash = self.hasher.hash_one(fact);
        if !self.logged_once.contains(&hash) {
            say(self)?;
            self.logged_once.insert(hash);
        }
        Ok(())
    }

    fn tracked(&mut self, key: FileKey) -> Result<&mut TrackedFile> {
        self.files.get_mut(&key).ok_or(Errno::IO)
    }

    /// For what comes before a change. What comes after one is not refused.
    fn append(&mut self, record: &Record, payload: &[u8]) -> Result<()> {
        self.check_room(payload.len())?;
        self.log.append(record, payload).map(drop)
    }

    fn check_room(&self, len: usize) -> Result<()> {
        if self.log.size() + len as u64 > self.room { Err(Errno::DQUOT) } else { Ok(()) }
    }
}

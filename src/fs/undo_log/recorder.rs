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
use super::log::{Key, MAX_DATA_LEN, Occupant, Record, Slot, Writer};
use super::ranges::Ranges;
use crate::fs::change::{Altered, Change, Renamed};
use crate::fs::message::errno;
use crate::fs::meta::{self, Meta};
use crate::fs::path::{Found, TreePath};
use crate::fs::status::FileStatus;

/// Old bytes are saved in aligned blocks, so that small writes do not each cost an entry.
const BLOCK: u64 = 16 << 10;
/// Past this many entries in the tables they are emptied. That costs only bytes saved twice.
const MAX_REMEMBERED: usize = 500_000;

pub struct Recorder {
    log: Writer,
    /// From this size on, changes are refused.
    room: u64,
    keeps_bytes: bool,
    files: HashMap<Key, Tracked>,
    /// Hashes of the facts about paths that need to be logged only once.
    said: HashSet<u64>,
    hasher: RandomState,
    /// How often a range has been added to any of `files`.
    pieces: usize,
}

struct Tracked {
    /// Bytes past the size that it had are new, and need no saving.
    size: u64,
    saved: Ranges,
    slot: Slot,
    slot_at: u64,
}

impl Recorder {
    pub fn new(file: File, room: u64, keeps_bytes: bool) -> Result<Self> {
        Ok(Self {
            log: Writer::new(file)?,
            room,
            keeps_bytes,
            files: HashMap::new(),
            said: HashSet::new(),
            hasher: RandomState::new(),
            pieces: 0,
        })
    }

    /// The segment, for syncing.
    pub fn file(&self) -> Arc<File> {
        self.log.file()
    }

    /// Logs what `make` is about to change, runs it, and logs what it left.
    pub fn see<T>(&mut self, change: &Change<'_>, make: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.files.len() + self.said.len() + self.pieces > MAX_REMEMBERED {
            (self.files, self.said, self.pieces) = Default::default();
        }
        let altered = change.altered.as_ref().map(|it| self.before_altering(it)).transpose()?;
        let mut named = Vec::new();
        let ready = change
            .names
            .iter()
            .try_for_each(|name| self.before_renaming(name).map(|held| named.push((name, held))));
        let result = ready.and_then(|()| self.log.commit()).and_then(|()| make());

        // The change stands even if this fails. Its paths then count as still changing.
        if let Some((altered, before)) = change.altered.as_ref().zip(altered) {
            let _ = self.after_altering(altered, &before);
        }
        for Found { handle, status } in named.iter().filter_map(|(_, held)| held.as_ref()) {
            let _ = self.let_go(handle.as_fd(), status);
        }
        for (name, _) in &named {
            let _ = self.after_renaming(name);
        }
        let _ = self.log.commit();
        result
    }

    fn before_altering(
        &mut self,
        Altered { file, path, bytes }: &Altered<'_>,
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
            let occupant = Occupant::File(key);
            self.once((path, key), |this| {
                this.append(&Record::Found(path.clone(), occupant, None), &[])?;
                this.log.append(&Record::Left(path.clone(), occupant), &[]).map(drop)
            })?;
        }
        bytes.iter().try_for_each(|range| self.save(*file, key, range.clone()))?;
        self.take_hold(key).map(|()| status)
    }

    fn after_altering(&mut self, altered: &Altered<'_>, before: &FileStatus) -> Result<()> {
        match &altered.path {
            Some(path) if before.kind() == FileType::Directory => {
                let occupant = Occupant::of(altered.file, &FileStatus::of(altered.file)?);
                self.log.append(&Record::Left(path.clone(), occupant), &[]).map(drop)
            }
            _ if before.links() == 0 => Ok(()),
            _ => self.let_go(altered.file, before),
        }
    }

    /// Returns the file that has the name, if the operation itself acts on that.
    fn before_renaming(&mut self, name: &Renamed<'_>) -> Result<Option<Found>> {
        self.once(&name.parent, |this| {
            let modified = FileStatus::of(name.directory)?.modified();
            this.append(&Record::Modified(name.parent.clone(), modified), &[])
        })?;
        let path = name.path()?;
        let Some(found) = name.find()? else {
            return self.append(&Record::Found(path, Occupant::Nothing, None), &[]).map(|()| None);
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
        if is_direct { self.take_hold(key).map(|()| Some(found)) } else { Ok(None) }
    }

    fn after_renaming(&mut self, name: &Renamed<'_>) -> Result<()> {
        let found = name.find()?;
        if let Some(found) = found.as_ref().filter(|found| !found.is_directory()) {
            self.introduce(found.handle.as_fd(), &found.status)?;
            // A directory that is moved file by file changes each of them.
            let slot = Slot::of(&found.handle, &found.status);
            if self.tracked(slot.key)?.slot != slot {
                self.let_go(found.handle.as_fd(), &found.status)?;
            }
        }
        let occupant = Occupant::found(found.as_ref());
        self.log.append(&Record::Left(name.path()?, occupant), &[]).map(drop)
    }

    fn found(&mut self, path: &TreePath, file: BorrowedFd<'_>, status: &FileStatus) -> Result<()> {
        let meta = (status.kind() == FileType::Directory).then(|| Meta::of(file, status));
        let occupant = Occupant::of(file, status);
        self.append(&Record::Found(path.clone(), occupant, meta.transpose()?), &[])
    }

    fn introduce(&mut self, file: BorrowedFd<'_>, status: &FileStatus) -> Result<()> {
        let slot = Slot::of(file, status);
        if let Entry::Vacant(unknown) = self.files.entry(slot.key) {
            let meta = Meta::of(file, status)?;
            let (size, changed) = (meta.size, status.changed());
            let record = Record::File { key: slot.key, meta, changed, stamp: slot.stamp };
            let slot_at = self.log.append(&record, zerocopy::IntoBytes::as_bytes(&slot))?;
            unknown.insert(Tracked { size, saved: Ranges::default(), slot, slot_at });
        }
        Ok(())
    }

    /// Makes sure that the file is in the log, and that nobody else has changed it unnoticed.
    fn track(&mut self, file: BorrowedFd<'_>, status: &FileStatus) -> Result<Key> {
        let slot = Slot::of(file, status);
        if !self.files.contains_key(&slot.key) {
            self.check_room(0)?;
            self.introduce(file, status)?;
        } else if self.tracked(slot.key)?.slot != slot {
            self.append(&Record::Foreign(slot.key), &[])?;
            self.tracked(slot.key)?.slot = slot;
        }
        Ok(slot.key)
    }

    fn take_hold(&mut self, key: Key) -> Result<()> {
        let at = self.tracked(key)?.slot_at;
        self.log.rewrite(at, Slot { key, stamp: Slot::CHANGING })
    }

    fn let_go(&mut self, file: BorrowedFd<'_>, before: &FileStatus) -> Result<()> {
        let (status, old_key) = (FileStatus::of(file)?, Key::of(file, before));
        let Some(tracked) = self.files.remove(&old_key) else { return Ok(()) };
        let (slot, at) = (Slot::of(file, &status), tracked.slot_at);
        if status.links() == 0 {
            self.log.append(&Record::Gone(old_key), &[])?;
            return Ok(());
        }
        self.files.insert(slot.key, Tracked { slot, ..tracked });
        self.log.rewrite(at, slot)
    }

    /// Logs the old bytes in `range` that are not in the log yet.
    fn save(&mut self, file: BorrowedFd<'_>, key: Key, range: Range<u64>) -> Result<()> {
        let keeps_bytes = self.keeps_bytes;
        let Tracked { size, saved, .. } = self.tracked(key)?;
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
        key: Key,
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
        if !self.said.contains(&hash) {
            say(self)?;
            self.said.insert(hash);
        }
        Ok(())
    }

    fn tracked(&mut self, key: Key) -> Result<&mut Tracked> {
        self.files.get_mut(&key).ok_or(Errno::IO)
    }

    /// For what comes before a change. What comes after one is not refused.
    fn append(&mut self, record: &Record, tail: &[u8]) -> Result<()> {
        self.check_room(tail.len())?;
        self.log.append(record, tail).map(drop)
    }

    fn check_room(&self, len: usize) -> Result<()> {
        if self.log.size() + len as u64 > self.room { Err(Errno::DQUOT) } else { Ok(()) }
    }
}

//! What the undo log says of each path and file: how it was at a snapshot, and how we left it.

mod copied;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use super::log::{self, Key, Occupant, Record, Slot, Tail};
use super::ranges::Ranges;
use crate::fs::meta::Meta;
use crate::fs::path::{Found, TreePath};

/// An index into [`History::files`].
pub type FileId = usize;

#[derive(Default)]
pub struct History {
    pub paths: BTreeMap<TreePath, Trail>,
    pub files: Vec<OldFile>,
    /// The time of each directory whose entries have changed.
    pub modified: BTreeMap<TreePath, i64>,
    /// How we left the files that may since have been replaced by copies.
    copied: HashMap<FileId, Slot>,
    by_key: HashMap<Key, FileId>,
    stamps: HashMap<Key, u64>,
    since: i64,
}

pub struct Trail {
    pub was: Was,
    /// `None` if a change was cut off.
    left: Option<Seen>,
    is_foreign: bool,
}

pub enum Was {
    Nothing,
    Directory(Meta),
    File(FileId),
}

/// An [`Occupant`], whichever key its file had at the time.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Seen {
    Known(FileId),
    Other(Occupant),
}

pub struct OldFile {
    pub meta: Meta,
    /// The old bytes that may have changed, in no order.
    pub pieces: Vec<Piece>,
    /// Whether it had a name at the snapshot.
    pub is_wanted: bool,
    /// Whether it was changed while it had other names, and still has some.
    pub is_shared: bool,
    covered: Ranges,
    changed: i64,
    is_foreign: bool,
}

#[derive(Clone)]
pub struct Piece {
    pub range: Range<u64>,
    /// `None` for a hole.
    stored: Option<Stored>,
}

/// A [`Record::Data`], of which a piece may be only a part.
#[derive(Clone, Copy)]
struct Stored {
    segment: usize,
    position: u64,
    offset: u64,
    len: u32,
    checksum: u32,
}

impl History {
    /// `segments` begin at the snapshot that was taken at `since`.
    pub fn read(segments: &[File], since: i64) -> Result<Self> {
        let mut history = Self { since, ..Self::default() };
        for (index, segment) in segments.iter().enumerate() {
            log::read(segment, |record, tail| history.learn(index, record, tail))?;
        }
        // A file that was reached through a handle alone has no path to show that it is old.
        for file in history.files.iter_mut().filter(|it| it.is_shared && it.changed <= since) {
            file.is_wanted = true;
        }
        Ok(history)
    }

    fn learn(&mut self, segment: usize, record: Record, tail: Tail) {
        match (record, tail) {
            (Record::Found(path, occupant, meta), _) => self.found(path, occupant, meta),
            (Record::Left(path, occupant), _) => {
                let left = Some(self.resolve(occupant));
                self.paths.entry(path).and_modify(|trail| trail.left = left);
            }
            (Record::Modified(path, time), _) => drop(self.modified.entry(path).or_insert(time)),
            (Record::File { key, meta, changed, stamp }, Tail::Slot(slot)) => {
                let id = *self.by_key.entry(key).or_insert_with(|| {
                    self.files.push(OldFile::new(meta, changed));
                    self.files.len() - 1
                });
                self.files[id].is_foreign |= self.has_moved_on(Slot { key, stamp });
                self.stamps.remove(&key);
                self.stamps.insert(slot.key, slot.stamp);
                self.by_key.insert(slot.key, id);
            }
            (Record::Data { key, offset, len, checksum }, Tail::Data(position)) => {
                let stored = Stored { segment, position, offset, len, checksum };
                self.add_piece(key, offset..offset + u64::from(len), Some(stored));
            }
            (Record::Hole(key, range), _) => self.add_piece(key, range, None),
            (Record::Foreign(key), _) => self.amend(key, |file| file.is_foreign = true),
            (Record::Shared(key), _) => self.amend(key, |file| file.is_shared = true),
            (Record::Gone(key), _) => {
                self.amend(key, |file| file.is_shared = false);
                self.by_key.remove(&key);
                self.stamps.remove(&key);
            }
            (Record::Copied, _) => self.expect_copies(),
            (Record::File { .. } | Record::Data { .. }, _) => {}
        }
    }

    /// Does nothing for a key that the log has not introduced.
    fn amend(&mut self, key: Key, change: impl FnOnce(&mut OldFile)) {
        if let Some(&id) = self.by_key.get(&key) {
            change(&mut self.files[id]);
        }
    }

    fn found(&mut self, path: TreePath, occupant: Occupant, meta: Option<Meta>) {
        self.join_copy(&path, occupant);
        let seen = self.resolve(occupant);
        if let Some(meta) = &meta {
            self.modified.entry(path.clone()).or_insert(meta.modified);
        }
        let trail = self.paths.entry(path).or_insert_with(|| {
            let was = match (seen, meta) {
                (Seen::Known(id), _) => {
                    self.files[id].is_wanted = true;
                    Was::File(id)
                }
                (_, Some(meta)) => Was::Directory(meta),
                _ => Was::Nothing,
            };
            Trail { was, left: None, is_foreign: false }
        });
        trail.is_foreign |= trail.left.take().is_some_and(|left| left != seen);
        // A file that is about to lose this name may have no other to be reported by.
        trail.is_foreign |= matches!(seen, Seen::Known(id) if self.files[id].is_foreign);
    }

    fn add_piece(&mut self, key: Key, range: Range<u64>, stored: Option<Stored>) {
        let Some(file) = self.by_key.get(&key).map(|&id| &mut self.files[id]) else { return };
        for range in file.covered.gaps(range.start..range.end.min(file.meta.size)) {
            file.covered.insert(range.clone());
            file.pieces.push(Piece { range, stored });
        }
    }

    fn resolve(&self, occupant: Occupant) -> Seen {
        match occupant {
            Occupant::File(key) => self.by_key.get(&key).map(|&id| Seen::Known(id)),
            _ => None,
        }
        .unwrap_or(Seen::Other(occupant))
    }

    fn has_moved_on(&self, now: Slot) -> bool {
        self.stamps.get(&now.key).is_some_and(|&left| left != Slot::CHANGING && left != now.stamp)
    }

    /// Which of the log's files this is, if any.
    pub fn identify(&self, found: &Found) -> Option<FileId> {
        match self.resolve(Occupant::found(Some(found))) {
            Seen::Known(id) => Some(id),
            Seen::Other(_) => None,
        }
    }

    /// Whether someone else has changed a path since the snapshot, which was taken at `since`.
    pub fn is_foreign(&self, trail: &Trail, now: Option<&Found>, since: i64) -> bool {
        let is_newer = |file: &OldFile| file.changed.min(file.meta.modified) > since;
        let is_rewritten = |found: &Found| {
            self.has_moved_on(Slot::of(&found.handle, &found.status))
                || self.identify(found).is_some_and(|id| self.files[id].is_foreign)
        };
        trail.is_foreign
            || trail.left.is_some_and(|left| left != self.resolve(Occupant::found(now)))
            || now.is_some_and(is_rewritten)
            || matches!(trail.was, Was::File(id) if is_newer(&self.files[id]))
    }

    /// Adds a name that one of the files has had all along.
    pub fn add_name(&mut self, path: TreePath, id: FileId) {
        self.paths.entry(path).or_insert(Trail {
            was: Was::File(id),
            left: None,
            is_foreign: false,
        });
    }

    /// Adds a path that the log does not know of, and that has to make way.
    pub fn add_stranger(&mut self, path: TreePath) {
        self.paths.entry(path).or_insert(Trail { was: Was::Nothing, left: None, is_foreign: true });
    }
}

impl OldFile {
    fn new(meta: Meta, changed: i64) -> Self {
        Self {
            meta,
            pieces: Vec::new(),
            is_wanted: false,
            is_shared: false,
            covered: Ranges::default(),
            changed,
            is_foreign: false,
        }
    }

    /// Whether it can be made again from the log alone.
    pub fn is_whole(&self) -> bool {
        self.covered.gaps(0..self.meta.size).is_empty()
    }
}

impl Piece {
    /// `None` for a hole.
    pub fn bytes(&self, segments: &[File]) -> Result<Option<Vec<u8>>> {
        let Some(Stored { segment, position, offset, len, checksum }) = self.stored else {
            return Ok(None);
        };
        let mut bytes = vec![0; len as usize];
        segments[segment].read_exact_at(&mut bytes, position).context("read the undo log")?;
        ensure!(crc32fast::hash(&bytes) == checksum, "the undo log is damaged");
        bytes.truncate(usize::try_from(self.range.end - offset)?);
        Ok(Some(bytes.split_off(usize::try_from(self.range.start - offset)?)))
    }
}

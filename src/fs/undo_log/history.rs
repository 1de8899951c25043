//! What the undo log says of each path and file: how it was at a snapshot, and how we left it.

mod copied;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use super::log::{self, Key, Log, Occupant, Record, Slot, Tail};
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
    /// The last file that was found at the path.
    pub last: Option<FileId>,
    /// Whether we have put a file there or changed one, and not just removed what there was.
    pub is_written: bool,
    /// Whether it is no conflict that others have changed the path.
    pub is_exempt: bool,
}

impl Trail {
    pub fn new(was: Was) -> Self {
        Self { was, left: None, is_foreign: false, last: None, is_written: false, is_exempt: false }
    }

    /// Whether the last change was begun and never finished.
    pub fn is_cut_off(&self) -> bool {
        self.left.is_none()
    }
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
    /// Whether it was made after the snapshot. It is then known by its latest state, not its first.
    is_new: bool,
}

#[derive(Clone)]
pub struct Piece {
    pub range: Range<u64>,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Hole,
    Log(Stored),
    Memory(Vec<u8>),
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
    pub fn read(Log { segments, since, torn }: Log<'_>) -> Result<Self> {
        let mut history = Self { since, ..Self::default() };
        for (index, segment) in segments.iter().enumerate() {
            log::read(segment, index < torn, |record, tail| history.learn(index, record, tail))
                .context("cannot use the undo log")?;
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
                if let Some(trail) = self.paths.get_mut(&path) {
                    trail.left = left;
                    trail.is_written |= matches!(occupant, Occupant::File(_));
                }
            }
            (Record::Modified(path, time), _) => drop(self.modified.entry(path).or_insert(time)),
            (Record::File { key, meta, changed, stamp }, Tail::Slot(slot)) => {
                let id = self.introduce(key, meta, changed);
                self.files[id].is_foreign |= self.has_moved_on(Slot { key, stamp });
                self.stamps.remove(&key);
                self.stamps.insert(slot.key, slot.stamp);
                self.by_key.insert(slot.key, id);
            }
            (Record::Data { key, offset, len, checksum }, Tail::Data(position)) => {
                let stored = Stored { segment, position, offset, len, checksum };
                self.add_piece(key, offset..offset + u64::from(len), Source::Log(stored));
            }
            (Record::Hole(key, range), _) => self.add_piece(key, range, Source::Hole),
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

    fn introduce(&mut self, key: Key, meta: Meta, changed: i64) -> FileId {
        let Some(&id) = self.by_key.get(&key) else {
            let is_new = meta.size == 0 && changed > self.since;
            self.files.push(OldFile { is_new, ..OldFile::new(meta, changed) });
            self.by_key.insert(key, self.files.len() - 1);
            return self.files.len() - 1;
        };
        let file = &mut self.files[id];
        if file.is_new && !file.is_wanted {
            (file.meta, file.pieces, file.covered) = (meta, Vec::new(), Ranges::default());
        }
        id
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
            Trail::new(was)
        });
        if let Seen::Known(id) = seen {
            trail.last = Some(id);
        }
        trail.is_foreign |= trail.left.take().is_some_and(|left| left != seen);
        // A file that is about to lose this name may have no other to be reported by.
        trail.is_foreign |= matches!(seen, Seen::Known(id) if self.files[id].is_foreign);
    }

    fn add_piece(&mut self, key: Key, range: Range<u64>, source: Source) {
        let Some(file) = self.by_key.get(&key).map(|&id| &mut self.files[id]) else { return };
        for range in file.covered.gaps(range.start..range.end.min(file.meta.size)) {
            file.covered.insert(range.clone());
            file.pieces.push(Piece { range, source: source.clone() });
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

    /// Whether someone else has changed a path since the snapshot.
    pub fn is_foreign(&self, trail: &Trail, now: Option<&Found>) -> bool {
        let is_newer = |file: &OldFile| file.changed.min(file.meta.modified) > self.since;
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
        self.paths.entry(path).or_insert(Trail::new(Was::File(id)));
    }

    /// Adds a path that the log does not know of, and that has to make way.
    pub fn add_stranger(&mut self, path: TreePath) {
        let left = Some(Seen::Other(Occupant::Nothing));
        self.paths.entry(path).or_insert(Trail {
            left,
            is_foreign: true,
            ..Trail::new(Was::Nothing)
        });
    }

    /// Adds a file that has these bytes, and otherwise the attributes in `meta`.
    pub fn add_file(&mut self, mut meta: Meta, bytes: Vec<u8>) -> FileId {
        meta.size = bytes.len() as u64;
        let (range, mut file) = (0..meta.size, OldFile::new(meta, self.since));
        file.covered.insert(range.clone());
        file.pieces.push(Piece { range, source: Source::Memory(bytes) });
        self.files.push(file);
        self.files.len() - 1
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
            is_new: false,
        }
    }

    /// The ranges that the log lacks, because they have not changed.
    pub fn gaps(&self) -> Vec<Range<u64>> {
        self.covered.gaps(0..self.meta.size)
    }

    /// Whether it can be made again from the log alone.
    pub fn is_whole(&self) -> bool {
        self.gaps().is_empty()
    }
}

impl Piece {
    /// `None` for a hole.
    pub fn bytes(&self, segments: &[File]) -> Result<Option<Vec<u8>>> {
        let Stored { segment, position, offset, len, checksum } = match &self.source {
            Source::Hole => return Ok(None),
            Source::Memory(bytes) => return Ok(Some(bytes.clone())),
            Source::Log(stored) => *stored,
        };
        let mut bytes = vec![0; len as usize];
        segments[segment].read_exact_at(&mut bytes, position).context("read the undo log")?;
        ensure!(crc32fast::hash(&bytes) == checksum, "the undo log is damaged");
        bytes.truncate(usize::try_from(self.range.end - offset)?);
        Ok(Some(bytes.split_off(usize::try_from(self.range.start - offset)?)))
    }
}

//! Reads the undo log into a summary of each path and file: how it was at a snapshot, and how we
//! left it.

mod copied;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use rustix::fs::FileType;

use super::log::{self, FileKey, Log, PathEntry, Payload, Record, VersionSlot};
use super::ranges::RangeSet;
use crate::fs::meta::FileMetadata;
use crate::fs::path::{Found, TreePath};

/// An index into [`History::files`].
pub type FileId = usize;

/// The undo log since one snapshot, summarised by path and by file.
#[derive(Default)]
pub struct History {
    pub paths: BTreeMap<TreePath, PathHistory>,
    pub files: Vec<OldFile>,
    /// The time of each directory whose entries have changed.
    pub modified: BTreeMap<TreePath, i64>,
    /// How we left the files that may since have been replaced by copies.
    copied: HashMap<FileId, VersionSlot>,
    by_key: HashMap<FileKey, FileId>,
    stamps: HashMap<FileKey, u64>,
    since: i64,
}

/// What the undo log says of one path: what it held at the snapshot, and who has changed it since.
pub struct PathHistory {
    pub original: OriginalEntry,
    /// `None` if a change was cut off.
    left: Option<ResolvedEntry>,
    is_foreign: bool,
    /// The last file that was found at the path.
    pub last: Option<FileId>,
    /// Whether we have put a file there or changed one, and not just removed what there was.
    pub is_written: bool,
    /// Whether it is no conflict that others have changed the path.
    pub is_exempt: bool,
}

impl PathHistory {
    pub fn new(original: OriginalEntry) -> Self {
        Self {
            original,
            left: None,
            is_foreign: false,
            last: None,
            is_written: false,
            is_exempt: false,
        }
    }

    /// Whether the last change was begun and never finished.
    pub fn is_cut_off(&self) -> bool {
        self.left.is_none()
    }
}

/// What a path held at the snapshot.
pub enum OriginalEntry {
    Nothing,
    Directory(FileMetadata),
    File(FileId),
}

/// A [`PathEntry`] whose file is named by its [`FileId`], which stays the same when its key
/// changes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ResolvedEntry {
    Known(FileId),
    Other(PathEntry),
}

/// A file as it was at the snapshot: its metadata, and the bytes that the log has saved.
pub struct OldFile {
    pub meta: FileMetadata,
    /// The old bytes that may have changed, in no order.
    pub pieces: Vec<SavedRange>,
    /// Whether it had a name at the snapshot.
    pub is_wanted: bool,
    /// Whether it was changed while it had other names, and still has some.
    pub is_shared: bool,
    covered: RangeSet,
    changed: i64,
    is_foreign: bool,
    /// Whether it was made after the snapshot. It is then known by its latest state, not its first.
    is_new: bool,
}

/// A range of a file's old bytes, and where to read them.
#[derive(Clone)]
pub struct SavedRange {
    pub range: Range<u64>,
    source: ByteSource,
}

/// Where the bytes of a [`SavedRange`] are.
#[derive(Clone)]
enum ByteSource {
    Hole,
    Log(DataLocation),
    Memory(Vec<u8>),
}

/// The place of one [`Record::Data`] in the log. A [`SavedRange`] may be only a part of it.
#[derive(Clone, Copy)]
struct DataLocation {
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
            log::read(segment, index < torn, |record, payload| {
                history.apply_record(index, record, payload)
            })
            .context("cannot use the undo log")?;
        }
        // A file that was reached through a handle alone has no path to show that it is old.
        for file in history.files.iter_mut().filter(|it| it.is_shared && it.changed <= since) {
            file.is_wanted = true;
        }
        Ok(history)
    }

    fn apply_record(&mut self, segment: usize, record: Record, payload: Payload) {
        match (record, payload) {
            (Record::Found(path, entry, meta), _) => self.found(path, entry, meta),
            (Record::Left(path, entry), _) => {
                let left = Some(self.resolve(entry));
                if let Some(path_history) = self.paths.get_mut(&path) {
                    path_history.left = left;
                    path_history.is_written |= matches!(entry, PathEntry::File(_));
                }
            }
            (Record::Modified(path, time), _) => drop(self.modified.entry(path).or_insert(time)),
            (Record::File { key, meta, changed, stamp }, Payload::VersionSlot(slot)) => {
                let id = self.register_file(key, meta, changed);
                self.files[id].is_foreign |= self.was_changed_by_others(VersionSlot { key, stamp });
                self.stamps.remove(&key);
                self.stamps.insert(slot.key, slot.stamp);
                self.by_key.insert(slot.key, id);
            }
            (Record::Data { key, offset, len, checksum }, Payload::Data(position)) => {
                let stored = DataLocation { segment, position, offset, len, checksum };
                self.add_piece(key, offset..offset + u64::from(len), ByteSource::Log(stored));
            }
            (Record::Hole(key, range), _) => self.add_piece(key, range, ByteSource::Hole),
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

    fn register_file(&mut self, key: FileKey, meta: FileMetadata, changed: i64) -> FileId {
        let Some(&id) = self.by_key.get(&key) else {
            let is_new = meta.size == 0 && changed > self.since;
            self.files.push(OldFile { is_new, ..OldFile::new(meta, changed) });
            self.by_key.insert(key, self.files.len() - 1);
            return self.files.len() - 1;
        };
        let file = &mut self.files[id];
        if file.is_new && !file.is_wanted {
            (file.meta, file.pieces, file.covered) = (meta, Vec::new(), RangeSet::default());
        }
        id
    }

    /// Does nothing for a key that the log has not introduced.
    fn amend(&mut self, key: FileKey, change: impl FnOnce(&mut OldFile)) {
        if let Some(&id) = self.by_key.get(&key) {
            change(&mut self.files[id]);
        }
    }

    fn found(&mut self, path: TreePath, entry: PathEntry, meta: Option<FileMetadata>) {
        self.join_copy(&path, entry);
        let resolved = self.resolve(entry);
        if let Some(meta) = &meta {
            self.modified.entry(path.clone()).or_insert(meta.modified);
        }
        let path_history = self.paths.entry(path).or_insert_with(|| {
            let original = match (resolved, meta) {
                (ResolvedEntry::Known(id), _) => {
                    self.files[id].is_wanted = true;
                    OriginalEntry::File(id)
                }
                (_, Some(meta)) => OriginalEntry::Directory(meta),
                _ => OriginalEntry::Nothing,
            };
            PathHistory::new(original)
        });
        if let ResolvedEntry::Known(id) = resolved {
            path_history.last = Some(id);
        }
        path_history.is_foreign |= path_history.left.take().is_some_and(|left| left != resolved);
        // A file that is about to lose this name may have no other to be reported by.
        path_history.is_foreign |=
            matches!(resolved, ResolvedEntry::Known(id) if self.files[id].is_foreign);
    }

    fn add_piece(&mut self, key: FileKey, range: Range<u64>, source: ByteSource) {
        let Some(file) = self.by_key.get(&key).map(|&id| &mut self.files[id]) else { return };
        for range in file.covered.gaps(range.start..range.end.min(file.meta.size)) {
            file.covered.insert(range.clone());
            file.pieces.push(SavedRange { range, source: source.clone() });
        }
    }

    fn resolve(&self, entry: PathEntry) -> ResolvedEntry {
        match entry {
            PathEntry::File(key) => self.by_key.get(&key).map(|&id| ResolvedEntry::Known(id)),
            _ => None,
        }
        .unwrap_or(ResolvedEntry::Other(entry))
    }

    fn was_changed_by_others(&self, now: VersionSlot) -> bool {
        self.stamps
            .get(&now.key)
            .is_some_and(|&left| left != VersionSlot::CHANGING && left != now.stamp)
    }

    /// Which of the log's files this is, if any.
    pub fn identify(&self, found: &Found) -> Option<FileId> {
        match self.resolve(PathEntry::found(Some(found))) {
            ResolvedEntry::Known(id) => Some(id),
            ResolvedEntry::Other(_) => None,
        }
    }

    /// Whether someone else has changed a path since the snapshot.
    pub fn is_foreign(&self, path_history: &PathHistory, now: Option<&Found>) -> bool {
        if self.is_guests_socket(path_history, now) {
            return false;
        }
        let is_newer = |file: &OldFile| file.changed.min(file.meta.modified) > self.since;
        let is_rewritten = |found: &Found| {
            self.was_changed_by_others(VersionSlot::of(&found.handle, &found.status))
                || self.identify(found).is_some_and(|id| self.files[id].is_foreign)
        };
        path_history.is_foreign
            || path_history.left.is_some_and(|left| left != self.resolve(PathEntry::found(now)))
            || now.is_some_and(is_rewritten)
            || matches!(path_history.original, OriginalEntry::File(id) if is_newer(&self.files[id]))
    }

    /// A socket's file holds nothing to lose, and each restore gives the guest's sockets new ones.
    fn is_guests_socket(&self, path_history: &PathHistory, now: Option<&Found>) -> bool {
        let is_socket = now.map(|found| found.status.kind() == FileType::Socket);
        match path_history.original {
            OriginalEntry::File(id) => {
                self.files[id].meta.kind() == FileType::Socket && is_socket != Some(false)
            }
            OriginalEntry::Nothing => path_history.is_written && is_socket == Some(true),
            OriginalEntry::Directory(_) => false,
        }
    }

    /// Adds a name that one of the files has had all along.
    pub fn add_name(&mut self, path: TreePath, id: FileId) {
        self.paths.entry(path).or_insert(PathHistory::new(OriginalEntry::File(id)));
    }

    /// Adds a path that the log does not know of, and that has to make way.
    pub fn add_untracked_path(&mut self, path: TreePath) {
        let left = Some(ResolvedEntry::Other(PathEntry::Nothing));
        self.paths.entry(path).or_insert(PathHistory {
            left,
            is_foreign: true,
            ..PathHistory::new(OriginalEntry::Nothing)
        });
    }

    /// Adds a file that has these bytes, and otherwise the attributes in `meta`.
    pub fn add_file(&mut self, mut meta: FileMetadata, bytes: Vec<u8>) -> FileId {
        meta.size = bytes.len() as u64;
        let (range, mut file) = (0..meta.size, OldFile::new(meta, self.since));
        file.covered.insert(range.clone());
        file.pieces.push(SavedRange { range, source: ByteSource::Memory(bytes) });
        self.files.push(file);
        self.files.len() - 1
    }
}

impl OldFile {
    fn new(meta: FileMetadata, changed: i64) -> Self {
        Self {
            meta,
            pieces: Vec::new(),
            is_wanted: false,
            is_shared: false,
            covered: RangeSet::default(),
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

impl SavedRange {
    /// `None` for a hole.
    pub fn bytes(&self, segments: &[File]) -> Result<Option<Vec<u8>>> {
        let DataLocation { segment, position, offset, len, checksum } = match &self.source {
            ByteSource::Hole => return Ok(None),
            ByteSource::Memory(bytes) => return Ok(Some(bytes.clone())),
            ByteSource::Log(stored) => *stored,
        };
        let mut bytes = vec![0; len as usize];
        segments[segment].read_exact_at(&mut bytes, position).context("read the undo log")?;
        ensure!(crc32fast::hash(&bytes) == checksum, "the undo log is damaged");
        bytes.truncate(usize::try_from(self.range.end - offset)?);
        Ok(Some(bytes.split_off(usize::try_from(self.range.start - offset)?)))
    }
}

//! What the guest started from, and what has been accepted or discarded since.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Bound;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::blob::{Blob, Content, Digest};
use crate::fs::copy::write_sparsely;
use crate::fs::{CopyRecord, FileState, Journal, TreePath};
use crate::git::Refs;
use crate::stored;

const BASE: &str = "base";
const CONTENTS: &str = "contents";
const VERSION: u32 = 1;

/// What the base records about one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub state: FileState,
    /// Where its bytes are in [`Contents`]. Those of large and of ignored files are not kept.
    pub offset: Option<u64>,
    pub is_ignored: bool,
    /// While the guest's file has this time of change, it need not be read. 0 if unknown.
    pub changed: i64,
}

/// One of the project's repositories.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RepositoryBase {
    /// Those that the guest was given.
    pub refs: Refs,
    pub is_sha256: bool,
    pub exclude: Vec<u8>,
    /// The branches that `accept` has written for this history, each with the id that it set and
    /// the guest's ref that had it.
    pub branches: BTreeMap<String, (String, String)>,
    /// Commits that count as new although the owner may have their objects, since no ref has them.
    pub unreferenced: BTreeSet<String>,
}

/// The files and refs against which the guest's changes are measured.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Base {
    entries: BTreeMap<TreePath, Entry>,
    pub repositories: BTreeMap<TreePath, RepositoryBase>,
    /// The changes that `accept --branch` has committed, and that are therefore safe to drop.
    pub on_branch: BTreeMap<TreePath, Digest>,
    /// When an entry was replaced, and what it had been. Oldest first.
    history: Vec<(i64, TreePath, Option<Entry>)>,
    /// What we have written into the guest's tree. Oldest first.
    writes: Vec<Write>,
    /// How much of the file server's journal is in `entries`.
    journal_len: u64,
}

/// A file that `refresh` or `discard` gave the guest, and the entry that goes with it.
#[derive(Debug, Serialize, Deserialize)]
struct Write {
    time: i64,
    path: TreePath,
    state: Option<FileState>,
    entry: Option<Entry>,
}

pub fn now() -> i64 {
    agentvm_protocol::wall_clock().as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Base {
    pub fn exists_in(folder: &Path) -> bool {
        folder.join(BASE).exists()
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(BASE);
        stored::read_compact(&path, VERSION)?
            .with_context(|| format!("{} is missing", path.display()))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        stored::write_compact(&folder.join(BASE), VERSION, self)
    }

    pub fn get(&self, path: &TreePath) -> Option<Entry> {
        self.entries.get(path).copied()
    }

    pub fn entries(&self) -> &BTreeMap<TreePath, Entry> {
        &self.entries
    }

    /// For what the guest's tree has had all along. A rewind does not take it back.
    pub fn extend(&mut self, entries: impl IntoIterator<Item = (TreePath, Entry)>) {
        self.entries.extend(entries);
    }

    pub fn set(&mut self, path: TreePath, entry: Option<Entry>) {
        let old = match entry {
            Some(entry) => self.entries.insert(path.clone(), entry),
            None => self.entries.remove(&path),
        };
        self.history.push((now(), path, old));
    }

    pub fn rewind(&mut self, paths: &BTreeSet<TreePath>, time: i64) {
        let later =
            self.history.iter().rev().filter(|(at, path, _)| *at > time && paths.contains(path));
        let earliest: BTreeMap<_, _> = later.map(|(_, path, old)| (path.clone(), *old)).collect();
        earliest.into_iter().for_each(|(path, old)| self.set(path, old));
    }

    /// The guest's tree has been given `state` at this path, whose entry is already set.
    pub fn note_write(&mut self, path: TreePath, state: Option<FileState>) {
        self.writes.push(Write { time: now(), entry: self.get(&path), path, state });
    }

    /// The undo log does not hold our own writes. So if the guest first changed a path after one of
    /// them, a rewind to `time` has stopped at that write, and the entry must stop there too.
    pub fn stop_at_writes(
        &mut self,
        paths: &BTreeSet<TreePath>,
        time: i64,
        is_present: impl Fn(&TreePath, Option<FileState>) -> bool,
    ) {
        let later = self.writes.iter().filter(|it| it.time > time && paths.contains(&it.path));
        let reached = later.filter(|it| is_present(&it.path, it.state));
        let entries: BTreeMap<_, _> = reached.map(|it| (it.path.clone(), it.entry)).collect();
        entries.into_iter().for_each(|(path, entry)| self.set(path, entry));
    }

    pub fn forget_history(&mut self) {
        self.history.clear();
        self.writes.clear();
    }

    /// Takes in what the file server has copied. It has no say about a file whose bytes are kept.
    pub fn absorb(&mut self, journal: &Journal) -> Result<()> {
        let start =
            if journal.0.metadata()?.len() < self.journal_len { 0 } else { self.journal_len };
        self.journal_len = journal.read(start, |(path, state): CopyRecord| {
            let parent = || self.entries.get(&path.split()?.0).filter(|it| it.is_ignored);
            if let Some(&known) =
                self.entries.get(&path).or_else(parent).filter(|it| it.offset.is_none())
            {
                self.entries.insert(path, Entry { state, changed: 0, ..known });
            }
        })?;
        Ok(())
    }
}

/// The items whose paths lie below `directory`.
pub fn below<'a, T>(
    map: &'a BTreeMap<TreePath, T>,
    directory: &TreePath,
) -> impl Iterator<Item = (&'a TreePath, &'a T)> + use<'a, T> {
    let prefix = if directory.as_bytes().is_empty() {
        Vec::new()
    } else {
        [directory.as_bytes(), b"/"].concat()
    };
    let after = map.range::<[u8], _>((Bound::Excluded(&prefix[..]), Bound::Unbounded));
    after.take_while(move |(path, _)| path.as_bytes().starts_with(&prefix))
}

/// The bytes of the base's files, one after another. It only grows, so an offset stays valid.
pub struct Contents {
    file: File,
    end: AtomicU64,
    /// What lies past this is in no saved base, and goes when this is dropped.
    synced: AtomicU64,
}

impl Contents {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(CONTENTS);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("open {}", path.display()))?;
        let len = file.metadata()?.len();
        Ok(Self { file, end: len.into(), synced: len.into() })
    }

    /// Returns their offset.
    pub fn append(&self, bytes: &[u8]) -> Result<u64> {
        let offset = self.end.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        write_sparsely(&self.file, bytes, offset)
            .context("keep a file in data_dir")
            .map(|()| offset)
    }

    pub fn read(&self, offset: u64, size: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size.try_into()?];
        self.file.read_exact_at(&mut bytes, offset).context("read the base").map(|()| bytes)
    }

    pub fn blob(&self, entry: Entry) -> Result<Blob> {
        let content = match entry.offset {
            Some(offset) => Content::Bytes(self.read(offset, entry.state.size)?),
            None => Content::Unknown,
        };
        Ok(Blob { state: entry.state, changed: 0, content })
    }

    pub fn sync(&self) -> Result<()> {
        self.synced.store(self.end.load(Ordering::Relaxed), Ordering::Relaxed);
        self.file.sync_data().context("keep files in data_dir")
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        if self.end.get_mut() > self.synced.get_mut() {
            let _ = self.file.set_len(*self.synced.get_mut());
        }
    }
}

//! Copies out the paths that differ between two snapshots, or between a snapshot and now.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Scope;
use super::history::{FileId, History, OldFile, OriginalEntry};
use super::log::{Log, MAX_DATA_LEN};
use crate::fs::meta::{self, FileMetadata};
use crate::fs::path::{Found, TreePath};

/// The folders that hold the changed paths as they were at each end.
pub const SIDES: [&str; 2] = ["old", "new"];
/// Where a file is written before it is known to differ.
const DRAFTS: [&str; 2] = ["old.draft", "new.draft"];

/// The paths that differ between the two sides of a comparison. Each list is in order of path.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Differences {
    /// Those that differ in kind, permissions, bytes or target. Special files count as absent.
    pub paths: Vec<TreePath>,
    /// Those whose old bytes are lost, because the file was replaced or cut short from outside.
    pub unknown: Vec<TreePath>,
    /// The mounts in which the guest has changed something, but which cannot be reached.
    pub missing: Vec<TreePath>,
}

/// Makes [`SIDES`] in the empty folder `out`. Without `to`, the new side is the present.
/// The process must have been through [`prepare_process`](crate::fs::prepare_process).
pub fn compare(
    root: BorrowedFd<'_>,
    (from, to): (Log<'_>, Option<Log<'_>>),
    scope: &Scope,
    is_wanted: &dyn Fn(&TreePath) -> bool,
    out: BorrowedFd<'_>,
) -> Result<Differences> {
    let ends = [Side::read(root, Some(from))?, Side::read(root, to)?];
    let logged = ends.iter().flat_map(|end| end.history.paths.keys());
    let paths: BTreeSet<_> = logged.filter(|path| is_wanted(path)).collect();
    let mut changes =
        Differences { missing: scope.missing(paths.iter().copied()), ..Differences::default() };
    for side in SIDES {
        rustix::fs::mkdirat(out, side, Mode::RWXU)?;
    }
    for path in paths.into_iter().filter(|path| scope.includes(path)) {
        let mut examine = || -> Result<()> {
            let found = path.find(root)?;
            let [old, new] = ends.each_ref().map(|end| end.version(path, found.as_ref()));
            let versions = [old?, new?];
            if versions.iter().flatten().any(FileVersion::is_lost) {
                changes.unknown.push(path.clone());
            } else if copy_if_different(path, &versions, out)? {
                changes.paths.push(path.clone());
            }
            Ok(())
        };
        examine().with_context(|| format!("compare /{path}"))?;
    }
    Ok(changes)
}

/// One of the two moments that are compared: a snapshot, or the present, whose history is empty.
struct Side<'a> {
    history: History,
    segments: &'a [File],
}

/// The file that was at a path on one side of the comparison.
struct FileVersion<'a> {
    meta: FileMetadata,
    /// The bytes that have changed since.
    logged: Option<(&'a OldFile, &'a [File])>,
    /// The file as it is now, which has the other bytes.
    present: Option<&'a Found>,
}

impl<'a> Side<'a> {
    fn read(root: BorrowedFd<'_>, log: Option<Log<'a>>) -> Result<Self> {
        let mut history = log.map(History::read).transpose()?.unwrap_or_default();
        history.find_copies(root)?;
        Ok(Self { history, segments: log.map_or(&[], |log| log.segments) })
    }

    fn version<'b>(
        &'b self,
        path: &TreePath,
        now: Option<&'b Found>,
    ) -> Result<Option<FileVersion<'b>>> {
        let identity = now.and_then(|found| self.history.identify(found));
        let logged = |id: FileId| FileVersion {
            meta: self.history.files[id].meta.clone(),
            logged: Some((&self.history.files[id], self.segments)),
            present: now.filter(|_| identity == Some(id)),
        };
        let version = match (self.history.paths.get(path).map(|it| &it.original), identity, now) {
            (Some(OriginalEntry::Nothing), ..) | (None, _, None) => return Ok(None),
            (Some(OriginalEntry::Directory(meta)), ..) => {
                FileVersion { meta: meta.clone(), logged: None, present: None }
            }
            // Without a trail, it has been changed through another of its names.
            (Some(&OriginalEntry::File(id)), ..) | (None, Some(id), _) => logged(id),
            (None, None, Some(found)) => {
                let meta = FileMetadata::of(found.handle.as_fd(), &found.status)?;
                FileVersion { meta, logged: None, present: now }
            }
        };
        let kinds = [FileType::RegularFile, FileType::Directory, FileType::Symlink];
        Ok(kinds.contains(&version.meta.kind()).then_some(version))
    }
}

impl FileVersion<'_> {
    /// The ranges that are as in the present file.
    fn unchanged(&self) -> Vec<Range<u64>> {
        match self.logged {
            Some((file, _)) => file.gaps(),
            None => Some(0..self.meta.size).filter(|it| !it.is_empty()).into_iter().collect(),
        }
    }

    fn is_lost(&self) -> bool {
        let file = self.present.filter(|it| it.status.kind() == FileType::RegularFile);
        self.unchanged().last().is_some_and(|last| last.end > file.map_or(0, |it| it.status.size()))
    }

    fn is_untouched(&self) -> bool {
        self.present.is_some() && self.logged.is_none_or(|(file, _)| file.pieces.is_empty())
    }

    /// Writes a regular file's bytes to a new file, and leaves its holes.
    fn write(&self, out: BorrowedFd<'_>, name: &str) -> Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let copy = File::from(rustix::fs::openat(out, name, flags, self.meta.permissions())?);
        rustix::fs::ftruncate(&copy, self.meta.size)?;
        if let Some((file, segments)) = self.logged {
            for piece in &file.pieces {
                let bytes = piece.bytes(segments)?.unwrap_or_default();
                copy.write_all_at(&bytes, piece.range.start)?;
            }
        }
        let unchanged = self.unchanged();
        if let Some(found) = self.present.filter(|_| !unchanged.is_empty()) {
            let present = meta::reopen(found.handle.as_fd(), OFlags::RDONLY)?;
            for range in unchanged {
                each_block(&present, range, |at, bytes| {
                    copy.write_all_at(bytes, at).map(|()| true)
                })?;
            }
        }
        Ok(copy)
    }
}

fn copy_if_different(
    path: &TreePath,
    versions: &[Option<FileVersion<'_>>; 2],
    out: BorrowedFd<'_>,
) -> Result<bool> {
    let is_file = |version: &FileVersion<'_>| version.meta.kind() == FileType::RegularFile;
    let are_alike = match versions {
        [None, None] => return Ok(false),
        [Some(old), Some(new)] if old.meta.looks_like(&new.meta) => {
            if !is_file(old) || old.is_untouched() && new.is_untouched() {
                return Ok(false);
            }
            true
        }
        _ => false,
    };
    let mut drafts = Vec::new();
    for (version, name) in versions.iter().zip(DRAFTS) {
        let file = version.as_ref().filter(|it| is_file(it));
        drafts.extend(file.map(|it| it.write(out, name)).transpose()?);
    }
    if let ([old, new], true) = (&drafts[..], are_alike)
        && has_data_of(old, new)?
        && has_data_of(new, old)?
    {
        DRAFTS.iter().try_for_each(|&name| rustix::fs::unlinkat(out, name, AtFlags::empty()))?;
        return Ok(false);
    }
    for ((version, side), draft) in versions.iter().zip(SIDES).zip(DRAFTS) {
        let Some(version) = version else { continue };
        let Some((parent, name)) = path.split() else { return Ok(false) };
        let parent = make_folders(out, side, &parent)?;
        match version.meta.kind() {
            FileType::RegularFile => rustix::fs::renameat(out, draft, &parent, name)?,
            FileType::Directory => rustix::fs::mkdirat(&parent, name, version.meta.permissions())?,
            _ => version.meta.make(parent.as_fd(), name)?,
        }
    }
    Ok(true)
}

/// Opens `path` below `side`, making what is missing and following no link.
fn make_folders(out: BorrowedFd<'_>, side: &str, path: &TreePath) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut folder = rustix::fs::openat(out, side, flags, Mode::empty())?;
    for name in path.names() {
        match rustix::fs::mkdirat(&folder, name, Mode::from_raw_mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        folder = rustix::fs::openat(&folder, name, flags, Mode::empty())?;
    }
    Ok(folder)
}

/// Whether `file` has the same bytes wherever `other`, which is as long, has no hole.
fn has_data_of(file: &File, other: &File) -> Result<bool> {
    let len = rustix::fs::seek(other, SeekFrom::End(0))?;
    each_block(other, 0..len, |at, bytes| {
        let mut own = vec![0; bytes.len()];
        file.read_exact_at(&mut own, at).map(|()| own == bytes)
    })
}

/// Hands over the bytes in `range` that are in no hole, for as long as `take` returns true.
fn each_block(
    file: &File,
    Range { mut start, end }: Range<u64>,
    mut take: impl FnMut(u64, &[u8]) -> std::io::Result<bool>,
) -> Result<bool> {
    let mut bytes = Vec::new();
    loop {
        start = match rustix::fs::seek(file, SeekFrom::Data(start)) {
            Err(Errno::NXIO) => end,
            found => found.unwrap_or(start),
        };
        if start >= end {
            return Ok(true);
        }
        let hole = rustix::fs::seek(file, SeekFrom::Hole(start)).unwrap_or(end);
        let len = (hole.clamp(start + 1, end) - start).min(MAX_DATA_LEN.into());
        bytes.resize(usize::try_from(len)?, 0);
        file.read_exact_at(&mut bytes, start)?;
        if !take(start, &bytes)? {
            return Ok(false);
        }
        start += len;
    }
}

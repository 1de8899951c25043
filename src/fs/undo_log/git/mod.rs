//! Keeps a rewind from breaking a git repository that others use too.
//!
//! Anyone may have made a ref to an object of the guest's, so objects are only ever added. And
//! `git gc` moves everyone's refs between files, so a ref is rewound only if the guest changed it.

mod layout;
mod packed_refs;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use rustix::fs::{FileType, OFlags};

use self::layout::GitFileKind;
use super::history::{FileId, History, OriginalEntry, PathHistory};
use crate::fs::meta::{self, FileMetadata};
use crate::fs::path::{Found, TreePath};
use crate::fs::status::FileStatus;
pub use layout::may_be_referred_to;
pub use packed_refs::PackedRefs;

/// Amends what `history` would have a rewind do. Returns the objects of the guest's that stay.
pub fn protect(
    history: &mut History,
    root: BorrowedFd<'_>,
    segments: &[File],
) -> Result<Vec<TreePath>> {
    let mut repositories = BTreeMap::<_, Vec<_>>::new();
    let mut known = HashMap::new();
    for path in history.paths.keys() {
        if let Some((folder, file_kind)) = locate(history, root, path, &mut known)? {
            repositories.entry(folder).or_default().push((path.clone(), file_kind));
        }
    }
    let mut kept_objects = Vec::new();
    for (folder, paths) in repositories {
        let is_old = !is_new(history, &folder.join(b"objects")?);
        let mut repository =
            Repository { history, root, segments, folder, kept_objects: &mut kept_objects };
        match is_old {
            true => repository.protect(&paths)?,
            false => repository.protect_new(&paths)?,
        }
    }
    Ok(kept_objects)
}

fn is_new(history: &History, folder: &TreePath) -> bool {
    history
        .paths
        .get(folder)
        .is_some_and(|path_history| !matches!(path_history.original, OriginalEntry::Directory(_)))
}

/// The git folder in which `path` has a role. `known` remembers which folders are git's.
fn locate(
    history: &History,
    root: BorrowedFd<'_>,
    path: &TreePath,
    known: &mut HashMap<TreePath, bool>,
) -> Result<Option<(TreePath, GitFileKind)>> {
    let names: Vec<_> = path.names().collect();
    for depth in 0..names.len() {
        let Some(file_kind) = layout::file_kind(&names[depth..]) else { continue };
        let folder = TreePath::try_from(names[..depth].join(&b'/'))?;
        if !known.contains_key(&folder) {
            let has_or_had = |name: &[u8]| {
                folder.join(name).is_ok_and(|path| {
                    history.paths.contains_key(&path) || matches!(path.find(root), Ok(Some(_)))
                })
            };
            known.insert(folder.clone(), has_or_had(b"HEAD") && has_or_had(b"objects"));
        }
        if known[&folder] {
            return Ok(Some((folder, file_kind)));
        }
    }
    Ok(None)
}

fn is_file(found: Option<&Found>) -> bool {
    found.is_some_and(|it| it.status.kind() == FileType::RegularFile)
}

/// One git repository in which the guest has changed files, while a rewind is adjusted to keep it
/// valid.
struct Repository<'a> {
    history: &'a mut History,
    root: BorrowedFd<'a>,
    segments: &'a [File],
    folder: TreePath,
    kept_objects: &'a mut Vec<TreePath>,
}

impl Repository<'_> {
    /// For a repository that was there at the snapshot.
    fn protect(&mut self, paths: &[(TreePath, GitFileKind)]) -> Result<()> {
        let packed_by_others = self.merge_packed_refs()?;
        for (path, file_kind) in paths {
            let Some(path_history) = self.history.paths.get(path) else { continue };
            let found = path.find(self.root)?;
            let (is_there, is_new) =
                (is_file(found.as_ref()), matches!(path_history.original, OriginalEntry::Nothing));
            let is_folder = matches!(path_history.original, OriginalEntry::Directory(_))
                || is_new && found.as_ref().is_some_and(Found::is_directory);
            let is_packed = || {
                let name = path.below(&self.folder).unwrap_or_default();
                packed_by_others.as_ref().is_some_and(|it| it.0.contains_key(name.as_bytes()))
            };
            let is_half_restored = path_history.is_cut_off()
                && path_history.last.is_some_and(|id| {
                    found.as_ref().and_then(|it| self.history.identify(it)) != Some(id)
                });
            let is_written = path_history.is_written || path_history.is_cut_off();
            match file_kind {
                GitFileKind::Store if is_folder && is_new && is_object_folder(path) => {
                    self.keep_path(path)
                }
                _ if is_folder => self.exempt(path),
                // A rewind that was killed may have left half of one.
                GitFileKind::Object if is_there && is_new && !is_half_restored => {
                    self.keep_object(path)
                }
                GitFileKind::Object if is_new => self.restore_path(path, path_history.last)?,
                GitFileKind::Object => self.restore_path(path, None)?,
                GitFileKind::Record
                    if is_there && self.history.is_foreign(path_history, found.as_ref()) =>
                {
                    self.keep_path(path)
                }
                // The guest has at most packed or deleted this ref, so its value is another's.
                GitFileKind::Ref if !is_written && is_there => self.keep_path(path),
                GitFileKind::Ref if !is_written && found.is_none() => match is_packed() {
                    true => drop(self.history.paths.remove(path)),
                    false => self.restore_path(path, path_history.last)?,
                },
                GitFileKind::Ref | GitFileKind::Record if !is_new => self.add_parents(path)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// For a repository that has been made since, of which only the objects stay. Even they go if
    /// they were moved or linked from where they will be again, or if only the container has them.
    fn protect_new(&mut self, paths: &[(TreePath, GitFileKind)]) -> Result<()> {
        let rootfs = FileStatus::of(self.root)?.identity().mount;
        for (path, _) in paths.iter().filter(|(_, file_kind)| *file_kind == GitFileKind::Object) {
            let Some(found) = path.find(self.root)?.filter(|it| is_file(Some(it))) else {
                continue;
            };
            let is_old =
                self.history.identify(&found).is_some_and(|id| self.history.files[id].is_wanted);
            if !is_old && found.status.identity().mount != rootfs {
                self.keep_object(path);
            }
        }
        Ok(())
    }

    fn exempt(&mut self, path: &TreePath) {
        if let Some(path_history) = self.history.paths.get_mut(path) {
            path_history.is_exempt = true;
        }
    }

    /// Leaves a path as it is, with the new folders around it, unless a file was in their place.
    fn keep_path(&mut self, path: &TreePath) {
        let original = |path: &TreePath| {
            self.history.paths.get(path).map(|path_history| &path_history.original)
        };
        if path.ancestors().any(|it| matches!(original(&it), Some(OriginalEntry::File(_)))) {
            return;
        }
        let new: Vec<_> = path
            .ancestors()
            .filter(|it| matches!(original(it), Some(OriginalEntry::Nothing)))
            .collect();
        for path in new.iter().chain([path]) {
            self.history.paths.remove(path);
        }
    }

    fn keep_object(&mut self, path: &TreePath) {
        if self.history.paths.get(path).is_some_and(|path_history| path_history.is_written) {
            self.kept_objects.push(path.clone());
        }
        self.keep_path(path);
    }

    /// Has a path restored without conflict: as the file `version`, if the log has all of that.
    fn restore_path(&mut self, path: &TreePath, version: Option<FileId>) -> Result<()> {
        let files = &self.history.files;
        let version = version.filter(|&id| files[id].meta.size > 0 && files[id].is_whole());
        let Some(path_history) = self.history.paths.get_mut(path) else { return Ok(()) };
        path_history.is_exempt = true;
        if let Some(id) = version {
            path_history.original = OriginalEntry::File(id);
        }
        if matches!(path_history.original, OriginalEntry::Nothing) {
            Ok(())
        } else {
            self.add_parents(path)
        }
    }

    /// Has the folders above a path kept or made, since git removes them when they are empty.
    fn add_parents(&mut self, path: &TreePath) -> Result<()> {
        let Some(model) = self.folder_attributes()? else { return Ok(()) };
        for parent in path.ancestors().take_while(|it| *it != self.folder) {
            let original =
                self.history.paths.get(&parent).map(|path_history| &path_history.original);
            if matches!(original, Some(OriginalEntry::Directory(_) | OriginalEntry::File(_))) {
                continue;
            }
            match parent.find(self.root)? {
                Some(found) if found.is_directory() => drop(self.history.paths.remove(&parent)),
                Some(_) if original.is_none() => {}
                _ => {
                    self.history.paths.insert(
                        parent.clone(),
                        PathHistory::new(OriginalEntry::Directory(model.clone())),
                    );
                }
            }
        }
        Ok(())
    }

    fn folder_attributes(&self) -> Result<Option<FileMetadata>> {
        if let Some(PathHistory { original: OriginalEntry::Directory(meta), .. }) =
            self.history.paths.get(&self.folder)
        {
            return Ok(Some(meta.clone()));
        }
        let found = self.folder.find(self.root)?.filter(Found::is_directory);
        Ok(found.map(|it| FileMetadata::of(it.handle.as_fd(), &it.status)).transpose()?)
    }

    /// If others have written `packed-refs` too, has only the guest's changes to it undone, and
    /// returns the refs that it has now. Refs that only the guest has added stay.
    fn merge_packed_refs(&mut self) -> Result<Option<PackedRefs>> {
        let Ok(path) = self.folder.join(b"packed-refs") else { return Ok(None) };
        let found = path.find(self.root)?;
        let Some(path_history) = self.history.paths.get(&path) else { return Ok(None) };
        if !self.history.is_foreign(path_history, found.as_ref()) {
            return Ok(None);
        }
        let present = found.as_ref().and_then(read_present);
        let is_intact = present.is_some();
        let Some((now, meta)) = present.or_else(|| self.read_logged(path_history.last?)) else {
            return Ok(None);
        };
        let old = match path_history.original {
            OriginalEntry::File(id) => self.read_logged(id).map(|(refs, _)| refs),
            _ => Some(PackedRefs::default()),
        };
        // A file that was changed in place is not all in the log.
        let Some(old) = old else { return Ok(None) };

        let trail_of = |name: &[u8]| self.history.paths.get(&self.folder.join(name).ok()?);
        let is_locked = |name: &[u8]| trail_of(&[name, b".lock"].concat()).is_some();
        let was_bypassed = !is_intact || !is_locked(b"packed-refs");
        let (mut merged, mut moves_a_ref) = (now.clone(), false);
        for (name, id) in old.0 {
            let is_undone = match now.0.get(&name) {
                // git locks a ref before it deletes it.
                None => was_bypassed || is_locked(&name),
                Some(present) => *present != id && trail_of(&name).is_some_and(|it| it.is_written),
            };
            moves_a_ref |= is_undone && merged.0.insert(name, id).is_some();
        }
        if is_intact && merged == now {
            self.history.paths.remove(&path);
        } else {
            let id = self.history.add_file(meta, merged.to_bytes());
            if let Some(path_history) = self.history.paths.get_mut(&path) {
                (path_history.original, path_history.is_exempt) =
                    (OriginalEntry::File(id), !moves_a_ref);
            }
        }
        Ok(Some(now))
    }

    fn read_logged(&self, id: FileId) -> Option<(PackedRefs, FileMetadata)> {
        let file = &self.history.files[id];
        if !file.is_whole() || file.meta.size > packed_refs::MAX_LEN {
            return None;
        }
        let mut pieces: Vec<_> = file.pieces.iter().collect();
        pieces.sort_by_key(|piece| piece.range.start);
        let parts = pieces.into_iter().map(|piece| piece.bytes(self.segments).ok().flatten());
        let bytes = parts.collect::<Option<Vec<_>>>()?.concat();
        Some((PackedRefs::parse(&bytes)?, file.meta.clone()))
    }
}

/// Whether git keeps objects in a folder of this name for good, and not while it receives them.
fn is_object_folder(path: &TreePath) -> bool {
    path.split().is_some_and(|(_, name)| name.len() == 2 || name == b"pack")
}

fn read_present(found: &Found) -> Option<(PackedRefs, FileMetadata)> {
    if !is_file(Some(found)) || found.status.size() > packed_refs::MAX_LEN {
        return None;
    }
    let (handle, mut bytes) = (found.handle.as_fd(), Vec::new());
    let file = meta::reopen(handle, OFlags::RDONLY).ok()?;
    file.take(packed_refs::MAX_LEN).read_to_end(&mut bytes).ok()?;
    Some((PackedRefs::parse(&bytes)?, FileMetadata::of(handle, &found.status).ok()?))
}

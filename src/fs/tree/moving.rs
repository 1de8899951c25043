//! Moves a directory that overlayfs will not rename, since it is in a lower layer.
//!
//! A guest cannot know which those are: in a fork, they include all that it made before.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, FileType, renameat, unlinkat};
use rustix::io::{Errno, Result};

use super::{Tree, open_entry};
use crate::fs::meta::FileMetadata;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::path::TreePath;
use crate::fs::status::FileStatus;

/// A directory with more files than this is left for the guest to copy.
const MAX_MOVED: usize = 1_000_000;

impl Tree<'_> {
    /// Moves the directory `id` file by file, and has its nodes follow.
    pub fn move_piecemeal(&mut self, id: NodeId, parent: NodeId, name: &Name) -> Result<()> {
        let from = self.nodes.get(id)?.place().cloned().ok_or(Errno::BUSY)?;
        let (source, target) = (self.path(from.parent)?, self.path(parent)?);
        let [old, new] = [&from.name, name].map(|it| TreePath::try_from(it.as_bytes().to_vec()));
        move_all((source.as_fd(), &old?), (target.as_fd(), &new?))?;

        self.nodes.set_place(id, parent, name)?;
        let all = self.nodes.in_order().into_iter().map(|(node, _)| node);
        let moved: Vec<_> = all.filter(|&it| self.nodes.lineage(it).any(|it| it == id)).collect();
        for id in moved {
            // A node that cannot follow is stale, and will be looked up.
            let _ = self.find_again(id);
        }
        Ok(())
    }

    fn find_again(&mut self, id: NodeId) -> Result<()> {
        let node = self.nodes.get(id)?;
        let place = node.place().filter(|_| !node.displaced).cloned().ok_or(Errno::STALE)?;
        let (descriptor, status) = open_entry(&self.path(place.parent)?, &place.name)?;
        let old = self.descriptors.any(id);
        self.close_all(id);
        self.nodes.set_identity(id, status.identity())?;
        self.nodes.get_mut(id)?.birth = status.birth();
        if status.kind() == FileType::Directory {
            self.stop_watching(id, old);
            self.start_watching(id, &descriptor, &status)?;
        }
        Ok(())
    }
}

/// A directory, and a name in it.
type DirectoryEntry<'a> = (BorrowedFd<'a>, &'a TreePath);

/// One file or directory to move.
struct Move {
    from: TreePath,
    to: TreePath,
    is_directory: bool,
}

/// Moves all or, if it fails, puts back what it has moved.
fn move_all((source, old): DirectoryEntry<'_>, (target, new): DirectoryEntry<'_>) -> Result<()> {
    // `mv` answers this error by copying, as it does under runc.
    let steps = plan(source, old, new).map_err(|_| Errno::XDEV)?;
    let meta_of = |root: BorrowedFd<'_>, path: &TreePath| {
        path.find(root)?
            .map(|found| FileMetadata::of(found.handle.as_fd(), &found.status))
            .transpose()
    };
    let apply = |meta: &FileMetadata, path: &TreePath| {
        meta.apply(path.find(target)?.ok_or(Errno::NOENT)?.handle.as_fd())
    };
    let remove = |root, path: &TreePath| unlinkat(root, path.as_bytes(), AtFlags::REMOVEDIR);
    let replaced = meta_of(target, new)?;
    if replaced.is_some() {
        remove(target, new)?;
    }

    let (mut done, mut directories) = (0, Vec::new());
    let filled = steps.iter().try_for_each(|Move { from, to, is_directory }| {
        if *is_directory {
            let meta = meta_of(source, from)?.ok_or(Errno::NOENT)?;
            meta.make(target, to.as_bytes())?;
            directories.push((from, to, meta));
        } else {
            renameat(source, from.as_bytes(), target, to.as_bytes())?;
        }
        done += 1;
        Ok(())
    });
    let finish = |()| directories.iter().rev().try_for_each(|(_, to, meta)| apply(meta, to));
    if let Err(errno) = filled.and_then(finish) {
        for Move { from, to, is_directory } in steps[..done].iter().rev() {
            let _ = match is_directory {
                true => remove(target, to),
                false => renameat(target, to.as_bytes(), source, from.as_bytes()),
            };
        }
        if let Some(meta) = replaced {
            let _ = meta.make(target, new.as_bytes()).and_then(|()| apply(&meta, new));
        }
        return Err(errno);
    }
    directories.iter().rev().try_for_each(|(from, ..)| remove(source, from))
}

/// Lists the steps, directories first. Fails if any is a mount point, which cannot be moved.
fn plan(source: BorrowedFd<'_>, old: &TreePath, new: &TreePath) -> Result<Vec<Move>> {
    let mount = FileStatus::of(source)?.identity().mount;
    let step = |rest: TreePath| {
        let (from, to) = (old.join(rest.as_bytes())?, new.join(rest.as_bytes())?);
        let found = from.find(source)?.ok_or(Errno::NOENT)?;
        let is_movable = found.status.identity().mount == mount;
        is_movable.then(|| Move { from, to, is_directory: found.is_directory() }).ok_or(Errno::XDEV)
    };
    [TreePath::default()].into_iter().chain(old.walk(source, MAX_MOVED)?).map(step).collect()
}

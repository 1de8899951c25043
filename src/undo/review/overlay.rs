//! Migrates a review of format 1, in which the guest's mount is an overlayfs over the owner's folder.
//!
//! Such a folder has `upper` and `work`, a link `lower`, and `bases`, which says what each path
//! held when the guest first touched it. A guest that is running, and the undo log of a snapshot,
//! know the overlay's own files. For as long as there is either, the overlay stays the guest's
//! mount, and the guest's tree is brought up to date from it whenever the review is opened.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use agentvm_sys::mount;
use anyhow::{Context, Result};
use rustix::mount::MountAttrFlags;
use serde::Deserialize;

use super::apply::{self, Step, is_alike, state_at};
use super::base::{Base, Entry};
use super::listing::MAX_PATHS;
use super::{Description, Review, Side, remove_all};
use crate::fs::copy::copy_bytes;
use crate::fs::{FileState, FileStatus, Journal, TreePath};
use crate::git::DOT_GIT;
use crate::jail::caller;
use crate::stored;

const PARTS: [&str; 4] = ["upper", "work", "lower", "bases"];

/// What a path held when the guest first touched it, as format 1 stored that.
#[derive(Clone, Copy, Deserialize)]
enum Touched {
    Nothing,
    Directory,
    File { mode: u32, size: u64, modified: i64, changed: Option<i64> },
}

impl Touched {
    fn state(self) -> Option<FileState> {
        match self {
            Self::Nothing => None,
            Self::Directory => Some(FileState { mode: libc::S_IFDIR, size: 0, modified: 0 }),
            Self::File { mode, size, modified, .. } => {
                Some(FileState { mode: mode & (libc::S_IFMT | 0o777), size, modified })
            }
        }
    }

    fn is_still(self, now: Option<&FileStatus>) -> bool {
        let has_moved_on = matches!((self, now), (Self::File { changed: Some(then), .. }, Some(now)) if now.changed() != then);
        is_alike(self.state(), now.and_then(FileState::of)) && !has_moved_on
    }
}

pub(super) fn read_description(path: &Path) -> Result<Option<Description>> {
    /// A review's description, as format 1 stored it.
    #[derive(Deserialize)]
    struct Mount {
        source: PathBuf,
        destination: PathBuf,
    }
    Ok(stored::read(path, 1)?.map(|Mount { source, destination }| Description {
        source,
        destination,
        is_named: true,
        hide: Vec::new(),
        excluded: Vec::new(),
        is_lazy: false,
        is_overlay: true,
    }))
}

/// For mounting the overlay of the review in `folder`.
pub fn overlay_options(folder: &Path) -> Vec<String> {
    let folders =
        ["lower", "upper", "work"].map(|name| format!("{name}dir={}/{name}", folder.display()));
    let plain = if caller::in_user_namespace() { "userxattr" } else { "redirect_dir=off" };
    folders.into_iter().chain(["index=off", "metacopy=off", plain].map(Into::into)).collect()
}

fn read_bases(folder: &Path) -> Result<BTreeMap<TreePath, Touched>> {
    /// One entry in the `bases` journal of format 1.
    #[derive(Deserialize)]
    struct Record {
        path: TreePath,
        base: Touched,
        /// Whether it replaces the path's earlier records. Otherwise the first one counts.
        is_settled: bool,
    }
    let mut bases = BTreeMap::new();
    if let Ok(file) = File::open(folder.join("bases")) {
        Journal(file).read(0, |Record { path, base, is_settled }| {
            if is_settled || !bases.contains_key(&path) {
                bases.insert(path, base);
            }
        })?;
    }
    Ok(bases)
}

impl Review {
    /// Whether the guest has written nothing to the overlay in `folder`.
    pub fn is_overlay_untouched(folder: &Path) -> bool {
        !Self::has_undo_record(folder)
            && std::fs::read_dir(folder.join("upper")).is_ok_and(|mut it| it.next().is_none())
    }

    /// `mounted` is the guest's mount, if it has this one. Unless the overlay `is_needed`, it ends.
    pub fn open_overlay(
        folder: &Path,
        description: Description,
        mounted: Option<OwnedFd>,
        is_needed: bool,
    ) -> Result<Self> {
        mount::locate(&description.source).with_context(|| description.missing())?;
        let inert = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
        let overlay =
            mounted.map_or_else(|| mount::create("overlay", &overlay_options(folder), inert), Ok);
        let overlay = overlay.context("mount the edits")?;
        let is_first = !Base::exists_in(folder);
        let mut review = if is_first {
            Self::copy_owner(folder, description)
        } else {
            Self::open(folder, description)
        }?;
        review.mirror(&overlay, is_first).context("migrate the edits")?;
        if is_needed {
            review.overlay = Some(overlay);
            return Ok(review);
        }
        drop(overlay);
        rustix::fs::syncfs(File::open(folder)?)?;
        review.description.is_overlay = false;
        review.description.write(folder)?;
        PARTS.iter().try_for_each(|name| remove_all(&folder.join(name))).map(|()| review)
    }

    fn mirror(&mut self, overlay: &OwnedFd, is_first: bool) -> Result<()> {
        let (upper, bases) = (mount::locate(self.folder.join("upper"))?, read_bases(&self.folder)?);
        let git_dirs = self.git_dirs()?;
        let mut touched: BTreeSet<_> =
            TreePath::default().walk(&upper, MAX_PATHS)?.into_iter().collect();
        touched.insert(TreePath::default());
        for path in &touched {
            if let Some((inside, git_dir)) =
                git_dirs.iter().rev().find_map(|(from, to)| Some((path.below(from)?, to)))
            {
                // The clone has its own settings, and must keep the objects that the guest pruned.
                if inside.as_bytes() != b"config" && path.find(overlay)?.is_some() {
                    let prunes = inside.names().next() == Some(b"refs");
                    copy_over(
                        (overlay, path),
                        (&self.guest, &git_dir.join(inside.as_bytes())?),
                        prunes,
                    )?;
                }
                continue;
            }
            // A file that the guest only opened is in `upper` too, and may be older than the owner's.
            let is_untouched = bases.get(path).is_some_and(|it| {
                matches!(it, Touched::File { .. })
                    && state_at(overlay, path).is_ok_and(|now| now == it.state())
            });
            if !is_untouched {
                copy_over((overlay, path), (&self.guest, path), true)?;
            }
        }
        if is_first {
            let is_in_git = |path: &&TreePath| path.names().any(|name| name == DOT_GIT);
            for path in touched
                .iter()
                .chain(bases.keys())
                .filter(|it| !is_in_git(it) && it.split().is_some())
            {
                self.recall_base(path, bases.get(path).copied(), &upper)?;
            }
            self.save_base()?;
        }
        Ok(())
    }

    /// Where each repository's folder is in the overlay, and in the guest's tree.
    fn git_dirs(&self) -> Result<BTreeMap<TreePath, TreePath>> {
        let mut git_dirs = BTreeMap::new();
        for path in self.base.repositories.keys() {
            if let Ok(inside) =
                self.open_repository(path)?.git_dir().strip_prefix(&self.description.source)
            {
                git_dirs.insert(TreePath::from_path(inside)?, path.join(DOT_GIT)?);
            }
        }
        Ok(git_dirs)
    }

    /// The base has the owner's present file. If that is newer than the guest's edit, the old
    /// bytes are gone, and a base without bytes makes the path a conflict.
    fn recall_base(
        &mut self,
        path: &TreePath,
        touched: Option<Touched>,
        upper: &OwnedFd,
    ) -> Result<()> {
        let owners = path.find(self.tree(Side::Owner)?)?.map(|found| found.status);
        let present = owners.as_ref().and_then(FileState::of);
        if is_alike(present, state_at(&self.guest, path)?) {
            return Ok(());
        }
        let old = match touched {
            Some(touched) if touched.is_still(owners.as_ref()) => return Ok(()),
            Some(touched) => touched.state(),
            // A power cut has cost its record.
            None if owners
                .as_ref()
                .zip(path.find(upper)?)
                .is_some_and(|(it, edit)| it.changed() > edit.status.birth()) =>
            {
                present
            }
            None => return Ok(()),
        };
        let is_ignored = self.base.get(path).is_some_and(|it| it.is_ignored);
        let unknown = |state: FileState| Entry {
            state: FileState { modified: 0, ..state },
            offset: None,
            is_ignored,
            changed: 0,
        };
        self.base.set(path.clone(), old.map(unknown));
        Ok(())
    }

    /// Lets the guest see what has been changed in its tree, if that is only a mirror.
    pub(super) fn update_overlay(&self, steps: &[Step]) -> Result<()> {
        let Some(overlay) = &self.overlay else { return Ok(()) };
        steps
            .iter()
            .try_for_each(|step| copy_over((&self.guest, &step.path), (overlay, &step.path), false))
    }
}

/// Makes one path like another. If `prunes`, a directory loses the entries that its model lacks.
fn copy_over(
    (from, model): (&OwnedFd, &TreePath),
    (to, path): (&OwnedFd, &TreePath),
    prunes: bool,
) -> Result<()> {
    let original = model.find(from)?;
    let (state, present) =
        (original.as_ref().and_then(|it| FileState::of(&it.status)), state_at(to, path)?);
    let remove = |path: &TreePath| match path.split().unwrap_or_default().0.find(to)? {
        Some(parent) if parent.is_directory() => remove_all(
            &parent.proc_path().join(path.as_path().file_name().context("the mount has gone")?),
        ),
        _ => Ok(()),
    };
    if present.map(FileState::is_directory) != state.map(FileState::is_directory) {
        remove(path)?;
    }
    let Some((original, state)) = original.zip(state) else { return Ok(()) };
    if state.is_directory() {
        let directory = apply::make_directory(path, Some(state.mode), to)?;
        crate::fs::copy::give(&directory.handle, b"", original.status.owner());
        for name in if prunes { directory.children()? } else { Vec::new() } {
            if name != DOT_GIT && model.join(&name)?.find(from)?.is_none() {
                remove(&path.join(&name)?)?;
            }
        }
    } else if present != Some(state) {
        let (parent, name) = path.split().context("the mount has gone")?;
        let target = rustix::fs::readlinkat(&original.handle, c"", Vec::new()).unwrap_or_default();
        let write = |file: &File| Ok(copy_bytes(&original.open()?, file).map(drop)?);
        let (parent, owner) = (apply::make_directory(&parent, None, to)?, original.status.owner());
        apply::replace(&parent, name, (state, owner), target.as_bytes(), write, || Ok(()))?;
    }
    Ok(())
}

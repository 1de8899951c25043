//! Changes the owner's tree or the guest's, a whole file at a time. Each path is old or new at any
//! moment, so a command that is cut off has only to be run again.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{Review, Side};
use crate::fs::copy::{self, give};
use crate::fs::{FileState, FileStatus, Found, TreePath, timestamps};
use crate::progress::Progress;

/// A file's name in the moment before it gets its own. One that is left is replaced by the next.
const UNFINISHED: &[u8] = b".agentvm-unfinished";

/// A change to one path: what must be there now, and what is to take its place.
#[derive(Debug)]
pub struct Step {
    pub path: TreePath,
    /// What must be there.
    pub before: Option<FileState>,
    pub after: Option<(FileState, Source)>,
}

/// Where the bytes come from for a file that a [`Step`] writes: the base, the other tree or the
/// undo record. A placeholder gets none until the file server fills it.
#[derive(Debug)]
pub enum Source {
    /// This offset in the base's contents.
    Kept(u64),
    /// The same path in the other tree, which must still have this time of change.
    OtherTree(i64),
    Placeholder,
    /// A file of the undo record.
    Saved(PathBuf),
}

pub fn state_at(root: &OwnedFd, path: &TreePath) -> Result<Option<FileState>> {
    Ok(path.find(root)?.and_then(|found| FileState::of(&found.status)))
}

/// Any two directories count as alike.
pub fn is_alike(a: Option<FileState>, b: Option<FileState>) -> bool {
    a == b || a.zip(b).is_some_and(|(a, b)| a.is_directory() && b.is_directory())
}

impl Review {
    /// `steps` are in order of path.
    pub(super) fn apply(&self, steps: &[Step], side: Side) -> Result<()> {
        let (root, mut progress) = (self.tree(side)?, Progress::new("copying"));
        let clearing = steps.iter().rev().map(|step| (step, true));
        let filling = steps.iter().map(|step| (step, false));
        for (done, (step, is_clearing)) in (0..).zip(clearing.chain(filling)) {
            progress.show(done, 2 * steps.len() as u64);
            let outcome = if is_clearing { clear(step, root, side) } else { self.fill(step, side) };
            outcome.with_context(|| format!("write {}", step.path))?;
        }
        // The base may say that this has happened only once it is on the disk.
        if !steps.is_empty() {
            rustix::fs::syncfs(copy::open_directory(root, b".")?)?;
        }
        match side {
            Side::Guest => self.update_overlay(steps),
            Side::Owner => Ok(()),
        }
    }

    fn fill(&self, step: &Step, side: Side) -> Result<()> {
        let Some((state, source)) = &step.after else { return Ok(()) };
        let (root, other) =
            (self.tree(side)?, if side == Side::Owner { Side::Guest } else { Side::Owner });
        let (parent, name) = step.path.split().context("the mount itself cannot be replaced")?;
        let parent = make_directory(&parent, None, root)?;
        // The guest's copy has the owner that the host's file has.
        let model = self.owner.as_ref().and_then(|owner| step.path.find(owner).ok()?);
        let owner = model.as_ref().unwrap_or(&parent).status.owner();
        if state.is_directory() {
            let is_new = step.path.find(root)?.is_none();
            let made = make_directory(&step.path, Some(state.mode), root)?;
            if is_new {
                give(&made.handle, b"", owner);
            }
            if is_new && matches!(source, Source::Placeholder) {
                copy::mark_placeholder(made.open()?)?;
            }
            return Ok(());
        }
        let original = match source {
            Source::OtherTree(_) => {
                Some(step.path.find(self.tree(other)?)?.context("the file has just gone")?)
            }
            Source::Saved(path) => {
                let handle = rustix::fs::open(
                    path,
                    OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                Some(Found { status: FileStatus::of(&handle)?, handle })
            }
            _ => None,
        };
        let kept = match source {
            Source::Kept(offset) => self.contents.read(*offset, state.size)?,
            _ => Vec::new(),
        };
        let write = |file: &File| -> Result<()> {
            match (&original, source) {
                (Some(original), _) => drop(copy::copy_bytes(&original.open()?, file)?),
                (None, Source::Placeholder) => {
                    copy::mark_placeholder(file).map(|()| file.set_len(state.size))??
                }
                (None, _) => copy::write_sparsely(file, &kept, 0)?,
            }
            if let (Some(original), Source::Saved(_), Side::Guest) = (&original, source, side)
                && copy::is_placeholder(original.open()?)
            {
                copy::mark_placeholder(file)?;
            }
            if let (Some(original), Source::OtherTree(changed)) = (&original, source) {
                ensure!(
                    FileStatus::of(&original.handle)?.changed() == *changed,
                    "the file has just changed"
                );
            }
            Ok(())
        };
        let target = match &original {
            Some(link) if state.kind() == FileType::Symlink => {
                rustix::fs::readlinkat(&link.handle, c"", Vec::new())?.into_bytes()
            }
            _ => kept.clone(),
        };
        let check = || {
            let now = state_at(root, &step.path)?;
            ensure!(now.is_none() || is_alike(now, step.before), "the file has just changed");
            Ok(())
        };
        replace(&parent, name, (*state, owner), &target, write, check)
    }
}

/// Puts a link to `target`, or a file that `write` fills, in the place of `name`, if `check` agrees.
pub fn replace(
    parent: &Found,
    name: &[u8],
    (state, owner): (FileState, (u32, u32)),
    target: &[u8],
    write: impl FnOnce(&File) -> Result<()>,
    check: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let directory = &parent.handle;
    let remove_unfinished = || _ = rustix::fs::unlinkat(directory, UNFINISHED, AtFlags::empty());
    remove_unfinished();
    let put = || {
        if state.kind() == FileType::Symlink {
            rustix::fs::symlinkat(target, directory, UNFINISHED)?;
        } else {
            // It has no name while it is written, where the file system allows that.
            let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
            let nameless =
                rustix::fs::openat(directory, c".", flags, Mode::RUSR | Mode::WUSR).map(File::from);
            let is_nameless = nameless.is_ok();
            let file = nameless.or_else(|_| copy::create_file(directory, UNFINISHED))?;
            write(&file)?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(state.mode))?;
            if is_nameless {
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                rustix::fs::linkat(CWD, path, directory, UNFINISHED, AtFlags::SYMLINK_FOLLOW)?;
            }
        }
        give(directory, UNFINISHED, owner);
        rustix::fs::utimensat(
            directory,
            UNFINISHED,
            &timestamps(state.modified),
            AtFlags::SYMLINK_NOFOLLOW,
        )?;
        check()?;
        Ok(rustix::fs::renameat(directory, UNFINISHED, directory, name)?)
    };
    put().inspect_err(|_| remove_unfinished())
}

/// Removes what is there, unless the new file can take its place in one step.
fn clear(step: &Step, root: &OwnedFd, side: Side) -> Result<()> {
    let Some(found) = step.path.find(root)? else { return Ok(()) };
    let after = step.after.as_ref().map(|(state, _)| *state);
    if after.is_some_and(|it| it.is_directory() == found.is_directory()) {
        return Ok(());
    }
    ensure!(is_alike(FileState::of(&found.status), step.before), "the file has just changed");
    // The guest's sockets and the like are no changes, and would keep their directory for ever.
    for name in if side == Side::Guest { found.children()? } else { Vec::new() } {
        if FileStatus::of_entry(&found.handle, &name).is_ok_and(|it| FileState::of(&it).is_none()) {
            rustix::fs::unlinkat(&found.handle, name, AtFlags::empty())?;
        }
    }
    let (parent, name) = step.path.split().context("the mount itself cannot be removed")?;
    let parent = parent.find(root)?.context("the folder has just gone")?;
    let flags = if found.is_directory() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    match rustix::fs::unlinkat(parent.handle, name, flags) {
        // It holds files that are no part of the change, such as ignored or hidden ones.
        Err(Errno::NOTEMPTY) if after.is_none() => Ok(()),
        removed => Ok(removed?),
    }
}

/// Finds the directory, and first makes whichever of it and its ancestors are missing. Each gets
/// its parent's owner and, without a `mode`, its parent's mode.
pub fn make_directory(path: &TreePath, mode: Option<u32>, root: &OwnedFd) -> Result<Found> {
    if let Some(found) = path.find(root)? {
        ensure!(found.is_directory(), "{path} is not a folder");
        return Ok(found);
    }
    let (parent, name) = path.split().context("the mount has gone")?;
    let parent = make_directory(&parent, None, root)?;
    // The mode must not depend on the umask, and the directory must have it from the start.
    let umask = rustix::process::umask(Mode::empty());
    let mode = Mode::from_raw_mode(mode.unwrap_or(parent.status.mode()) & 0o777);
    let made = rustix::fs::mkdirat(&parent.handle, name, mode);
    rustix::process::umask(umask);
    made?;
    let made = path.find(root)?.context("the folder has just gone")?;
    give(&made.handle, b"", parent.status.owner());
    Ok(Found { status: FileStatus::of(&made.handle)?, ..made })
}

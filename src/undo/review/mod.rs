//! One mount under review: the guest's private copy of a folder, and moving changes between the two.
//!
//! There are three trees. The *base* is what the guest started from, the *guest's tree* is what it
//! has now, and the *owner's tree* is the folder on the host. A change is a difference between the
//! first two, and accepting it merges it into the third. The review's folder holds:
//!
//! | Name | Holds |
//! |---|---|
//! | `mount.json` | Its [`Description`]. The review exists from when this does. |
//! | `tree` | The guest's tree, which is the mount's source in the view |
//! | `base`, `contents` | The [base](base): its paths, and its files' bytes |
//! | `copied` | The ignored files that the file server has copied in. Only a cache. |
//! | `boot` | When the guest's tree was last [known to be whole](repair) |
//! | `shown` | [What `diff` has shown](shown) |
//! | `undo` | [What the last `accept` or `discard` replaced](undo) |
//!
//! The guest chooses every name and byte, and may still be running. So each file is reached by
//! descriptor, beneath its root and through no link.

mod store;

mod accept;
mod branch;
mod diff;
mod discard;
mod overlay;
mod refresh;
mod repair;
mod start;

mod commits;
mod plan;
mod undo;

mod apply;
mod changes;
mod committed;
mod scan;
mod shown;

pub mod patch;
mod pathspec;

mod base;
mod binary;
mod blob;
mod ignore;
mod inert;
mod listing;
mod merge;
mod risk;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use agentvm_sys::mount::{self, Attributes};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::container::remove_all;
use crate::fs::{HidePatterns, Journal, ReviewedMount, TreePath};
use crate::stored;

pub use accept::{Acceptance, HeldBack, Wanted};
use base::Contents;
pub use base::{Base, now};
pub use blob::Blob;
pub use changes::{Change, Changes};
pub use commits::{Branch, NewCommits};
pub use committed::CommittedPath;
pub use ignore::Rules as IgnoreRules;
pub use merge::merge_text;
pub use pathspec::{Pathspec, Places};
pub use plan::MergePlan;
pub use shown::Shown;
pub use store::{
    ReviewStore, descriptions, exists_in, folder_in, has_edits, reviewed_mounts, share_options,
};
pub use undo::{Action, UndoRecord};

const DESCRIPTION: &str = "mount.json";
/// Version 1 is an [overlay](overlay).
const VERSION: u32 = 2;
const TREE: &str = "tree";
const JOURNAL: &str = "copied";

/// The stored settings of one review: which folder is mounted where, and what is left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub source: PathBuf,
    pub destination: PathBuf,
    /// Whether the profile names it, or it is only reviewed along with those that it names.
    pub is_named: bool,
    /// The profile's patterns.
    pub hide: Vec<String>,
    /// Where other mounts cover it, or where `data_dir` is in it. Nothing there is compared.
    pub excluded: Vec<TreePath>,
    /// Whether the guest's tree may have placeholders.
    pub is_lazy: bool,
    /// Whether the guest's mount is still an overlay, which the guest's tree only mirrors.
    pub is_overlay: bool,
}

impl Description {
    /// `None` if `folder` holds no review.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(DESCRIPTION);
        stored::read(&path, VERSION)
            .or_else(|error| overlay::read_description(&path).or(Err(error)))
    }

    fn write(&self, folder: &Path) -> Result<()> {
        stored::write(&folder.join(DESCRIPTION), VERSION, self)
    }

    /// What the file server needs in order to fill placeholders.
    pub fn for_server(&self, folder: &Path) -> Result<ReviewedMount> {
        let source =
            mount::clone(rustix::fs::CWD, &self.source, true).with_context(|| self.missing())?;
        let set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID;
        Attributes { set, recursive: true, ..Attributes::default() }.apply(&source)?;
        Ok(ReviewedMount {
            destination: self.destination.clone(),
            source,
            journal: open_journal(folder)?,
        })
    }

    fn missing(&self) -> String {
        format!("the host's folder must be back at {} for its review", self.source.display())
    }
}

/// Where the guest's tree is in a review's folder.
pub fn tree_in(folder: &Path) -> PathBuf {
    folder.join(TREE)
}

/// Has these paths from the container's root count from the base that they had at `time`, to which
/// a rewind takes the guest's tree. Otherwise it would seem to revert what was accepted. To be called
/// before the rewind, which may be cut off, and again after it.
fn rewind_base(
    folder: &Path,
    description: &Description,
    paths: &[TreePath],
    time: i64,
) -> Result<()> {
    let place = TreePath::from_path(&description.destination)?;
    let inside: BTreeSet<_> = paths.iter().filter_map(|path| path.below(&place)).collect();
    // An overlay that has never been opened has no base yet.
    if inside.is_empty() || !Base::exists_in(folder) {
        return Ok(());
    }
    let mut base = Base::read(folder)?;
    let tree = mount::locate(tree_in(folder))?;
    base.rewind(&inside, time);
    base.stop_at_writes(&inside, time, |path, state| {
        apply::state_at(&tree, path).is_ok_and(|now| apply::is_alike(now, state))
    });
    base.write(folder)
}

/// Ends the review in `folder`, with all that it holds.
fn remove(folder: &Path) -> Result<()> {
    // What a command that is killed leaves must not pass for a tree that the guest has emptied.
    let _ = std::fs::remove_file(folder.join(DESCRIPTION));
    let entries = std::fs::read_dir(tree_in(folder)).into_iter().flatten().flatten();
    let _ = crate::parallel::try_map(&entries.map(|it| it.path()).collect::<Vec<_>>(), |path| {
        let _ = remove_all(path);
        anyhow::Ok(())
    });
    remove_all(folder)
}

fn open_journal(folder: &Path) -> Result<Journal> {
    let path = folder.join(JOURNAL);
    let file = File::options().read(true).append(true).create(true).open(&path);
    file.map(Journal).with_context(|| format!("open {}", path.display()))
}

/// One open review, which compares its three trees and moves changes between them. Whoever changes
/// it holds the lock on the container's folder, and keeps the guest still.
pub struct Review {
    pub description: Description,
    folder: PathBuf,
    /// The destination, as a path in the view.
    place: TreePath,
    hidden: HidePatterns,
    base: Base,
    contents: Contents,
    guest: OwnedFd,
    /// `None` if the folder has gone.
    owner: Option<OwnedFd>,
    overlay: Option<OwnedFd>,
}

/// One of the two trees that can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Side {
    Owner,
    Guest,
}

impl Review {
    pub fn open(folder: &Path, description: Description) -> Result<Self> {
        let mut base = Base::read(folder)?;
        base.absorb(&open_journal(folder)?)?;
        Self::with_base(folder, description, base)
    }

    fn with_base(folder: &Path, description: Description, base: Base) -> Result<Self> {
        Ok(Self {
            folder: folder.to_owned(),
            place: TreePath::from_path(&description.destination)?,
            hidden: HidePatterns::parse(&description.hide)?,
            base,
            contents: Contents::open(folder)?,
            guest: mount::locate(tree_in(folder)).context("open the guest's tree")?,
            owner: mount::locate(&description.source).ok(),
            overlay: None,
            description,
        })
    }

    /// A path of this mount, as one from the container's root.
    pub fn in_view(&self, path: &TreePath) -> TreePath {
        // One that is too long for that is still told from the others.
        self.place.join(path.as_bytes()).unwrap_or_else(|_| path.clone())
    }

    /// Whether the base or the guest has anything at this path from the container's root.
    pub fn knows(&self, in_view: &TreePath) -> bool {
        self.place.starts_with(in_view)
            || in_view.below(&self.place).is_some_and(|path| {
                self.base.get(&path).is_some() || matches!(path.find(&self.guest), Ok(Some(_)))
            })
    }

    /// To be called when no snapshot is left to rewind to.
    pub fn forget_history(&mut self) {
        self.base.forget_history();
    }

    fn tree(&self, side: Side) -> Result<&OwnedFd> {
        match side {
            Side::Owner => self.owner.as_ref().with_context(|| self.description.missing()),
            Side::Guest => Ok(&self.guest),
        }
    }

    fn is_hidden(&self, path: &TreePath) -> bool {
        !self.hidden.is_empty() && self.hidden.outermost_in(&self.in_view(path)).is_some()
    }

    fn is_excluded(&self, path: &TreePath) -> bool {
        self.description.excluded.iter().any(|excluded| path.starts_with(excluded))
    }

    fn save_base(&self) -> Result<()> {
        self.contents.sync()?;
        self.base.write(&self.folder)
    }
}

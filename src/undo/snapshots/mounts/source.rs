//! Names the source of a mount so that it can be found again, and told from a replacement.

use std::os::fd::OwnedFd;
use std::path::Path;

use agentvm_sys::mount;

use crate::fs::{FileStatus, TreePath};
use crate::undo::store::Source;

/// A destination as a path in the view. `None` for the root.
pub fn in_view(destination: &Path) -> Option<TreePath> {
    TreePath::from_path(destination).ok().filter(|it| it.split().is_some())
}

/// `None` also if the path cannot be stored as text.
pub fn source_at(path: &Path) -> Option<Source> {
    let status = FileStatus::of(mount::locate(path.to_str()?).ok()?).ok()?;
    Some(Source { path: path.to_owned(), identity: identity(&status) })
}

pub fn identity(status: &FileStatus) -> (u64, i64) {
    (status.identity().inode, status.birth())
}

/// `None` if it has gone, or another file has taken its place.
pub fn open_source(source: &Source) -> Option<OwnedFd> {
    let file = mount::locate(&source.path).ok()?;
    (identity(&FileStatus::of(&file).ok()?) == source.identity).then_some(file)
}

//! Describes a change to files before it is made, so that the undo log can save what it replaces.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::io::Result;

use super::path::{Found, TreePath};

/// The changes that one file operation is about to make.
#[derive(Default)]
pub struct PendingChange<'a> {
    pub altered: Option<FileChange<'a>>,
    pub names: Vec<NameChange<'a>>,
}

/// A file whose attributes or bytes are about to change.
pub struct FileChange<'a> {
    pub file: BorrowedFd<'a>,
    /// `None` if it has lost the name that it had.
    pub path: Option<TreePath>,
    pub bytes: &'a [Range<u64>],
}

/// A directory entry that is about to be made, removed, or given to another file.
pub struct NameChange<'a> {
    pub directory: BorrowedFd<'a>,
    pub parent: &'a TreePath,
    /// One name, or several for what moves along with a directory.
    pub rest: TreePath,
}

impl NameChange<'_> {
    pub fn path(&self) -> Result<TreePath> {
        self.parent.join(self.rest.as_bytes())
    }

    pub fn find(&self) -> Result<Option<Found>> {
        self.rest.find(self.directory)
    }
}

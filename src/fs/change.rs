//! A change to files that is about to be made, as the recorder and the undo log are told of it.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::io::Result;

use super::path::{Found, TreePath};

/// What one operation is about to do.
#[derive(Default)]
pub struct Change<'a> {
    pub altered: Option<Altered<'a>>,
    pub names: Vec<Renamed<'a>>,
}

/// A file whose attributes or bytes change.
pub struct Altered<'a> {
    pub file: BorrowedFd<'a>,
    /// `None` if it has lost the name that it had.
    pub path: Option<TreePath>,
    pub bytes: &'a [Range<u64>],
}

/// A name that comes, goes, or passes to another file.
pub struct Renamed<'a> {
    pub directory: BorrowedFd<'a>,
    pub parent: TreePath,
    /// One name, or several for what moves along with a directory.
    pub rest: TreePath,
}

impl Renamed<'_> {
    pub fn path(&self) -> Result<TreePath> {
        self.parent.join(self.rest.as_bytes())
    }

    pub fn find(&self) -> Result<Option<Found>> {
        self.rest.find(self.directory)
    }
}

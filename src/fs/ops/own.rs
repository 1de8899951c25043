//! Handles the guest's [own files](crate::fs::hide::own) under names that `hide` covers.
//!
//! The owner may later write a secret to such a name. So the file has no other name through which
//! to read it: it is no link of either kind, and it is never renamed to a name that is not covered.
//! Those requests get `EXDEV`, on which `mv` and installers make a copy.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, FileType, RenameFlags};
use rustix::io::{Errno, Result};

use super::Session;
use super::recorded::NO_BYTES;
use crate::fs::descriptors::Descriptor;
use crate::fs::hide::own::{self, OwnFile};
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::status::FileStatus;
use crate::fs::tree::open_entry;

impl Session<'_> {
    /// Runs `run` on the contents of a file whose name is covered, unless the file is hidden.
    pub(super) fn with_own<T>(
        &mut self,
        file: &Descriptor,
        run: impl FnOnce(&mut Self, &mut OwnFile) -> Result<T>,
    ) -> Result<T> {
        let mut contents = self.tree.own.take(file.as_fd())?;
        run(self, &mut contents).inspect(|_| self.tree.own.keep(contents))
    }

    /// Marks what the guest has just made at a covered name, or else removes it again.
    pub(super) fn mark_made(&mut self, parent: NodeId, name: &Name, kind: FileType) -> Result<()> {
        let directory = self.tree.path(parent)?;
        let (file, _) = open_entry(&directory, name)?;
        self.tree.note_shown(parent, name);
        own::mark_new(file.as_fd()).inspect_err(|_| {
            let flags =
                if kind == FileType::Directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            let _ = rustix::fs::unlinkat(&directory, name.as_c_str(), flags);
        })
    }

    /// Refuses a link that would give a covered file two names, and marks a file that gets its first.
    pub(super) fn prepare_link(&mut self, id: NodeId, parent: NodeId, name: &Name) -> Result<()> {
        let (was_covered, is_covered) = (self.tree.covers_node(id), self.tree.covers(parent, name));
        if !was_covered && !is_covered {
            return Ok(());
        }
        if self.tree.hides(parent, name) {
            return Err(Errno::ACCESS);
        }
        if self.tree.status(id)?.1.links() > 0 {
            return Err(Errno::XDEV);
        }
        if was_covered { Ok(()) } else { self.mark_visible(id) }
    }

    /// Refuses a rename that could bring a hidden file to light, and marks a file that gets a
    /// covered name. Returns the flags to rename it with.
    pub(super) fn prepare_rename(
        &mut self,
        id: NodeId,
        [from, to]: [(NodeId, &Name); 2],
        flags: RenameFlags,
    ) -> Result<RenameFlags> {
        if self.tree.hides(to.0, to.1) {
            return Err(Errno::ACCESS);
        }
        let [was_covered, is_covered] = [from, to].map(|it| self.tree.covers(it.0, it.1));
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        let moves_directory = is_exchange || self.tree.nodes.get(id)?.kind == FileType::Directory;
        match (was_covered, is_covered) {
            (false, false) if moves_directory && self.tree.differs_below(from, to) => {
                return Err(Errno::XDEV);
            }
            (false, false) => return Ok(flags),
            (true, true) => {}
            (false, true) if !moves_directory && self.tree.status(id)?.1.links() == 1 => {
                self.mark_visible(id)?;
            }
            _ => return Err(Errno::XDEV),
        }
        // The host may make a file there at any moment.
        let is_free = FileStatus::at(self.tree.path(to.0)?, to.1).is_err() && !is_exchange;
        Ok(if is_free { flags | RenameFlags::NOREPLACE } else { flags })
    }

    /// Moves a node to the covered name that its file has just got. A look-up would leave it at its
    /// old place, and so unchecked, if the host had written to the file already.
    pub(super) fn follow_if_covered(&mut self, id: NodeId, parent: NodeId, name: &Name) {
        if self.tree.covers(parent, name) {
            // Only a directory's move can fail, and its old place was covered too.
            let _ = self.tree.move_to(id, parent, name);
        }
    }

    fn mark_visible(&mut self, id: NodeId) -> Result<()> {
        let file = self.tree.path(id)?;
        self.alter(id, &file, NO_BYTES, |_, _| own::mark_visible(file.as_fd())).map(drop)
    }
}

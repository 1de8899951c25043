//! Tells the undo log what an operation is about to change.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::io::{Errno, Result};

use super::Session;
use crate::fs::change::{FileChange, NameChange, PendingChange};
use crate::fs::descriptors::Descriptor;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::path::TreePath;

/// The most files that can move along with a directory, while there is a recorder.
const MAX_MOVED: usize = 1_000_000;

/// For a change to a file's attributes alone.
pub const NO_BYTES: Range<u64> = 0..0;

impl Session<'_> {
    /// Runs `make`, which changes a file's attributes and at most these of its old bytes.
    pub(super) fn with_file_change<T>(
        &mut self,
        id: NodeId,
        file: &Descriptor,
        bytes: Range<u64>,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.tree.fill(id)?;
        if !self.is_logged(id) {
            return make(self);
        }
        let bytes = [bytes];
        let change =
            PendingChange { altered: Some(self.altered(id, file, &bytes)?), names: Vec::new() };
        self.record(&change, make)
    }

    /// Runs `make`, which makes or removes one name or moves a file between two.
    /// `linked` is a file that gets one more name.
    pub(super) fn with_name_change<T>(
        &mut self,
        places: &[(NodeId, &Name)],
        linked: Option<(NodeId, &Descriptor)>,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if places.iter().any(|&(parent, name)| self.tree.hides(parent, name)) {
            return Err(Errno::ACCESS);
        }
        linked.map_or(Ok(()), |(id, _)| self.tree.fill(id))?;
        for &(parent, name) in places {
            self.tree.fill_entry(parent, name, places.len() > 1)?;
        }
        if !places.iter().any(|&(parent, _)| self.is_logged(parent)) {
            return make(self);
        }
        let mut located = Vec::new();
        let mut moved = BTreeSet::from([TreePath::default()]);
        for &(parent, name) in places {
            let (directory, path) = (self.tree.path(parent)?, self.tree.path_in_view(parent)?);
            let name = TreePath::try_from(name.as_bytes().to_vec())?;
            if places.len() > 1 {
                match name.walk(&directory, MAX_MOVED) {
                    Ok(paths) => moved.extend(paths),
                    Err(errno) => {
                        return self.connection.recorder.give_way(errno).and_then(|()| make(self));
                    }
                }
            }
            located.push((parent, directory, path, name));
        }
        let mut names = Vec::new();
        for (id, directory, parent, name) in &located {
            for rest in &moved {
                let (directory, rest) = (directory.as_fd(), name.join(rest.as_bytes())?);
                let name = NameChange { directory, parent, rest };
                // The log must not come to hold a hidden file. `mv` copies instead.
                if self.tree.covers_path(*id, &name.rest)
                    && let Some(found) = name.find()?
                    && !self.tree.own.is_own(found.handle.as_fd(), &found.status)
                {
                    return Err(Errno::XDEV);
                }
                names.push(name);
            }
        }
        let altered = linked.map(|(id, file)| self.altered(id, file, &[])).transpose()?;
        self.record(&PendingChange { altered, names }, make)
    }

    /// The tables stay locked, even for a worker, so that the log has all changes in their true order.
    fn record<T>(
        &mut self,
        change: &PendingChange<'_>,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (connection, worker_of) = (self.connection, self.tree.worker_of.take());
        let may_unlock = std::mem::take(&mut self.tree.may_unlock);
        let result = connection.recorder.record_change(change, || make(self));
        (self.tree.worker_of, self.tree.may_unlock) = (worker_of, may_unlock);
        result
    }

    fn is_logged(&self, id: NodeId) -> bool {
        self.connection.recorder.covers(|| self.tree.path_in_view(id))
    }

    fn altered<'a>(
        &self,
        id: NodeId,
        file: &'a Descriptor,
        bytes: &'a [Range<u64>],
    ) -> Result<FileChange<'a>> {
        let path = (!self.tree.nodes.get(id)?.displaced).then(|| self.tree.path_in_view(id));
        Ok(FileChange { file: file.as_fd(), path: path.transpose()?, bytes })
    }
}

//! Has the [placeholders](crate::fs::placeholder) among the nodes filled when they are needed.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, OFlags};
use rustix::io::{Errno, Result};

use super::Tree;
use crate::fs::descriptors::Descriptor;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::path::TreePath;
use crate::fs::placeholder::{ReviewSource, is_marked};

impl Tree<'_> {
    /// What stands behind the node's mount, if that is under review.
    pub(super) fn source(&self, id: NodeId) -> Option<&ReviewSource> {
        let mount = || self.nodes.get(id).ok().map(|node| node.identity().mount);
        self.config.reviewed.iter().find(|source| mount() == Some(source.mount_id))
    }

    fn place_in_source(&self, id: NodeId) -> Result<(&ReviewSource, TreePath)> {
        let source = self.source(id).ok_or(Errno::STALE)?;
        Ok((source, self.path_in_view(id)?.below(&source.path).ok_or(Errno::STALE)?))
    }

    /// The node's descriptor, if it is a placeholder.
    fn placeholder(&mut self, id: NodeId) -> Result<Option<Descriptor>> {
        if self.source(id).is_none() || self.nodes.get(id)?.is_filled {
            return Ok(None);
        }
        let descriptor = Some(self.path(id)?).filter(|it| is_marked(it));
        self.nodes.get_mut(id)?.is_filled = descriptor.is_none();
        Ok(descriptor)
    }

    /// To be called before a directory's entries are used, and before a file changes.
    pub fn fill(&mut self, id: NodeId) -> Result<()> {
        let Some(placeholder) = self.placeholder(id)? else { return Ok(()) };
        let (source, path) = self.place_in_source(id)?;
        source.fill(placeholder.as_fd(), &path, &self.config.hidden)
    }

    /// To be called before this name is made or removed, or its file `moves`.
    pub fn fill_entry(&mut self, parent: NodeId, name: &Name, moves: bool) -> Result<()> {
        if self.source(parent).is_none() {
            return Ok(());
        }
        self.fill(parent)?;
        let entry = TreePath::try_from(name.as_bytes().to_vec())?;
        let Some(found) = entry.find(self.path(parent)?)? else { return Ok(()) };
        let known = self.nodes.find(found.status.identity()).and_then(|id| self.nodes.get(id).ok());
        let is_needed = found.is_directory() || known.is_some_and(|node| node.opens > 0);
        if !(moves && found.is_directory() || (moves || is_needed) && is_marked(&found.handle)) {
            return Ok(());
        }
        let (source, directory) = self.place_in_source(parent)?;
        let (path, hidden) = (directory.join(name.as_bytes())?, &self.config.hidden);
        match moves {
            true => source.fill_all(&found, &path, hidden),
            false => source.fill(found.handle.as_fd(), &path, hidden),
        }
    }

    /// Like [`Tree::open`], for reading bytes, which a placeholder does not have itself.
    pub fn open_contents(&mut self, id: NodeId, flags: OFlags) -> Result<Descriptor> {
        self.read_through(id)?.map_or_else(|| self.open(id, flags), Ok)
    }

    /// The owner's file, if the node is a placeholder for one. If the owner has changed or removed
    /// that, the placeholder follows, and `ESTALE` has the guest look the name up again.
    pub fn read_through(&mut self, id: NodeId) -> Result<Option<Descriptor>> {
        if self.nodes.get(id)?.kind != FileType::RegularFile {
            return Ok(None);
        }
        let Some(placeholder) = self.placeholder(id)? else { return Ok(None) };
        let (source, path) = self.place_in_source(id)?;
        match source.read_through(placeholder.as_fd(), &path) {
            Ok(Some(original)) => Ok(Some(Arc::new(original.into()))),
            Ok(None) => Err(Errno::STALE),
            Err(Errno::NOENT) => {
                let node = self.nodes.get(id)?;
                let place =
                    node.place().filter(|_| !node.displaced).cloned().ok_or(Errno::STALE)?;
                self.displace(place.parent, &place.name, |directory| {
                    rustix::fs::unlinkat(directory, place.name.as_c_str(), AtFlags::empty())
                })?;
                Err(Errno::STALE)
            }
            Err(errno) => Err(errno),
        }
    }
}

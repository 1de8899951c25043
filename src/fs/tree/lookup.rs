//! Makes nodes for the files that the guest looks up, and keeps each node's place up to date.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::mounts::FileSystem;
use super::{Tree, open_entry};
use crate::fs::descriptors::Descriptor;
use crate::fs::name::Name;
use crate::fs::nodes::{Node, NodeId, Place};
use crate::fs::retries::ThreadId;
use crate::fs::status::{FileIdentity, FileStatus};

impl Tree<'_> {
    /// Gives the guest one more reference to the file of this name. The file is held for a
    /// thread that is [retrying](crate::fs::retries) a call.
    pub fn look_up(
        &mut self,
        parent: NodeId,
        name: &Name,
        retrier: Option<ThreadId>,
    ) -> Result<(NodeId, FileStatus)> {
        if !self.shows(parent, name) {
            return Err(Errno::NOENT);
        }
        self.fill(parent)?;
        let directory = self.directory_of(parent, name)?;
        let status = self.entry_status_unlocked(parent, &directory, name)?;
        let (outer, inner) = (self.nodes.get(parent)?.identity().mount, status.identity().mount);
        let may_block = inner != outer && self.mounts.may_block(status.identity());
        if may_block && self.worker_of != Some(inner) {
            self.wanted_worker = Some(inner);
            return Err(Errno::WOULDBLOCK);
        }
        if !(may_block || retrier.is_some() || self.needs_watch(parent, name, &status)?) {
            return Ok((self.refer_to(parent, name, &status)?, status));
        }
        let mount = Some(if may_block { inner } else { outer });
        let (descriptor, status) = self.on_mount(mount, || open_entry(&directory, name))?;
        // No other thread may come by the node before it is known whether its mount is remote.
        self.file_system(&descriptor, &status)?;
        let needs_watch = self.needs_watch(parent, name, &status)?;
        let id = self.refer_to(parent, name, &status)?;
        if let Some(thread) = retrier {
            self.retries.hold(thread, id, descriptor.clone());
        }
        if !needs_watch {
            return Ok((id, status));
        }
        if status.kind() == FileType::Directory {
            // The guest opens a directory without a request, and the host may then move it.
            let _ = self.keep(id, OFlags::PATH, descriptor.clone());
        }
        // Only what is read after the watch is set may be cached for long.
        let status = self
            .start_watching(id, &descriptor, &status)
            .and_then(|()| self.on_host(id, || FileStatus::of(&descriptor)));
        status.map(|status| (id, status)).inspect_err(|_| self.forget(id, 1))
    }

    fn entry_status_unlocked(
        &mut self,
        parent: NodeId,
        directory: &Descriptor,
        name: &Name,
    ) -> Result<FileStatus> {
        if self.mounts.is_local(self.nodes.get(parent)?.identity().mount) {
            let moves = self.moves;
            let status =
                self.on_host_unlocked(parent, || FileStatus::cached(directory, Some(name)));
            // A file that has just been moved must not be given its old place again.
            if self.moves == moves {
                return status;
            }
        }
        self.entry_status(parent, directory, name)
    }

    fn entry_status(
        &mut self,
        parent: NodeId,
        directory: &Descriptor,
        name: &Name,
    ) -> Result<FileStatus> {
        if self.mounts.is_local(self.nodes.get(parent)?.identity().mount) {
            // This is exact, except for the root of a remote mount, which must not be waited for.
            return FileStatus::cached(directory, Some(name));
        }
        self.on_host(parent, || FileStatus::at(directory, name))
    }

    fn file_system(&mut self, file: &Descriptor, status: &FileStatus) -> Result<FileSystem> {
        let identity = status.identity();
        if let Some(known) = self.mounts.get(identity.mount) {
            return Ok(known);
        }
        let found =
            self.on_mount(Some(identity.mount), || FileSystem::of(file.as_fd(), identity))?;
        self.mounts.insert(identity.mount, found);
        Ok(found)
    }

    /// Whether this is a directory or a mount that has no node yet.
    fn needs_watch(&self, parent: NodeId, name: &Name, status: &FileStatus) -> Result<bool> {
        let is_mount = status.identity().mount != self.nodes.get(parent)?.identity().mount;
        let can_be_watched = is_mount || status.kind() == FileType::Directory;
        Ok(can_be_watched && self.node_of(parent, name, status).is_none())
    }

    /// Gives the guest one more reference to a file that has just been seen at this place.
    pub fn refer_to(&mut self, parent: NodeId, name: &Name, status: &FileStatus) -> Result<NodeId> {
        let id = match self.node_of(parent, name, status) {
            Some(id) => self.move_to(id, parent, name).map(|()| id)?,
            None => {
                let place = Place { parent, name: name.clone() };
                let number = self.numbers.of(status.identity());
                let identity = self.identity_at(parent, name, status);
                let mut node = Node::new(Some(place), identity, status.kind(), number);
                (node.birth, node.stamp) = (status.birth(), status.stamp());
                self.nodes.add(node)?
            }
        };
        let node = self.nodes.get_mut(id)?;
        node.lookups = node.lookups.saturating_add(1);
        Ok(id)
    }

    /// Starts to watch a directory, or a file that is a mount of its own.
    pub fn start_watching(
        &mut self,
        id: NodeId,
        descriptor: &Descriptor,
        status: &FileStatus,
    ) -> Result<()> {
        let file_system = self.file_system(descriptor, status)?.id;
        let notifiers = self.watches.has_room_for(id).then(|| self.watches.notifiers.clone());
        let watch =
            || Ok(notifiers.as_ref().and_then(|it| it.watch(descriptor.as_fd(), file_system)));
        let key = self.on_host(id, watch)?;
        let is_remote = self.mounts.is_remote(status.identity().mount);
        self.nodes.get_mut(id)?.watched = key.is_some() && !is_remote;
        key.into_iter().for_each(|key| self.watches.insert(id, key));
        Ok(())
    }

    /// Learns the ids under which fanotify now reports the directories of overlay mounts.
    pub fn renew_overlay_watches(&mut self) {
        for id in self.watches.covered() {
            if self.nodes.get(id).is_ok_and(|node| self.mounts.is_overlay(node.identity())) {
                // A directory that has gone needs no watch.
                let _ = self
                    .status(id)
                    .and_then(|(path, status)| self.start_watching(id, &path, &status));
            }
        }
    }

    /// Brings the node of this name up to date with its place, if the guest has such a node.
    pub fn locate(&mut self, parent: NodeId, name: &Name) -> Result<Option<NodeId>> {
        if !self.shows(parent, name) {
            return Err(Errno::NOENT);
        }
        let directory = self.directory_of(parent, name)?;
        let status = self.entry_status(parent, &directory, name)?;
        let found = self.node_of(parent, name, &status);
        Ok(found.filter(|&id| self.move_to(id, parent, name).is_ok()))
    }

    /// Runs `remove`, which takes a name away, and keeps the file within the guest's reach.
    pub fn displace(
        &mut self,
        parent: NodeId,
        name: &Name,
        remove: impl Fn(&Descriptor) -> Result<()>,
    ) -> Result<()> {
        let directory = self.directory_of(parent, name)?;
        self.moves += 1;
        let victim = self.on_host(parent, || open_entry(&directory, name)).ok();
        self.on_host(parent, || remove(&directory))?;
        let Some((descriptor, status)) = victim else { return Ok(()) };
        let Some(id) = self.node_of(parent, name, &status) else { return Ok(()) };
        let node = self.nodes.get_mut(id)?;
        // A file that was last seen under another of its names is still there.
        node.displaced |= status.links() == 1
            || node.place().is_some_and(|place| place.parent == parent && place.name == *name);
        if node.displaced && self.descriptors.any(id).is_none() {
            // The name is gone, so the request has succeeded even if there is no room.
            let _ = self.keep(id, OFlags::PATH, descriptor);
        }
        Ok(())
    }

    /// Like `displace`, for a file that the guest no longer uses, and so need not be able to reach.
    pub fn displace_unused(
        &mut self,
        id: NodeId,
        parent: NodeId,
        name: &Name,
        remove: impl Fn(&Descriptor) -> Result<()>,
    ) -> Result<()> {
        let is_here = |place: &Place| place.parent == parent && place.name == *name;
        if !self.nodes.get(id).is_ok_and(|it| it.opens == 0 && it.place().is_some_and(is_here)) {
            return self.displace(parent, name, remove);
        }
        let directory = self.path(parent)?;
        self.moves += 1;
        self.on_host(parent, || remove(&directory))?;
        if let Ok(node) = self.nodes.get_mut(id) {
            node.displaced = true;
        }
        Ok(())
    }

    /// The identity of a file that has been seen at this place.
    pub fn identity_at(&self, parent: NodeId, name: &Name, status: &FileStatus) -> FileIdentity {
        if !self.mounts.is_link_in_image(status) {
            return status.identity();
        }
        // A request names a node, and overlayfs must be told which of the names to copy up.
        let mut hasher = DefaultHasher::new();
        (parent, name.as_bytes()).hash(&mut hasher);
        FileIdentity { alias: hasher.finish(), ..status.identity() }
    }

    fn node_of(&self, parent: NodeId, name: &Name, status: &FileStatus) -> Option<NodeId> {
        let id = self.nodes.find(self.identity_at(parent, name, status))?;
        self.is_same_file(self.nodes.get(id).ok()?, status).then_some(id)
    }

    pub fn move_to(&mut self, id: NodeId, parent: NodeId, name: &Name) -> Result<()> {
        let old_parent = self.nodes.set_place(id, parent, name)?;
        self.prune(old_parent);
        Ok(())
    }
}

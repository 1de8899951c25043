//! Ties nodes to the host's files.
//!
//! A node's descriptor is opened one component at a time from its nearest open ancestor, following
//! no link, and is then checked to be the same file. A file that fails the check is `ESTALE`, which
//! makes the guest's kernel look its path up again.

mod lookup;
mod mounts;
mod moving;
mod paths;
mod placeholders;
mod private;
mod remote;
mod sockets;

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::descriptors::{Descriptor, DescriptorCache, EvictionCost, path_of};
use super::hide::HidePatterns;
use super::hide::own::OwnFiles;
use super::inode_numbers::InodeNumbers;
use super::name::Name;
use super::nodes::{Node, NodeId, Nodes};
use super::placeholder::ReviewSource;
use super::retries::{Retries, ThreadId};
use super::sockets::SocketOptions;
use super::status::{FileIdentity, FileStatus, MountId};
use super::watch::Watches;
use super::wire::ROOT;
pub use mounts::Mounts;
pub use private::MountPoint;
use remote::Backlog;
pub use remote::uninterrupted;

/// The fixed inputs of a [`Tree`]: its root, the hidden patterns and the mounts under review.
pub struct TreeConfig {
    pub root: Descriptor,
    pub own_descriptors: Descriptor,
    pub hidden: HidePatterns,
    pub reviewed: Vec<ReviewSource>,
    pub sockets: SocketOptions,
    pub mount_points: Vec<MountPoint>,
}

/// Resolves the guest's nodes to open files on the host, with the [`Tables`] locked.
pub struct Tree<'a> {
    mutex: &'a Mutex<Tables>,
    tables: Option<MutexGuard<'a, Tables>>,
    /// The [remote] mount that this thread is the worker of.
    pub worker_of: Option<MountId>,
    /// A lookup has come to this mount, and only its worker can go on.
    pub wanted_worker: Option<MountId>,
    /// Whether [`Tree::on_host_unlocked`] may unlock the tables.
    pub may_unlock: bool,
}

/// All that the server knows about the guest's nodes.
pub struct Tables {
    backlogs: HashMap<MountId, Backlog>,
    config: Arc<TreeConfig>,
    descriptors: DescriptorCache,
    /// Hashes of the covered names that the guest has been shown.
    shown: HashSet<u64>,
    /// Counts the requests that have moved or removed a name.
    moves: u64,
    pub own: OwnFiles,
    pub nodes: Nodes,
    pub retries: Retries,
    pub numbers: InodeNumbers,
    pub mounts: Mounts,
    pub watches: Watches,
}

impl Tables {
    pub fn new(config: Arc<TreeConfig>, watches: Watches) -> Result<Self> {
        let status = FileStatus::of(&config.root)?;
        let mut tables = Self {
            backlogs: HashMap::new(),
            config,
            descriptors: DescriptorCache::default(),
            shown: HashSet::new(),
            moves: 0,
            own: OwnFiles::default(),
            nodes: Nodes::default(),
            retries: Retries::default(),
            numbers: InodeNumbers::default(),
            mounts: Mounts::new(status.identity().mount),
            watches,
        };
        let number = tables.numbers.of(status.identity());
        tables.nodes.add(Node::new(None, status.identity(), FileType::Directory, number))?;
        Ok(tables)
    }

    pub fn keep(&mut self, id: NodeId, flags: OFlags, descriptor: Descriptor) -> Result<()> {
        let evicted = self.descriptors.make_room(|id| match self.nodes.get(id) {
            Ok(Node { displaced: true, opens: 1.., .. }) => EvictionCost::Irreplaceable,
            Ok(Node { displaced: true, .. }) => EvictionCost::Unlinked,
            Ok(Node { opens: 1.., .. }) => EvictionCost::Open,
            _ => EvictionCost::Cached,
        });
        evicted.into_iter().for_each(|(id, descriptor)| self.discard(id, descriptor));
        self.descriptors.insert(id, flags, descriptor)
    }

    fn close_all(&mut self, id: NodeId) {
        self.descriptors.remove(id).for_each(|descriptor| self.discard(id, descriptor));
    }
}

impl Tree<'_> {
    pub fn watch_root(&mut self) -> Result<()> {
        let (root, status) = self.status(ROOT)?;
        self.start_watching(ROOT, &root, &status)
    }

    pub fn own_descriptors(&self) -> Descriptor {
        self.config.own_descriptors.clone()
    }

    /// A descriptor that names the node, but may not be open for reading or writing.
    pub fn path(&mut self, id: NodeId) -> Result<Descriptor> {
        let (mut missing, mut next) = (Vec::new(), id);
        let mut nearest = loop {
            if next == ROOT {
                break self.config.root.clone();
            }
            if let Some(descriptor) = self.held(next) {
                break descriptor;
            }
            missing.push(next);
            next = self.nodes.get(next)?.place().ok_or(Errno::STALE)?.parent;
        };
        for id in missing.into_iter().rev() {
            nearest = self.open_in(&nearest, id)?.0;
            if self.nodes.get(id)?.kind == FileType::Directory {
                // The descriptor serves this request even if there is no room to keep it.
                let _ = self.keep(id, OFlags::PATH, nearest.clone());
            }
        }
        Ok(nearest)
    }

    /// The node's descriptor, if one is open already.
    pub fn held(&mut self, id: NodeId) -> Option<Descriptor> {
        self.descriptors.any(id).or_else(|| self.retries.held(id))
    }

    /// Finds a node at its place in `directory`.
    fn open_in(&mut self, directory: &Descriptor, id: NodeId) -> Result<(Descriptor, FileStatus)> {
        let node = self.nodes.get(id)?;
        let place = node.place().filter(|_| !node.displaced).ok_or(Errno::STALE)?;
        let (name, holder) = (place.name.clone(), self.holder_of(place.parent, &place.name));
        match self.on_host(id, || open_entry(holder.as_ref().unwrap_or(directory), &name)) {
            Ok((descriptor, status)) if self.is_same_file(self.nodes.get(id)?, &status) => {
                Ok((descriptor, status))
            }
            Ok(_) | Err(Errno::NOENT) => Err(Errno::STALE),
            Err(errno) => Err(errno),
        }
    }

    /// Like `status`, but fails at a thread's first attempt if another file has taken the node's
    /// name. The guest then looks the name up again, unless it came by way of `/proc` and does want
    /// the old file.
    pub fn path_to_open(
        &mut self,
        id: NodeId,
        thread: ThreadId,
    ) -> Result<(Descriptor, FileStatus)> {
        let is_fresh = self.retries.has_found_to_open(thread, id);
        let node = self.nodes.get_mut(id)?;
        let parent = node.place().filter(|_| !node.displaced && !is_fresh).map(|it| it.parent);
        let found = match parent {
            Some(parent) => self.path(parent).and_then(|directory| self.open_in(&directory, id)),
            None => self.status(id),
        };
        let wants_old_file = self.retries.has_failed_to_open(thread, id);
        self.retries.end(thread);
        if wants_old_file && matches!(found, Err(Errno::STALE)) {
            self.nodes.get_mut(id)?.displaced = true;
            return self.status(id);
        }
        found
    }

    pub fn status(&mut self, id: NodeId) -> Result<(Descriptor, FileStatus)> {
        let node = self.nodes.get(id)?;
        let parent = node.place().filter(|_| node.kind != FileType::Directory).map(|it| it.parent);
        if let Some(parent) = parent.filter(|_| self.held(id).is_none()) {
            // Finding the file reads its status anyway.
            return self.path(parent).and_then(|directory| self.open_in(&directory, id));
        }
        let descriptor = self.path(id)?;
        let status = self.status_through(id, &descriptor)?;
        Ok((descriptor, status))
    }

    /// The status of a node whose descriptor is at hand.
    pub fn status_through(&mut self, id: NodeId, descriptor: &Descriptor) -> Result<FileStatus> {
        let status = self.read_status(id, descriptor)?;
        // overlayfs may give a file another inode number when it copies it up.
        let known = self.nodes.get(id)?.identity();
        let alias = if self.mounts.is_link_in_image(&status) { known.alias } else { 0 };
        if known != (FileIdentity { alias, ..status.identity() }) {
            self.nodes.set_identity(id, status.identity())?;
            if known.inode != status.identity().inode {
                self.nodes.get_mut(id)?.number = self.numbers.of(status.identity());
            }
        }
        Ok(status)
    }

    /// Like `status_through`, but leaves the node as it is.
    pub fn read_status(&mut self, id: NodeId, descriptor: &Descriptor) -> Result<FileStatus> {
        let node = self.nodes.get(id)?;
        let (identity, birth) = (node.identity(), node.birth);
        if self.mounts.is_local(identity.mount) && !self.mounts.is_overlay(identity) {
            return FileStatus::of_known(descriptor, identity.mount, birth);
        }
        self.on_host(id, || FileStatus::of(descriptor))
    }

    /// A cached descriptor that is open with `flags`.
    pub fn open(&mut self, id: NodeId, flags: OFlags) -> Result<Descriptor> {
        match self.descriptors.opened_with(id, flags) {
            Some(descriptor) => Ok(descriptor),
            None => self.path(id).and_then(|path| self.open_through(id, &path, flags)),
        }
    }

    /// Like `open`, for a node whose path is at hand.
    pub fn open_through(
        &mut self,
        id: NodeId,
        path: &Descriptor,
        flags: OFlags,
    ) -> Result<Descriptor> {
        if let Some(descriptor) = self.descriptors.opened_with(id, flags) {
            return Ok(descriptor);
        }
        let descriptor = Arc::new(self.reopen(id, path, flags)?);
        self.keep(id, flags, descriptor.clone())?;
        Ok(descriptor)
    }

    /// Opens a node afresh. Devices, FIFOs and sockets are the guest's business, never the host's.
    pub fn reopen(&mut self, id: NodeId, path: &Descriptor, flags: OFlags) -> Result<OwnedFd> {
        if !matches!(self.nodes.get(id)?.kind, FileType::RegularFile | FileType::Directory) {
            return Err(Errno::ACCESS);
        }
        // Without NONBLOCK, another process's lease on the file would stall every request.
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let own = self.own_descriptors();
        self.on_host(id, || rustix::fs::openat(&own, path_of(path), flags, Mode::empty()))
    }

    /// Closes a file that the guest has closed, so that the host's watchers hear of it and the
    /// host can run it. One without a name stays within reach until the guest forgets it.
    pub fn close(&mut self, id: NodeId) -> Result<()> {
        let node = self.nodes.get(id)?;
        // The guest reads private files without opening them, so one may still be in use.
        let is_displaced = node.displaced;
        let in_use = is_displaced || self.mounts.is_private(node.identity());
        let reader = self.descriptors.opened_with(id, OFlags::RDONLY).filter(|_| in_use);
        let kept = match (reader, self.descriptors.any(id)) {
            (Some(reader), _) => Some((OFlags::RDONLY, reader)),
            (None, Some(any)) if is_displaced => {
                Some((OFlags::PATH, Arc::new(self.reopen(id, &any, OFlags::PATH)?)))
            }
            _ => None,
        };
        self.close_all(id);
        kept.map_or(Ok(()), |(flags, descriptor)| self.keep(id, flags, descriptor))
    }

    /// Drops some of the guest's references to a node.
    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if let Ok(node) = self.nodes.get_mut(id) {
            node.lookups = node.lookups.saturating_sub(lookups);
            self.prune(Some(id));
        }
    }

    fn prune(&mut self, mut next: Option<NodeId>) {
        while let Some(id) = next.filter(|&id| self.nodes.is_unused(id)) {
            if let Some(mount) = self.remote_mount(id).filter(|&it| self.worker_of != Some(it)) {
                self.backlog(mount).unused.insert(id);
                return;
            }
            if self.watches.covers(id) {
                let descriptor = self.path(id).ok();
                self.stop_watching(id, descriptor);
                // The tables may have been unlocked, so the node is checked again.
                continue;
            }
            self.close_all(id);
            self.retries.release(id);
            next = self.nodes.remove(id);
        }
    }

    fn stop_watching(&mut self, id: NodeId, descriptor: Option<Descriptor>) {
        let Some(key) = self.watches.remove(id) else { return };
        let notifiers = self.watches.notifiers.clone();
        let _ = self.on_host(id, || {
            notifiers.unwatch(&key, descriptor.as_ref().map(AsFd::as_fd));
            Ok(())
        });
    }

    fn is_same_file(&self, node: &Node, status: &FileStatus) -> bool {
        // Copying a file up changes its time of birth. A link's cached target still depends on it.
        let is_reborn = self.mounts.is_overlay(node.identity()) && node.kind != FileType::Symlink;
        FileIdentity { alias: 0, ..node.identity() } == status.identity()
            && node.kind == status.kind()
            && (is_reborn || node.birth == status.birth())
    }
}

/// Takes hold of whatever has this name, without opening it for reading or writing.
pub fn open_entry(directory: &Descriptor, name: &Name) -> Result<(Descriptor, FileStatus)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let descriptor = rustix::fs::openat(directory, name.as_c_str(), flags, Mode::empty())?;
    let status = FileStatus::of(&descriptor)?;
    Ok((Arc::new(descriptor), status))
}

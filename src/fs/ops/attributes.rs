//! Answers requests for attributes, and decides how long the guest may cache them.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use super::recorded::NO_BYTES;
use super::{Session, xattr};
use crate::fs::descriptors::{Descriptor, path_of};
use crate::fs::message::Reply;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::owner::Owner;
use crate::fs::retries::ThreadId;
use crate::fs::status::FileStatus;
use crate::fs::wire::{
    Additions, Attr, AttrOut, EntryOut, InHeader, KNOWS_NO_XATTRS, SetattrIn, StatfsOut, hint, set,
};

/// In seconds, for what a watch covers.
const LONG_TIMEOUT: u64 = 3600;
/// In seconds, for the rest.
const SHORT_TIMEOUT: u64 = 1;

impl Session<'_> {
    pub fn look_up(&mut self, caller: &InHeader, name: &Name) -> Result<EntryOut> {
        let parent = caller.node;
        let retrier = self.tree.retries.contains(caller.pid).then_some(caller.pid);
        match self.find_entry(parent, name, retrier) {
            Err(Errno::NOENT) => {
                self.tree.retries.end(caller.pid);
                let entry_valid = self.cache_timeout(self.tree.nodes.get(parent)?.watched);
                Ok(EntryOut { entry_valid, ..EntryOut::default() })
            }
            result => result,
        }
    }

    pub(super) fn existing_entry(&mut self, parent: NodeId, name: &Name) -> Result<EntryOut> {
        self.find_entry(parent, name, None)
    }

    fn find_entry(
        &mut self,
        parent: NodeId,
        name: &Name,
        retrier: Option<ThreadId>,
    ) -> Result<EntryOut> {
        let directory = self.tree.path(parent)?;
        let (id, status) = self.tree.look_up(parent, name, retrier)?;
        let has_no_xattrs = self
            .tree
            .on_host_unlocked(id, || Ok(xattr::entry_has_none(directory.as_fd(), name)))?;
        self.entry(parent, id, &status, has_no_xattrs)
    }

    pub(super) fn entry(
        &mut self,
        parent: NodeId,
        id: NodeId,
        status: &FileStatus,
        has_no_xattrs: bool,
    ) -> Result<EntryOut> {
        let AttrOut { valid, attr, .. } = self.describe(id, status, has_no_xattrs)?;
        let entry_valid = self.cache_timeout(self.tree.nodes.get(parent)?.watched);
        let birth = if self.connection.additions >= Additions::Birth { status.birth() } else { 0 };
        let generation = birth.cast_unsigned();
        Ok(EntryOut {
            node: id,
            generation,
            entry_valid,
            attr_valid: valid,
            attr,
            ..EntryOut::default()
        })
    }

    pub fn attributes(&mut self, id: NodeId) -> Result<AttrOut> {
        let (descriptor, status) = self.tree.status(id)?;
        let has_no_xattrs = self.has_no_xattrs(id, &descriptor);
        self.describe(id, &status, has_no_xattrs)
    }

    /// Whether the guest has left room after a reply for the size and times that its request has
    /// given its node.
    pub(super) fn wants_times(&self, reply: &Reply<'_>) -> bool {
        self.connection.additions >= Additions::Current && reply.room() == size_of::<Attr>()
    }

    fn describe(
        &mut self,
        id: NodeId,
        status: &FileStatus,
        has_no_xattrs: bool,
    ) -> Result<AttrOut> {
        let node = self.tree.nodes.get(id)?;
        let (identity, number, stamp) = (node.identity(), node.number, node.stamp);
        let is_private = self.tree.mounts.is_private(identity);
        let device = if is_private { 0 } else { self.tree.numbers.device(identity) };
        let hints = [
            (device << hint::DEVICE_SHIFT, true),
            (hint::NO_XATTRS, has_no_xattrs),
            (hint::PRIVATE, is_private),
            (hint::PAGES_VALID, stamp == status.stamp()),
        ];
        let is_patched = self.connection.additions >= Additions::Patched;
        let hints = hints.iter().filter(|hint| is_patched && hint.1).map(|hint| hint.0).sum();
        let attr = status.to_attr(number, hints);
        let valid = self.cache_timeout(self.is_watched(id, status)?);
        Ok(AttrOut { valid, attr, ..AttrOut::default() })
    }

    /// Whether every change to this file would be reported.
    pub(super) fn is_watched(&self, id: NodeId, status: &FileStatus) -> Result<bool> {
        let node = self.tree.nodes.get(id)?;
        let Some(place) = node.place().filter(|_| node.kind != FileType::Directory) else {
            return Ok(node.watched);
        };
        let parent = self.tree.nodes.get(place.parent)?;
        if parent.identity().mount != node.identity().mount {
            return Ok(node.watched);
        }
        // A directory's watch does not hear what is done to its files under their other names.
        let has_one_name = status.links() == 1 && !node.displaced;
        Ok(parent.watched && (has_one_name || self.tree.mounts.is_private(node.identity())))
    }

    fn cache_timeout(&self, is_watched: bool) -> u64 {
        self.connection.has_short_timeouts.fetch_or(!is_watched, Ordering::Relaxed);
        if is_watched { LONG_TIMEOUT } else { SHORT_TIMEOUT }
    }

    pub fn set_attributes(&mut self, id: NodeId, wanted: SetattrIn) -> Result<AttrOut> {
        self.tree.fill(id)?;
        let (path, before) = self.tree.status(id)?;
        let asks = |field| wanted.valid & field != 0;
        let cut = if asks(set::SIZE) { wanted.size..u64::MAX } else { NO_BYTES };
        let apply = |session: &mut Self, _: &FileStatus| {
            // A change of owner clears privilege bits, so the mode comes after it.
            if asks(set::UID | set::GID) {
                let id_if = |field, id| if asks(field) { id } else { Owner::UNCHANGED };
                let (uid, gid) = (id_if(set::UID, wanted.uid), id_if(set::GID, wanted.gid));
                session.tree.on_host(id, || Owner { uid, gid }.take(&path))?;
            }
            if asks(set::MODE) {
                session.set_mode(id, &path, wanted.mode)?;
            }
            if asks(set::SIZE) {
                session.truncate(id, &path, wanted.size)?;
            }
            if asks(set::ATIME | set::MTIME) {
                let set =
                    || rustix::fs::utimensat(&path, c"", &times(&wanted), AtFlags::EMPTY_PATH);
                session.tree.on_host(id, set)?;
            }
            Ok(())
        };
        let ((), status) = self.with_file_change(id, &path, cut, |session| {
            session.change_from(&before, id, &path, apply)
        })?;
        let has_no_xattrs = asks(KNOWS_NO_XATTRS) || self.has_no_xattrs(id, &path);
        self.describe(id, &status, has_no_xattrs)
    }

    pub(super) fn set_mode(&mut self, id: NodeId, path: &Descriptor, mode: u32) -> Result<()> {
        if self.tree.nodes.get(id)?.kind == FileType::Symlink {
            return Err(Errno::OPNOTSUPP);
        }
        let (own, mode) = (self.tree.own_descriptors(), Mode::from_raw_mode(mode));
        self.tree.on_host(id, || rustix::fs::chmodat(&own, path_of(path), mode, AtFlags::empty()))
    }

    fn truncate(&mut self, id: NodeId, path: &Descriptor, size: u64) -> Result<()> {
        if self.tree.covers_node(id) {
            let file = self.tree.reopen(id, path, OFlags::WRONLY)?;
            return self.with_own(path, |_, own| own.truncate(file.as_fd(), size));
        }
        let file = match self.tree.nodes.get(id)?.opens {
            0 => self.tree.reopen(id, path, OFlags::WRONLY)?.into(),
            _ => self.tree.open_through(id, path, OFlags::WRONLY)?,
        };
        let result = self.tree.on_host(id, || rustix::fs::ftruncate(&file, size));
        self.tree.discard(id, file);
        result
    }

    /// A [`Session::change`] to a file's attributes, and to at most these of its old bytes.
    pub(super) fn alter<T>(
        &mut self,
        id: NodeId,
        descriptor: &Descriptor,
        bytes: Range<u64>,
        apply: impl FnOnce(&mut Self, &FileStatus) -> Result<T>,
    ) -> Result<(T, FileStatus)> {
        self.with_file_change(id, descriptor, bytes, |session| {
            session.change(id, descriptor, apply)
        })
    }

    /// Makes a change that the guest's cache follows, so that it does not pass for the host's.
    pub(super) fn change<T>(
        &mut self,
        id: NodeId,
        descriptor: &Descriptor,
        apply: impl FnOnce(&mut Self, &FileStatus) -> Result<T>,
    ) -> Result<(T, FileStatus)> {
        let before = self.tree.read_status(id, descriptor)?;
        self.change_from(&before, id, descriptor, apply)
    }

    /// Like `change`, for a file whose status has just been read.
    fn change_from<T>(
        &mut self,
        before: &FileStatus,
        id: NodeId,
        descriptor: &Descriptor,
        apply: impl FnOnce(&mut Self, &FileStatus) -> Result<T>,
    ) -> Result<(T, FileStatus)> {
        let result = apply(self, before);
        let after = self.tree.status_through(id, descriptor)?;
        let node = self.tree.nodes.get_mut(id)?;
        node.birth = after.birth();
        let value = result?;
        if node.stamp == before.stamp() {
            node.stamp = after.stamp();
        }
        Ok((value, after))
    }

    pub fn read_link(&mut self, id: NodeId, reply: &mut Reply<'_>) -> Result<()> {
        let link = self.tree.path(id)?;
        reply.put(
            self.tree.on_host(id, || rustix::fs::readlinkat(&link, c"", Vec::new()))?.as_bytes(),
        )
    }

    pub fn file_system_status(&mut self, id: NodeId) -> Result<StatfsOut> {
        let path = self.tree.path(id)?;
        let host = self.tree.on_host(id, || rustix::fs::fstatvfs(&path))?;
        let narrow = |value| u32::try_from(value).unwrap_or(u32::MAX);
        Ok(StatfsOut {
            blocks: host.f_blocks,
            free_blocks: host.f_bfree,
            available_blocks: host.f_bavail,
            files: host.f_files,
            free_files: host.f_ffree,
            block_size: narrow(host.f_bsize),
            name_max: narrow(host.f_namemax),
            fragment_size: narrow(host.f_frsize),
            ..StatfsOut::default()
        })
    }
}

fn times(wanted: &SetattrIn) -> Timestamps {
    let time = |field, now, tv_sec, nanoseconds: u32| {
        let tv_nsec = match (wanted.valid & field != 0, wanted.valid & now != 0) {
            (false, _) => rustix::fs::UTIME_OMIT,
            (true, true) => rustix::fs::UTIME_NOW,
            (true, false) => nanoseconds.into(),
        };
        Timespec { tv_sec, tv_nsec }
    };
    Timestamps {
        last_access: time(set::ATIME, set::ATIME_NOW, wanted.atime, wanted.atime_nsec),
        last_modification: time(set::MTIME, set::MTIME_NOW, wanted.mtime, wanted.mtime_nsec),
    }
}

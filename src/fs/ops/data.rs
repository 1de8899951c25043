//! Answers requests that open, write and close files.
//!
//! A handle is only an access mode. The descriptor behind it lives in the cache, so the guest can
//! have more files open than the server can.

use std::ops::Range;
use std::os::fd::AsFd;

use rustix::fs::{FallocateFlags, OFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::recorded::NO_BYTES;
use super::{MAX_TRANSFER, Session};
use crate::fs::descriptors::Descriptor;
use crate::fs::message::{Reply, Request};
use crate::fs::nodes::NodeId;
use crate::fs::status::{ContentStamp, FileStatus};
use crate::fs::wire::{
    CopyIn, FallocateIn, InHeader, LseekIn, OPEN_KEEP_CACHE, OPEN_NO_FLUSH, OpenIn, OpenOut, Size,
    TransferIn, WRITE_FROM_CACHE, hint,
};

/// The most that one request copies. The guest comes back for the rest, and others get their turn.
const MAX_COPY: u64 = 64 << 20;

/// The access mode in a handle, or in the flags of an open.
pub fn access(handle: u64) -> Result<OFlags> {
    match handle & 3 {
        0 => Ok(OFlags::RDONLY),
        1 => Ok(OFlags::WRONLY),
        2 => Ok(OFlags::RDWR),
        _ => Err(Errno::INVAL),
    }
}

fn span(offset: u64, len: u64) -> Range<u64> {
    offset..offset.saturating_add(len)
}

impl Session<'_> {
    pub fn open(&mut self, caller: &InHeader, open: OpenIn) -> Result<OpenOut> {
        let (id, flags) = (caller.node, access(open.flags.into())?);
        let (path, before) = self.tree.path_to_open(id, caller.pid)?;
        self.tree.read_through(id)?;
        let open = |session: &mut Self| session.tree.open_through(id, &path, flags);
        let is_reading = flags == OFlags::RDONLY;
        let file =
            if is_reading { open(self) } else { self.with_file_change(id, &path, NO_BYTES, open) }?;
        let node = self.tree.nodes.get_mut(id)?;
        let is_unchanged = std::mem::replace(&mut node.stamp, before.stamp()) == before.stamp();
        node.opens = node.opens.saturating_add(1);
        if !is_reading {
            // Opening for writing copies a file up.
            self.tree.status_through(id, &file)?;
        }
        let keep_cache = if is_unchanged { OPEN_KEEP_CACHE } else { 0 };
        let open_flags = keep_cache | if flags == OFlags::RDONLY { OPEN_NO_FLUSH } else { 0 };
        Ok(OpenOut { handle: flags.bits().into(), open_flags, padding: 0 })
    }

    pub fn release(&mut self, id: NodeId) -> Result<()> {
        let node = self.tree.nodes.get_mut(id)?;
        node.opens = node.opens.saturating_sub(1);
        if node.opens > 0 {
            return Ok(());
        }
        self.release_locks(id);
        self.tree.close(id)
    }

    pub fn write(
        &mut self,
        caller: &InHeader,
        write: TransferIn,
        data: &mut Request<'_>,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let (id, len) = (caller.node, write.size.min(MAX_TRANSFER) as usize);
        let appends = write.flags & OFlags::APPEND.bits() != 0
            && write.transfer_flags & WRITE_FROM_CACHE == 0;
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        let bytes = if appends { NO_BYTES } else { span(write.offset, len as u64) };
        let ((count, old_size), status) = if self.tree.covers_node(id) {
            let (file, data) = (self.tree.open(id, access(write.handle)?)?, data.bytes(len)?);
            self.with_own(&file, |session, own| {
                let (size, offset) = (own.size(), if appends { own.size() } else { write.offset });
                let apply = |_: &FileStatus| Ok((own.write(file.as_fd(), offset, &data)?, size));
                session.modify(caller, id, &file, bytes, apply)
            })?
        } else {
            self.transfer(id, &write, |session, file| {
                session.modify(caller, id, file, bytes.clone(), |before| {
                    Ok((data.write_to(file.as_fd(), write.offset, len, flags)?, before.size()))
                })
            })?
        };
        if appends && old_size != write.offset {
            // The host appended too, so the guest has cached these bytes at the wrong offset.
            self.tree.nodes.get_mut(id)?.stamp = ContentStamp::default();
            self.notifications().invalidate(id);
        }
        reply.put(&Size { size: u32::try_from(count).map_err(|_| Errno::IO)?, padding: 0 })?;
        if self.wants_times(reply) {
            let is_only_change = self.tree.nodes.get(id)?.stamp == status.stamp();
            reply.put(&status.to_attr(0, if is_only_change { hint::PAGES_VALID } else { 0 }))?;
        }
        Ok(())
    }

    /// Runs a write, past the host's cache if the guest's file has `O_DIRECT`.
    fn transfer<T>(
        &mut self,
        id: NodeId,
        request: &TransferIn,
        mut run: impl FnMut(&mut Self, &Descriptor) -> Result<T>,
    ) -> Result<T> {
        let flags = access(request.handle)?;
        if flags != OFlags::RDONLY {
            self.tree.fill(id)?;
        }
        if request.flags & OFlags::DIRECT.bits() != 0 {
            match self.tree.open_contents(id, flags | OFlags::DIRECT).and_then(|it| run(self, &it))
            {
                // The guest does not know the alignment that the host's disk needs.
                Err(Errno::INVAL) => {}
                result => return result,
            }
        }
        let file = self.tree.open_contents(id, flags)?;
        run(self, &file)
    }

    /// Changes a file's contents, and returns its status afterwards too.
    fn modify<T>(
        &mut self,
        caller: &InHeader,
        id: NodeId,
        file: &Descriptor,
        bytes: Range<u64>,
        mut apply: impl FnMut(&FileStatus) -> Result<T>,
    ) -> Result<(T, FileStatus)> {
        self.alter(id, file, bytes, |session, before| {
            // The guest clears the privilege bits that it knows of, but the host may have just set
            // them, and the server's own capabilities would keep them.
            let mode = before.mode();
            let setgid = if mode & libc::S_IXGRP == 0 { 0 } else { libc::S_ISGID };
            if caller.uid != 0 && mode & (libc::S_ISUID | setgid) != 0 {
                session.set_mode(id, file, mode & !(libc::S_ISUID | setgid))?;
            }
            session.tree.on_host_unlocked(id, || apply(before))
        })
    }

    pub fn allocate(&mut self, caller: &InHeader, wanted: FallocateIn) -> Result<()> {
        if self.tree.covers_node(caller.node) {
            return Err(Errno::OPNOTSUPP);
        }
        let file = self.tree.open(caller.node, access(wanted.handle)?)?;
        let mode = FallocateFlags::from_bits_retain(wanted.mode);
        let bytes =
            if mode.intersects(FallocateFlags::COLLAPSE_RANGE | FallocateFlags::INSERT_RANGE) {
                wanted.offset..u64::MAX
            } else if mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
                span(wanted.offset, wanted.length)
            } else {
                NO_BYTES
            };
        self.modify(caller, caller.node, &file, bytes, |_| {
            rustix::fs::fallocate(&file, mode, wanted.offset, wanted.length)
        })?;
        Ok(())
    }

    pub fn seek(&mut self, id: NodeId, seek: LseekIn) -> Result<u64> {
        let target = match seek.whence {
            libc::SEEK_DATA => SeekFrom::Data(seek.offset),
            libc::SEEK_HOLE => SeekFrom::Hole(seek.offset),
            _ => return Err(Errno::INVAL),
        };
        let file = self.tree.open_contents(id, access(seek.handle)?)?;
        self.tree.on_host(id, || rustix::fs::seek(&file, target))
    }

    pub fn copy(&mut self, caller: &InHeader, mut copy: CopyIn) -> Result<Size> {
        if self.tree.covers_node(caller.node) || self.tree.covers_node(copy.target) {
            // The guest's kernel then reads and writes.
            return Err(Errno::OPNOTSUPP);
        }
        self.tree.check_same_worker(caller.node, copy.target)?;
        let source = self.tree.open_contents(caller.node, access(copy.handle)?)?;
        let target = self.tree.open(copy.target, access(copy.target_handle)?)?;
        // The source could be hidden, and be given a secret, while the tables are unlocked.
        self.tree.may_unlock &= !self.tree.may_hide(caller.node);
        let len = usize::try_from(copy.length.min(MAX_COPY)).map_err(|_| Errno::INVAL)?;
        let bytes = span(copy.target_offset, len as u64);
        let (count, _) = self.modify(caller, copy.target, &target, bytes, |_| {
            let (from, to) = (Some(&mut copy.offset), Some(&mut copy.target_offset));
            rustix::fs::copy_file_range(&source, from, &target, to, len)
        })?;
        Ok(Size { size: u32::try_from(count).map_err(|_| Errno::IO)?, padding: 0 })
    }
}

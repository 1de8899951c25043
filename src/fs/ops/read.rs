//! Answers reads: at once if the host has the bytes cached, and otherwise with a job.

use std::os::fd::AsFd;

use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::data::access;
use super::{Deferred, MAX_TRANSFER, Session};
use crate::fs::descriptors::Descriptor;
use crate::fs::message::Reply;
use crate::fs::nodes::NodeId;
use crate::fs::status::FileStatus;
use crate::fs::tree::uninterrupted;
use crate::fs::wire::TransferIn;

/// A read from an open file, which another thread can run without the server.
pub struct ReadJob {
    /// The file with `O_DIRECT`, if the guest's has that.
    direct: Option<Descriptor>,
    file: Descriptor,
    offset: u64,
    len: usize,
}

impl ReadJob {
    pub fn run(&self, reply: &mut Reply<'_>) -> Result<()> {
        match self.direct.as_ref().map(|direct| self.read_all(direct, reply)) {
            // The guest does not know the alignment that the host's disk needs.
            None | Some(Err(Errno::INVAL)) => self.read_all(&self.file, reply),
            Some(result) => result,
        }
    }

    /// The guest takes a short read for the end of the file. On the host it may be less.
    fn read_all(&self, file: &Descriptor, reply: &mut Reply<'_>) -> Result<()> {
        let mut read = || self.read_more(file, reply, ReadWriteFlags::empty());
        while uninterrupted(&mut read)? > 0 {}
        Ok(())
    }

    fn read_more(
        &self,
        file: &Descriptor,
        reply: &mut Reply<'_>,
        flags: ReadWriteFlags,
    ) -> Result<usize> {
        match self.len - reply.body_len() {
            0 => Ok(0),
            left => reply.read_from(file.as_fd(), self.position(reply), left, flags),
        }
    }

    fn position(&self, reply: &Reply<'_>) -> u64 {
        self.offset.saturating_add(reply.body_len() as u64)
    }

    /// Reads what the host has cached, and says whether that was all.
    fn read_cached(&self, reply: &mut Reply<'_>) -> bool {
        self.read_more(&self.file, reply, ReadWriteFlags::NOWAIT).is_ok()
            && (reply.body_len() == self.len
                || FileStatus::of(&self.file).is_ok_and(|it| it.size() <= self.position(reply)))
    }
}

impl Session<'_> {
    pub fn read(&mut self, id: NodeId, read: TransferIn, reply: &mut Reply<'_>) -> Result<()> {
        let len = read.size.min(MAX_TRANSFER) as usize;
        if self.tree.covers_node(id) {
            let file = self.tree.path(id)?;
            return self.with_own(&file, |_, own| reply.put(own.bytes(read.offset, len)));
        }
        let flags = access(read.handle)?;
        if flags != OFlags::RDONLY {
            self.tree.fill(id)?;
        }
        let is_direct = read.flags & OFlags::DIRECT.bits() != 0;
        let direct = match is_direct.then(|| self.tree.open_contents(id, flags | OFlags::DIRECT)) {
            Some(Err(Errno::INVAL)) => None,
            opened => opened.transpose()?,
        };
        let job =
            ReadJob { direct, file: self.tree.open_contents(id, flags)?, offset: read.offset, len };

        let mount = self.tree.nodes.get(id)?.identity().mount;
        let must_wait = job.direct.is_some() || self.tree.mounts.is_remote(mount);
        // A file could be hidden, and be given a secret, while its job waits.
        if self.tree.may_hide(id) || !(must_wait || self.tree.mounts.can_read_cached(mount)) {
            return self.tree.on_host_unlocked(id, || job.run(reply));
        }
        if must_wait || !self.tree.on_host_unlocked(id, || Ok(job.read_cached(reply)))? {
            self.deferred = Some(Deferred::Read(mount, job));
        }
        Ok(())
    }
}

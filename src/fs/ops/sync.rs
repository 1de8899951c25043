//! Answers `fsync` and `syncfs`, which wait for the host's disk.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use rustix::fs::{FileType, OFlags};
use rustix::io::Result;
use vm_memory::VolatileSlice;

use super::Session;
use super::data::access;
use crate::fs::descriptors::Descriptor;
use crate::fs::message::{Reply, Request};
use crate::fs::wire::{FSYNC_DATA_ONLY, FsyncIn, InHeader, opcode};

/// The slow part of a sync request, which another thread can run without the server.
pub struct SyncJob {
    unique: u64,
    /// It is synced first, so that a change which outlasts a power cut can still be undone.
    undo_log: Option<Arc<File>>,
    files: Vec<Descriptor>,
    sync: fn(Descriptor) -> Result<()>,
}

impl SyncJob {
    /// Waits for the disk, writes the reply, and returns its length.
    pub fn run(self, reply: &[VolatileSlice<'_>]) -> u32 {
        let logged = self.undo_log.map_or(Ok(()), rustix::fs::fdatasync);
        let synced = self.files.into_iter().try_for_each(self.sync);
        Reply::new(reply).finish(self.unique, logged.and(synced))
    }
}

impl Session {
    pub fn sync(&mut self, header: &InHeader, request: &mut Request<'_>) -> Result<SyncJob> {
        let unique = header.unique;
        if header.opcode == opcode::SYNCFS {
            // guest-init syncs before a pause or a snapshot. The host's cache is enough for those.
            let files = if header.pid == 1 { Vec::new() } else { self.one_file_of_each_mount() };
            let undo_log = self.recorder.undo_log().filter(|_| !files.is_empty());
            return Ok(SyncJob { unique, undo_log, files, sync: rustix::fs::syncfs });
        }
        let FsyncIn { handle, flags, .. } = request.take()?;
        let files = vec![self.tree.open(header.node, access(handle)?)?];
        let is_data_only = flags & FSYNC_DATA_ONLY != 0;
        let sync = if is_data_only { rustix::fs::fdatasync } else { rustix::fs::fsync };
        Ok(SyncJob { unique, undo_log: self.recorder.undo_log(), files, sync })
    }

    fn one_file_of_each_mount(&mut self) -> Vec<Descriptor> {
        let mut roots = HashMap::new();
        for (id, node) in self.tree.nodes.in_order() {
            if matches!(node.kind, FileType::Directory | FileType::RegularFile) {
                roots.entry(node.identity().mount).or_insert(id);
            }
        }
        roots.into_values().filter_map(|id| self.tree.open(id, OFlags::RDONLY).ok()).collect()
    }
}

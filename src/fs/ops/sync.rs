//! Answers `fsync` and `syncfs`, which wait for the host's disk.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::sync::Arc;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Result;

use super::data::access;
use super::{Deferred, Session};
use crate::fs::descriptors::{Descriptor, path_of};
use crate::fs::nodes::NodeId;
use crate::fs::tree::uninterrupted;
use crate::fs::wire::{FSYNC_DATA_ONLY, FsyncIn, InHeader};

/// The slow part of a sync request, which another thread can run without the server.
pub struct SyncJob {
    /// It is synced first, so that a change which outlasts a power cut can still be undone.
    undo_log: Option<Arc<File>>,
    files: Vec<Descriptor>,
    sync: fn(Descriptor) -> Result<()>,
}

impl SyncJob {
    pub fn run(self) -> Result<()> {
        let logged = self.undo_log.map_or(Ok(()), rustix::fs::fdatasync);
        let sync = |file: &Descriptor| uninterrupted(|| (self.sync)(file.clone()));
        logged.and(self.files.iter().try_for_each(sync))
    }
}

impl Session<'_> {
    pub fn sync(&mut self, id: NodeId, FsyncIn { handle, flags, .. }: FsyncIn) -> Result<()> {
        let files = vec![self.tree.open(id, access(handle)?)?];
        let is_data_only = flags & FSYNC_DATA_ONLY != 0;
        let sync = if is_data_only { rustix::fs::fdatasync } else { rustix::fs::fsync };
        let job = SyncJob { undo_log: self.connection.recorder.undo_log(), files, sync };
        self.deferred = Some(Deferred::Sync(self.tree.nodes.get(id)?.identity().mount, job));
        Ok(())
    }

    pub fn sync_all(&mut self, caller: &InHeader) -> Result<()> {
        // guest-init syncs before a pause or a snapshot. The host's cache is enough for those.
        if caller.pid != 1 {
            let (undo_log, files) =
                (self.connection.recorder.undo_log(), self.one_file_of_each_mount());
            self.deferred =
                Some(Deferred::SyncAll(SyncJob { undo_log, files, sync: sync_file_system }));
        }
        Ok(())
    }

    fn one_file_of_each_mount(&mut self) -> Vec<Descriptor> {
        let mut nodes = self.tree.nodes.in_order();
        nodes.retain(|(_, node)| matches!(node.kind, FileType::Directory | FileType::RegularFile));
        let nodes: Vec<_> = nodes.iter().map(|(id, node)| (*id, node.identity().mount)).collect();
        let mut files = HashMap::new();
        for (id, mount) in nodes {
            let Entry::Vacant(entry) = files.entry(mount) else { continue };
            let is_remote = self.tree.mounts.is_remote(mount);
            if let Some(file) = if is_remote { self.tree.held(id) } else { self.tree.path(id).ok() }
            {
                entry.insert(file);
            }
        }
        files.into_values().collect()
    }
}

fn sync_file_system(path: Descriptor) -> Result<()> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    rustix::fs::openat(CWD, path_of(&path), flags, Mode::empty()).map_or(Ok(()), rustix::fs::syncfs)
}

//! Answers requests to list directories. The guest never opens one: each request says where to go
//! on from.

use std::ffi::CString;
use std::mem::MaybeUninit;

use rustix::fs::{FileType, OFlags, RawDir, RawDirEntry, SeekFrom};
use rustix::io::Result;
use zerocopy::IntoBytes;

use super::{MAX_TRANSFER, Session};
use crate::fs::message::Reply;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::status::FileIdentity;
use crate::fs::wire::{Dirent, END_OF_DIRECTORY, EntryOut, TransferIn};

const RECORD_HEAD: usize = size_of::<EntryOut>() + size_of::<Dirent>();
/// The host's records are shorter than ours, so this fills a reply of 32 KiB.
const HOST_BUFFER: usize = 8192;

/// One entry of a directory, as the host lists it.
struct HostEntry {
    name: CString,
    inode: u64,
    kind: FileType,
    next: u64,
}

impl HostEntry {
    fn mount_point((name, next): (Name, u64)) -> Self {
        Self { name: name.as_c_str().into(), inode: 0, kind: FileType::Directory, next }
    }
}

impl From<RawDirEntry<'_>> for HostEntry {
    fn from(entry: RawDirEntry<'_>) -> Self {
        let (name, next) = (entry.file_name().into(), entry.next_entry_cookie());
        Self { name, inode: entry.ino(), kind: entry.file_type(), next }
    }
}

impl Session<'_> {
    pub fn list(&mut self, id: NodeId, wanted: TransferIn, reply: &mut Reply<'_>) -> Result<()> {
        if wanted.offset == END_OF_DIRECTORY {
            return Ok(());
        }
        let mut bytes = Vec::new();
        let room = reply.room().min(wanted.size.min(MAX_TRANSFER) as usize);
        for entry in self.read_entries(id, wanted.offset, room)? {
            let (details, dirent) = self.describe_entry(id, &entry)?;
            for part in [details.as_bytes(), dirent.as_bytes(), entry.name.to_bytes()] {
                bytes.extend_from_slice(part);
            }
            bytes.resize(bytes.len().next_multiple_of(8), 0);
        }
        reply.put(bytes.as_slice())
    }

    /// The entries from `offset` on, as many as a reply has room for. All are read before any is
    /// looked up, since another listing may then move the descriptor's position.
    fn read_entries(&mut self, id: NodeId, offset: u64, mut room: usize) -> Result<Vec<HostEntry>> {
        self.tree.fill(id)?;
        let directory = self.tree.open(id, OFlags::RDONLY)?;
        let (mount_points, offset) = self.tree.mount_points_from(id, offset);
        let mut mount_points = mount_points.into_iter().map(HostEntry::mount_point);
        self.tree.on_host(id, || rustix::fs::seek(&directory, SeekFrom::Start(offset)))?;
        let mut buffer = [MaybeUninit::uninit(); HOST_BUFFER];
        let mut host = RawDir::new(&directory, &mut buffer);
        let mut entries: Vec<HostEntry> = Vec::new();
        loop {
            let mut next = || host.next().map(|entry| entry.map(HostEntry::from)).transpose();
            let first = mount_points.next();
            let is_hosts = first.is_none();
            let entry = match first.map(Ok).or_else(|| self.tree.on_host(id, &mut next).transpose())
            {
                Some(Ok(entry)) => entry,
                Some(Err(errno)) if entries.is_empty() => return Err(errno),
                Some(Err(_)) => return Ok(entries),
                None => {
                    entries.last_mut().into_iter().for_each(|last| last.next = END_OF_DIRECTORY);
                    return Ok(entries);
                }
            };
            if self.tree.hides_entry(id, &entry.name)
                || is_hosts && self.tree.is_mount_point(id, entry.name.to_bytes())
            {
                continue;
            }
            let len = RECORD_HEAD + entry.name.count_bytes().next_multiple_of(8);
            let Some(left) = room.checked_sub(len) else { return Ok(entries) };
            room = left;
            entries.push(entry);
        }
    }

    fn describe_entry(&mut self, id: NodeId, entry: &HostEntry) -> Result<(EntryOut, Dirent)> {
        let directory = self.tree.nodes.get(id)?;
        let identity = FileIdentity { inode: entry.inode, ..directory.identity() };
        // What the guest has, and would hear about, need not be read again.
        let known = self.tree.nodes.find(identity).and_then(|id| self.tree.nodes.get(id).ok());
        let name = Name::try_from(entry.name.as_c_str()).ok();
        let known = known.filter(|node| {
            directory.watched && node.place().map(|place| &place.name) == name.as_ref()
        });
        let (ino, details) = match (known, name) {
            (Some(node), _) => (Some(node.number), None),
            (None, Some(name)) => {
                let details = self.existing_entry(id, &name).ok();
                (details.map(|details| details.attr.ino), details)
            }
            (None, None) => (None, None),
        };
        let kind = details.map_or(entry.kind, |it| FileType::from_raw_mode(it.attr.mode));
        let dirent = Dirent {
            ino: ino.unwrap_or_else(|| self.tree.numbers.of(identity)),
            next: entry.next,
            name_len: u32::try_from(entry.name.count_bytes()).unwrap_or(0),
            kind: if kind == FileType::Unknown { 0 } else { kind.as_raw_mode() >> 12 },
        };
        Ok((details.unwrap_or_default(), dirent))
    }
}

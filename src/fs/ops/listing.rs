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
        self.tree.fill(id)?;
        let directory = self.tree.open(id, OFlags::RDONLY)?;
        let (mount_points, offset) = self.tree.mount_points_from(id, wanted.offset);
        let mut mount_points = mount_points.into_iter().map(HostEntry::mount_point);
        self.tree.on_host(id, || rustix::fs::seek(&directory, SeekFrom::Start(offset)))?;
        let mut room = reply.room().min(wanted.size.min(MAX_TRANSFER) as usize);
        let mut buffer = [MaybeUninit::uninit(); HOST_BUFFER];
        let mut host = RawDir::new(&directory, &mut buffer);
        let mut records: Vec<(EntryOut, Dirent, Vec<u8>)> = Vec::new();
        loop {
            let mut next = || host.next().map(|entry| entry.map(HostEntry::from)).transpose();
            let first = mount_points.next();
            let is_hosts = first.is_none();
            let entry = match first.map(Ok).or_else(|| self.tree.on_host(id, &mut next).transpose())
            {
                Some(Ok(entry)) => entry,
                Some(Err(errno)) if records.is_empty() => return Err(errno),
                Some(Err(_)) => break,
                None => {
                    records.last_mut().into_iter().for_each(|last| last.1.next = END_OF_DIRECTORY);
                    break;
                }
            };
            if self.tree.hides_entry(id, &entry.name)
                || is_hosts && self.tree.is_mount_point(id, entry.name.to_bytes())
            {
                continue;
            }
            let mut name = entry.name.to_bytes().to_vec();
            name.resize(name.len().next_multiple_of(8), 0);
            let Some(left) = room.checked_sub(RECORD_HEAD + name.len()) else { break };
            room = left;
            let (details, dirent) = self.describe_entry(id, &entry)?;
            records.push((details, dirent, name));
        }
        let parts = records.iter().map(|(a, b, name)| [a.as_bytes(), b.as_bytes(), name]);
        reply.put(parts.flatten().collect::<Vec<_>>().concat().as_slice())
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

//! Makes an empty, journalled ext4 in a sparse file, since neither side need have `mkfs`.
//!
//! Nothing has a checksum. Zeros are then a valid empty bitmap, inode table or journal, so almost
//! nothing has to be written. All metadata lies at the start, but for a backup in the last group.
//! The offsets are those of Linux's `Documentation/filesystems/ext4`.

mod damage;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub use damage::{DiskState, append_backup, examine};

pub const BLOCK: u32 = 4096;
/// Of blocks and of inodes alike: as many as one bitmap block has bits.
const PER_GROUP: u32 = BLOCK * 8;
const INODE_SIZE: u32 = 256;
const TABLE_BLOCKS: u32 = PER_GROUP * INODE_SIZE / BLOCK;
const DESCRIPTOR_SIZE: u32 = 32;
const JOURNAL_BLOCKS: u32 = 16384;

const SUPERBLOCK_AT: u64 = 1024;
const MAGIC: u16 = 0xef53;
const JOURNAL_MAGIC: u32 = 0xc03b_3998;
/// Stands before the superblock for as long as a disk is being made, and so holds no files.
const UNFINISHED: &[u8] = b"agentvm has not finished making this disk";
const ROOT: u32 = 2;
const JOURNAL: u32 = 8;
/// Also the number of inodes in use, since all before it are reserved.
const LOST_AND_FOUND: u32 = 11;

/// has_journal, ext_attr, dir_index, sparse_super2 (the superblock names its backups' groups).
const COMPATIBLE: u32 = 0x4 | 0x8 | 0x20 | 0x200;
/// filetype, extent, flex_bg.
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// sparse_super, large_file, huge_file, dir_nlink, extra_isize.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

/// Says at which block each part of a new ext4 file system begins.
struct Layout {
    groups: u32,
    block_bitmaps: u32,
    inode_bitmaps: u32,
    root: u32,
    lost_and_found: u32,
    journal: u32,
    tables: u32,
    free: u32,
}

impl Layout {
    fn new(groups: u32) -> Self {
        let block_bitmaps = 1 + (groups * DESCRIPTOR_SIZE).div_ceil(BLOCK);
        let root = block_bitmaps + 2 * groups;
        // The second group begins with a backup, since that is where e2fsck looks for one.
        let tables = PER_GROUP + block_bitmaps;
        Self {
            groups,
            block_bitmaps,
            inode_bitmaps: block_bitmaps + groups,
            root,
            lost_and_found: root + 1,
            journal: root + 2,
            tables,
            free: tables + groups * TABLE_BLOCKS,
        }
    }

    /// The groups that begin with a copy of the superblock and of the descriptors.
    fn backups(&self) -> [u32; 2] {
        [1, self.groups - 1]
    }

    /// The blocks in use. Each run begins where a group does.
    fn used(&self) -> [Range<u32>; 3] {
        let last = (self.groups - 1) * PER_GROUP;
        [0..self.journal + JOURNAL_BLOCKS, PER_GROUP..self.free, last..last + self.block_bitmaps]
    }

    fn free_blocks_in(&self, group: u32) -> u32 {
        let (start, end) = (group * PER_GROUP, (group + 1) * PER_GROUP);
        let overlap = |run: Range<u32>| run.end.min(end).saturating_sub(run.start.max(start));
        PER_GROUP - self.used().map(overlap).iter().sum::<u32>()
    }
}

/// Builds one of ext4's on-disk structures from little-endian fields. It is zero where none is set.
struct OnDiskStruct(Vec<u8>);

impl OnDiskStruct {
    fn new(len: u32) -> Self {
        Self(vec![0; len as usize])
    }

    fn bytes(mut self, at: usize, value: &[u8]) -> Self {
        self.0[at..at + value.len()].copy_from_slice(value);
        self
    }

    fn word(self, at: usize, value: u32) -> Self {
        self.bytes(at, &value.to_le_bytes())
    }

    fn half(self, at: usize, value: u32) -> Self {
        self.bytes(at, &value.to_le_bytes()[..2])
    }
}

/// A group is 128 MiB.
pub fn format(disk: &File, groups: u32) -> io::Result<()> {
    let layout = Layout::new(groups);
    let write = |block, bytes: &[u8]| disk.write_all_at(bytes, offset(block));
    let mut unique = [0; 32];
    rustix::rand::getrandom(&mut unique, rustix::rand::GetRandomFlags::empty())?;

    disk.set_len(0)?;
    write(0, UNFINISHED)?;
    disk.sync_data()?;
    disk.set_len(offset(groups * PER_GROUP))?;
    let descriptors: Vec<_> = (0..groups).flat_map(|group| descriptor(&layout, group).0).collect();
    write(1, &descriptors)?;
    for group in layout.backups() {
        write(group * PER_GROUP, &superblock(&layout, &unique, group).0)?;
        write(group * PER_GROUP + 1, &descriptors)?;
    }
    for run in layout.used() {
        write(layout.block_bitmaps + run.start / PER_GROUP, &ones(run.end - run.start))?;
    }
    write(layout.inode_bitmaps, &ones(LOST_AND_FOUND))?;
    write(layout.root, &directory(&[(ROOT, "."), (ROOT, ".."), (LOST_AND_FOUND, "lost+found")]))?;
    write(layout.lost_and_found, &directory(&[(LOST_AND_FOUND, "."), (ROOT, "..")]))?;
    write(layout.journal, &journal_header(&unique[..16]).0)?;
    for (number, inode) in [
        (ROOT, inode(libc::S_IFDIR | 0o755, 3, layout.root, 1)),
        (JOURNAL, inode(libc::S_IFREG | 0o600, 1, layout.journal, JOURNAL_BLOCKS)),
        (LOST_AND_FOUND, inode(libc::S_IFDIR | 0o700, 2, layout.lost_and_found, 1)),
    ] {
        disk.write_all_at(&inode.0, offset(layout.tables) + u64::from((number - 1) * INODE_SIZE))?;
    }
    disk.sync_data()?;
    write(0, &[OnDiskStruct::new(1024).0, superblock(&layout, &unique, 0).0].concat())?;
    disk.sync_data()
}

fn offset(block: u32) -> u64 {
    u64::from(block) * u64::from(BLOCK)
}

fn superblock(layout: &Layout, unique: &[u8; 32], group: u32) -> OnDiskStruct {
    let count = layout.groups * PER_GROUP;
    let (uuid, hash_seed) = unique.split_at(16);
    OnDiskStruct::new(1024)
        .word(0x00, count) // inodes
        .word(0x04, count) // blocks
        .word(0x0c, (0..layout.groups).map(|group| layout.free_blocks_in(group)).sum())
        .word(0x10, count - LOST_AND_FOUND)
        .word(0x18, (BLOCK / 1024).ilog2())
        .word(0x1c, (BLOCK / 1024).ilog2())
        .word(0x20, PER_GROUP)
        .word(0x24, PER_GROUP)
        .word(0x28, PER_GROUP)
        .half(0x36, 0xffff) // no check after so many mounts
        .half(0x38, MAGIC.into())
        .half(0x3a, (group == 0).into()) // clean, which a backup never is
        .half(0x3c, 2) // read-only after an error
        .word(0x4c, 1) // the revision that has features
        .word(0x54, LOST_AND_FOUND)
        .half(0x58, INODE_SIZE)
        .half(0x5a, group)
        .word(0x5c, COMPATIBLE)
        .word(0x60, INCOMPATIBLE)
        .word(0x64, READ_ONLY_COMPATIBLE)
        .bytes(0x68, uuid)
        .word(0xe0, JOURNAL)
        .bytes(0xec, hash_seed)
        .bytes(0xfc, &[1]) // half-MD4 directory hashes
        .word(0x100, 0x4 | 0x8) // xattrs and ACLs
        .half(0x15c, 32) // the extra size of inodes, at least and as wished
        .half(0x15e, 32)
        .word(0x160, 1) // signed hashes
        .bytes(0x174, &[4]) // 16 groups allocate as one
        .word(0x24c, layout.backups()[0])
        .word(0x250, layout.backups()[1])
}

fn descriptor(layout: &Layout, group: u32) -> OnDiskStruct {
    let (used_inodes, directories) = if group == 0 { (LOST_AND_FOUND, 2) } else { (0, 0) };
    OnDiskStruct::new(DESCRIPTOR_SIZE)
        .word(0x0, layout.block_bitmaps + group)
        .word(0x4, layout.inode_bitmaps + group)
        .word(0x8, layout.tables + group * TABLE_BLOCKS)
        .half(0xc, layout.free_blocks_in(group))
        .half(0xe, PER_GROUP - used_inodes)
        .half(0x10, directories)
}

/// An inode whose data is one extent.
fn inode(mode: u32, links: u32, start: u32, blocks: u32) -> OnDiskStruct {
    OnDiskStruct::new(INODE_SIZE)
        .half(0x00, mode)
        .word(0x04, blocks * BLOCK)
        .half(0x1a, links)
        .word(0x1c, blocks * (BLOCK / 512))
        .word(0x20, 0x8_0000) // uses extents
        .half(0x28, 0xf30a) // the extent tree's header: one entry of four
        .half(0x2a, 1)
        .half(0x2c, 4)
        .half(0x38, blocks)
        .word(0x3c, start)
        .half(0x80, 32)
}

/// A block of entries that are all directories. The last takes up the rest of the block.
fn directory(entries: &[(u32, &str)]) -> Vec<u8> {
    const IS_DIRECTORY: u32 = 2 << 8;
    let (mut block, mut left) = (Vec::new(), BLOCK);
    for (index, &(inode, name)) in entries.iter().enumerate() {
        let name_len = name.bytes().map(|_| 1).sum::<u32>();
        let len = if index + 1 == entries.len() { left } else { 8 + name_len.next_multiple_of(4) };
        let entry =
            OnDiskStruct::new(len).word(0, inode).half(4, len).half(6, IS_DIRECTORY | name_len);
        block.extend(entry.bytes(8, name.as_bytes()).0);
        left -= len;
    }
    block
}

/// The journal's fields are big-endian.
fn journal_header(uuid: &[u8]) -> OnDiskStruct {
    // Magic, kind (superblock, version 2), unused, block size, length, first block, first sequence.
    let words = [JOURNAL_MAGIC, 4, 0, BLOCK, JOURNAL_BLOCKS, 1, 1].map(u32::to_be_bytes);
    let users = 1u32.to_be_bytes();
    OnDiskStruct::new(1024).bytes(0, words.as_flattened()).bytes(0x30, uuid).bytes(0x40, &users)
}

/// A bitmap whose first `count` bits are set.
fn ones(count: u32) -> Vec<u8> {
    let mut bitmap = vec![0xff; count as usize / 8];
    bitmap.push((1 << (count % 8)) - 1);
    bitmap
}

#[cfg(test)]
mod tests;

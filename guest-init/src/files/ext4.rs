//! Makes an empty, journalled ext4 in a sparse file, since neither side need have `mkfs`.
//!
//! All metadata lies at the start, and nothing has a checksum. Zeros are then a valid empty bitmap,
//! inode table or journal, so almost nothing has to be written. The offsets are those of Linux's
//! `Documentation/filesystems/ext4`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub const BLOCK: u32 = 4096;
/// Of blocks and of inodes alike: as many as one bitmap block has bits.
const PER_GROUP: u32 = BLOCK * 8;
const INODE_SIZE: u32 = 256;
const TABLE_BLOCKS: u32 = PER_GROUP * INODE_SIZE / BLOCK;
const DESCRIPTOR_SIZE: u32 = 32;
const JOURNAL_BLOCKS: u32 = 16384;

const SUPERBLOCK_AT: u64 = 1024;
const MAGIC: u16 = 0xef53;
const ROOT: u32 = 2;
const JOURNAL: u32 = 8;
/// Also the number of inodes in use, since all before it are reserved.
const LOST_AND_FOUND: u32 = 11;

/// has_journal, ext_attr, dir_index, sparse_super2 (with no copies of the superblock).
const COMPATIBLE: u32 = 0x4 | 0x8 | 0x20 | 0x200;
/// filetype, extent, flex_bg.
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// sparse_super, large_file, huge_file, dir_nlink, extra_isize.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40;

/// The first block of each part.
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
        let tables = root + 2 + JOURNAL_BLOCKS;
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
}

/// A structure of little-endian fields, zero where none is set.
struct Record(Vec<u8>);

impl Record {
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

/// The superblock is written last, so a file that has one is complete.
pub fn is_formatted(disk: &File) -> io::Result<bool> {
    let mut magic = [0; 2];
    disk.read_at(&mut magic, SUPERBLOCK_AT + 0x38)?;
    Ok(magic != [0; 2])
}

/// A group is 128 MiB.
pub fn format(disk: &File, groups: u32) -> io::Result<()> {
    let layout = Layout::new(groups);
    let offset = |block: u32| u64::from(block) * u64::from(BLOCK);
    let write = |block, bytes: &[u8]| disk.write_all_at(bytes, offset(block));
    let mut unique = [0; 32];
    rustix::rand::getrandom(&mut unique, rustix::rand::GetRandomFlags::empty())?;

    disk.set_len(0)?;
    disk.set_len(offset(groups * PER_GROUP))?;
    write(1, &(0..groups).flat_map(|group| descriptor(&layout, group).0).collect::<Vec<_>>())?;
    write(layout.block_bitmaps, &ones(layout.free))?;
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
    disk.write_all_at(&superblock(&layout, &unique).0, SUPERBLOCK_AT)
}

fn superblock(layout: &Layout, unique: &[u8; 32]) -> Record {
    let count = layout.groups * PER_GROUP;
    let (uuid, hash_seed) = unique.split_at(16);
    Record::new(1024)
        .word(0x00, count) // inodes
        .word(0x04, count) // blocks
        .word(0x0c, count - layout.free)
        .word(0x10, count - LOST_AND_FOUND)
        .word(0x18, (BLOCK / 1024).ilog2())
        .word(0x1c, (BLOCK / 1024).ilog2())
        .word(0x20, PER_GROUP)
        .word(0x24, PER_GROUP)
        .word(0x28, PER_GROUP)
        .half(0x36, 0xffff) // no check after so many mounts
        .half(0x38, MAGIC.into())
        .half(0x3a, 1) // clean
        .half(0x3c, 2) // read-only after an error
        .word(0x4c, 1) // the revision that has features
        .word(0x54, LOST_AND_FOUND)
        .half(0x58, INODE_SIZE)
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
}

fn descriptor(layout: &Layout, group: u32) -> Record {
    let used_blocks = layout.free.saturating_sub(group * PER_GROUP).min(PER_GROUP);
    let (used_inodes, directories) = if group == 0 { (LOST_AND_FOUND, 2) } else { (0, 0) };
    Record::new(DESCRIPTOR_SIZE)
        .word(0x0, layout.block_bitmaps + group)
        .word(0x4, layout.inode_bitmaps + group)
        .word(0x8, layout.tables + group * TABLE_BLOCKS)
        .half(0xc, PER_GROUP - used_blocks)
        .half(0xe, PER_GROUP - used_inodes)
        .half(0x10, directories)
}

/// An inode whose data is one extent.
fn inode(mode: u32, links: u32, start: u32, blocks: u32) -> Record {
    Record::new(INODE_SIZE)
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
        let entry = Record::new(len).word(0, inode).half(4, len).half(6, IS_DIRECTORY | name_len);
        block.extend(entry.bytes(8, name.as_bytes()).0);
        left -= len;
    }
    block
}

/// The journal's fields are big-endian.
fn journal_header(uuid: &[u8]) -> Record {
    // Magic, kind (superblock, version 2), unused, block size, length, first block, first sequence.
    let words = [0xc03b_3998, 4, 0, BLOCK, JOURNAL_BLOCKS, 1, 1].map(u32::to_be_bytes);
    let users = 1u32.to_be_bytes();
    Record::new(1024).bytes(0, words.as_flattened()).bytes(0x30, uuid).bytes(0x40, &users)
}

/// A bitmap whose first `count` bits are set.
fn ones(count: u32) -> Vec<u8> {
    let mut bitmap = vec![0xff; count as usize / 8];
    bitmap.push((1 << (count % 8)) - 1);
    bitmap
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn e2fsck_finds_nothing_wrong_and_the_file_is_sparse() {
        let disk = tempfile::NamedTempFile::new().unwrap();
        assert!(!is_formatted(disk.as_file()).unwrap());
        // Enough for the metadata to spill out of the first group.
        format(disk.as_file(), 24).unwrap();
        assert!(is_formatted(disk.as_file()).unwrap());
        assert!(disk.as_file().metadata().unwrap().blocks() * 512 < 1 << 20);

        let check = Command::new("/sbin/e2fsck").arg("-fn").arg(disk.path()).output().unwrap();
        let report = String::from_utf8_lossy(&check.stdout);
        assert!(check.status.success() && !report.contains("? no"), "{report}");
    }
}

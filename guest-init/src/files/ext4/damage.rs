//! Tells a new disk from a damaged one, and finds e2fsck a superblock to repair that with.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{
    BLOCK, JOURNAL_MAGIC, Layout, MAGIC, PER_GROUP, SUPERBLOCK_AT, UNFINISHED, offset, superblock,
};

/// Says whether a disk's file is blank, holds an ext4, or holds a damaged one.
#[derive(Debug, PartialEq, Eq)]
pub enum DiskState {
    /// Empty, or left by a [`format`](super::format) that was cut off.
    Blank,
    Formatted,
    /// Has contents but no superblock. `backup` is the block that holds a copy of that.
    Damaged {
        backup: Option<u32>,
    },
}

/// `groups` is the size that the disk was formatted with.
pub fn examine(disk: &File, groups: u32) -> io::Result<DiskState> {
    let has_magic = |superblock: u64| holds(disk, superblock + 0x38, &MAGIC.to_le_bytes());
    if has_magic(SUPERBLOCK_AT)? {
        return Ok(DiskState::Formatted);
    }
    if disk.metadata()?.len() == 0 || holds(disk, 0, UNFINISHED)? {
        return Ok(DiskState::Blank);
    }
    for group in Layout::new(groups).backups() {
        let at = offset(group * PER_GROUP);
        if has_magic(at)? && holds(disk, at + 0x5a, &group.to_le_bytes()[..2])? {
            return Ok(DiskState::Damaged { backup: Some(group * PER_GROUP) });
        }
    }
    Ok(DiskState::Damaged { backup: None })
}

/// Makes a backup for a damaged disk that has none, as those of agentvm 0.1.0 do not, and returns
/// its block. That is past the file system's end, so nothing is overwritten. `None` if the journal
/// or the descriptors are lost too.
pub fn append_backup(disk: &File, groups: u32) -> io::Result<Option<u32>> {
    let (layout, end) = (Layout::new(groups), groups * PER_GROUP);
    let is_ours = holds(disk, offset(layout.journal), &JOURNAL_MAGIC.to_be_bytes())?
        && holds(disk, offset(1), &layout.block_bitmaps.to_le_bytes())?;
    // A longer disk has been enlarged by its owner, and has files there.
    let lengths = offset(end)..=offset(end + layout.block_bitmaps);
    if !is_ours || !lengths.contains(&disk.metadata()?.len()) {
        return Ok(None);
    }
    // The journal has the UUID. The hash seed is lost, so e2fsck indexes large directories anew.
    let mut unique = [1; 32];
    disk.read_exact_at(&mut unique[..16], offset(layout.journal) + 0x30)?;
    let mut descriptors = vec![0; ((layout.block_bitmaps - 1) * BLOCK) as usize];
    disk.read_exact_at(&mut descriptors, offset(1))?;
    let without_backups = superblock(&layout, &unique, groups).word(0x24c, 0).word(0x250, 0);
    disk.write_all_at(&without_backups.0, offset(end))?;
    disk.write_all_at(&descriptors, offset(end + 1))?;
    disk.sync_data().map(|()| Some(end))
}

fn holds(disk: &File, at: u64, expected: &[u8]) -> io::Result<bool> {
    let mut found = vec![0; expected.len()];
    match disk.read_exact_at(&mut found, at) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        read => read.map(|()| found == expected),
    }
}

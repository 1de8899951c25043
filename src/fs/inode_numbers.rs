//! Gives each file the inode number that the guest sees.
//!
//! The guest mounts one file system, so its inode numbers must be unique across the whole view.
//!
//! A number keeps the host's low bits, so that a git index, which stores 32 of them, holds on both
//! sides. The rest is a prefix that stands for the device and the host's high bits.

use super::status::FileIdentity;
use super::table::Table;

/// Leaves 512 prefixes below 2^53, where JavaScript's numbers end.
const KEPT_BITS: u32 = super::wire::HOST_INODE_BITS;
const KEPT: u64 = (1 << KEPT_BITS) - 1;
/// Only a file system with random inode numbers gets here, and its low bits are as good as unique.
const LAST_PREFIX: u64 = 1 << 16;

/// Maps the host's devices and inode numbers to numbers that are unique in the guest.
#[derive(Default)]
pub struct InodeNumbers {
    prefixes: Table<(u64, u64), u64>,
    next_prefix: u64,
}

impl InodeNumbers {
    pub fn of(&mut self, file: FileIdentity) -> u64 {
        let prefix = match self.prefixes.get(&key(file)) {
            Some(&prefix) => prefix,
            None if self.next_prefix >= LAST_PREFIX => LAST_PREFIX,
            None => {
                self.prefixes.insert(key(file), self.next_prefix);
                self.next_prefix += 1;
                self.next_prefix - 1
            }
        };
        prefix << KEPT_BITS | file.inode & KEPT
    }

    /// A small number, never 0, that stands for the file's device.
    pub fn device(&mut self, file: FileIdentity) -> u32 {
        let prefix = self.of(FileIdentity { inode: 0, ..file }) >> KEPT_BITS;
        u32::try_from(prefix + 1).unwrap_or(1)
    }

    /// Records that the guest knew `file` as `number` before a restore. If the file has kept its
    /// host number its neighbours keep theirs too; if not, they get a new prefix.
    pub fn restore_number(&mut self, file: Option<FileIdentity>, number: u64) {
        let prefix = number >> KEPT_BITS;
        self.next_prefix = self.next_prefix.max(prefix + 1);
        if let Some(file) = file.filter(|file| file.inode & KEPT == number & KEPT) {
            self.prefixes.entry(key(file)).or_insert(prefix);
        }
    }
}

fn key(file: FileIdentity) -> (u64, u64) {
    (file.device, file.inode >> KEPT_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(device: u64, inode: u64) -> FileIdentity {
        FileIdentity { device, inode, ..FileIdentity::default() }
    }

    #[test]
    fn numbers_differ_across_devices_and_keep_their_low_bits() {
        let mut numbers = InodeNumbers::default();
        let files = [file(8, 2), file(9, 2), file(8, 1 << 63 | 2)];
        assert_eq!(files.map(|file| numbers.of(file)), [2, 1 << 44 | 2, 2 << 44 | 2]);
        assert_eq!(numbers.of(file(9, 7)), 1 << 44 | 7);
    }

    #[test]
    fn a_restore_keeps_prefixes_only_where_the_host_kept_its_numbers() {
        let mut numbers = InodeNumbers::default();
        numbers.restore_number(Some(file(20, 5)), 1 << 44 | 5);
        numbers.restore_number(Some(file(21, 9)), 6);
        assert_eq!(numbers.of(file(20, 6)), 1 << 44 | 6);
        assert_eq!(numbers.of(file(21, 6)), 2 << 44 | 6);
    }
}

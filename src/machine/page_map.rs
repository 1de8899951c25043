//! Asks the host's kernel which pages of the guest's RAM have been touched or changed.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use super::ram::{self, Extent, PAGE, Ram};

const ENTRY: usize = size_of::<PageEntry>();

/// Reads this process's page table through `/proc`. The files are opened early, since its jail
/// cannot open them.
#[derive(Debug)]
pub struct PageMap {
    entries: File,
    clear_refs: Option<File>,
}

impl PageMap {
    pub fn open() -> io::Result<Self> {
        let clear_refs = File::options().write(true).open("/proc/self/clear_refs").ok();
        Ok(Self { entries: File::open("/proc/self/pagemap")?, clear_refs })
    }

    /// The pages `within` whose entries are `chosen`.
    pub fn find(
        &self,
        ram: &Ram,
        within: Extent,
        chosen: impl Fn(PageEntry) -> bool,
    ) -> io::Result<Vec<Extent>> {
        const STRIDE: usize = 32 << 20;

        let mut pages = Vec::new();
        let mut buffer = vec![0; STRIDE / PAGE * ENTRY];
        for start in within.clone().step_by(STRIDE) {
            let stride = start..within.end.min(start + STRIDE);
            let entries = &mut buffer[..stride.len() / PAGE * ENTRY];
            self.read(ram.host_address(stride.clone()).addr(), entries)?;
            for (page, entry) in stride.step_by(PAGE).zip(entries.as_chunks().0) {
                if chosen(PageEntry(u64::from_ne_bytes(*entry))) {
                    ram::extend(&mut pages, page..page + PAGE, 0);
                }
            }
        }
        Ok(pages)
    }

    /// Whether the kernel has `CONFIG_MEM_SOFT_DIRTY`. Without it, no page ever seems changed.
    pub fn tracks_changes(&self) -> io::Result<bool> {
        let mut entry = std::hint::black_box([0; ENTRY]);
        self.read(entry.as_ptr().addr(), &mut entry)?;
        Ok(PageEntry(u64::from_ne_bytes(entry)).has(PageEntry::SOFT_DIRTY))
    }

    /// Sets the moment from which [`PageEntry::may_have_changed`] counts.
    pub fn forget_changes(&self) -> io::Result<()> {
        const CLEAR_SOFT_DIRTY: &[u8] = b"4";
        self.clear_refs.as_ref().ok_or(io::ErrorKind::Unsupported)?.write_all(CLEAR_SOFT_DIRTY)
    }

    fn read(&self, address: usize, entries: &mut [u8]) -> io::Result<()> {
        self.entries.read_exact_at(entries, (address / PAGE * ENTRY) as u64)
    }
}

/// The flags of one page in `/proc/self/pagemap`.
#[derive(Clone, Copy, Debug)]
pub struct PageEntry(u64);

impl PageEntry {
    const SOFT_DIRTY: u64 = 1 << 55;
    const EXCLUSIVE: u64 = 1 << 56;
    const OF_FILE: u64 = 1 << 61;
    const SWAPPED: u64 = 1 << 62;
    const PRESENT: u64 = 1 << 63;

    /// It has memory or swap behind it.
    pub fn is_touched(self) -> bool {
        self.has(Self::PRESENT | Self::SWAPPED)
    }

    /// It is not, or no longer, the page of a file.
    pub fn is_anonymous(self) -> bool {
        self.has(Self::SWAPPED) || self.has(Self::PRESENT) && !self.has(Self::OF_FILE)
    }

    /// It is neither a file's page nor the shared page of zeros.
    pub fn is_written(self) -> bool {
        self.has(Self::EXCLUSIVE) && !self.has(Self::OF_FILE)
    }

    /// Linux can lose the mark when it merges a page with an equal one, or with the page of zeros.
    pub fn may_have_changed(self) -> bool {
        let is_merged = self.has(Self::PRESENT) && !self.has(Self::EXCLUSIVE | Self::OF_FILE);
        self.has(Self::SOFT_DIRTY) || is_merged
    }

    fn has(self, any: u64) -> bool {
        self.0 & any != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merged_page_counts_as_changed_and_an_unmarked_one_does_not() {
        use PageEntry as E;
        let own = E::PRESENT | E::EXCLUSIVE;
        for changed in [own | E::SOFT_DIRTY, E::SWAPPED | E::SOFT_DIRTY, E::PRESENT] {
            assert!(E(changed).may_have_changed(), "{changed:#x}");
        }
        for same in [0, own, E::SWAPPED, E::PRESENT | E::OF_FILE] {
            assert!(!E(same).may_have_changed(), "{same:#x}");
        }
    }
}

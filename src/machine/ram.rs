//! Maps the guest's RAM: one mapping of the host's, which the guest sees in up to two banks.
//!
//! The mapping has room for all that the VM may grow to. Past its present size, it is read-only, so
//! that it costs the host no commitment.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags};
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion, VolatileMemory,
    VolatileSlice,
};

use super::write_log::WriteLog;
use crate::arch::layout::{self, Bank};

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

/// A range of guest RAM, counted from the start of the mapping rather than by guest address.
pub type Extent = Range<usize>;

/// The mapping that holds a guest's RAM, with checked access by guest address.
#[derive(Debug)]
pub struct Ram {
    guest: GuestMemoryMmap,
    banks: Vec<Bank>,
    /// Where RAM begins in `mapping`.
    padding: usize,
    size: AtomicUsize,
    max_size: usize,
    small_pages_only: Once,
    /// What the devices write, and on some hosts what the guest does.
    pub(super) writes: WriteLog,
    mapping: MmapRegion,
}

impl Ram {
    /// Zeroed memory of this process alone, which costs nothing until it is touched.
    pub fn private(size: usize, max_size: usize) -> Result<Self> {
        let flags = libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_PRIVATE;
        let mapping = MmapRegion::build(None, max_size + HUGE_PAGE, libc::PROT_READ, flags);
        let mapping = mapping.context("reserve the guest's memory")?;
        // A huge page serves the guest only if both sides' addresses are aligned alike.
        let padding = mapping.as_ptr().align_offset(HUGE_PAGE);
        Self::new(mapping, padding, size, max_size)
    }

    /// Memory that another process maps too.
    pub fn shared(file: File, size: usize, max_size: usize) -> Result<Self> {
        let mapping = MmapRegion::from_file(FileOffset::new(file, 0), max_size);
        Self::new(mapping.context("map the guest's memory")?, 0, size, max_size)
    }

    fn new(mapping: MmapRegion, padding: usize, size: usize, max_size: usize) -> Result<Self> {
        let banks = layout::banks(0..max_size);
        let region = |bank: &Bank| {
            let start = mapping.as_ptr().wrapping_add(padding + bank.extent.start);
            let (len, protection, flags) = (bank.extent.len(), mapping.prot(), mapping.flags());
            // SAFETY: the bank lies inside `mapping`, which is dropped after the regions are.
            let region = unsafe { MmapRegion::build_raw(start, len, protection, flags) }?;
            GuestRegionMmap::new(region, GuestAddress(bank.address)).context("too much memory")
        };
        let guest =
            GuestMemoryMmap::from_regions(banks.iter().map(region).collect::<Result<_>>()?)?;
        let ram = Self {
            guest,
            banks,
            padding,
            size: AtomicUsize::new(0),
            max_size,
            small_pages_only: Once::new(),
            writes: WriteLog::default(),
            mapping,
        };
        ram.grow(size).map(|_| ram)
    }

    /// Grows to at least `size`, and returns what was added.
    pub fn grow(&self, size: usize) -> Result<Extent> {
        ensure!(size <= self.max_size, "the VM has no room for that much memory");
        let added = self.size()..size.max(self.size());
        let start = self.host_address(added.clone()).cast();
        // SAFETY: the range is inside our own mapping, and only gains a right.
        unsafe {
            rustix::mm::mprotect(start, added.len(), MprotectFlags::READ | MprotectFlags::WRITE)
        }
        .context("reserve the guest's memory")?;
        self.size.store(added.end, Ordering::Release);
        Ok(added)
    }

    pub fn size(&self) -> usize {
        self.size.load(Ordering::Acquire)
    }

    pub fn all(&self) -> Extent {
        0..self.size()
    }

    /// All that it may grow to.
    pub fn reserved(&self) -> Extent {
        0..self.max_size
    }

    /// RAM by guest address. Write only where [`Ram::locate`] allows.
    pub fn guest(&self) -> &GuestMemoryMmap {
        &self.guest
    }

    /// Where the guest's `len` bytes at `address` are, if all of them are RAM.
    pub fn locate(&self, address: u64, len: usize) -> Option<Extent> {
        self.banks.iter().find_map(|bank| {
            let offset = usize::try_from(address.checked_sub(bank.address)?).ok()?;
            let start = bank.extent.start.checked_add(offset)?;
            let end = start.checked_add(len)?;
            (end <= bank.extent.end.min(self.size())).then_some(start..end)
        })
    }

    /// The guest's address for the start of `extent`.
    pub fn guest_address(&self, extent: &Extent) -> Option<u64> {
        let bank = self.banks.iter().find(|bank| bank.extent.contains(&extent.start))?;
        Some(bank.address + (extent.start - bank.extent.start) as u64)
    }

    /// # Panics
    /// If the extent is not RAM. What a guest or a snapshot names is checked before it gets here.
    pub fn slice(&self, extent: Extent) -> VolatileSlice<'_> {
        assert!(extent.end <= self.max_size);
        self.mapping.get_slice(self.padding + extent.start, extent.len()).expect("inside RAM")
    }

    pub fn host_address(&self, extent: Extent) -> *mut u8 {
        self.slice(extent).ptr_guard_mut().as_ptr()
    }

    /// Notes that a device has written to `extent`, which KVM cannot see.
    pub fn note_write(&self, extent: &Extent) {
        if !extent.is_empty() {
            self.writes.note(extent.start / PAGE..extent.end.div_ceil(PAGE));
        }
    }

    /// Gives the whole pages in `extent` back to the host. Their content is then unspecified.
    pub fn discard(&self, extent: Extent) -> io::Result<()> {
        let pages = extent.start.next_multiple_of(PAGE)..extent.end / PAGE * PAGE;
        if pages.len() < HUGE_PAGE {
            // A guest that shrinks may give back such pieces, which khugepaged would fill again.
            self.small_pages_only.call_once(|| self.prefer_huge_pages(self.reserved(), false));
        }
        if pages.is_empty() { Ok(()) } else { self.advise(pages, Advice::LinuxDontNeed) }
    }

    /// Says whether the host should back `extent` with huge pages. It need not have any.
    pub fn prefer_huge_pages(&self, extent: Extent, huge: bool) {
        let advice = if huge { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        let _ = self.advise(extent, advice);
    }

    /// Gives `extent` pages of its own now. Before Linux 5.14, that is left to the first write.
    pub fn populate(&self, extent: Extent) {
        let _ = self.advise(extent, Advice::LinuxPopulateWrite);
    }

    pub fn omit_from_core_dumps(&self) -> io::Result<()> {
        self.advise(self.reserved(), Advice::LinuxDontDump)
    }

    /// Replaces `extent` with a copy-on-write mapping of `file` from `offset`.
    pub fn overlay(&self, extent: Extent, file: &File, offset: u64) -> io::Result<()> {
        let (len, start) = (extent.len(), self.host_address(extent).cast());
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the range is inside our own mapping, to which Rust holds no reference.
        unsafe { rustix::mm::mmap(start, len, protection, flags, file, offset) }?;
        Ok(())
    }

    fn advise(&self, extent: Extent, advice: Advice) -> io::Result<()> {
        let (len, start) = (extent.len(), self.host_address(extent).cast());
        // SAFETY: the range is inside our own mapping, whose content may change at any time.
        Ok(unsafe { rustix::mm::madvise(start, len, advice) }?)
    }

    /// The pages of `extent` that hold anything but zeros. Most show that in their first word.
    pub fn non_zero_pages(&self, extent: Extent) -> Vec<Extent> {
        const WORDS: usize = PAGE / size_of::<u64>();
        let mut pages = Vec::new();
        for number in extent.start / PAGE..extent.end / PAGE {
            let page = number * PAGE..(number + 1) * PAGE;
            let bytes = self.slice(page.clone());
            let words = bytes.get_array_ref::<u64>(0, WORDS).expect("a whole page");
            if (0..WORDS).any(|index| words.load(index) != 0) {
                extend(&mut pages, page, 0);
            }
        }
        pages
    }
}

/// Adds to extents that are in order, and joins it to the last if at most `gap` lies between.
pub fn extend(extents: &mut Vec<Extent>, next: Extent, gap: usize) {
    match extents.last_mut() {
        Some(last) if next.start <= last.end + gap => last.end = last.end.max(next.end),
        _ => extents.push(next),
    }
}

/// The same pages, in order and each once.
pub fn union(mut extents: Vec<Extent>) -> Vec<Extent> {
    extents.sort_by_key(|extent| extent.start);
    let mut disjoint = Vec::new();
    extents.into_iter().for_each(|extent| extend(&mut disjoint, extent, 0));
    disjoint
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::page_map::{PageEntry, PageMap};
    use vm_memory::Bytes;

    const GIB: usize = 1 << 30;

    /// The guest's address for the byte at `offset`.
    fn address(offset: usize) -> u64 {
        layout::banks(offset..offset + 1)[0].address
    }

    #[test]
    fn only_ranges_inside_one_bank_are_located() {
        let ram = Ram::private(5 * GIB, 5 * GIB).unwrap();
        for Bank { address, extent: Extent { start, end } } in layout::banks(ram.all()) {
            let after = address + (end - start) as u64;
            assert_eq!(ram.locate(address, 8), Some(start..start + 8));
            assert_eq!(ram.locate(after - 8, 8), Some(end - 8..end));
            for (address, len) in [(after - 4, 8), (after, 1), (address.wrapping_sub(1), 2)] {
                assert_eq!(ram.locate(address, len), None, "{address:#x}");
            }
        }
    }

    #[test]
    fn memory_is_located_only_once_it_has_been_added() {
        let ram = Ram::private(GIB, 5 * GIB).unwrap();
        assert_eq!(ram.locate(address(GIB), 1), None);
        assert_eq!(ram.grow(4 * GIB).unwrap(), GIB..4 * GIB);
        ram.slice(ram.locate(address(4 * GIB - 1), 1).unwrap()).copy_from(&[1_u8]);
        assert!(ram.grow(2 * GIB).unwrap().is_empty() && ram.grow(6 * GIB).is_err());
        assert_eq!((ram.size(), ram.locate(address(4 * GIB), 1)), (4 * GIB, None));
    }

    #[test]
    fn a_discard_frees_whole_pages_only() {
        let ram = Ram::private(HUGE_PAGE, HUGE_PAGE).unwrap();
        ram.prefer_huge_pages(0..HUGE_PAGE, false);
        ram.guest().write_slice(&[1; 4 * PAGE], GuestAddress(address(0))).unwrap();

        ram.discard(1..4 * PAGE - 1).unwrap();

        let touched =
            PageMap::open().unwrap().find(&ram, ram.all(), PageEntry::is_touched).unwrap();
        assert_eq!(touched, [0..PAGE, 3 * PAGE..4 * PAGE]);
    }
}

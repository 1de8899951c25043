//! Manages guest RAM under KVM: anonymous memory, with a snapshot's pages mapped privately over it.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kvm_ioctls::VmFd;
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::slots::Slots;
use crate::arch::layout;
use crate::machine::image::WorkingSet;
use crate::machine::page_map::{PageEntry, PageMap};
use crate::machine::ram::{self, Extent, PAGE, Ram};
use crate::machine::setup::RamSource;
use crate::plan::Shape;

/// A restored guest takes its next pages from beside those that it has. Within this distance of
/// them it gets small pages, so that an idle clone pays only for what it touches.
const SMALL_PAGE_MARGIN: usize = 16 << 20;

/// Tracking changes costs the guest a fault for each page that it next uses. With less than this in use,
/// those take longer than the pause that they would save.
const MIN_TRACKED_SIZE: usize = 256 << 20;

/// A guest's RAM under KVM, and which of its pages are in use or have changed.
pub struct Memory {
    pub ram: Arc<Ram>,
    /// What a snapshot backs. It counts as in use although it may not have been touched.
    restored: Vec<Extent>,
    page_map: Option<PageMap>,
    is_tracked: bool,
    slots: Slots,
}

impl Memory {
    pub fn new(shape: Shape, source: &RamSource) -> Result<Self> {
        let ram = Arc::new(Ram::private(layout::ram_size(shape), layout::max_ram_size(shape))?);
        ram.prefer_huge_pages(ram.reserved(), true);
        let mut restored = Vec::new();
        if let RamSource::Image(image) = source {
            restored = image.extents().to_vec();
            for margin in margins(&restored, ram.size()) {
                ram.prefer_huge_pages(margin, false);
            }
            image.map_over(&ram)?;
            image.working_set().written.iter().for_each(|extent| ram.populate(extent.clone()));
        }
        ram.omit_from_core_dumps()?;
        Ok(Self {
            ram,
            restored,
            page_map: open_page_map()?,
            is_tracked: false,
            slots: Slots::default(),
        })
    }

    pub fn give_to(&mut self, vm: &VmFd, extent: Extent) -> Result<()> {
        self.slots.add(vm, &self.ram, extent)
    }

    /// The guest's addresses for a snapshot's working set.
    pub fn prefault_ranges(&self, source: &RamSource) -> Vec<Range<u64>> {
        let RamSource::Image(image) = source else { return Vec::new() };
        let addresses = |extent: &Extent| {
            self.ram.guest_address(extent).map(|start| start..start + extent.len() as u64)
        };
        image.working_set().touched.iter().filter_map(addresses).collect()
    }

    /// What the guest has used since it was restored.
    pub fn working_set(&self) -> Result<WorkingSet> {
        let (touched, written) =
            (self.find(PageEntry::is_touched)?, self.find(PageEntry::is_written)?);
        Ok(WorkingSet { touched, written })
    }

    /// The extents outside which all pages `within` are zero.
    pub fn in_use(&self, within: Extent) -> Result<Vec<Extent>> {
        let Some(page_map) = &self.page_map else { return Ok(vec![within]) };
        let clip = |it: &Extent| it.start.max(within.start)..it.end.min(within.end);
        let mut extents: Vec<_> = self.restored.iter().map(clip).collect();
        extents.retain(|extent| !extent.is_empty());
        extents.extend(page_map.find(&self.ram, within, PageEntry::is_touched)?);
        Ok(extents)
    }

    pub fn check_trackable(&self) -> Result<()> {
        let in_use: usize = ram::union(self.in_use(self.ram.all())?).iter().map(Extent::len).sum();
        ensure!(in_use >= MIN_TRACKED_SIZE, "too little memory is in use");
        Ok(())
    }

    /// No vCPU may be running, or a write that is under way could go unnoticed.
    ///
    /// The host's own marks come first, since they see every write and cost the guest no huge page.
    /// Without them, as on arm64, KVM logs the guest's writes and the rings note the devices'.
    pub fn track_changes(&mut self, vm: &VmFd) -> Result<()> {
        if self.page_map()?.tracks_changes()? {
            self.page_map()?.forget_changes()?;
        } else {
            self.slots.start_logging(vm, &self.ram)?;
            self.slots.collect_log(vm, &self.ram)?;
            self.ram.writes.start();
        }
        self.is_tracked = true;
        Ok(())
    }

    /// All that can differ from a snapshot taken since the last [`Memory::track_changes`]. If there has been
    /// none, that goes for any snapshot of this memory, and for the one that it was restored from.
    pub fn changed_since_base(&self, vm: &VmFd) -> Result<Vec<Extent>> {
        if self.is_tracked { self.changed(vm) } else { self.own_pages() }
    }

    /// All that the guest, KVM or a device has written since [`Memory::track_changes`].
    pub fn changed(&self, vm: &VmFd) -> Result<Vec<Extent>> {
        if !self.ram.writes.is_started() {
            return self.find(PageEntry::may_have_changed);
        }
        self.slots.collect_log(vm, &self.ram)?;
        let mut extents = Vec::new();
        for page in self.ram.writes.pages() {
            ram::extend(&mut extents, page * PAGE..(page + 1) * PAGE, 0);
        }
        Ok(extents)
    }

    fn own_pages(&self) -> Result<Vec<Extent>> {
        self.find(PageEntry::is_anonymous)
    }

    fn find(&self, chosen: impl Fn(PageEntry) -> bool) -> Result<Vec<Extent>> {
        Ok(self.page_map()?.find(&self.ram, self.ram.all(), chosen)?)
    }

    fn page_map(&self) -> Result<&PageMap> {
        self.page_map.as_ref().context("this host has no pagemap")
    }
}

fn margins(extents: &[Extent], size: usize) -> Vec<Extent> {
    let mut margins = Vec::new();
    for extent in extents {
        ram::extend(&mut margins, extent.start..size.min(extent.end + SMALL_PAGE_MARGIN), 0);
    }
    margins
}

/// Opens our page map without the capability that would show physical addresses in it. A host may
/// not have the file, and saving then reads all of RAM.
fn open_page_map() -> Result<Option<PageMap>> {
    let full = rustix::thread::capabilities(None)?;
    let effective = full.effective - CapabilitySet::SYS_ADMIN;
    rustix::thread::set_capabilities(None, CapabilitySets { effective, ..full })?;
    let page_map = PageMap::open().ok();
    rustix::thread::set_capabilities(None, full)?;
    Ok(page_map)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::Image;

    #[test]
    fn the_changes_laid_over_the_base_give_the_memory() {
        let shape = Shape::fixed(64, 1);
        let size = layout::ram_size(shape);
        let (first, base) = (Ram::private(size, size).unwrap(), tempfile::tempfile().unwrap());
        first.slice(0..size / 2).copy_from(&vec![1_u8; size / 2]);
        Image::write(&base, &first, vec![first.all()], &()).unwrap();
        let open = |file: &std::fs::File| Image::open(file.try_clone().unwrap(), shape).unwrap();
        let memory = Memory::new(shape, &RamSource::Image(open(&base))).unwrap();
        memory.ram.slice(0..size / 2).copy_to(&mut vec![0_u8; size / 2]);
        for (at, byte) in [(0, 2_u8), (9 * PAGE, 0), (size / 2, 3), (size - PAGE, 4)] {
            memory.ram.slice(at..at + PAGE).copy_from(&[byte; PAGE]);
        }
        let changes = tempfile::tempfile().unwrap();
        Image::write_changes(&changes, &memory.ram, &memory.own_pages().unwrap(), &()).unwrap();

        let (changes, mut laid, mut expected) = (open(&changes), vec![0; size], vec![0; size]);
        open(&base).read(0, &mut laid).unwrap();
        for extent in changes.extents() {
            changes.read(extent.start, &mut laid[extent.clone()]).unwrap();
        }
        memory.ram.slice(0..size).copy_to(&mut expected);
        assert!(laid == expected);
        assert!(changes.extents().iter().map(Extent::len).sum::<usize>() < size / 8);
    }
}

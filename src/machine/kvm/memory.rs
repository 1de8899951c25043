//! Guest RAM under KVM: anonymous memory, with a snapshot's pages mapped privately over it.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::machine::Source;
use crate::machine::image::WorkingSet;
use crate::machine::ram::{self, Extent, PageEntry, Ram};
use crate::machine::x86::layout;
use crate::plan::Shape;

/// A restored guest takes its next pages from beside those that it has. Within this distance of
/// them it gets small pages, so that an idle clone pays only for what it touches.
const SMALL_PAGE_MARGIN: usize = 16 << 20;

pub struct Memory {
    pub ram: Arc<Ram>,
    /// What a snapshot backs. It counts as in use although it may not have been touched.
    restored: Vec<Extent>,
    pagemap: Option<File>,
}

impl Memory {
    pub fn new(shape: Shape, source: &Source) -> Result<Self> {
        let ram = Arc::new(Ram::private(layout::ram_size(shape))?);
        ram.prefer_huge_pages(0..ram.size(), true);
        let mut restored = Vec::new();
        if let Source::Image(image) = source {
            restored = image.extents().to_vec();
            for margin in margins(&restored, ram.size()) {
                ram.prefer_huge_pages(margin, false);
            }
            image.map_over(&ram)?;
            image.working_set().written.iter().for_each(|extent| ram.populate(extent.clone()));
        }
        ram.omit_from_core_dumps()?;
        Ok(Self { ram, restored, pagemap: open_pagemap()? })
    }

    pub fn give_to(&self, vm: &VmFd) -> Result<()> {
        let ram = &self.ram;
        for (slot, bank) in (0..).zip(ram.banks()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: bank.address,
                memory_size: bank.extent.len() as u64,
                userspace_addr: ram.host_address(bank.extent.clone()).addr() as u64,
            };
            // SAFETY: the banks do not overlap, and stay mapped for as long as a vCPU can run.
            unsafe { vm.set_user_memory_region(region) }.context("give the VM its memory")?;
        }
        Ok(())
    }

    /// The guest's addresses for a snapshot's working set.
    pub fn soon_touched(&self, source: &Source) -> Vec<Range<u64>> {
        let Source::Image(image) = source else { return Vec::new() };
        let addresses = |extent: &Extent| {
            self.ram.guest_address(extent).map(|start| start..start + extent.len() as u64)
        };
        image.working_set().touched.iter().filter_map(addresses).collect()
    }

    /// What the guest has used since it was restored.
    pub fn working_set(&self) -> Result<WorkingSet> {
        let pagemap = self.pagemap.as_ref().context("this host has no pagemap")?;
        Ok(WorkingSet {
            touched: self.ram.pages(pagemap, PageEntry::is_touched)?,
            written: self.ram.pages(pagemap, PageEntry::is_written)?,
        })
    }

    /// The extents outside which all pages are zero.
    pub fn in_use(&self) -> Result<Vec<Extent>> {
        let mut extents = self.restored.clone();
        match &self.pagemap {
            Some(pagemap) => extents.extend(self.ram.pages(pagemap, PageEntry::is_touched)?),
            None => extents.push(0..self.ram.size()),
        }
        Ok(extents)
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
fn open_pagemap() -> Result<Option<File>> {
    let full = rustix::thread::capabilities(None)?;
    let effective = full.effective - CapabilitySet::SYS_ADMIN;
    rustix::thread::set_capabilities(None, CapabilitySets { effective, ..full })?;
    let pagemap = File::open("/proc/self/pagemap").ok();
    rustix::thread::set_capabilities(None, full)?;
    Ok(pagemap)
}

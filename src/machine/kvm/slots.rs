//! Gives a VM its memory in slots, and asks KVM which of their pages the guest has written.

use anyhow::{Context, Result};
use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;

use crate::arch::layout::{self, Bank};
use crate::machine::ram::{Extent, PAGE, Ram};

/// The parts of RAM that KVM knows, each by its place in the list.
#[derive(Default)]
pub struct Slots {
    banks: Vec<Bank>,
    is_logging: bool,
}

impl Slots {
    /// The guest can reach only what it has been given, and each part only once.
    pub fn add(&mut self, vm: &VmFd, ram: &Ram, extent: Extent) -> Result<()> {
        for bank in layout::banks(extent) {
            self.register(vm, ram, self.banks.len().try_into()?, &bank)?;
            self.banks.push(bank);
        }
        Ok(())
    }

    /// From now on, KVM maps the guest's RAM in small pages.
    pub fn start_logging(&mut self, vm: &VmFd, ram: &Ram) -> Result<()> {
        self.is_logging = true;
        (0..).zip(&self.banks).try_for_each(|(slot, bank)| self.register(vm, ram, slot, bank))
    }

    /// Adds what the guest has written since the last call to the writes that `ram` has noted.
    pub fn collect_log(&self, vm: &VmFd, ram: &Ram) -> Result<()> {
        for (slot, Bank { extent, .. }) in (0..).zip(&self.banks) {
            let words = vm.get_dirty_log(slot, extent.len()).context("read KVM's dirty log")?;
            ram.writes.note_bitmap(extent.start / PAGE, &words);
        }
        Ok(())
    }

    fn register(&self, vm: &VmFd, ram: &Ram, slot: u32, bank: &Bank) -> Result<()> {
        let region = kvm_userspace_memory_region {
            slot,
            flags: if self.is_logging { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
            guest_phys_addr: bank.address,
            memory_size: bank.extent.len() as u64,
            userspace_addr: ram.host_address(bank.extent.clone()).addr() as u64,
        };
        // SAFETY: the banks do not overlap, and stay mapped for as long as a vCPU can run.
        unsafe { vm.set_user_memory_region(region) }.context("give the VM its memory")
    }
}

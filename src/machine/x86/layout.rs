//! Defines the guest's physical addresses and interrupts. They are QEMU microvm's, on both
//! backends.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::plan::Shape;

/// The kernel's `CONFIG_NR_CPUS`.
const MAX_VCPUS: u8 = 64;
/// The kernel is linked at 16 MiB, and needs room to boot.
const MIN_MEMORY_MIB: u32 = 64;

// What the kernel finds at boot, in the first MiB.
pub const TRAMPOLINE: u16 = 0x1000;
pub const START_INFO: u32 = 0x2000;
pub const MODULE_LIST: u64 = 0x2100;
pub const MEMORY_MAP: u64 = 0x2200;
pub const COMMAND_LINE: u64 = 0x3000;
pub const MP_TABLE: u32 = 0x9_f000;
/// One of the places that the kernel searches: the last KiB of base memory.
pub const MP_POINTER: u64 = 0x9_fc00;
/// From the MP table to the end of the PC's ROMs.
pub const RESERVED: Range<u64> = MP_TABLE as u64..0x10_0000;
/// Between that and the kernel.
pub const INITRAMFS: Range<u64> = RESERVED.end..0x100_0000;

/// The addresses that devices take. RAM goes on above them.
const HOLE: Range<usize> = 3 << 30..4 << 30;
const VIRTIO_BASE: u64 = 0xfeb0_0000;
pub const VIRTIO_STRIDE: u64 = 0x200;
const VIRTIO_FIRST_IRQ: u8 = 5;
/// On `kvm`, a write to this I/O port notifies the virtio-fs device.
pub const FILES_PORT: u16 = 0x700;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel, just above the one it takes by default.
pub const KVM_TSS: usize = 0xfffb_d000;

/// One of the four virtio devices, which fixes its address and interrupt. The set cannot change,
/// since a snapshot depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Console,
    Files,
    Network,
    Balloon,
}

impl Slot {
    pub const ALL: [Self; 4] = [Self::Console, Self::Files, Self::Network, Self::Balloon];

    pub fn address(self) -> u64 {
        VIRTIO_BASE + VIRTIO_STRIDE * self as u64
    }

    pub fn irq(self) -> u8 {
        VIRTIO_FIRST_IRQ + self as u8
    }

    /// The device at `address`, and the offset in its registers.
    pub fn at(address: u64) -> Option<(Self, u64)> {
        let offset = address.checked_sub(VIRTIO_BASE)?;
        let slot = Self::ALL.get(usize::try_from(offset / VIRTIO_STRIDE).ok()?)?;
        Some((*slot, offset % VIRTIO_STRIDE))
    }
}

/// A part of RAM, and the guest's address for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bank {
    pub address: u64,
    pub extent: Range<usize>,
}

/// The parts of `extent` below and above the devices.
pub fn banks(Range { start, end }: Range<usize>) -> Vec<Bank> {
    let low = Bank { address: start as u64, extent: start..end.min(HOLE.start) };
    let above = start.max(HOLE.start);
    let high = Bank { address: (above + HOLE.len()) as u64, extent: above..end };
    [low, high].into_iter().filter(|bank| !bank.extent.is_empty()).collect()
}

pub fn ram_size(shape: Shape) -> usize {
    (shape.memory_mib as usize) << 20
}

pub fn max_ram_size(shape: Shape) -> usize {
    (shape.max_memory_mib() as usize) << 20
}

pub fn check(shape: Shape) -> Result<()> {
    let Shape { memory_mib, vcpus, .. } = shape;
    ensure!(memory_mib <= shape.max_memory_mib(), "the VM has more RAM than it has room for");
    ensure!((1..=MAX_VCPUS).contains(&vcpus), "a VM has 1 to {MAX_VCPUS} vCPUs, not {vcpus}");
    ensure!(memory_mib >= MIN_MEMORY_MIB, "a VM needs {MIN_MEMORY_MIB} MiB, not {memory_mib}");
    Ok(())
}

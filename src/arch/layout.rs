//! Places the guest's RAM and devices among its physical addresses, alike on both backends.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::native::map::{RAM_WINDOWS, VIRTIO_BASE, VIRTIO_FIRST_IRQ};
use crate::plan::Shape;

/// The kernel's `CONFIG_NR_CPUS`.
const MAX_VCPUS: u8 = 64;
/// The kernel is loaded 16 MiB in, and needs room to boot.
const MIN_MEMORY_MIB: u32 = 64;

pub const VIRTIO_STRIDE: u64 = 0x200;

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

/// The parts of `extent` that lie in each of the windows which the devices leave for RAM.
pub fn banks(extent: Range<usize>) -> Vec<Bank> {
    let (mut banks, mut start) = (Vec::new(), 0_usize);
    for window in RAM_WINDOWS {
        let end = start.saturating_add(window.len());
        let part = extent.start.max(start)..extent.end.min(end);
        if !part.is_empty() {
            banks
                .push(Bank { address: (window.start + (part.start - start)) as u64, extent: part });
        }
        start = end;
    }
    banks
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

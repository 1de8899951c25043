//! Defines the guest's physical addresses and interrupts. They are those of QEMU's `virt` machine.

use std::ops::Range;

pub const GIC_DISTRIBUTOR: Range<u64> = 0x0800_0000..0x0801_0000;
pub const GIC_REDISTRIBUTORS: u64 = 0x080a_0000;
/// Each vCPU has one of this size.
pub const GIC_REDISTRIBUTOR_LEN: u64 = 0x2_0000;
pub const UART: u64 = 0x0900_0000;
pub const VIRTIO_BASE: u64 = 0x0a00_0000;

/// The GIC's numbers below this belong to each CPU, and those from here on to devices.
pub const FIRST_SHARED_IRQ: u8 = 32;
pub const VIRTIO_FIRST_IRQ: u8 = FIRST_SHARED_IRQ + 16;

pub const RAM: u64 = 1 << 30;
pub const RAM_WINDOWS: [Range<usize>; 1] = [Range { start: 1 << 30, end: usize::MAX }];

// What the kernel finds at boot. QEMU writes a device tree of its own to the first 2 MiB.
pub const DEVICE_TREE: u64 = RAM + (2 << 20);
pub const INITRAMFS: Range<u64> = RAM + (4 << 20)..KERNEL;
pub const KERNEL: u64 = RAM + (16 << 20);

/// The affinity in a vCPU's `MPIDR_EL1`. Both backends put 16 in a cluster.
pub fn affinity(vcpu: u8) -> u32 {
    u32::from(vcpu / 16) << 8 | u32::from(vcpu % 16)
}

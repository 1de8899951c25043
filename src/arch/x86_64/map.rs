//! Defines the guest's physical addresses and interrupts. They are those of QEMU's `microvm`.

use std::ops::Range;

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

/// Devices take the addresses in between.
pub const RAM_WINDOWS: [Range<usize>; 2] = [0..3 << 30, 4 << 30..usize::MAX];
pub const VIRTIO_BASE: u64 = 0xfeb0_0000;
pub const VIRTIO_FIRST_IRQ: u8 = 5;
/// On `kvm`, a write to this I/O port notifies the virtio-fs device.
pub const FILES_PORT: u16 = 0x700;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel, just above the one it takes by default.
pub const KVM_TSS: usize = 0xfffb_d000;
/// Where the I/O ports appear on our bus, which is far above any memory.
pub const PORTS: u64 = 1 << 63;

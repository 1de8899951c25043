//! Lays out a kernel in RAM for the PVH boot protocol. Both backends boot what this leaves there.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};
use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{ByteValued, GuestAddress};

use super::{map, mptable};
use crate::arch::layout::{Slot, VIRTIO_STRIDE};
use crate::arch::linux::{BOOT_RAM, BootInputs};

/// What [`is_kernel`] looks for.
pub const KERNEL_FORMAT: &str = "vmlinux";

const COMMAND_LINE: &[&str] = &[
    // After a panic, a triple fault ends the machine.
    "earlyprintk=ttyS0,keep reboot=t",
    // The timers need no watching, no CPU needs time to come up, and the host sets the time.
    "tsc=reliable no_timer_check cpu_init_udelay=0 no_rtc",
];

pub fn is_kernel(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && &magic == b"\x7fELF"
}

/// Fills RAM for a boot. `parameters` gives the backend's own part of the command line.
pub fn load(inputs: BootInputs<'_>, parameters: impl FnOnce() -> String) -> Result<()> {
    let BootInputs { ram, mut kernel, shape, .. } = inputs;
    let loaded = Elf::load(ram, None, &mut kernel, Some(GuestAddress(map::INITRAMFS.end)))
        .context("cannot load the guest kernel; run `agentvm setup`")?;
    let PvhBootCapability::PvhEntryPresent(GuestAddress(entry)) = loaded.pvh_boot_cap else {
        bail!("the guest kernel was built without CONFIG_PVH; run `agentvm setup`");
    };

    let Range { start: paddr, end } = inputs.put_initramfs(map::INITRAMFS)?;
    let initramfs = hvm_modlist_entry { paddr, size: end - paddr, ..Default::default() };
    inputs.put(map::MODULE_LIST, initramfs.as_slice())?;

    let entries = memory_map();
    let bytes: Vec<_> = entries.iter().flat_map(ByteValued::as_slice).copied().collect();
    inputs.put(map::MEMORY_MAP, &bytes)?;
    let line = inputs.command_line(&[&COMMAND_LINE.join(" "), &devices(), &parameters()]);
    inputs.put(map::COMMAND_LINE, (line + "\0").as_bytes())?;
    let start_info = hvm_start_info {
        magic: 0x336e_c578,
        version: 1,
        nr_modules: 1,
        modlist_paddr: map::MODULE_LIST,
        cmdline_paddr: map::COMMAND_LINE,
        memmap_paddr: map::MEMORY_MAP,
        memmap_entries: entries.len().try_into()?,
        ..Default::default()
    };
    inputs.put(map::START_INFO.into(), start_info.as_slice())?;

    inputs.put(map::MP_POINTER, &mptable::pointer())?;
    inputs.put(map::MP_TABLE.into(), &mptable::table(shape.vcpus))?;
    inputs.put(map::TRAMPOLINE.into(), &trampoline(entry.try_into()?))
}

fn devices() -> String {
    let device = |slot: Slot| {
        format!("virtio_mmio.device={VIRTIO_STRIDE}@{:#x}:{}", slot.address(), slot.irq())
    };
    Slot::ALL.map(device).join(" ")
}

fn memory_map() -> [hvm_memmap_table_entry; 3] {
    const USABLE: u32 = 1;
    const RESERVED: u32 = 2;
    let entry = |addr, end: u64, type_| hvm_memmap_table_entry {
        addr,
        size: end - addr,
        type_,
        reserved: 0,
    };
    let (start, end) = (map::RESERVED.start, map::RESERVED.end);
    [entry(0, start, USABLE), entry(start, end, RESERVED), entry(end, BOOT_RAM as u64, USABLE)]
}

/// Code that takes a CPU from real mode to the kernel's entry: flat 32-bit segments, no paging.
fn trampoline(entry: u32) -> Vec<u8> {
    const PROTECTED: u16 = map::TRAMPOLINE + 0x20;
    const GDT: u16 = map::TRAMPOLINE + 0x40;
    let real_mode = [
        &[0x0f, 0x01, 0x16][..], // lgdt [GDT]
        &GDT.to_le_bytes(),
        &[0x66, 0xb8, 0x11, 0, 0, 0], // mov eax, PE | ET
        &[0x0f, 0x22, 0xc0],          // mov cr0, eax
        &[0xea],                      // jmp 0x08:PROTECTED
        &PROTECTED.to_le_bytes(),
        &[0x08, 0],
    ];
    let protected_mode = [
        &[0xb8, 0x10, 0, 0, 0][..],            // mov eax, 0x10
        &[0x8e, 0xd8, 0x8e, 0xc0, 0x8e, 0xd0], // mov ds, eax; mov es, eax; mov ss, eax
        &[0xbb],                               // mov ebx, START_INFO
        &map::START_INFO.to_le_bytes(),
        &[0xb8], // mov eax, entry
        &entry.to_le_bytes(),
        &[0xff, 0xe0], // jmp eax
    ];
    // The first descriptor is never used, so it holds the table's own limit and address.
    let gdt = [u64::from(GDT) << 16 | 23, 0x00cf_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

    let mut code = real_mode.concat();
    code.resize((PROTECTED - map::TRAMPOLINE).into(), 0);
    code.extend(protected_mode.concat());
    code.resize((GDT - map::TRAMPOLINE).into(), 0);
    code.extend(gdt.map(u64::to_le_bytes).as_flattened());
    code
}

/// A ROM for a machine that insists on one. Its reset vector jumps to the trampoline.
pub fn firmware() -> Vec<u8> {
    let [low, high] = map::TRAMPOLINE.to_le_bytes();
    let mut rom = vec![0; 0x1_0000];
    rom[0xfff0..][..5].copy_from_slice(&[0xea, low, high, 0, 0]);
    rom
}

#[cfg(test)]
mod tests {
    use crate::arch::linux::elastic_banks;
    use crate::plan::Shape;

    #[test]
    fn the_elastic_banks_go_around_the_devices() {
        assert_eq!(elastic_banks(Shape::smallest(1, 3072)), "128,3072");
        assert_eq!(elastic_banks(Shape::smallest(1, 4096)), "128,3072,4096,5120");
    }
}

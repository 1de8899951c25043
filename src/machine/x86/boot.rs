//! Lays out a kernel in RAM for the PVH boot protocol. Both backends boot what this leaves there.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::layout::{self, Slot};
use super::mptable;
use crate::machine::Ram;
use crate::machine::initramfs::Initramfs;
use crate::plan::Shape;

const BOOT_RAM: usize = (Shape::BOOT_MIB as usize) << 20;

/// Nothing here may differ between containers, since a template has already booted with it.
const COMMAND_LINE: &[&str] = &[
    // A panic shows on the serial port, and then ends the machine by a triple fault.
    "loglevel=3 earlyprintk=ttyS0,keep panic=-1 reboot=t",
    // Neither the TSC nor the interrupts need watching, and no CPU needs time to come up.
    "tsc=reliable no_timer_check noirqdebug cpu_init_udelay=0",
    // The host sets the time, and devices can reach all of RAM without bounce buffers.
    "no_rtc swiotlb=noforce",
    // Mounts, cgroups and links wait for RCU, and an ordinary grace period is several ticks.
    "rcupdate.rcu_expedited=1",
    // Each entry in a table sized for RAM would cost a clone a page of its own.
    "dhash_entries=32768 ihash_entries=8192 mhash_entries=512 mphash_entries=512",
    "thash_entries=8192 uhash_entries=256 nf_conntrack.hashsize=32768",
];

pub fn check_kernel(kernel: &File) -> Result<()> {
    let mut magic = [0; 4];
    let is_elf = kernel.read_exact_at(&mut magic, 0).is_ok() && &magic == b"\x7fELF";
    ensure!(is_elf, "the file is not an uncompressed vmlinux");
    Ok(())
}

/// Fills RAM for a boot. `parameters` gives the backend's own part of the command line.
pub fn load(
    ram: &Ram,
    mut kernel: &File,
    shape: Shape,
    parameters: impl FnOnce() -> String,
) -> Result<()> {
    let lowest = Some(GuestAddress(layout::INITRAMFS.end));
    let loaded = Elf::load(ram.guest(), None, &mut kernel, lowest)
        .context("cannot load the guest kernel; run `agentvm setup`")?;
    let PvhBootCapability::PvhEntryPresent(GuestAddress(entry)) = loaded.pvh_boot_cap else {
        bail!("the guest kernel was built without CONFIG_PVH; run `agentvm setup`");
    };
    let put = |address: u64, bytes: &[u8]| ram.guest().write_slice(bytes, GuestAddress(address));

    let mut end = layout::INITRAMFS.start;
    for piece in Initramfs::new().pieces() {
        ensure!(end + piece.len() as u64 <= layout::INITRAMFS.end, "guest-init is too large");
        put(end, piece)?;
        end += piece.len() as u64;
    }
    let paddr = layout::INITRAMFS.start;
    let initramfs = hvm_modlist_entry { paddr, size: end - paddr, ..Default::default() };
    put(layout::MODULE_LIST, initramfs.as_slice())?;

    let map = memory_map();
    put(
        layout::MEMORY_MAP,
        &map.iter().flat_map(ByteValued::as_slice).copied().collect::<Vec<_>>(),
    )?;
    put(layout::COMMAND_LINE, command_line(shape, &parameters()).as_bytes())?;
    let start_info = hvm_start_info {
        magic: 0x336e_c578,
        version: 1,
        nr_modules: 1,
        modlist_paddr: layout::MODULE_LIST,
        cmdline_paddr: layout::COMMAND_LINE,
        memmap_paddr: layout::MEMORY_MAP,
        memmap_entries: map.len().try_into()?,
        ..Default::default()
    };
    put(layout::START_INFO.into(), start_info.as_slice())?;

    put(layout::MP_POINTER, &mptable::pointer())?;
    put(layout::MP_TABLE.into(), &mptable::table(shape.vcpus))?;
    Ok(put(layout::TRAMPOLINE.into(), &trampoline(entry.try_into()?))?)
}

fn command_line(shape: Shape, parameters: &str) -> String {
    let devices = Slot::ALL.map(|slot| {
        format!("virtio_mmio.device={}@{:#x}:{}", layout::VIRTIO_STRIDE, slot.address(), slot.irq())
    });
    let (common, banks) = (COMMAND_LINE.join(" "), elastic_banks(shape));
    format!("{common} elastic.banks={banks} {} {parameters}\0", devices.join(" "))
}

/// The RAM that the kernel is to set up only when it needs it, as starts and ends in MiB.
fn elastic_banks(shape: Shape) -> String {
    let banks = layout::banks(BOOT_RAM..layout::max_ram_size(shape));
    let bounds = banks.iter().flat_map(|it| [it.address, it.address + it.extent.len() as u64]);
    bounds.map(|address| (address >> 20).to_string()).collect::<Vec<_>>().join(",")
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
    let (start, end) = (layout::RESERVED.start, layout::RESERVED.end);
    [entry(0, start, USABLE), entry(start, end, RESERVED), entry(end, BOOT_RAM as u64, USABLE)]
}

/// Code that takes a CPU from real mode to the kernel's entry: flat 32-bit segments, no paging.
fn trampoline(entry: u32) -> Vec<u8> {
    const PROTECTED: u16 = layout::TRAMPOLINE + 0x20;
    const GDT: u16 = layout::TRAMPOLINE + 0x40;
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
        &layout::START_INFO.to_le_bytes(),
        &[0xb8], // mov eax, entry
        &entry.to_le_bytes(),
        &[0xff, 0xe0], // jmp eax
    ];
    // The first descriptor is never used, so it holds the table's own limit and address.
    let gdt = [u64::from(GDT) << 16 | 23, 0x00cf_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

    let mut code = real_mode.concat();
    code.resize((PROTECTED - layout::TRAMPOLINE).into(), 0);
    code.extend(protected_mode.concat());
    code.resize((GDT - layout::TRAMPOLINE).into(), 0);
    code.extend(gdt.map(u64::to_le_bytes).as_flattened());
    code
}

/// A ROM for a machine that insists on one. Its reset vector jumps to the trampoline.
pub fn firmware() -> Vec<u8> {
    let [low, high] = layout::TRAMPOLINE.to_le_bytes();
    let mut rom = vec![0; 0x1_0000];
    rom[0xfff0..][..5].copy_from_slice(&[0xea, low, high, 0, 0]);
    rom
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_elastic_banks_go_around_the_devices() {
        assert_eq!(elastic_banks(Shape::smallest(1, 3072)), "128,3072");
        assert_eq!(elastic_banks(Shape::smallest(1, 4096)), "128,3072,4096,5120");
    }

    #[test]
    fn a_file_that_is_no_kernel_is_refused() {
        let ram = Ram::private(64 << 20, 64 << 20).unwrap();
        let program = File::open("/proc/self/exe").unwrap();
        let error = load(&ram, &program, Shape::smallest(1, 0), String::new).unwrap_err();
        assert!(error.to_string().contains("agentvm setup"), "{error}");
        assert!(check_kernel(&tempfile::tempfile().unwrap()).is_err());
    }
}

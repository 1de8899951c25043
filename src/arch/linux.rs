//! What the guest's kernel is given at boot on any architecture.

use std::fs::File;
use std::ops::Range;

use anyhow::{Result, ensure};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout;
use crate::plan::Shape;

pub const BOOT_RAM: usize = (Shape::BOOT_MIB as usize) << 20;

/// Nothing here may differ between containers, since a template has already booted with it.
const COMMAND_LINE: &[&str] = &[
    // A panic shows on the serial port, and then ends the machine. No interrupt needs watching.
    "loglevel=3 panic=-1 noirqdebug",
    // Devices can reach all of RAM without bounce buffers.
    "swiotlb=noforce",
    // Built-in drivers make no link or disk until they are asked to.
    "fb_tunnels=none dummy.numdummies=0 ifb.numifbs=0 zram.num_devices=0",
    // The host seeds the kernel's generator, so a boot need not measure the CPU's jitter.
    "initcall_blacklist=jent_mod_init",
    // Mounts, cgroups and links wait for RCU, and an ordinary grace period is several ticks.
    "rcupdate.rcu_expedited=1",
    // Each entry in a table sized for RAM would cost a clone a page of its own.
    "dhash_entries=32768 ihash_entries=8192 mhash_entries=512 mphash_entries=512",
    "thash_entries=8192 uhash_entries=256 nf_conntrack.hashsize=32768",
];

/// The kernel and its first files, and the RAM that they are to be laid out in.
#[derive(Clone, Copy)]
pub struct BootInputs<'a> {
    pub ram: &'a GuestMemoryMmap,
    pub kernel: &'a File,
    /// The archive, in pieces.
    pub initramfs: &'a [&'a [u8]],
    pub shape: Shape,
}

impl BootInputs<'_> {
    pub(super) fn put(&self, address: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.ram.write_slice(bytes, GuestAddress(address))?)
    }

    /// Returns the part of `room` that it takes.
    pub(super) fn put_initramfs(&self, room: Range<u64>) -> Result<Range<u64>> {
        let mut end = room.start;
        for piece in self.initramfs {
            ensure!(end + piece.len() as u64 <= room.end, "guest-init is too large");
            self.put(end, piece)?;
            end += piece.len() as u64;
        }
        Ok(room.start..end)
    }

    /// With the `parameters` of the architecture and the backend.
    pub(super) fn command_line(&self, parameters: &[&str]) -> String {
        let (common, banks) = (COMMAND_LINE.join(" "), elastic_banks(self.shape));
        format!("{common} elastic.banks={banks} {}", parameters.join(" "))
    }
}

/// The RAM that the kernel is to set up only when it needs it, as starts and ends in MiB.
pub(super) fn elastic_banks(shape: Shape) -> String {
    let banks = layout::banks(BOOT_RAM..layout::max_ram_size(shape));
    let bounds = banks.iter().flat_map(|it| [it.address, it.address + it.extent.len() as u64]);
    bounds.map(|address| (address >> 20).to_string()).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::boot;

    #[test]
    fn a_file_that_is_no_kernel_is_refused() {
        let start = GuestAddress(layout::banks(0..BOOT_RAM)[0].address);
        let ram = &GuestMemoryMmap::from_ranges(&[(start, BOOT_RAM)]).unwrap();
        let kernel = &File::open("/proc/self/exe").unwrap();
        let inputs = BootInputs { ram, kernel, initramfs: &[], shape: Shape::smallest(1, 0) };
        let error = boot::load(inputs, String::new).unwrap_err();
        assert!(error.to_string().contains("agentvm setup"), "{error}");
        assert!(!boot::is_kernel(&tempfile::tempfile().unwrap()));
    }
}

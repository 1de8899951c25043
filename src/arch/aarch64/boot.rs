//! Lays out a kernel in RAM for arm64's boot protocol. Both backends boot what this leaves there.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use linux_loader::loader::{KernelLoader, PE};
use vm_memory::GuestAddress;

use super::{device_tree, map};
use crate::arch::linux::BootInputs;

/// What [`is_kernel`] looks for.
pub const KERNEL_FORMAT: &str = "arm64 Image";

const COMMAND_LINE: &[&str] = &[
    // The guest is one trust domain, and this architecture cannot be built without them.
    "mitigations=off",
    // The counter runs on while the guest is paused, and nothing can tell the guest so.
    "rcupdate.rcu_cpu_stall_suppress=1",
];

pub fn is_kernel(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 56).is_ok() && &magic == b"ARM\x64"
}

/// An image states only its size in memory, of which a small part is not in the file.
fn is_cut_off(kernel: &File) -> std::io::Result<bool> {
    let mut size = [0; 8];
    kernel.read_exact_at(&mut size, 16)?;
    Ok(kernel.metadata()?.len() < u64::from_le_bytes(size) / 4 * 3)
}

/// Fills RAM for a boot. `parameters` gives the backend's own part of the command line.
///
/// No cache needs cleaning for a CPU that starts with its own off: KVM does that for each page
/// when the guest first uses it.
pub fn load(inputs: BootInputs<'_>, parameters: impl FnOnce() -> String) -> Result<()> {
    let BootInputs { ram, mut kernel, shape, .. } = inputs;
    let loaded = PE::load(ram, Some(GuestAddress(map::KERNEL)), &mut kernel, None)
        .context("cannot load the guest kernel; run `agentvm setup`")?;
    ensure!(
        !is_cut_off(kernel)?,
        "cannot load the guest kernel, since its file is cut off; run `agentvm setup`"
    );
    ensure!(
        loaded.kernel_load.0 == map::KERNEL,
        "the guest kernel is too old; run `agentvm setup`"
    );
    let initramfs = inputs.put_initramfs(map::INITRAMFS)?;
    let console = format!("earlycon=pl011,mmio32,{:#x} keep_bootcon", map::UART);
    let line = inputs.command_line(&[&console, &COMMAND_LINE.join(" "), &parameters()]);
    // Many of these CPUs have no generator of their own.
    let mut seed = [0; 32];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
    inputs.put(map::DEVICE_TREE, &device_tree::build(shape.vcpus, &line, initramfs, &seed)?)
}

/// A ROM for a machine that insists on one. It enters the kernel.
pub fn firmware() -> Vec<u8> {
    // ldr x0, the device tree; ldr x4, the kernel; br x4; nop
    let code = [0x5800_0080_u32, 0x5800_00a4, 0xd61f_0080, 0xd503_201f].map(u32::to_le_bytes);
    [code.as_flattened(), [map::DEVICE_TREE, map::KERNEL].map(u64::to_le_bytes).as_flattened()]
        .concat()
}

#[cfg(test)]
mod tests {
    use crate::arch::linux::elastic_banks;
    use crate::plan::Shape;

    #[test]
    fn the_elastic_bank_follows_the_ram_to_boot_in() {
        assert_eq!(elastic_banks(Shape::smallest(1, 4096)), "1152,5120");
    }
}

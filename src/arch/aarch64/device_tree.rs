//! Describes the machine to the guest's kernel.

use std::ops::Range;

use vm_fdt::{FdtWriter, FdtWriterResult as Result};

use super::map;
use crate::arch::layout::{Slot, VIRTIO_STRIDE};
use crate::arch::linux::BOOT_RAM;

const GIC_PHANDLE: u32 = 1;
// An interrupt is its kind, its number among that kind, and its trigger.
const SHARED: u32 = 0;
const PRIVATE: u32 = 1;
const RISING_EDGE: u32 = 1;
const HIGH_LEVEL: u32 = 4;
/// The secure, physical, virtual and hypervisor's timers.
const TIMER_IRQS: [u32; 4] = [13, 14, 11, 10];

pub fn build(vcpus: u8, command_line: &str, initramfs: Range<u64>, seed: &[u8]) -> Result<Vec<u8>> {
    let mut tree = FdtWriter::new()?;
    node(&mut tree, "", |root| {
        root.property_string("compatible", "linux,dummy-virt")?;
        root.property_u32("#address-cells", 2)?;
        root.property_u32("#size-cells", 2)?;
        root.property_u32("interrupt-parent", GIC_PHANDLE)?;
        node(root, "chosen", |chosen| {
            chosen.property_string("bootargs", command_line)?;
            chosen.property_u64("linux,initrd-start", initramfs.start)?;
            chosen.property_u64("linux,initrd-end", initramfs.end)?;
            chosen.property("rng-seed", seed)
        })?;
        node(root, &format!("memory@{:x}", map::RAM), |memory| {
            memory.property_string("device_type", "memory")?;
            memory.property_array_u64("reg", &[map::RAM, BOOT_RAM as u64])
        })?;
        add_cpus(root, vcpus)?;
        add_interrupts(root, vcpus)?;
        Slot::ALL.into_iter().try_for_each(|slot| add_device(root, slot))
    })?;
    tree.finish()
}

fn node(
    tree: &mut FdtWriter,
    name: &str,
    fill: impl FnOnce(&mut FdtWriter) -> Result<()>,
) -> Result<()> {
    let node = tree.begin_node(name)?;
    fill(tree)?;
    tree.end_node(node)
}

/// The guest starts its other CPUs, and ends the machine, with PSCI calls.
fn add_cpus(root: &mut FdtWriter, count: u8) -> Result<()> {
    node(root, "psci", |psci| {
        psci.property_string("compatible", "arm,psci-0.2")?;
        psci.property_string("method", "hvc")
    })?;
    node(root, "cpus", |cpus| {
        cpus.property_u32("#address-cells", 1)?;
        cpus.property_u32("#size-cells", 0)?;
        (0..count).map(map::affinity).try_for_each(|affinity| {
            node(cpus, &format!("cpu@{affinity:x}"), |cpu| {
                cpu.property_string("device_type", "cpu")?;
                cpu.property_string("compatible", "arm,armv8")?;
                cpu.property_string("enable-method", "psci")?;
                cpu.property_u32("reg", affinity)
            })
        })
    })
}

fn add_interrupts(root: &mut FdtWriter, vcpus: u8) -> Result<()> {
    let Range { start, end } = map::GIC_DISTRIBUTOR;
    node(root, &format!("interrupt-controller@{start:x}"), |gic| {
        let redistributors_len = map::GIC_REDISTRIBUTOR_LEN * u64::from(vcpus);
        gic.property_string("compatible", "arm,gic-v3")?;
        gic.property_null("interrupt-controller")?;
        gic.property_u32("#interrupt-cells", 3)?;
        let regions = [start, end - start, map::GIC_REDISTRIBUTORS, redistributors_len];
        gic.property_array_u64("reg", &regions)?;
        gic.property_phandle(GIC_PHANDLE)
    })?;
    node(root, "timer", |timer| {
        let interrupts = TIMER_IRQS.map(|irq| [PRIVATE, irq, HIGH_LEVEL]);
        timer.property_string("compatible", "arm,armv8-timer")?;
        timer.property_null("always-on")?;
        timer.property_array_u32("interrupts", interrupts.as_flattened())
    })
}

fn add_device(root: &mut FdtWriter, slot: Slot) -> Result<()> {
    node(root, &format!("virtio@{:x}", slot.address()), |device| {
        let irq = slot.irq() - map::FIRST_SHARED_IRQ;
        device.property_string("compatible", "virtio,mmio")?;
        device.property_array_u64("reg", &[slot.address(), VIRTIO_STRIDE])?;
        device.property_array_u32("interrupts", &[SHARED, irq.into(), RISING_EDGE])?;
        // The devices are code on the host's CPUs, and see the same caches.
        device.property_null("dma-coherent")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seventeenth_cpu_begins_a_second_cluster() {
        let tree = build(17, "", 0..0, &[]).unwrap();
        let has = |name: &str| memchr::memmem::find(&tree, name.as_bytes()).is_some();
        assert!(has("cpu@f\0") && has("cpu@100\0") && !has("cpu@10\0") && !has("cpu@101\0"));
    }
}

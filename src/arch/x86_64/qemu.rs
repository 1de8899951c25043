//! Says which of QEMU's programs, machines and CPUs runs the guest.

use super::host::CounterMeter;

pub const PROGRAM: &str = "qemu-system-x86_64";
pub const DEBIAN_PACKAGE: &str = "qemu-system-x86";

pub const ARGUMENTS: &[&str] = &[
    "-machine microvm,acpi=off,pic=off,pit=off,rtc=off,ioapic2=off,x-option-roms=off",
    "-machine auto-kernel-cmdline=off",
    // Told of fast string instructions, the guest would copy and clear a byte at a time.
    "-cpu max,erms=off,fsrm=off,la57=off,svm=off",
];

/// The kernel's `CONFIG_HZ`.
const HZ: u64 = 100;

/// Each rate that the kernel would otherwise have to calibrate. TCG passes the host's TSC through.
pub fn kernel_parameters(meter: &CounterMeter) -> String {
    let khz = meter.khz(200_000);
    let loops_per_jiffy = u64::from(khz) * 1000 / HZ;
    format!("tsc_early_khz={khz} lpj={loops_per_jiffy} lapic_timer_khz=1000000")
}

//! Says which of QEMU's programs, machines and CPUs runs the guest.

use super::host::CounterMeter;

pub const PROGRAM: &str = "qemu-system-aarch64";
pub const DEBIAN_PACKAGE: &str = "qemu-system-arm";

pub const ARGUMENTS: &[&str] = &[
    "-machine virt,gic-version=3,acpi=off",
    // It runs 32-bit programs too, and has no SVE or pointer authentication, which are slow to emulate.
    "-cpu neoverse-n1",
];

/// The emulated counter has a rate of its own, which the guest reads from a register.
pub fn kernel_parameters(_: &CounterMeter) -> String {
    String::new()
}

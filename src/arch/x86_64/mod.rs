//! x86-64.

pub mod boot;
pub mod compatibility;
mod cpuid;
pub mod elf;
pub mod host;
pub mod kvm;
pub mod map;
mod mptable;
pub mod qemu;
pub mod serial;
mod state;
pub mod syscalls;

//! arm64.

pub mod boot;
pub mod compatibility;
mod device_tree;
pub mod elf;
mod gic;
pub mod host;
pub mod kvm;
pub mod map;
pub mod qemu;
pub mod serial;
mod state;
pub mod syscalls;

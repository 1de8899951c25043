//! Holds all of the machine that is particular to x86-64.

pub mod boot;
pub mod compatibility;
pub mod cpuid;
pub mod host;
pub mod kvm;
pub mod layout;
mod mptable;
pub mod program;
pub mod serial;

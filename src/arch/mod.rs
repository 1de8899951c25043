//! Holds all that differs between CPU architectures.
//!
//! Each architecture has a folder with the same modules, which offer the same items. The files
//! beside those folders build on them.

pub mod layout;
mod linux;
mod program;

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use self::aarch64 as native;
#[cfg(target_arch = "x86_64")]
use self::x86_64 as native;

pub use linux::BootInputs;
pub use native::{boot, compatibility, host, kvm, qemu, serial, syscalls};
pub use program::smallest_program;

/// The letter that all of KVM's ioctls share.
pub const KVM_IOCTL_GROUP: u8 = 0xae;

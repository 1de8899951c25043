//! The one fact about the CPU's architecture that both the host and the guest need.

/// How a seccomp filter knows a system call of the native ABI.
pub const AUDIT_ARCH: u32 = cfg_select! {
    target_arch = "x86_64" => 0xc000_003e,
    target_arch = "aarch64" => 0xc000_00b7,
};

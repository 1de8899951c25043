//! The system calls of arm64, where they differ from other architectures'.

use libc::c_long;
use libseccomp::ScmpArch;
use oci_spec::runtime::Arch;

/// The ABI of our own programs, as libseccomp names it.
pub const NATIVE: ScmpArch = ScmpArch::Aarch64;
/// That of 32-bit programs: in an OCI spec, to libseccomp, and to the kernel.
pub const COMPAT: (Arch, ScmpArch, u32) = (Arch::ScmpArchArm, ScmpArch::Arm, 0x4000_0028);
/// No other ABI passes for the native one.
pub const ALIAS: Option<Arch> = None;
/// All of these, as `features` lists them.
pub const ABI_NAMES: &str = "AARCH64 ARM";

// The call that glibc makes for the function of each name.
pub const ACCESS: c_long = libc::SYS_faccessat;
pub const EPOLL_WAIT: c_long = libc::SYS_epoll_pwait;
pub const MKDIR: c_long = libc::SYS_mkdirat;
pub const POLL: c_long = libc::SYS_ppoll;
pub const READLINK: c_long = libc::SYS_readlinkat;
pub const RENAMEAT: c_long = 38;
pub const RMDIR: c_long = libc::SYS_unlinkat;

/// What only this architecture's dynamic linker needs.
pub const LINKER: &[c_long] = &[];

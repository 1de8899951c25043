//! The system calls of x86-64, where they differ from other architectures'.

use libc::c_long;
use libseccomp::ScmpArch;
use oci_spec::runtime::Arch;

/// The ABI of our own programs, as libseccomp names it.
pub const NATIVE: ScmpArch = ScmpArch::X8664;
/// That of 32-bit programs: in an OCI spec, to libseccomp, and to the kernel.
pub const COMPAT: (Arch, ScmpArch, u32) = (Arch::ScmpArchX86, ScmpArch::X86, 0x4000_0003);
/// An ABI that the kernel takes for the native one, with high numbers for its calls.
pub const ALIAS: Option<Arch> = Some(Arch::ScmpArchX32);
/// All of these, as `features` lists them.
pub const ABI_NAMES: &str = "X32 X86 X86_64";

// The call that glibc makes for the function of each name.
pub const ACCESS: c_long = libc::SYS_access;
pub const EPOLL_WAIT: c_long = libc::SYS_epoll_wait;
pub const MKDIR: c_long = libc::SYS_mkdir;
pub const POLL: c_long = libc::SYS_poll;
pub const READLINK: c_long = libc::SYS_readlink;
pub const RENAMEAT: c_long = libc::SYS_renameat;
pub const RMDIR: c_long = libc::SYS_rmdir;

/// What only this architecture's dynamic linker needs.
pub const LINKER: &[c_long] = &[libc::SYS_arch_prctl];

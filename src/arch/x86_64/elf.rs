//! What an executable for x86-64 consists of.

pub const MACHINE: u16 = libc::EM_X86_64;
/// mov eax, SYS_exit; xor edi, edi; syscall
pub const EXIT: &[u8] = &[0xb8, 60, 0, 0, 0, 0x31, 0xff, 0x0f, 0x05];

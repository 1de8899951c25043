//! Builds a tiny executable that exits at once, for a guest that has no image.

use super::native::elf::{EXIT, MACHINE};

/// An executable that exits with 0.
pub fn smallest_program() -> Vec<u8> {
    const ADDRESS: u64 = 0x40_0000;
    const HEADER_LEN: u16 = 64;
    const SEGMENT_LEN: u16 = 56;
    let code_at = u64::from(HEADER_LEN + SEGMENT_LEN);
    let size = code_at + EXIT.len() as u64;
    [
        // 64 bits, little-endian; an executable.
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0"[..],
        [2u16, MACHINE, 1, 0].map(u16::to_le_bytes).as_flattened(),
        // The entry, one segment, and no sections.
        [ADDRESS + code_at, HEADER_LEN.into(), 0].map(u64::to_le_bytes).as_flattened(),
        [0, 0, HEADER_LEN, SEGMENT_LEN, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
        // The segment is all of the file, to be read and run.
        [1u32, 5].map(u32::to_le_bytes).as_flattened(),
        [0, ADDRESS, ADDRESS, size, size, 4096].map(u64::to_le_bytes).as_flattened(),
        EXIT,
    ]
    .concat()
}

//! Builds the table of CPUs and interrupts, as Intel's MultiProcessor Specification 1.4 lays it
//! out.

use super::map;
use crate::arch::layout::Slot;

const REVISION: u8 = 4;
const HEADER_LEN: usize = 44;

/// What the kernel searches for, and which leads it to the table.
pub fn pointer() -> Vec<u8> {
    let address = map::MP_TABLE.to_le_bytes();
    with_checksum([&b"_MP_"[..], &address, &[1, REVISION], &[0; 6]].concat(), 10)
}

pub fn table(vcpus: u8) -> Vec<u8> {
    const ENABLED: u8 = 1;
    const BOOTS: u8 = 2;
    const ISA_BUS: u8 = 0;
    let io_apic_id = vcpus;

    let mut entries: Vec<Vec<u8>> = Vec::new();
    for id in 0..vcpus {
        let flags = if id == 0 { ENABLED | BOOTS } else { ENABLED };
        entries.push([&[0, id, 0x14, flags][..], &[0; 16]].concat());
    }
    entries.push([&[1, ISA_BUS][..], b"ISA   "].concat());
    entries.push([[2, io_apic_id, 0x11, ENABLED], map::IO_APIC.to_le_bytes()].concat());
    // Each device's line goes to the pin of the same number, and is an edge, as on any ISA bus.
    for irq in Slot::ALL.map(Slot::irq) {
        entries.push(vec![3, 0, 0, 0, ISA_BUS, irq, io_apic_id, irq]);
    }

    let (count, entries) = (entries.len(), entries.concat());
    let word = |value: usize| u16::try_from(value).expect("255 CPUs fit").to_le_bytes();
    let table = [
        &b"PCMP"[..],
        &word(HEADER_LEN + entries.len()),
        &[REVISION, 0],
        b"AGENTVM MACHINE     ",
        &[0; 6],
        &word(count),
        &map::LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &entries,
    ];
    with_checksum(table.concat(), 7)
}

fn with_checksum(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] = sum(&bytes).wrapping_neg();
    bytes
}

fn sum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_add(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_table_is_consistent_and_ends_before_its_pointer() {
        let table = table(64);
        assert_eq!((sum(&table), sum(&pointer()), pointer().len()), (0, 0, 16));
        assert_eq!(usize::from(u16::from_le_bytes([table[4], table[5]])), table.len());
        assert!(u64::from(map::MP_TABLE) + table.len() as u64 <= map::MP_POINTER);
    }
}

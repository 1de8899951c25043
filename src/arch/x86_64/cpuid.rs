//! Builds each vCPU's CPUID: the host's CPU, less what we cannot save, as one socket of cores.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};

const TOPOLOGY: u32 = 0xb;

/// Leaves that would describe the host's topology, or hardware that the guest does not get:
/// performance counters, SGX, tracing, AMX, nested virtualization and memory encryption.
const WITHHELD: &[u32] = &[
    0xa,
    TOPOLOGY,
    0x12,
    0x14,
    0x1a,
    0x1c,
    0x1d,
    0x1e,
    0x1f,
    0x8000_000a,
    0x8000_001f,
    0x8000_0022,
    0x8000_0026,
];

/// kvm-clock, no I/O delay, steal time, EOI, unhalt, TLB flush, IPI, yield and a stable clock.
/// Asynchronous page faults are left out, since one could be in flight across a snapshot.
const PARAVIRTUAL: u32 = bits(&[1, 3, 5, 6, 7, 9, 11, 13, 24]);

const fn bits(numbers: &[u32]) -> u32 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

/// The leaves for vCPU `id` of `count`, from those that KVM supports or a snapshot names.
pub fn for_vcpu(supported: &[Leaf], id: u8, count: u8) -> Vec<Leaf> {
    let (id, count) = (u32::from(id), u32::from(count));
    let mut leaves: Vec<Leaf> =
        supported.iter().filter(|leaf| !WITHHELD.contains(&leaf.function)).copied().collect();
    // Some cores of a hybrid CPU list no third level. Without a shared cache, the guest's scheduler
    // would not look for an idle vCPU.
    let shared_level = leaves.iter().filter_map(cache_level).max().unwrap_or(0).clamp(2, 3);
    for leaf in &mut leaves {
        choose_features(leaf);
        place_in_socket(leaf, id, count, shared_level);
    }
    // Threads, cores, and the end of the list: how many id bits and CPUs each level spans.
    let levels = [(0, 1, 1), (id_bits(count), count, 2), (0, 0, 0)];
    leaves.extend((0..).zip(levels).map(|(index, (eax, ebx, kind))| Leaf {
        function: TOPOLOGY,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax,
        ebx,
        ecx: kind << 8 | index,
        edx: id,
        ..Leaf::default()
    }));
    leaves
}

fn choose_features(leaf: &mut Leaf) {
    match (leaf.function, leaf.index) {
        (1, _) => {
            // Debug store (two bits), MONITOR, VMX, SMX and performance capabilities.
            leaf.ecx &= !bits(&[2, 4, 3, 5, 6, 15]);
            // KVM emulates x2APIC and the TSC deadline timer; and this is a hypervisor.
            leaf.ecx |= bits(&[21, 24, 31]);
        }
        (7, 0) => {
            // SGX and processor trace.
            leaf.ebx &= !bits(&[2, 25]);
            // WAITPKG, shadow stacks, 5-level paging, SGX launch control and supervisor keys.
            leaf.ecx &= !bits(&[5, 7, 16, 30, 31]);
            // Hybrid cores, branch records, branch tracking and AMX (three bits).
            leaf.edx &= !bits(&[15, 19, 20, 22, 24, 25]);
        }
        // FRED and AMX.
        (7, 1) => leaf.eax &= !bits(&[17, 21]),
        (0x4000_0001, _) => (leaf.eax, leaf.edx) = (leaf.eax & PARAVIRTUAL, 0),
        // SVM and performance counters.
        (0x8000_0001, _) => leaf.ecx &= !bits(&[2, 23]),
        _ => {}
    }
}

/// The level of the cache that a leaf describes, if it describes one.
fn cache_level(leaf: &Leaf) -> Option<u32> {
    (matches!(leaf.function, 4 | 0x8000_001d) && leaf.eax & 0x1f != 0).then_some(leaf.eax >> 5 & 7)
}

/// Each core has the caches below `shared_level` to itself.
fn place_in_socket(leaf: &mut Leaf, id: u32, count: u32, shared_level: u32) {
    let last_id = count.next_power_of_two() - 1;
    let level = cache_level(leaf);
    let cache =
        |eax: u32| eax & 0x3fff | if level >= Some(shared_level) { last_id << 14 } else { 0 };
    let is_cache = level.is_some();
    match leaf.function {
        1 => {
            leaf.ebx = id << 24 | (last_id + 1) << 16 | leaf.ebx & 0xffff;
            leaf.edx = leaf.edx & !bits(&[28]) | u32::from(count > 1) << 28;
        }
        4 if is_cache => leaf.eax = last_id << 26 | cache(leaf.eax),
        0x8000_0008 => leaf.ecx = id_bits(count) << 12 | (count - 1),
        0x8000_001d if is_cache => leaf.eax = cache(leaf.eax),
        0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
        _ => {}
    }
}

fn id_bits(count: u32) -> u32 {
    count.next_power_of_two().ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host that has everything.
    fn leaves(id: u8, count: u8) -> impl Fn(u32, u32) -> Option<Leaf> {
        let all = u32::MAX;
        let host =
            [1, 4, 7, 0xa, 0xb, 0x1f, 0x8000_0001, 0x8000_0008, 0x8000_001e].map(|function| Leaf {
                function,
                eax: all,
                ebx: all,
                ecx: all,
                edx: all,
                ..Leaf::default()
            });
        let leaves = for_vcpu(&host, id, count);
        move |function, index| {
            leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index)).copied()
        }
    }

    #[test]
    fn every_leaf_gives_the_same_place_in_one_socket() {
        let leaf = leaves(4, 6);
        assert_eq!(leaf(1, 0).unwrap().ebx >> 16, 4 << 8 | 8);
        assert_eq!(leaf(4, 0).unwrap().eax >> 14, 7 << 12 | 7);
        let cores = leaf(0xb, 1).unwrap();
        assert_eq!((cores.eax, cores.ebx, cores.ecx, cores.edx), (3, 6, 0x201, 4));
        assert_eq!(leaf(0x8000_0008, 0).unwrap().ecx, 0x3005);
        assert_eq!(leaf(0x8000_001e, 0).unwrap().eax, 4);
        assert!(leaf(0x1f, 0).is_none());
    }

    #[test]
    fn all_vcpus_share_the_last_cache_whichever_core_was_asked() {
        let sharers = |caches: &[u32]| {
            let leaf = |(index, &eax)| Leaf { function: 4, index, eax, ..Leaf::default() };
            let host: Vec<_> = (0..).zip(caches).map(leaf).collect();
            let guest = for_vcpu(&host, 0, 4);
            let caches = guest.iter().filter(|leaf| cache_level(leaf).is_some());
            caches.map(|leaf| (leaf.eax >> 14 & 0xfff) + 1).collect::<Vec<_>>()
        };
        // EAX of leaf 4 on a Core Ultra 9 288V. Meteor Lake's cores of each kind give the same.
        let performance = [0xfc00_4121, 0xfc00_4122, 0xfc01_c143, 0xfc0f_c163, 0];
        let low_power = [0xfc00_0121, 0xfc00_0122, 0xfc01_c143, 0];
        assert_eq!(sharers(&performance), [1, 1, 1, 4]);
        assert_eq!(sharers(&low_power), [1, 1, 4]);
    }

    #[test]
    fn a_snapshot_cannot_ask_for_nested_virtualization_or_counters() {
        let leaf = leaves(0, 1);
        assert_eq!(leaf(1, 0).unwrap().ecx & 1 << 5, 0);
        assert_eq!(leaf(0x8000_0001, 0).unwrap().ecx & (1 << 2 | 1 << 23), 0);
        assert!(leaf(0xa, 0).is_none());
    }
}

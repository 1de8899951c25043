use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::plan::tests::settings;

const LAPTOP: HostSize =
    HostSize { memory_mib: 16 << 10, swap_mib: 2 << 10, online_cpus: 12, cpus: 12 };
const GIB: i64 = 1 << 30;

fn parse(resources: Value) -> LinuxResources {
    serde_json::from_value(resources).unwrap()
}

/// The allocation and the VM after a creation and each later update.
fn after(host: HostSize, steps: &[Value]) -> (Allocation, Shape) {
    let mut allocation = Allocation::new(&parse(steps[0].clone()), &settings(), host).unwrap();
    let mut shape = allocation.grow(host.template(&settings()));
    for step in &steps[1..] {
        allocation = allocation.updated(&parse(step.clone()), &settings(), host).unwrap();
        shape = allocation.grow(shape);
    }
    (allocation, shape)
}

fn memory(limit: i64, swap: i64) -> Value {
    json!({"memory": {"limit": limit, "swap": swap}})
}

#[test]
fn without_limits_a_guest_has_half_the_memory_and_every_vcpu() {
    let (allocation, shape) = after(LAPTOP, &[json!({})]);
    assert_eq!(allocation.for_new_guest(shape), [(RAM_MIB.into(), "8192".into())].into());
    assert_eq!((shape.memory_mib, shape.vcpus), (8192, 8));
    assert_eq!(allocation.for_host(shape, BackendKind::Kvm).limit(), Some(-1));
}

#[test]
fn an_update_keeps_what_it_does_not_name() {
    let first = json!({"memory": {"limit": GIB}, "pids": {"limit": 9}, "cpu": {"cpus": "5"}});
    let (allocation, shape) = after(LAPTOP, &[first, json!({"cpu": {"cpus": "2-4"}})]);
    let limits = allocation.for_guest(shape);
    let named = ["memory.max", "pids.max", "cpuset.cpus", "cpu.max"].map(|file| &limits[file]);
    assert_eq!(named, ["1073741824", "9", "0-2", "max"]);
}

#[test]
fn the_host_follows_a_lower_limit_though_the_vm_keeps_its_ram() {
    let (allocation, shape) = after(LAPTOP, &[memory(8 * GIB, 0), memory(GIB / 4, 0)]);
    assert_eq!((allocation.ram_mib(shape), shape.memory_mib), (360, 10240));
    let settled = allocation.for_host(shape, BackendKind::Kvm).limit();
    assert_eq!(settled, Some((360 + 320 + 192) << 20));
    assert!(allocation.for_host_meanwhile(shape, BackendKind::Kvm).limit() > Some(10 * GIB));
}

#[test]
fn lifting_a_limit_takes_no_memory_away() {
    for (limit, ram_mib) in [(GIB, 8192), (12 * GIB, 14336)] {
        let (allocation, shape) = after(LAPTOP, &[memory(limit, limit), memory(-1, -1)]);
        assert_eq!(allocation.ram_mib(shape), ram_mib);
        assert!(!allocation.has_memory_limit());
    }
}

#[test]
fn a_guest_gets_the_swap_that_it_is_allowed_and_the_host_has() {
    let swap_mib = |host, resources| after(host, &[resources]).0.swap_mib;
    assert_eq!(swap_mib(LAPTOP, memory(GIB, 2 * GIB)), 1024);
    assert_eq!(swap_mib(LAPTOP, memory(GIB, 9 * GIB)), 2048);
    assert_eq!(swap_mib(LAPTOP, memory(GIB, -1)), 2048);
    let unified = json!({"unified": {"memory.max": "9000000", "memory.swap.max": "1048576"}});
    assert_eq!(swap_mib(LAPTOP, unified), 1);
    let never = json!({"memory": {"limit": GIB, "swap": 2 * GIB, "swappiness": 0}});
    for none in [memory(GIB, GIB), memory(GIB, 0), memory(0, 0), never] {
        assert_eq!(swap_mib(LAPTOP, none), 0);
    }
    assert_eq!(swap_mib(HostSize { swap_mib: 0, ..LAPTOP }, memory(GIB, 2 * GIB)), 0);
}

#[test]
fn an_update_neither_forgets_the_swappiness_nor_takes_swap_away() {
    let never = json!({"memory": {"limit": GIB, "swap": GIB, "swappiness": 0}});
    assert_eq!(after(LAPTOP, &[never, memory(GIB, 2 * GIB)]).0.swap_mib, 0);
    let (lowered, _) = after(LAPTOP, &[memory(GIB, 2 * GIB), memory(GIB, GIB)]);
    assert_eq!((lowered.swap_mib, lowered.allowed_bytes()), (1024, Some(1 << 30)));
}

#[test]
fn a_total_below_the_memory_limit_is_refused() {
    let error = Allocation::new(&parse(memory(2 * GIB, GIB)), &settings(), LAPTOP).unwrap_err();
    assert!(error.to_string().contains("below"), "{error}");
}

#[test]
fn a_guest_of_a_fixed_size_is_told_nothing_that_it_lacks() {
    let fixed = Shape::fixed(1280, 2);
    let resources = json!({"memory": {"limit": GIB, "swap": 2 * GIB}, "cpu": {"cpus": "0"}});
    let (allocation, _) = after(LAPTOP, &[resources]);
    assert_eq!(allocation.grow(fixed), fixed);
    assert!(allocation.for_guest(fixed).keys().eq(NO_LIMITS));
    check_fits(&parse(memory(GIB, 0)), fixed).unwrap();
    let error = check_fits(&parse(memory(2 * GIB, 0)), fixed).unwrap_err();
    assert!(error.to_string().contains("at most 1180 MiB"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_host_allows_more_than_the_guest_and_the_guest_more_than_the_limit(
        limits in prop::collection::vec(1..=16 * GIB, 1..6),
    ) {
        let steps: Vec<_> = limits.iter().map(|&limit| memory(limit, limit)).collect();
        let (allocation, shape) = after(LAPTOP, &steps);
        let ram = i64::from(allocation.ram_mib(shape)) << 20;
        prop_assert!(limits[limits.len() - 1] + ram / 64 + (80 << 20) < ram);
        prop_assert!(Some(ram) < allocation.for_host(shape, BackendKind::Kvm).limit());
        prop_assert_eq!(shape.template(), Some(LAPTOP.template(&settings())));
    }

    #[test]
    fn no_number_panics_or_outgrows_the_host(limit: i64, swap: i64) {
        if let Ok(allocation) = Allocation::new(&parse(memory(limit, swap)), &settings(), LAPTOP) {
            let shape = allocation.grow(LAPTOP.template(&settings()));
            allocation.for_host(shape, BackendKind::Emulator);
            prop_assert!(allocation.ram_mib(shape) <= 19 << 10);
        }
    }
}

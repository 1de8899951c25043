//! The guest's RAM, and how it goes back to the host.

use std::fs::{self, File};

use crate::harness::{Bundle, eventually, succeed};

/// The proportional set size of the sandbox's processes, in MiB.
fn held(bundle: &Bundle) -> u64 {
    let kib = |pid: i32| -> u64 {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        let line = rollup.lines().find(|line| line.starts_with("Pss:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    bundle.sandbox_pids().into_iter().map(kib).sum::<u64>() >> 10
}

/// `fill` takes 256 MiB, which `empty` or mere idleness gives up.
fn assert_returns(bundle: &mut Bundle, fill: &str, empty: &str) {
    bundle.set("linux.resources.memory.limit", 512 << 20).start();
    let before = held(bundle);
    succeed(&mut bundle.exec("", fill));
    assert!(held(bundle) > before + 200, "{} MiB after {before}", held(bundle));
    succeed(&mut bundle.exec("", empty));
    eventually("the memory is back", || held(bundle) < before + 64);
}

#[test]
fn freed_memory_goes_back_to_the_host() {
    let mut bundle = Bundle::idle();
    let scratch =
        serde_json::json!({"destination": "/scratch", "type": "tmpfs", "source": "tmpfs"});
    bundle.push("mounts", scratch);
    assert_returns(&mut bundle, "dd if=/dev/zero of=/scratch/a bs=1M count=256", "rm /scratch/a");
}

#[test]
fn an_idle_guest_gives_its_cache_back() {
    let mut bundle = Bundle::idle();
    File::create(bundle.path("rootfs/large")).unwrap().set_len(256 << 20).unwrap();
    assert_returns(&mut bundle, "dd if=/large of=/dev/null bs=1M", "true");
}

#[test]
fn ram_goes_on_above_the_devices_and_the_cpus_are_cores_of_one_socket() {
    let mut bundle = Bundle::new(
        "grep -c 'zone *Normal' /proc/buddyinfo; cd /sys/devices/system/cpu
         cat cpu*/topology/physical_package_id | uniq
         test $(cat cpu*/topology/core_id | sort -u | wc -l) = $(nproc) && echo cores",
    );
    assert_eq!(bundle.set("linux.resources.memory.limit", 3u64 << 30).run(), "1\n0\ncores\n");
}

//! The guest's RAM, and how it goes back to the host.

use std::fs::{self, File};
use std::process::Command;

use crate::harness::{Bundle, eventually, succeed};

/// The proportional set size of the sandbox's processes, in MiB.
pub fn held(bundle: &Bundle) -> u64 {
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
    assert_returns_once_started(bundle, fill, empty);
}

fn assert_returns_once_started(bundle: &Bundle, fill: &str, empty: &str) {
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

/// A container with two files in its root: `large` has 256 MiB, and `small` has 32.
fn with_files() -> Bundle {
    let bundle = Bundle::idle();
    for (name, mib) in [("rootfs/large", 256), ("rootfs/small", 32)] {
        File::create(bundle.path(name)).unwrap().set_len(mib << 20).unwrap();
    }
    bundle
}

const READ_LARGE: &str = "dd if=/large of=/dev/null bs=1M";
const READ_LARGE_TWICE: &str = "for _ in 1 2; do dd if=/large of=/dev/null bs=1M; done";

#[test]
fn an_idle_guest_gives_back_what_it_read_once() {
    assert_returns(&mut with_files(), READ_LARGE, "true");
}

#[test]
fn an_idle_guest_keeps_the_files_and_names_that_are_in_use() {
    const USE: &str = "dd if=/small of=/dev/null bs=1M; find /names -size +1";
    let mut bundle = with_files();
    fs::create_dir(bundle.path("rootfs/names")).unwrap();
    (0..1000).for_each(|n| fs::write(bundle.path(&format!("rootfs/names/{n}")), "").unwrap());
    bundle.set("linux.resources.memory.limit", 512 << 20).start();
    let inside = |script: &str| succeed(&mut bundle.exec("", script));
    let number = |script: &str| inside(script).trim().parse::<u64>().unwrap();
    let vmstat = |name: &str| number(&format!("sed -n 's/^{name} //p' /proc/vmstat"));

    inside(&format!("{USE}; {USE}; {READ_LARGE}"));
    let before = held(&bundle);
    // Looking from the inside would keep the guest busy.
    eventually("what was read once is back", || held(&bundle) < before - 200);
    eventually("the trim is over", || number("cat /proc/sys/vm/vfs_cache_pressure") == 100);
    assert!(number("cut -f1 /proc/sys/fs/dentry-state") > 1000);
    inside(USE);
    let pages_read_again = vmstat("workingset_refault_file");
    assert!(pages_read_again < 512, "{pages_read_again} pages");
}

#[test]
fn what_is_in_use_goes_back_after_the_timeout() {
    assert_returns(with_files().configure("page_cache_timeout = '10s'"), READ_LARGE_TWICE, "true");
}

#[test]
fn what_is_in_use_goes_back_when_the_host_is_short() {
    let mut bundle = with_files();
    bundle.configure("page_cache_timeout = '1h'").set("linux.resources.memory.limit", 512 << 20);
    fs::write(bundle.path("meminfo"), "MemTotal: 8000000 kB\nMemAvailable: 1000 kB\n").unwrap();
    // Only this one command sees the stand-in.
    let run = bundle.command("run --detach");
    let script = r#"mount --bind meminfo /proc/meminfo && exec "$@" </dev/null >log 2>&1"#;
    let mut unshare = Command::new("unshare");
    unshare.current_dir(bundle.path("")).args(["--mount", "sh", "-c", script, "sh"]);
    succeed(unshare.arg(run.get_program()).args(run.get_args()));
    assert_returns_once_started(&bundle, READ_LARGE_TWICE, "true");
}

#[test]
fn ram_goes_on_above_the_devices_and_the_cpus_are_cores_of_one_socket() {
    let mut bundle = Bundle::new(
        "grep -c '^100000000-.* System RAM' /proc/iomem; cd /sys/devices/system/cpu
         cat cpu*/topology/physical_package_id | uniq
         test $(cat cpu*/topology/core_id | sort -u | wc -l) = $(nproc) && echo cores",
    );
    assert_eq!(
        bundle.grant("CAP_SYS_ADMIN").set("linux.resources.memory.limit", 3u64 << 30).run(),
        "1\n0\ncores\n"
    );
}

//! `update` of memory and CPUs, which grows and shrinks the guest.

use crate::harness::{Bundle, assert_has, eventually_is, fail, succeed};
use crate::memory::held;

const MIB: u64 = 1 << 20;
const USE_300_MIB: &str = "dd if=/dev/zero of=/dev/null bs=300M count=1 2>/dev/null; echo $?";

fn with_limit(mib: u64) -> Bundle {
    let mut bundle = Bundle::idle();
    bundle.set("linux.resources.memory.limit", mib * MIB);
    bundle
}

fn inside(bundle: &Bundle, script: &str) -> String {
    succeed(&mut bundle.exec("", script)).trim().to_owned()
}

/// Checks that the guest has room for this limit, and not much more.
fn assert_size(bundle: &Bundle, mib: u64) {
    assert_eq!(inside(bundle, "cat /sys/fs/cgroup/memory.max"), (mib * MIB).to_string());
    assert_eq!(inside(bundle, "cat /proc/sys/kernel/tainted"), "0");
    let misfit = |name: &str| {
        let script = format!("awk '/^{name}:/ {{ print int($2 / 1024) }}' /proc/meminfo");
        let figure: u64 = inside(bundle, &script).parse().unwrap();
        (!(mib..mib + mib / 32 + 96).contains(&figure)).then_some(figure)
    };
    assert_eq!(misfit("MemTotal"), None, "for a limit of {mib} MiB");
    // Pages do not count as free while they are being reported to the balloon.
    eventually_is(&None, || misfit("MemFree"));
}

#[test]
fn memory_grows_shrinks_and_grows_again() {
    let bundle = with_limit(128);
    assert_size(bundle.start(), 128);
    for (mib, status) in [(1024, "0"), (128, "137"), (400, "0")] {
        succeed(&mut bundle.command(&format!("update --memory {mib}m")));
        assert_size(&bundle, mib);
        assert_eq!(inside(&bundle, USE_300_MIB), status);
    }
}

#[test]
fn a_lower_limit_gives_the_host_its_memory_back_at_once() {
    let mut bundle = with_limit(1024);
    bundle.configure("page_cache_timeout = '1h'");
    std::fs::File::create(bundle.path("rootfs/large")).unwrap().set_len(600 * MIB).unwrap();
    let before = held(bundle.start());
    inside(&bundle, "dd if=/large of=/dev/null bs=1M");
    assert!(held(&bundle) > before + 500);
    succeed(&mut bundle.command("update --memory 128m"));
    assert!(held(&bundle) < before + 200, "{} MiB after {before}", held(&bundle));
    inside(&bundle, "dd if=/large of=/dev/null bs=1M");
    assert!(held(&bundle) < before + 220, "{} MiB after {before}", held(&bundle));
}

#[test]
fn an_update_during_a_pause_holds_from_the_resume() {
    let bundle = with_limit(128);
    bundle.start();
    for mib in [1024, 200] {
        for words in ["pause", &format!("update --memory {mib}m"), "resume"] {
            succeed(&mut bundle.command(words));
        }
        assert_size(&bundle, mib);
    }
}

#[test]
fn only_the_last_update_during_a_pause_counts() {
    let bundle = with_limit(400);
    inside(bundle.start(), "dd if=/dev/zero of=/dev/shm/held bs=1M count=50");
    succeed(&mut bundle.command("pause"));
    // As under runc, only a host with cgroup v1 refuses this.
    let is_accepted = bundle.command("update --memory 20m").output().unwrap().status.success();
    assert_eq!(is_accepted, std::path::Path::new("/sys/fs/cgroup/cgroup.controllers").exists());
    for words in ["update --memory 300m", "resume"] {
        succeed(&mut bundle.command(words));
    }
    assert_eq!(inside(&bundle, "grep 'oom_kill ' /sys/fs/cgroup/memory.events"), "oom_kill 0");
}

#[test]
fn a_limit_past_the_hosts_memory_gives_what_the_host_has() {
    let bundle = with_limit(128);
    succeed(&mut bundle.start().command("update --memory 100000g"));
    let total = "awk '/^MemTotal/ { print $2 }' /proc/meminfo";
    let kib: u64 = inside(&bundle, total).parse().unwrap();
    let host_kib = rustix::system::sysinfo().totalram >> 10;
    assert!((host_kib..host_kib + host_kib / 16).contains(&kib), "{kib} of {host_kib}");
}

#[test]
fn a_refused_update_changes_nothing() {
    let bundle = with_limit(128);
    let refusal = fail(&mut bundle.start().command("update --memory 1g --memory-swap 512m"));
    assert_has(&refusal, "below that on memory");
    assert_size(&bundle, 128);
}

#[test]
fn a_checkpoint_takes_the_limits_of_the_container_that_restores_it() {
    let mut bundle = with_limit(128);
    succeed(&mut bundle.start().command("update --memory 1g --pids-limit 50"));
    assert_eq!(inside(&bundle, USE_300_MIB), "0");
    for (mib, status) in [(128, "137"), (2048, "0")] {
        succeed(&mut bundle.command("checkpoint --image-path image"));
        bundle.set("linux.resources.memory.limit", mib * MIB);
        bundle.detach("restore --detach --image-path image");
        assert_size(&bundle, mib);
        assert_eq!(inside(&bundle, "cat /sys/fs/cgroup/pids.max"), "max");
        assert_eq!(inside(&bundle, USE_300_MIB), status);
    }
}

#[test]
fn a_small_guest_has_the_kernels_limits_of_a_large_one() {
    let bundle = with_limit(64);
    let limits = inside(bundle.start(), "cat /proc/sys/kernel/threads-max /proc/sys/fs/file-max");
    assert!(limits.lines().all(|limit| limit.parse::<u64>().unwrap() > 10_000), "{limits}");
}

//! Mounts whose result depends on other mounts, the container's or the host's.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::harness::{Bundle, assert_has, fail, succeed};

/// Runs the container after `script`, in a mount namespace of their own.
fn run_after(script: &str, bundle: &Bundle, words: &str) -> String {
    let run = bundle.command(words);
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh", "-ec", &format!("{script}; exec \"$@\""), "sh"]);
    succeed(shell.arg(run.get_program()).args(run.get_args()).current_dir(bundle.path("")))
}

#[test]
fn a_source_may_lie_in_an_earlier_mount() {
    let mut bundle = Bundle::new("echo shared >/dev/shm/made; cat /again/file /memory/made");
    fs::create_dir(bundle.work("below")).unwrap();
    fs::write(bundle.work("below/file"), "from the host\n").unwrap();
    bundle.bind("rootfs/work/below", "/again", &[]).bind("rootfs/dev/shm", "/memory", &[]);
    assert_eq!(bundle.run(), "from the host\nshared\n");
}

#[test]
fn a_link_at_proc_or_sys_is_refused() {
    for name in ["proc", "sys"] {
        let bundle = Bundle::new("true");
        std::os::unix::fs::symlink("/elsewhere", bundle.path("rootfs").join(name)).unwrap();
        assert_has(&fail(&mut bundle.command("run")), "must be mounted on ordinary directory");
        assert!(!bundle.path("rootfs/elsewhere").exists());
    }
}

#[test]
fn a_bind_mount_may_shed_its_sources_flags_but_cannot_write_a_read_only_source() {
    let mut bundle = Bundle::new(
        "exec 2>&-; for at in work own; do /$at/true; echo $?; touch /$at/new; echo $?; done",
    );
    bundle.bind("work", "/own", &["rw"]);
    let script = "cp rootfs/bin/busybox work/true; mount --bind -o ro,noexec work work";
    assert_eq!(run_after(script, &bundle, "run"), "126\n1\n0\n1\n");
}

#[test]
fn what_is_below_a_read_only_mount_is_writable_without_rro_or_a_profile() {
    let mut bundle =
        Bundle::new("exec 2>&-; for at in ro ro/below rro/below; do touch /$at/new; echo $?; done");
    bundle.bind("work", "/ro", &["ro"]).bind("work", "/rro", &["rro"]);
    let script = "mkdir -p work/below; mount -t tmpfs none work/below";
    assert_eq!(run_after(script, &bundle, "run"), "1\n0\n1\n");

    bundle.configure("[profiles.closed]");
    assert_eq!(run_after(script, &bundle, "--profile closed run"), "1\n1\n1\n");
}

#[test]
fn in_a_joined_user_namespace_new_folders_are_its_roots_and_its_sysctls_are_set() {
    let maps = json!([{"containerID": 0, "hostID": 100_000, "size": 65536}]);
    let mut first = Bundle::idle();
    first.push("linux.namespaces", json!({"type": "user"}));
    first.set("linux.uidMappings", maps.clone()).set("linux.gidMappings", maps).start();

    let mut second = Bundle::new("stat -c %u:%g .; cat /proc/sys/user/max_inotify_watches");
    let path = format!("/proc/{}/ns/user", first.pid());
    second.push("linux.namespaces", json!({"type": "user", "path": path}));
    second
        .set("process.cwd", "/new")
        .set("linux.sysctl", json!({"user.max_inotify_watches": "77"}));
    assert_eq!(second.run(), "0:0\n77\n");
}

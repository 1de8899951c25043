//! Whatever goes wrong is said in one line, and leaves nothing behind.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Bundle, CONFIG, assert_has, eventually, fail, process, succeed, text};

/// These make an engine blame the container's command.
const COMMAND_PHRASES: [&str; 4] =
    ["no such file", "not found", "permission denied", "not permitted"];

#[track_caller]
fn assert_host_fault(bundle: &Bundle, complaint: &str, cause: &str, mend: &str) {
    assert_has(complaint, cause);
    assert_has(complaint, mend);
    assert!(
        !COMMAND_PHRASES.iter().any(|phrase| complaint.to_lowercase().contains(phrase)),
        "{complaint}"
    );
    bundle.assert_gone();
}

/// Gives the bundle a configuration with these keys changed.
fn configure(bundle: &mut Bundle, changes: &[(&str, &str)]) {
    let mut config: toml_edit::DocumentMut = fs::read_to_string(&*CONFIG).unwrap().parse().unwrap();
    for &(key, value) in changes {
        config[key] = toml_edit::value(value);
    }
    bundle.config = bundle.path("config.toml");
    fs::write(&bundle.config, config.to_string()).unwrap();
}

#[test]
fn a_broken_or_missing_config_json() {
    let bundle = Bundle::idle();
    let create = || fail(bundle.agentvm("create").arg(&bundle.id));
    fs::write(bundle.path("config.json"), "{\n\"root\": }").unwrap();
    assert_host_fault(&bundle, &create(), "line 2", "agentvm spec");
    fs::remove_file(bundle.path("config.json")).unwrap();
    assert_host_fault(&bundle, &create(), "config.json", "agentvm spec");
}

#[test]
fn a_missing_rootfs() {
    let mut bundle = Bundle::idle();
    bundle.set("root.path", "elsewhere");
    assert_host_fault(&bundle, &fail(&mut bundle.command("create")), "elsewhere", "root.path");
}

#[test]
fn a_missing_kernel() {
    let mut bundle = Bundle::idle();
    configure(&mut bundle, &[("kernel", "/nowhere/vmlinux")]);
    assert_host_fault(
        &bundle,
        &fail(&mut bundle.command("create")),
        "/nowhere/vmlinux",
        "agentvm setup",
    );
}

#[test]
fn a_backend_that_does_not_work() {
    let mut bundle = Bundle::idle();
    let cache = bundle.path("cache");
    for qemu in ["/nowhere/qemu", "/bin/false"] {
        configure(
            &mut bundle,
            &[("backend", "emulator"), ("qemu", qemu), ("cache_dir", cache.to_str().unwrap())],
        );
        assert_host_fault(&bundle, &fail(&mut bundle.command("create")), qemu, "install");
    }
}

#[test]
fn a_program_that_cannot_run_is_logged_in_runcs_words() {
    let mut bundle = Bundle::idle();
    for (program, phrase) in
        [("absent", "executable file not found in $PATH"), ("/etc/passwd", "permission denied")]
    {
        bundle.set("process.args", json!([program]));
        let _ = fs::remove_file(bundle.path("log"));
        let complaint =
            fail(&mut bundle.command("--log log --log-format json create --pid-file pid"));
        let record: Value = serde_json::from_str(&bundle.log()).unwrap();
        assert_eq!(
            (&record["level"], &record["msg"]),
            (&json!("error"), &json!(complaint.trim_end()))
        );
        assert_has(&complaint, phrase);
        assert!(!bundle.path("pid").exists());
        bundle.assert_gone();
    }
}

#[test]
fn a_directory_mounted_on_a_file() {
    let mut bundle = Bundle::idle();
    bundle.bind("work", "/etc/passwd", &[]);
    assert_has(&fail(&mut bundle.command("create")), "not a directory");
    bundle.assert_gone();
}

#[test]
fn the_end_of_any_host_process_ends_the_container() {
    let bundle = Bundle::new("touch /work/ready; exec sleep 86400");
    for victim in 0.. {
        let mut run = bundle.command("run");
        let run = run.stderr(std::process::Stdio::piped()).spawn().unwrap();
        eventually("it runs", || fs::remove_file(bundle.work("ready")).is_ok());
        let pids = bundle.sandbox_pids();
        process(pids[victim]).kill();

        let output = run.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(137));
        assert_eq!(text(&output.stderr).contains("was killed"), victim > 0);
        bundle.assert_gone();
        if victim + 1 == pids.len() {
            break;
        }
    }
}

#[test]
fn a_guest_panic_ends_the_container_with_its_reason() {
    let mut bundle =
        Bundle::new("echo 2 >/proc/sys/vm/panic_on_oom; dd if=/dev/zero of=/dev/null bs=150M");
    bundle.set("linux.readonlyPaths", json!([])).set("linux.resources.memory.limit", 64 << 20);
    let output = bundle.command("run").output().unwrap();
    assert_eq!(output.status.code(), Some(255));
    assert_has(&text(&output.stderr), "Kernel panic");
    bundle.assert_gone();
}

#[test]
fn delete_cleans_up_after_a_create_that_was_killed() {
    let mut bundle = Bundle::idle();
    let script = "kill -KILL $PPID";
    bundle.push("hooks.createRuntime", json!({"path": "/bin/sh", "args": ["sh", "-c", script]}));
    assert!(!bundle.command("create").status().unwrap().success());
    bundle.await_stop();
    succeed(&mut bundle.command("delete"));
    bundle.assert_gone();
}

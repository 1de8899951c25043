//! The six hooks.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Bundle, assert_has, fail, succeed};

const STAGES: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

fn add(bundle: &mut Bundle, stage: &str, script: &str) {
    let hook =
        json!({"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/bin:/usr/bin"]});
    bundle.push(&format!("hooks.{stage}"), hook);
}

#[test]
fn hooks_run_in_order_and_each_in_its_place() {
    let mut bundle = Bundle::new("true");
    for stage in STAGES {
        let file =
            if stage == "startContainer" { "/work/hooks".into() } else { bundle.work("hooks") };
        add(
            &mut bundle,
            stage,
            &format!("echo {stage} $(uname -n) $(uname -r) $(cat) >>{}", file.display()),
        );
    }
    bundle.run();

    let host = rustix::system::uname();
    let describe = |line: &str| {
        let [stage, name, kernel, state] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let state: Value = serde_json::from_str(state).unwrap();
        assert_eq!(state["id"], bundle.id);
        let place = match (name == "agentvm", kernel.as_bytes() == host.release().to_bytes()) {
            (false, _) => "runtime",
            (true, true) => "sandbox",
            (true, false) => "guest",
        };
        format!(
            "{stage} {place} {} {}",
            state["status"].as_str().unwrap(),
            state["pid"].as_i64().map_or(0, |pid| pid.min(2))
        )
    };
    let seen: Vec<_> =
        fs::read_to_string(bundle.work("hooks")).unwrap().lines().map(describe).collect();
    let expected = [
        "prestart runtime creating 2",
        "createRuntime runtime creating 2",
        "createContainer sandbox creating 1",
        "startContainer guest created 1",
        "poststart runtime running 2",
        "poststop runtime stopped 0",
    ];
    assert_eq!(seen, expected);
}

#[test]
fn a_failing_hook_fails_the_run_unless_it_is_the_last() {
    for stage in STAGES {
        let mut bundle = Bundle::new("true");
        add(&mut bundle, stage, "echo its own words >&2; exit 3");
        if stage == "poststop" {
            succeed(&mut bundle.command("run"));
        } else {
            let complaint = fail(&mut bundle.command("run"));
            assert_has(&complaint, &format!("error running {stage} hook #0: exit status 3"));
            assert_has(&complaint, "its own words");
        }
        bundle.assert_gone();
    }
}

#[test]
fn a_create_container_hook_can_add_to_the_rootfs() {
    let mut bundle = Bundle::new("cat /home/added");
    add(&mut bundle, "createContainer", "mount -t tmpfs none home && echo by the hook >home/added");
    assert_eq!(bundle.run(), "by the hook\n");
}

#[test]
fn a_start_container_hook_has_the_containers_filter_and_environment() {
    let mut bundle = Bundle::new("cat /work/seen");
    let script = "mkdir /work/made 2>/dev/null; echo $? $COLOUR $HOME >/work/seen";
    let rule = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
    bundle
        .push("process.env", "COLOUR=red")
        .set("linux.seccomp", json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
        .push("hooks.startContainer", json!({"path": "/bin/sh", "args": ["sh", "-c", script]}));
    for no_new_privileges in [true, false] {
        assert_eq!(bundle.set("process.noNewPrivileges", no_new_privileges).run(), "1 red /root\n");
    }
}

//! `exec` and its exec proxy.

use std::fs;
use std::process::Stdio;

use serde_json::json;

use crate::harness::{Bundle, assert_has, eventually, fail, process, succeed, text};

#[test]
fn an_exec_is_confined_exactly_as_the_first_process() {
    let probe = "uname -r; id; umask; grep -E '^(Cap|Seccomp|NoNewPrivs)' /proc/self/status
        cd /proc/self; cat limits cgroup oom_score_adj; for ns in ns/*; do readlink $ns; done; mkdir /tmp/dir 2>&1";
    let mut bundle = Bundle::new(&format!("{probe}; echo ready; exec sleep 86400"));
    let deny_mkdir = json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"});
    bundle
        .set("linux.seccomp", json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [deny_mkdir]}));
    bundle.set("process.oomScoreAdj", 300).set("process.user.umask", 0o27);
    bundle.start().await_log("ready");

    let in_exec = succeed(&mut bundle.exec("", &format!("{probe}; echo ready")));
    assert_eq!(in_exec, bundle.log());
    for line in [
        "Seccomp:\t2",
        "CapBnd:\t0000000020000420",
        "Operation not permitted",
        "\n300\n",
        "\n0027\n",
    ] {
        assert_has(&in_exec, line);
    }
}

#[test]
fn a_failed_exec_gives_255_and_no_pid_file() {
    let bundle = Bundle::idle();
    let mut exec = bundle.start().command("exec --detach --pid-file pid");
    assert_has(&fail(exec.arg("absent")), "executable file not found");
    assert_eq!(exec.output().unwrap().status.code(), Some(255));
    assert!(!bundle.path("pid").exists());
}

#[test]
fn a_stand_in_passes_on_signals_and_takes_its_process_with_it() {
    let bundle = Bundle::idle();
    let script = "trap 'echo got USR1' USR1; echo $$ >/work/inner; while :; do sleep 0.1; done";
    let log = fs::File::options().append(true).create(true).open(bundle.path("log")).unwrap();
    assert!(
        bundle
            .start()
            .exec("--detach --pid-file pid", script)
            .stdout(log)
            .stderr(Stdio::null())
            .status()
            .unwrap()
            .success()
    );
    let pid: i32 = fs::read_to_string(bundle.path("pid")).unwrap().parse().unwrap();
    assert_eq!(succeed(&mut bundle.command("ps -f json")), format!("[{},{pid}]\n", bundle.pid()));

    eventually("the exec runs", || {
        fs::metadata(bundle.work("inner")).is_ok_and(|file| file.len() > 0)
    });
    process(pid).signal(libc::SIGUSR1).unwrap();
    bundle.await_log("got USR1");
    process(pid).kill();
    succeed(&mut bundle.exec("", "while test -e /proc/$(cat /work/inner); do sleep 0.1; done"));
}

#[test]
fn many_execs_run_at_once_and_leave_no_descriptors() {
    const COUNT: usize = 20;
    let bundle = Bundle::idle();
    let monitor = bundle.start().pid();
    let descriptors = || fs::read_dir(format!("/proc/{monitor}/fd")).unwrap().count();
    let before = descriptors();
    let spawn = |n| {
        let script = format!("touch /dev/shm/{n}; read go; echo {n}; exit {n}");
        bundle.exec("", &script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    };
    let execs: Vec<_> = (0..COUNT).map(spawn).collect();
    succeed(
        &mut bundle
            .exec("", &format!("until [ $(ls /dev/shm | wc -l) = {COUNT} ]; do sleep 0.2; done")),
    );
    for (n, exec) in (0..).zip(execs) {
        let output = exec.wait_with_output().unwrap();
        assert_eq!((output.status.code(), text(&output.stdout)), (Some(n), format!("{n}\n")));
    }
    eventually("the monitor has closed them", || descriptors() <= before);
}

#[test]
fn an_exec_in_a_dying_container_runs_in_the_guest_or_not_at_all() {
    let bundle = Bundle::idle();
    let guest = succeed(&mut bundle.start().exec("", "uname -r"));
    let spawn = || {
        bundle
            .exec("", "uname -r; exec sleep 86400")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut execs: Vec<_> = (0..4).map(|_| spawn()).collect();
    succeed(bundle.command("kill").arg("KILL"));
    execs.extend((0..4).map(|_| spawn()));
    for exec in execs {
        let output = exec.wait_with_output().unwrap();
        assert!(matches!(output.status.code(), Some(137 | 255)), "{output:?}");
        assert!(["", &guest].contains(&text(&output.stdout).as_str()), "{output:?}");
    }
}

#[test]
fn flags_set_the_user_groups_directory_and_capabilities() {
    let bundle = Bundle::idle();
    let mut exec = bundle.start().exec("-u 7:8 -g 9 -g 10 --cwd /tmp -e A=1,2", "id; pwd; echo $A");
    assert_eq!(succeed(&mut exec), "uid=7 gid=8 groups=9,10\n/tmp\n1,2\n");
    assert_eq!(
        succeed(&mut bundle.exec("--cap CAP_CHOWN", "grep CapEff /proc/self/status")),
        "CapEff:\t0000000020000421\n"
    );
}

#[test]
fn empty_flags_change_nothing_and_no_new_privileges_goes_both_ways() {
    let probe = "id -u; pwd; grep NoNewPrivs /proc/self/status";
    for (first, flag, expected) in [(true, "--no-new-privs=false", 0), (false, "--no-new-privs", 1)]
    {
        let mut bundle = Bundle::idle();
        bundle.set("process.noNewPrivileges", first).set("process.cwd", "/tmp").start();
        let mut exec = bundle.exec(&format!("--cwd= --user= --pid-file= {flag}"), probe);
        assert_eq!(succeed(&mut exec), format!("0\n/tmp\nNoNewPrivs:\t{expected}\n"));
    }
}

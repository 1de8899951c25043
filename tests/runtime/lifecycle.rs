//! runc's commands, in the orders that engines send them.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Bundle, assert_has, eventually, fail, succeed};

#[test]
fn each_container_has_a_kernel_of_its_own() {
    let files = ["/proc/sys/kernel/osrelease", "/proc/sys/kernel/random/boot_id"];
    let bundle = Bundle::new(&format!("cat {}", files.join(" ")));
    let (first, second) = (bundle.run(), bundle.run());
    for file in files {
        assert!(!first.contains(&fs::read_to_string(file).unwrap()), "{first}");
    }
    assert_eq!(first.lines().count(), 2);
    assert_ne!(first, second);
    bundle.assert_gone();
}

#[test]
fn a_container_goes_from_created_to_deleted() {
    let mut bundle = Bundle::new("trap 'echo got TERM; exit' TERM; echo ready; sleep 86400 & wait");
    bundle.set("annotations", json!({"key": "value"}));
    bundle.detach("create --pid-file pid");
    let state = bundle.state();
    assert_eq!(
        (&state["status"], &state["annotations"]),
        (&json!("created"), &json!({"key": "value"}))
    );
    assert_eq!(fs::read_to_string(bundle.path("pid")).unwrap(), state["pid"].to_string());
    assert_has(&fail(&mut bundle.command("create")), "container with given ID already exists");
    assert_eq!(succeed(&mut bundle.exec("", "echo before the start")), "before the start\n");
    assert_eq!(bundle.log(), "");

    succeed(&mut bundle.command("start"));
    bundle.await_log("ready");
    assert_has(&fail(&mut bundle.command("start")), "cannot start an already running container");
    assert_has(&fail(&mut bundle.command("delete")), "that is not stopped: running");
    assert_has(&fail(&mut bundle.command("resume")), "container not paused");
    let listed: Value =
        serde_json::from_str(&succeed(&mut bundle.agentvm("list -f json"))).unwrap();
    assert_eq!((&listed[0]["status"], &listed[0]["owner"]), (&json!("running"), &json!("root")));
    assert_eq!(succeed(&mut bundle.command("ps -f json")), format!("[{}]\n", state["pid"]));

    succeed(&mut bundle.command("kill"));
    bundle.await_stop();
    assert_eq!((bundle.log().as_str(), bundle.pid()), ("ready\ngot TERM\n", 0));
    assert_has(&fail(&mut bundle.command("kill")), "container not running");
    succeed(&mut bundle.command("kill --all"));
    assert_has(&fail(&mut bundle.command("start")), "cannot start a container that has stopped");
    assert_has(&fail(&mut bundle.exec("", "true")), "cannot exec in a stopped container");

    succeed(&mut bundle.command("delete"));
    assert_has(&fail(&mut bundle.command("state")), "container does not exist");
    succeed(&mut bundle.command("delete --force"));
    assert_eq!(succeed(&mut bundle.agentvm("list -f json")), "null\n");
    bundle.assert_gone();
}

#[test]
fn a_second_create_leaves_the_first_ones_review_alone() {
    let mut bundle = Bundle::idle();
    bundle.configure("[profiles.careful]\nreview = [\"/work\"]");
    bundle.detach("--profile careful run --detach");
    assert_has(&fail(&mut bundle.command("--profile careful create")), "already exists");
    succeed(&mut bundle.exec("", "echo edit >/work/file"));
    assert_has(&succeed(&mut bundle.command("diff")), "+edit");
}

#[test]
fn runcs_containers_in_the_same_root_are_left_alone() {
    let bundle = Bundle::idle();
    let foreign = bundle.path("state").join(&bundle.id).join("state.json");
    fs::create_dir_all(foreign.parent().unwrap()).unwrap();
    fs::write(&foreign, "{}").unwrap();

    assert_eq!(succeed(&mut bundle.agentvm("list -q")), "");
    assert_has(&fail(&mut bundle.command("create")), "already exists");
    succeed(&mut bundle.command("delete --force"));
    assert!(foreign.exists());
}

#[test]
fn run_gives_the_exit_code_and_keeps_the_container_if_asked() {
    let bundle = Bundle::new("exit 42");
    assert_eq!(bundle.command("run --keep").status().unwrap().code(), Some(42));
    assert_eq!(bundle.status(), "stopped");
}

#[test]
fn a_paused_container_holds_its_signals_and_updates_until_it_is_resumed() {
    let bundle = Bundle::new(
        "trap 'cat /sys/fs/cgroup/pids.max' USR1; echo ready; while :; do sleep 86400 & wait; done",
    );
    bundle.start().await_log("ready");
    succeed(&mut bundle.command("pause"));
    assert_eq!(bundle.status(), "paused");
    assert_has(&fail(&mut bundle.exec("", "true")), "cannot exec in a paused container");
    succeed(&mut bundle.command("update --pids-limit 77"));
    succeed(bundle.command("kill").arg("usr1"));
    assert_eq!(bundle.log(), "ready\n");

    succeed(&mut bundle.command("resume"));
    bundle.await_log("77");
    succeed(&mut bundle.command("pause"));
    succeed(bundle.command("kill").arg("9"));
    bundle.await_stop();
}

#[test]
fn a_signal_straight_after_the_start_finds_its_handler() {
    let bundle = Bundle::new("trap 'echo got TERM; exit' TERM; sleep 86400 & wait");
    succeed(&mut bundle.start().command("kill"));
    bundle.await_log("got TERM");
}

#[test]
fn kill_all_reaches_every_process() {
    let bundle = Bundle::new("sh -c 'echo ready; exec sleep 86400'; echo the child gave $?");
    bundle.start().await_log("ready");
    succeed(bundle.command("kill --all").arg("TERM"));
    bundle.await_log("the child gave 143");
}

#[test]
fn sigkill_ends_a_container_whose_output_nobody_reads() {
    let bundle = Bundle::new("touch /work/writing; yes");
    let (_unread, writer) = std::io::pipe().unwrap();
    let mut run = bundle.command("run").stdout(writer).spawn().unwrap();
    eventually("it writes", || bundle.work("writing").exists());
    succeed(bundle.command("kill").arg("KILL"));
    assert_eq!(run.wait().unwrap().code(), Some(137));
}

#[test]
fn debug_logs_a_timeline_of_host_and_guest() {
    let bundle = Bundle::new("true");
    succeed(&mut bundle.command("--debug --log log --log-format json run"));
    let message =
        |line| serde_json::from_str::<Value>(line).unwrap()["msg"].as_str().unwrap().to_owned();
    let log = bundle.log();
    let timeline = log.lines().map(message).collect::<Vec<_>>().join("\n");
    for step in ["ms  the monitor is forked", "ms  guest: the spec arrived", "ms  deleted"] {
        assert_has(&timeline, step);
    }
}

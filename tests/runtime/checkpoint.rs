//! `checkpoint` and `restore`.

use std::fs;

use crate::harness::{Bundle, assert_has, fail, succeed};

/// Counts each SIGUSR1 in memory. It reads and writes open files, one of which has no name.
const COUNTER: &str = r#"
    seq 101 200 >/work/gone; exec 3</work/gone 4>/work/counted; rm /work/gone
    trap 'n=$((n + 1)); read line <&3; echo $n $line >&4; echo "count $n"' USR1
    echo ready; sleep 86400 & while :; do wait; done"#;

fn count_to(bundle: &Bundle, n: u32) {
    succeed(bundle.command("kill").arg("USR1"));
    bundle.await_log(&format!("count {n}\n"));
}

#[test]
fn a_counter_survives_five_checkpoints_with_its_open_files() {
    let mut bundle = Bundle::new(COUNTER);
    bundle.set("linux.resources.memory.limit", 128 << 20).start().await_log("ready");
    for n in 1..=5 {
        count_to(&bundle, n);
        succeed(&mut bundle.command("checkpoint --image-path image"));
        bundle.assert_gone();
        bundle.detach("restore --detach --image-path image");
    }
    count_to(&bundle, 6);
    let expected: String = (1..=6).map(|n| format!("{n} {}\n", 100 + n)).collect();
    assert_eq!(fs::read_to_string(bundle.work("counted")).unwrap(), expected);
    assert_eq!(succeed(&mut bundle.exec("", "tail -1 /work/counted")), "6 106\n");
}

#[test]
fn containerds_order_leaves_the_container_running() {
    let mut bundle = Bundle::new(COUNTER);
    bundle.set("linux.resources.memory.limit", 128 << 20).start().await_log("ready");
    assert_has(&fail(&mut bundle.command("checkpoint --pre-dump")), "--pre-dump is not supported");
    for words in ["pause", "checkpoint --leave-running --leave-running --work-path .", "resume"] {
        succeed(&mut bundle.command(words));
    }
    count_to(&bundle, 1);

    succeed(&mut bundle.command("delete --force"));
    bundle.detach("restore --detach -no-subreaper");
    assert_eq!(bundle.status(), "running");
}

#[test]
fn a_missing_checkpoint_is_named() {
    let bundle = Bundle::idle();
    assert_has(&fail(&mut bundle.command("restore --image-path nowhere")), "nowhere");
    bundle.assert_gone();
}

//! Text from a guest, an image or a user, in what our commands print and log.

use std::fs;
use std::process::Command;

use agentvm::audit::{Entry, Log, TrafficCounters};
use agentvm_sys::errors::steers;
use serde_json::{Value, json};

use crate::harness::{Bundle, assert_has, succeed, text};

/// Two ways to clear a terminal, a turn to right-to-left, and the beginning of a false record.
const HOSTILE: &str = "\x1b[2J\u{9b}2J\u{202e}\r\nforged";

/// Returns what the command printed, and then what it complained of.
#[track_caller]
fn inert(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let streams = (text(&output.stdout), text(&output.stderr));
    for line in streams.0.split('\n').chain(streams.1.split('\n')) {
        assert!(!line.contains(steers) && !line.starts_with("forged"), "{command:?}: {line:?}");
    }
    streams
}

#[test]
fn an_error_is_one_record_and_one_line() {
    let mut bundle = Bundle::idle();
    bundle.set("process.args", json!([HOSTILE]));
    for format in ["text", "json"] {
        let mut create = bundle.command(&format!("--log {format} --log-format {format} create"));
        assert_has(&inert(&mut create).1, "forged");
        let log = fs::read_to_string(bundle.path(format)).unwrap();
        assert_eq!(log.matches(steers).collect::<String>(), "\n", "{log}");
        assert_has(&log, "forged");
    }
    for words in ["", "audit", "diff", "ls", "rewind", "snapshots", "usage"] {
        assert_has(&inert(bundle.agentvm(words).arg(HOSTILE)).1, "forged");
    }
}

#[test]
fn what_a_guest_names_and_writes_is_only_shown() {
    let mut bundle = Bundle::idle();
    bundle.configure("[profiles.careful]\nreview = [\"/work\"]");
    bundle.set("annotations.note", HOSTILE).set("linux.resources.memory.limit", 128 << 20);
    bundle.push("process.env", format!("TEXT={HOSTILE}")).detach("--profile careful run --detach");
    succeed(&mut bundle.command("snapshot"));
    let script = r#"cd /work; echo "$TEXT" >"$TEXT"; ln -s "$TEXT" link; touch "/$TEXT""#;
    succeed(&mut bundle.exec("", script));

    for words in ["diff --stat", "rewind --dry-run", "state"] {
        assert_has(&inert(&mut bundle.command(words)).0, "forged");
    }
    let state: Value = serde_json::from_str(&inert(&mut bundle.command("state")).0).unwrap();
    assert_eq!(state["annotations"]["note"], HOSTILE);

    let (patch, _) = inert(&mut bundle.command("diff"));
    assert_has(&patch, "# +\\u{1b}[2J");
    fs::write(bundle.path("patch"), patch).unwrap();
    succeed(Command::new("git").args(["apply", "../patch"]).current_dir(bundle.work("")));
    assert_eq!(fs::read_to_string(bundle.work(HOSTILE)).unwrap(), format!("{HOSTILE}\n"));
    assert_eq!(fs::read_link(bundle.work("link")).unwrap().to_str(), Some(HOSTILE));
}

#[test]
fn what_a_broker_has_logged_is_only_shown() {
    let mut bundle = Bundle::idle();
    bundle.configure("[profiles.closed]").detach("--profile closed create");
    let folder = bundle.path("data").join(&bundle.id).join("audit");
    let entry = Entry {
        host: HOSTILE.into(),
        path: Some(HOSTILE.into()),
        reason: HOSTILE.into(),
        ..Entry::default()
    };
    Log::open(&folder).unwrap().append(entry).unwrap();
    TrafficCounters::open(&folder).unwrap().of(HOSTILE).unwrap().add(1, 1);
    for words in ["audit", "audit --json", "usage", "usage --json"] {
        assert_has(&inert(&mut bundle.command(words)).0, "forged");
    }
}

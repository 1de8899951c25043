//! Standard streams, terminals and preserved descriptors.

use std::fs::{self, File};
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::termios::Winsize;
use serde_json::json;

use crate::harness::{Bundle, assert_has, fail, succeed};

fn receive_master(listener: &UnixListener) -> File {
    let (socket, _) = listener.accept().unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        &socket,
        &mut [IoSliceMut::new(&mut [0; 64])],
        &mut ancillary,
        RecvFlags::CMSG_CLOEXEC,
    )
    .unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut fds)) = ancillary.drain().next() else {
        panic!("no descriptor")
    };
    fds.next().unwrap().into()
}

#[track_caller]
fn expect(mut terminal: &File, expected: &str) {
    let mut seen = vec![0; expected.len()];
    terminal.read_exact(&mut seen).unwrap();
    assert_eq!(String::from_utf8_lossy(&seen), expected);
}

#[test]
fn a_terminal_has_its_size_and_follows_a_resize() {
    let mut bundle = Bundle::new(
        "stty size; read line; trap 'stty size; exit' WINCH; echo \"$line $(stat -c %t /dev/console)\"; sleep 86400 & wait",
    );
    bundle
        .set("process.terminal", true)
        .set("process.consoleSize", json!({"height": 30, "width": 100}));
    assert_has(&fail(&mut bundle.command("create")), "without setting console socket");
    let listener = UnixListener::bind(bundle.path("console")).unwrap();
    // This waits for the end of the command's output, as containerd does.
    succeed(&mut bundle.command("run --detach --console-socket console"));

    let mut terminal = receive_master(&listener);
    expect(&terminal, "30 100\r\n");
    terminal.write_all(b"typed\r").unwrap();
    expect(&terminal, "typed\r\ntyped 88\r\n");
    let size = Winsize { ws_row: 50, ws_col: 132, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(&terminal, size).unwrap();
    expect(&terminal, "50 132\r\n");
}

#[test]
fn streams_that_share_a_file_stay_in_order() {
    let bundle = Bundle::new("for n in $(seq 100); do echo out $n; echo err $n >&2; done");
    bundle.detach("run");
    let expected: String = (1..=100).map(|n| format!("out {n}\nerr {n}\n")).collect();
    assert_eq!(bundle.log(), expected);
}

#[test]
fn a_reader_that_goes_gives_the_writer_sigpipe() {
    let bundle = Bundle::new("yes; exit $?");
    let mut run = bundle.command("run").stdout(Stdio::piped()).spawn().unwrap();
    run.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(141));
}

#[test]
fn preserved_descriptors_are_relayed_and_no_others() {
    let bundle = Bundle::new("cat <&3 >&4; ls /proc/1/fd >&4; true");
    fs::write(bundle.path("in"), "through\n").unwrap();
    let run = bundle.command("run --preserve-fds 2");
    let mut shell = Command::new("sh");
    shell.current_dir(bundle.path("")).args(["-c", r#"exec "$@" 3<in 4>out 5<in"#, "sh"]);
    succeed(shell.arg(run.get_program()).args(run.get_args()));
    let out = fs::read_to_string(bundle.path("out")).unwrap();
    assert_eq!(
        out.lines().filter(|line| line.len() != 2).collect::<Vec<_>>(),
        ["through", "0", "1", "2", "3", "4"]
    );
}

#[test]
fn a_foreground_terminal_leaves_carriage_returns_to_the_callers_own() {
    let mut bundle = Bundle::new("echo one; echo two");
    let run = bundle.set("process.terminal", true).command("run");
    let words = std::iter::once(run.get_program()).chain(run.get_args());
    let line: String = words.map(|word| format!("'{}' ", word.display())).collect();
    let mut script = Command::new("script");
    script.args(["-qec", &format!("{line} </dev/null | tee copy"), "/dev/null"]);
    let mut script = script
        .current_dir(bundle.path(""))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let shown = std::io::read_to_string(script.stdout.take().unwrap()).unwrap();
    assert!(script.wait().unwrap().success());
    assert_eq!(shown, "one\r\ntwo\r\n");
    assert_eq!(fs::read_to_string(bundle.path("copy")).unwrap(), "one\ntwo\n");
}

//! Tests that a vCPU's request does not keep the other vCPUs from the server.

use std::ops::ControlFlow;
use std::sync::mpsc;
use std::time::Duration;

use agentvm::fs::wire::*;
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::IntoBytes;

use crate::guest::Guest;

const LIMIT: Duration = Duration::from_secs(60);

#[test]
fn others_are_answered_while_one_thread_waits_in_a_local_read() {
    let mut guest = Guest::new("echo slow >slow; echo quick >work/quick");
    let slow = guest.node("slow");
    // Each read of the file, once it is opened, waits for our permission.
    let gate = Fanotify::init(InitFlags::FAN_CLASS_CONTENT, EventFFlags::O_RDONLY).unwrap();
    let (add, reads) = (MarkFlags::FAN_MARK_ADD, MaskFlags::FAN_ACCESS_PERM);
    gate.mark(add, reads, rustix::fs::CWD, Some(&guest.path("slow"))).unwrap();
    guest.open(slow).unwrap();

    let header = InHeader { opcode: opcode::READ, node: slow, ..InHeader::default() };
    let read = TransferIn { handle: 2, size: 4, ..TransferIn::default() };
    let (mut request, mut reply) = ([header.as_bytes(), read.as_bytes()].concat(), [0; 20]);
    let accepted = guest.server.accept(&[request.as_mut_slice().into()], &[]);
    let ControlFlow::Continue(accepted) = accepted else { panic!("the read was refused") };
    let vcpu = std::thread::spawn(move || {
        let (request, buffers) = ([request.as_mut_slice().into()], [reply.as_mut_slice().into()]);
        accepted.answer(&request, &buffers).wait(&request, &buffers);
        reply
    });

    let limit = Timespec::try_from(LIMIT).unwrap();
    assert_eq!(poll(&mut [PollFd::new(&gate, PollFlags::IN)], Some(&limit)), Ok(1));
    // Closing the gate lets the read go on, so a server that is held up fails and does not hang.
    let (done, is_done) = mpsc::channel();
    let keeper = std::thread::spawn(move || {
        let _gate = gate;
        is_done.recv_timeout(LIMIT)
    });
    let [work, quick] = ["work", "work/quick"].map(|path| guest.node(path));
    assert_eq!(guest.read(quick).unwrap(), b"quick\n");
    guest.create(work, "new", 0o644, 0).unwrap();
    assert!(!vcpu.is_finished());
    done.send(()).unwrap();
    keeper.join().unwrap().unwrap();
    assert!(vcpu.join().unwrap().ends_with(b"slow"));
}

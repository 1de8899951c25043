//! Tests mounts that a worker serves. ramfs stands for them, since it is not listed as local.

use agentvm::fs::wire::*;
use agentvm::fs::{Outcome, Queue};
use agentvm_sys::record_lock::Kind;
use libc::{IN_CLOSE_WRITE, IN_MODIFY};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::guest::{Guest, c};
use crate::locks::{host_file, host_lock};

const REMOTE: &str =
    "mkdir far; mount -t ramfs far far; mkdir far/dir; echo text | tee near >far/file";

/// Hands the server a request, and runs no job.
fn begin(guest: &mut Guest, opcode: u32, node: u64, body: &[u8]) -> Outcome {
    let header = InHeader { opcode, node, ..InHeader::default() };
    let (mut request, mut reply) = ([header.as_bytes(), body].concat(), [0; 4096]);
    guest.server.handle(&[request.as_mut_slice().into()], &[reply.as_mut_slice().into()])
}

fn is_for_worker(outcome: Outcome) -> bool {
    matches!(outcome, Outcome::Slow(job) if matches!(job.queue(), Queue::Requests(_)))
}

#[test]
fn only_requests_for_a_remote_mount_go_to_a_worker() {
    let mut guest = Guest::new(REMOTE);
    assert!(is_for_worker(begin(&mut guest, opcode::LOOKUP, ROOT, &c("far"))));
    let [near, far] = ["near", "far/file"].map(|path| guest.node(path));
    assert!(is_for_worker(begin(&mut guest, opcode::LOOKUP, ROOT, &c("far"))));
    assert!(is_for_worker(begin(&mut guest, opcode::GETATTR, far, &[])));
    assert!(matches!(begin(&mut guest, opcode::GETATTR, near, &[]), Outcome::Done(_)));
    assert!(guest.list(ROOT).contains(&("far".into(), 0)));
    assert_eq!(guest.read(far).unwrap(), b"text\n");
}

#[test]
fn a_forgotten_node_is_removed_by_the_worker() {
    let mut guest = Guest::new(REMOTE);
    let dir = guest.node("far/dir");
    assert!(matches!(begin(&mut guest, opcode::FORGET, dir, 1u64.as_bytes()), Outcome::Done(_)));
    let [job] = guest.server.backlog_jobs().try_into().ok().unwrap();
    assert!(guest.server.backlog_jobs().is_empty());
    job.run();
    assert_eq!(guest.attr(dir).err(), Some(Errno::STALE));
}

#[test]
fn the_hosts_changes_arrive_with_their_nodes_and_the_guests_do_not() {
    let mut guest = Guest::new(REMOTE);
    let [far, file] = ["far", "far/file"].map(|path| guest.node(path));
    guest.create(far, "own", 0o644, 0).unwrap();
    guest.host("echo more >>far/file");
    guest.server.poll();
    guest.server.backlog_jobs().into_iter().for_each(|job| job.run());
    let notices: Vec<_> =
        guest.notices(false).iter().map(|(it, _)| (it.events, it.child)).collect();
    assert_eq!(notices, [(IN_MODIFY, file), (IN_CLOSE_WRITE, file)]);
}

#[test]
fn locks_are_upgraded_and_released_before_the_reply() {
    let mut guest = Guest::new(REMOTE);
    let (node, host) = (guest.node("far/file"), host_file(&guest, "far/file"));
    guest.lock(node, 1, libc::F_RDLCK, [5, 5]).unwrap();
    guest.lock(node, 1, libc::F_WRLCK, [5, 5]).unwrap();
    assert!(!host_lock(&host, Kind::Shared, 5, 5));
    guest.call(opcode::RELEASE, node, &[]).unwrap();
    assert!(host_lock(&host, Kind::Exclusive, 5, 5));
}

#[test]
fn the_guest_cannot_unmount_under_a_job() {
    let mut guest = Guest::new(REMOTE);
    let job = begin(&mut guest, opcode::LOOKUP, ROOT, &c("far"));
    assert_eq!(guest.call(opcode::DESTROY, ROOT, &[]), Err(Errno::BUSY));
    drop(job);
    guest.call(opcode::DESTROY, ROOT, &[]).unwrap();
}

#[test]
fn a_read_is_whole_if_the_host_has_only_its_start_cached() {
    let mut guest = Guest::new("seq 150000 >work/file; sync work/file");
    let (node, expected) = (guest.node("work/file"), guest.host("cat work/file"));
    let file = host_file(&guest, "work/file");
    rustix::fs::fadvise(&file, 1 << 19, None, rustix::fs::Advice::DontNeed).unwrap();
    assert!(guest.read(node).unwrap() == expected.as_bytes());
}

//! Requests that no honest kernel sends, and a host that changes files under the server.

use agentvm::fs::wire::*;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::guest::{Guest, c};

#[test]
fn a_name_is_one_component() {
    let mut guest = Guest::new("touch file");
    for name in ["", ".", "..", "../work", "work/..", "/"] {
        assert_eq!(guest.call(opcode::LOOKUP, ROOT, &[&c(name)]), Err(Errno::INVAL), "{name}");
        assert_eq!(guest.create(ROOT, name, 0o644, 0).err(), Some(Errno::INVAL), "{name}");
        let rename = guest.call(opcode::RENAME, ROOT, &[ROOT.as_bytes(), &c("file"), &c(name)]);
        assert_eq!(rename, Err(Errno::INVAL), "{name}");
    }
    assert_eq!(guest.call(opcode::LOOKUP, ROOT, &[&c(&"x".repeat(256))]), Err(Errno::NAMETOOLONG));
}

#[test]
fn links_are_not_followed_and_special_files_are_not_opened() {
    let mut guest =
        Guest::new("echo kept >../outside; ln -s ../outside link; ln -s .. up; mkfifo fifo");
    let [link, up, fifo] = ["link", "up", "fifo"].map(|path| guest.node(path));
    for node in [link, fifo] {
        assert_eq!(guest.open(node).err(), Some(Errno::ACCESS));
        assert_eq!(guest.write(node, 0, 0, b"x"), Err(Errno::ACCESS));
    }
    assert_eq!(guest.call(opcode::LOOKUP, up, &[&c("outside")]), Err(Errno::NOTDIR));
    assert_eq!(guest.create(ROOT, "link", 0o644, 0).err(), Some(Errno::STALE));
    for valid in [set::MODE, set::SIZE, set::MTIME, set::UID] {
        let wanted = SetattrIn { valid, uid: 5, ..SetattrIn::default() };
        let is_refused = guest.call(opcode::SETATTR, link, &[wanted.as_bytes()]).is_err();
        assert_eq!(is_refused, valid == set::MODE || valid == set::SIZE);
    }
    assert_eq!(guest.host("find ../outside -mmin -60 -printf '%m %U %s'"), "644 0 5");
}

#[test]
fn a_device_is_not_opened_even_where_the_mount_would_allow_it() {
    let mut guest = Guest::new("mknod zero c 1 5; head -c 1 zero");
    let zero = guest.node("zero");
    assert_eq!(
        (guest.open(zero).err(), guest.read(zero).err()),
        (Some(Errno::ACCESS), Some(Errno::ACCESS))
    );
}

#[test]
fn a_node_is_never_reopened_as_another_file() {
    let mut guest = Guest::new("mkdir dir ../other; touch dir/file file ../other/file");
    let [file, nested] = ["file", "dir/file"].map(|path| guest.node(path));
    guest.host("rm -r file dir; echo new >file; ln -s ../other dir");
    assert_eq!((guest.read(file), guest.read(nested)), (Err(Errno::STALE), Err(Errno::STALE)));
}

#[test]
fn a_file_is_read_only_through_a_read_only_mount_alone() {
    let mut guest = Guest::new("touch work/file single; mount --bind -o ro work/file single");
    let [writable, single] = ["work/file", "single"].map(|path| guest.node(path));
    guest.write(writable, 0, 0, b"text").unwrap();
    assert_eq!(guest.write(single, 0, 0, b"no"), Err(Errno::ROFS));
    assert_eq!(guest.read(single).unwrap(), b"text");
}

#[test]
fn any_request_gets_a_well_formed_reply_or_none() {
    // Small numbers and short names reach much further into the server than random bytes do.
    let word =
        prop_oneof![4 => 0..4u32, 2 => 0x61..0x65u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    let opcode = prop_oneof![20 => 1..54u32, 1 => Just(opcode::NOTICES)];
    let opcode = opcode.prop_filter("ends the session", |op| ![26, 38].contains(op));
    let requests = (opcode, 0..8u64, prop::collection::vec(word, 0..30), 0..400usize);
    let guest = Guest::new("mount -o remount,size=1m .; umount work; mkdir a; touch b; ln -s .. c");
    let guest = std::cell::RefCell::new(guest);
    let config =
        ProptestConfig { cases: 10_000, rng_seed: RngSeed::Fixed(1), ..Default::default() };
    let each = |(opcode, node, body, room): (u32, u64, Vec<u32>, usize)| {
        let header = InHeader { opcode, node, ..InHeader::default() };
        let reply = guest.borrow_mut().send([header.as_bytes(), body.as_bytes()].concat(), room);
        let stated = reply
            .first_chunk()
            .map_or(0, |len| (u32::from_le_bytes(*len) & !(news::CURRENT | news::NONE)) as usize);
        prop_assert_eq!((stated, reply.is_empty()), (reply.len(), room < 16));
        Ok(())
    };
    TestRunner::new(config).run(&requests, each).unwrap();
    assert_eq!(guest.borrow().host("ls .."), "view\nwork\n");
}

//! Tests what lets the guest skip requests: the flags in replies, and what replies carry besides.

use agentvm::fs::wire::*;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::guest::{Guest, c};

fn make_directory(guest: &mut Guest, parent: u64, name: &str) -> EntryOut {
    let wanted = MkdirIn { mode: 0o755, umask: 0 };
    guest.ask(opcode::MKDIR, parent, &[wanted.as_bytes(), &c(name)]).unwrap()
}

/// Sends a request with room for `len` bytes and then a file's attributes, and returns those.
fn times_after(guest: &mut Guest, opcode: u32, node: u64, body: &[&[u8]], len: usize) -> Attr {
    let header = InHeader { opcode, node, ..InHeader::default() };
    let room = size_of::<OutHeader>() + len + size_of::<Attr>();
    let reply = guest.send([header.as_bytes(), &body.concat()].concat(), room);
    assert_eq!(reply.len(), room);
    Attr::read_from_suffix(&reply).unwrap().1
}

#[test]
fn the_cache_is_current_only_while_no_notice_waits() {
    let mut guest = Guest::new("");
    let work = guest.node("work");
    let own = guest.create(work, "own", 0o644, 0).unwrap().node;
    assert_eq!(guest.news, news::CURRENT);
    guest.write(own, 0, 0, b"text").unwrap();
    assert_eq!(guest.news, news::NONE);

    guest.host("touch work/theirs");
    guest.create(work, "next", 0o644, 0).unwrap();
    assert_eq!(guest.news, 0);
    guest.write(own, 0, 0, b"text").unwrap();
    assert_eq!(guest.news, 0);
    guest.notices(false);
    assert_eq!(guest.news, 0);
    guest.node("work/theirs");
    assert_eq!(guest.news, news::CURRENT);
}

#[test]
fn a_change_through_one_mount_is_news_to_another() {
    let mut guest = Guest::new("mkdir again; mount --bind work again; touch work/file");
    let [work, _] = ["work", "again"].map(|path| guest.node(path));
    guest.call(opcode::UNLINK, work, &[&c("file")]).unwrap();
    assert_eq!(guest.news, 0);
}

#[test]
fn an_older_kernel_gets_no_flags() {
    let mut guest = Guest::with_features("", !feature::CURRENT);
    let work = guest.node("work");
    assert_eq!(make_directory(&mut guest, work, "new").attr.flags & hint::EMPTY, 0);
    assert_eq!(guest.news, 0);
}

#[test]
fn only_a_new_directory_that_is_watched_is_called_empty() {
    let mut guest = Guest::new("mkdir work/old far; mount -t ramfs far far");
    let [work, far] = ["work", "far"].map(|path| guest.node(path));
    let entries = [
        make_directory(&mut guest, work, "new"),
        make_directory(&mut guest, far, "new"),
        guest.look_up("work/old"),
    ];
    assert_eq!(entries.map(|entry| entry.attr.flags & hint::EMPTY), [hint::EMPTY, 0, 0]);
}

#[test]
fn an_unlink_forgets_an_unused_file_only_if_it_succeeds() {
    let mut guest = Guest::new("touch work/file");
    let [work, file] = ["work", "work/file"].map(|path| guest.node(path));
    let unused = ForgetOne { node: file, lookups: 1 };
    let unlink = |guest: &mut Guest, name| {
        guest.call(opcode::UNLINK, work, &[&c(name), unused.as_bytes()]).map(drop)
    };
    assert_eq!(unlink(&mut guest, "absent"), Err(Errno::NOENT));
    assert!(guest.attr(file).is_ok());
    assert_eq!(unlink(&mut guest, "file"), Ok(()));
    assert_eq!(guest.attr(file).err(), Some(Errno::STALE));
    assert_eq!(guest.host("ls work"), "");
}

#[test]
fn a_write_and_a_create_return_the_times_that_they_have_set() {
    let mut guest = Guest::new("touch -d @1 work");
    let work = guest.node("work");
    let create = CreateIn { flags: 2, mode: libc::S_IFREG | 0o666, umask: 0o22, open_flags: 0 };
    let len = size_of::<EntryOut>() + size_of::<OpenOut>();
    let directory =
        times_after(&mut guest, opcode::CREATE, work, &[create.as_bytes(), &c("file")], len);
    let modified = |attr: Attr| format!("{}.{:09}\n", attr.mtime, attr.mtime_nsec);
    assert_eq!(modified(directory), guest.host("stat -c %.9Y work"));

    let file = guest.node("work/file");
    let write = TransferIn { handle: 2, size: 4, ..TransferIn::default() };
    let body = [write.as_bytes(), b"text"];
    let written = times_after(&mut guest, opcode::WRITE, file, &body, size_of::<Size>());
    assert_eq!(modified(written), guest.host("stat -c %.9Y work/file"));
    assert_eq!((written.size, written.flags), (4, hint::PAGES_VALID));

    guest.host("echo more >>work/file");
    assert_eq!(times_after(&mut guest, opcode::WRITE, file, &body, size_of::<Size>()).flags, 0);
}

#[test]
fn the_umask_applies_where_the_guest_knows_of_no_default_acl() {
    let mut guest = Guest::new("");
    let work = guest.node("work");
    let mode = libc::S_IFREG | 0o666;
    let create = CreateIn { flags: 2, mode, umask: 0o27, open_flags: KNOWS_NO_XATTRS };
    let made: EntryOut = guest.ask(opcode::CREATE, work, &[create.as_bytes(), &c("file")]).unwrap();
    assert_eq!(made.attr.mode & 0o777, 0o640);
    assert_ne!(made.attr.flags & hint::NO_XATTRS, 0);
}

//! Hidden files, and the guest's own files under hidden names.

use std::fs::{self, File};
use std::os::fd::AsFd;

use agentvm::fs::NewSegment;
use agentvm::fs::undo_log::Rewind;
use agentvm::fs::wire::*;
use agentvm::fs::{HidePatterns, ShareOptions};
use proptest::prelude::*;
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::deeds;
use crate::guest::{Guest, c};

fn share_options() -> ShareOptions {
    let hidden = HidePatterns::parse(&[".env", "*.pem", "keys", "!public/*.pem"]).unwrap();
    ShareOptions { hidden, ..ShareOptions::default() }
}

/// A guest, and the node of its mount.
fn hiding(script: &str) -> (Guest, u64) {
    let mut guest = Guest::guarded(script, u64::MAX, |_| share_options());
    let work = guest.node("work");
    (guest, work)
}

fn make(guest: &mut Guest, parent: u64, name: &str, bytes: &[u8]) -> u64 {
    let node = guest.create(parent, name, 0o644, 0).unwrap().node;
    guest.write(node, 0, 0, bytes).unwrap();
    node
}

fn rename(guest: &mut Guest, parent: u64, old: &str, new: &str) -> Result<()> {
    guest.call(opcode::RENAME, parent, &[parent.as_bytes(), &c(old), &c(new)]).map(drop)
}

fn truncate(guest: &mut Guest, node: u64, size: u64) -> Result<()> {
    let wanted = SetattrIn { valid: set::SIZE, size, ..SetattrIn::default() };
    guest.call(opcode::SETATTR, node, &[wanted.as_bytes()]).map(drop)
}

fn names(guest: &mut Guest, directory: u64) -> Vec<String> {
    let mut names: Vec<_> = guest.list(directory).into_iter().map(|(name, _)| name).collect();
    names.sort();
    names.split_off(2)
}

/// The guest as a snapshot that is taken now would restore it, after `between`.
fn restored(guest: &mut Guest, between: impl FnOnce(&mut Guest)) -> Guest {
    let state = guest.server.save().unwrap();
    between(guest);
    let mut next = guest.guarded_successor(share_options());
    next.server.restore(state).unwrap();
    next
}

#[test]
fn no_request_reaches_a_hidden_file() {
    let script = "mkdir work/ci; touch .env work/.env work/plain work/ci/key";
    let hidden = HidePatterns::parse(&[".env", "ci/key"]).unwrap();
    let mut guest =
        Guest::guarded(script, u64::MAX, |_| ShareOptions { hidden, ..ShareOptions::default() });
    let [work, ci, _] = ["work", "work/ci", ".env"].map(|path| guest.node(path));
    assert_eq!(["work/.env", "work/ci/key"].map(|path| guest.look_up(path).node), [0, 0]);
    assert_eq!([work, ci].map(|directory| guest.list(directory).len()), [4, 2]);

    assert_eq!(guest.call(opcode::UNLINK, work, &[&c(".env")]), Err(Errno::ACCESS));
    assert_eq!(guest.create(work, ".env", 0o644, 0).err(), Some(Errno::ACCESS));
    guest.node("work/plain");
    for (old, new, errno) in
        [(".env", "x", Errno::NOENT), ("plain", ".env", Errno::ACCESS), ("ci", "x", Errno::XDEV)]
    {
        assert_eq!(
            guest.call(opcode::RENAME, work, &[work.as_bytes(), &c(old), &c(new)]),
            Err(errno)
        );
    }
    guest.host("echo secret >work/.env");
    assert!(guest.notices(false).iter().all(|(_, name)| name != ".env"));
}

#[test]
fn an_exception_shows_its_files_and_no_move_adds_to_them() {
    let (mut guest, work) =
        hiding("cd work; mkdir -p a/public private; touch a/public/a.pem private/b.pem");
    guest.node("work/a/public/a.pem");
    guest.node("work/private");
    assert_eq!(rename(&mut guest, work, "private", "public"), Err(Errno::XDEV));
    assert_eq!(rename(&mut guest, work, "private", "other"), Ok(()));
    assert_eq!(guest.look_up("work/other/b.pem").node, 0);
}

#[test]
fn the_guest_has_the_use_of_its_own_files() {
    let (mut guest, work) = hiding("echo secret >work/host.pem");
    let first = make(&mut guest, work, "a.pem", b"first");
    assert_eq!(guest.read(first).unwrap(), b"first");
    let second = make(&mut guest, work, "draft", b"second");
    assert_eq!(rename(&mut guest, work, "draft", "host.pem"), Err(Errno::ACCESS));
    rename(&mut guest, work, "draft", "a.pem").unwrap();
    rename(&mut guest, work, "a.pem", "b.pem").unwrap();
    guest.write(second, 0, libc::O_APPEND, b"!").unwrap();
    assert_eq!(names(&mut guest, work), ["b.pem"]);

    let mut next = restored(&mut guest, |_| {});
    assert_eq!(next.node("work/b.pem"), second);
    assert_eq!([first, second].map(|it| next.read(it).unwrap()), [&b"first"[..], b"second!"]);
    assert_eq!(next.write(second, 16 << 20, 0, b"x"), Err(Errno::FBIG));
    next.call(opcode::UNLINK, work, &[&c("b.pem")]).unwrap();
    assert_eq!(next.host("ls work; cat work/host.pem"), "host.pem\nsecret\n");
}

#[test]
fn whatever_the_host_writes_there_is_hidden_again() {
    for script in [
        "echo secret >.env",
        "echo secret >>.env",
        "touch -r .env t; printf SECRET | dd of=.env conv=notrunc; touch -r t .env; rm t",
        "cp -a .env t; echo secret >t; mv t .env",
    ] {
        let (mut guest, work) = hiding("true");
        let node = make(&mut guest, work, ".env", b"guest\n");
        let mut next =
            restored(&mut guest, |guest| drop(guest.host(&format!("cd work; {script}"))));
        let secret = guest.host("cat work/.env");
        let heard = guest.notices(false);
        let heard = heard.iter().filter(|(_, name)| name == ".env").map(|(it, _)| it.events);
        assert_eq!(heard.collect::<Vec<_>>(), [libc::IN_DELETE], "{script}");

        for guest in [&mut guest, &mut next] {
            // A file that has been replaced is still the guest's, and no longer has the name.
            let is_replaced = script.contains("mv") && guest.read(node) == Ok(b"guest\n".into());
            assert_eq!((guest.look_up("work/.env").node, names(guest, work).len()), (0, 0));
            if !is_replaced {
                assert_eq!(guest.read(node), Err(Errno::STALE), "{script}");
                assert_eq!(guest.attr(node).err(), Some(Errno::STALE));
                assert_eq!(guest.write(node, 0, 0, b"x"), Err(Errno::STALE));
                assert_eq!(truncate(guest, node, 0), Err(Errno::STALE));
            }
            assert_eq!(rename(guest, work, ".env", "x"), Err(Errno::NOENT));
            assert_eq!(guest.call(opcode::UNLINK, work, &[&c(".env")]), Err(Errno::ACCESS));
        }
        assert_eq!(guest.host("cat work/.env"), secret);
    }
}

#[test]
fn a_hidden_name_never_shares_its_file_with_a_visible_one() {
    let (mut guest, work) = hiding("cd work; touch linked; ln linked twin; ln -s plain symlink");
    let [own, plain] = [".env", "plain"].map(|name| make(&mut guest, work, name, b""));
    let mut link = |node: u64, name| guest.call(opcode::LINK, work, &[node.as_bytes(), &c(name)]);
    assert_eq!([link(own, "x"), link(plain, "a.pem")], [Err(Errno::XDEV), Err(Errno::XDEV)]);
    assert_eq!(guest.call(opcode::SYMLINK, work, &[&c("a.pem"), &c("x")]), Err(Errno::ACCESS));
    let copy = CopyIn { target: plain, target_handle: 2, length: 9, ..CopyIn::default() };
    assert_eq!(guest.call(opcode::COPY_FILE_RANGE, own, &[copy.as_bytes()]), Err(Errno::OPNOTSUPP));
    for (old, new, errno) in [
        (".env", "x", Errno::XDEV),
        ("linked", "a.pem", Errno::XDEV),
        ("symlink", "a.pem", Errno::ACCESS),
    ] {
        guest.node(&format!("work/{old}"));
        assert_eq!(rename(&mut guest, work, old, new), Err(errno), "{old}");
    }
}

#[test]
fn the_mark_is_out_of_the_guests_reach() {
    let (mut guest, work) = hiding("true");
    let (node, mark) = (make(&mut guest, work, ".env", b""), c("user.agentvm.guest.v1"));
    let (room, set) = (Size { size: 99, padding: 0 }, SetxattrIn::default());
    assert_eq!(guest.call(opcode::LISTXATTR, node, &[room.as_bytes()]), Ok(Vec::new()));
    assert_eq!(guest.call(opcode::SETXATTR, node, &[set.as_bytes(), &mark]), Err(Errno::OPNOTSUPP));
    assert_eq!(guest.call(opcode::REMOVEXATTR, node, &[&mark]), Err(Errno::OPNOTSUPP));
}

#[test]
fn a_file_system_that_keeps_no_mark_refuses_the_name() {
    let (mut guest, work) = hiding("mount -t ramfs ramfs work");
    assert_eq!(guest.create(work, ".env", 0o644, 0).err(), Some(Errno::ACCESS));
    assert_eq!(guest.host("ls -A work"), "");
}

#[test]
fn the_guests_own_folder_shows_only_its_own_files() {
    let (mut guest, work) = hiding("true");
    let mode = MkdirIn { mode: 0o755, umask: 0 };
    let keys =
        guest.ask::<EntryOut>(opcode::MKDIR, work, &[mode.as_bytes(), &c("keys")]).unwrap().node;
    make(&mut guest, keys, "own", b"own");
    guest.host("mkdir work/keys/more; echo secret >work/keys/host");
    assert_eq!([work, keys].map(|it| names(&mut guest, it)), [["keys"], ["own"]]);
    assert_eq!(guest.look_up("work/keys/host").node, 0);
    assert_eq!(rename(&mut guest, work, "keys", "open"), Err(Errno::XDEV));
}

#[test]
fn a_rewind_gives_the_guest_its_own_files_back() {
    let (mut guest, work) = hiding("mkdir work/package");
    let package = guest.node("work/package");
    let [changed, removed] = ["a.pem", "b.pem"].map(|it| make(&mut guest, work, it, b"old"));
    let moved = make(&mut guest, package, "c.pem", b"old");
    let mut next = restored(&mut guest, |guest| {
        let log = [tempfile::tempfile().unwrap()];
        let segment = NewSegment::required(log[0].try_clone().unwrap(), u64::MAX);
        guest.server.recorder().record(Some(segment)).unwrap();
        let time = agentvm_protocol::wall_clock().as_nanos().try_into().unwrap();
        guest.write(changed, 1, 0, b"newer").unwrap();
        guest.call(opcode::UNLINK, work, &[&c("b.pem")]).unwrap();
        make(guest, work, "draft", b"new");
        rename(guest, work, "draft", "d.pem").unwrap();
        rename(guest, work, "package", "stash").unwrap();

        let root = File::open(guest.path("")).unwrap();
        let rewind = Rewind::plan(root.as_fd(), &log, time).unwrap();
        assert!(rewind.plan.conflicts.is_empty());
        rewind.apply((tempfile::tempfile().unwrap(), true), |_, _| {}).unwrap();
    });
    assert_eq!(names(&mut next, work), ["a.pem", "b.pem", "package"]);
    assert_eq!([changed, removed, moved].map(|it| next.read(it).unwrap()), [b"old"; 3]);
}

proptest! {
    #![proptest_config(deeds::cases(32))]

    #[test]
    fn an_own_file_takes_writes_as_any_other_does(
        steps in prop::collection::vec((0..9000u64, prop::option::of(0..5000usize), any::<u8>()), 0..20),
    ) {
        let (mut guest, work) = hiding("true");
        let nodes = ["a.pem", "plain"].map(|name| make(&mut guest, work, name, b""));
        for (offset, len, byte) in steps {
            let flags = if byte % 4 == 0 { libc::O_APPEND } else { 0 };
            for node in nodes {
                match len {
                    Some(len) => guest.write(node, offset, flags, &vec![byte; len]).map(drop),
                    None => truncate(&mut guest, node, offset),
                }.unwrap();
            }
            prop_assert_eq!(guest.read(nodes[0]), guest.read(nodes[1]));
        }
        prop_assert_eq!(guest.node("work/a.pem"), nodes[0]);
        prop_assert_eq!(fs::read(guest.path("work/a.pem")).ok(), guest.read(nodes[1]).ok());
    }
}

//! POSIX behaviour.

use std::collections::BTreeSet;

use agentvm::fs::wire::*;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::guest::{Guest, c};

#[test]
fn a_megabyte_goes_each_way_in_one_request() {
    let mut guest = Guest::new("");
    let work = guest.node("work");
    let file = guest.create(work, "file", 0o644, 0).unwrap().node;
    let data: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    // The buffers are not aligned, which the host's O_DIRECT would refuse.
    assert_eq!(guest.write(file, 0, libc::O_DIRECT, &data), Ok(1 << 20));
    guest
        .call(opcode::FSYNC, file, &[FsyncIn { handle: 2, ..FsyncIn::default() }.as_bytes()])
        .unwrap();
    assert!(std::fs::read(guest.path("work/file")).unwrap() == data);
    assert!(guest.read(file).unwrap() == data);
}

#[test]
fn new_files_get_the_owner_and_mode_that_linux_gives() {
    let mut guest = Guest::new("install -d -m 2700 -g 2000 work/shared");
    let (work, shared) = (guest.node("work"), guest.node("work/shared"));
    (guest.uid, guest.gid) = (1000, 1001);
    guest.create(work, "file", 0o666, 0o027).unwrap();
    guest.create(shared, "file", 0o4777, 0o022).unwrap();
    let mkdir = MkdirIn { mode: 0o777, umask: 0o027 };
    guest.call(opcode::MKDIR, shared, &[mkdir.as_bytes(), &c("dir")]).unwrap();
    guest.call(opcode::SYMLINK, work, &[&c("link"), &c("../no where")]).unwrap();
    (guest.uid, guest.gid) = (0, 0);
    guest.create(work, "roots", 0o600, 0).unwrap();
    assert_eq!(
        guest.host("cd work; stat -c '%u:%g %a' file shared/file shared/dir link roots"),
        "1000:1001 640\n1000:2000 4755\n1000:2000 2750\n1000:1001 777\n0:0 600\n"
    );
}

#[test]
fn a_default_acl_takes_the_place_of_the_umask() {
    let mut guest = Guest::new("mkdir work/dir");
    let entry = guest.look_up("work/dir");
    assert_ne!(entry.attr.flags & hint::NO_XATTRS, 0);
    // Version 2; then the owner, the group and others, each with all rights.
    let acl = [2, 7 << 16 | 1, u32::MAX, 7 << 16 | 4, u32::MAX, 7 << 16 | 32, u32::MAX];
    let set = SetxattrIn { size: 28, ..SetxattrIn::default() };
    let name = c("system.posix_acl_default");
    guest.call(opcode::SETXATTR, entry.node, &[set.as_bytes(), &name, acl.as_bytes()]).unwrap();
    assert_eq!(guest.create(entry.node, "file", 0o666, 0o077).unwrap().attr.mode & 0o777, 0o666);
    assert_eq!(guest.attr(entry.node).unwrap().flags & hint::NO_XATTRS, 0);
    let mut get = |size| {
        guest.call(opcode::GETXATTR, entry.node, &[Size { size, padding: 0 }.as_bytes(), &name])
    };
    assert_eq!((get(28), get(27)), (Ok(acl.as_bytes().to_vec()), Err(Errno::RANGE)));
}

#[test]
fn a_users_write_clears_privilege_bits_that_the_guest_did_not_know_of() {
    let mut guest = Guest::new("touch work/file");
    let file = guest.node("work/file");
    guest.host("chmod 6777 work/file");
    guest.write(file, 0, 0, b"root").unwrap();
    assert_eq!(guest.attr(file).unwrap().mode & 0o7777, 0o6777);
    guest.uid = 1000;
    guest.write(file, 0, 0, b"user").unwrap();
    assert_eq!(guest.attr(file).unwrap().mode & 0o7777, 0o777);
}

#[test]
fn an_append_follows_the_hosts() {
    let mut guest = Guest::new("touch work/log");
    let log = guest.node("work/log");
    guest.host("echo host >>work/log");
    guest.write(log, 0, libc::O_APPEND, b"guest\n").unwrap();
    assert_eq!(guest.host("cat work/log"), "host\nguest\n");
}

#[test]
fn a_nameless_file_can_be_used_and_then_named() {
    let mut guest = Guest::new("");
    let work = guest.node("work");
    let create = CreateIn { flags: 2, mode: 0o100_640, ..CreateIn::default() };
    let file: EntryOut = guest.ask(opcode::TMPFILE, work, &[create.as_bytes(), &c("/")]).unwrap();
    guest.write(file.node, 0, 0, b"complete").unwrap();
    assert_eq!(guest.host("ls work"), "");
    let named: EntryOut = guest.ask(opcode::LINK, work, &[file.node.as_bytes(), &c("a")]).unwrap();
    assert_eq!((named.node, named.attr.nlink), (file.node, 1));
    assert_eq!(guest.host("cat work/a"), "complete");
}

#[test]
fn nodes_follow_renames_and_outlive_their_names() {
    let mut guest = Guest::new("mkdir a b; echo one >a/file; echo two >b/file");
    let [a, b, one, two] = ["a", "b", "a/file", "b/file"].map(|path| guest.node(path));
    guest.call(opcode::RENAME, a, &[b.as_bytes(), &c("file"), &c("file")]).unwrap();
    guest.call(opcode::RENAME, ROOT, &[a.as_bytes(), &c("b"), &c("moved")]).unwrap();
    assert_eq!(guest.read(one).unwrap(), b"one\n");
    assert_eq!(guest.read(two).unwrap(), b"two\n");
    assert_eq!(guest.attr(two).unwrap().nlink, 0);
    guest.call(opcode::FORGET, two, &[1u64.as_bytes()]).unwrap();
    assert_eq!(guest.read(two), Err(Errno::STALE));
}

#[test]
fn inode_numbers_are_shared_by_links_and_by_nothing_else() {
    let mut guest = Guest::new(
        "for d in x y; do mkdir $d; mount -t tmpfs $d $d; touch $d/file; done; ln x/file x/link",
    );
    assert_eq!(guest.host("stat -c %i x/file"), guest.host("stat -c %i y/file"));
    let [x, link, y] = ["x/file", "x/link", "y/file"].map(|path| guest.look_up(path));
    assert_eq!((x.node, x.attr.ino), (link.node, link.attr.ino));
    assert_ne!(x.attr.ino, y.attr.ino);
}

#[test]
fn a_change_to_an_images_hard_link_goes_to_that_name() {
    let mut guest = Guest::new(
        "mkdir ../lower ../upper ../scratch merged; touch ../lower/a; ln ../lower/a ../lower/b
         mount -t overlay -o lowerdir=../lower,upperdir=../upper,workdir=../scratch,index=off x merged
         sleep 0.02",
    );
    let [a, b] = ["merged/a", "merged/b"].map(|path| guest.look_up(path));
    assert_eq!(a.attr.ino, b.attr.ino);
    let chmod = SetattrIn { valid: set::MODE, mode: 0o600, ..SetattrIn::default() };
    guest.call(opcode::SETATTR, a.node, &[chmod.as_bytes()]).unwrap();
    assert_eq!(guest.host("stat -c %a merged/a merged/b"), "600\n644\n");
    assert_eq!([guest.node("merged/a"), guest.node("merged/b")], [a.node, b.node]);
}

#[test]
fn more_files_than_descriptors_can_be_listed_and_held_open() {
    let mut guest = Guest::new("cd work; for n in $(seq 5000); do echo $n >$n; done");
    let work = guest.node("work");
    let files: BTreeSet<_> = guest.list(work).into_iter().filter(|entry| entry.1 != 0).collect();
    assert_eq!(files.len(), 5000);
    let (removed, gone) = files.first().unwrap();
    guest.open(*gone).unwrap();
    guest.call(opcode::UNLINK, work, &[&c(removed)]).unwrap();
    for (_, node) in &files {
        guest.open(*node).unwrap();
    }
    let held = std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter(|entry| {
        entry.path().read_link().is_ok_and(|target| target.starts_with(guest.path("")))
    });
    assert!(held.count() <= 3100);
    for (name, node) in &files {
        assert_eq!(guest.read(*node).unwrap(), format!("{name}\n").as_bytes());
    }
}

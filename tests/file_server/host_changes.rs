//! Tests how the guest learns of the host's changes: watches, notifications and cache timeouts.

use std::io::Read;

use agentvm::fs::wire::*;
use libc::{IN_CLOSE_WRITE, IN_CREATE, IN_DELETE, IN_MODIFY, IN_MOVED_FROM, IN_MOVED_TO};
use rustix::io::Errno;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};
use zerocopy::IntoBytes;

use crate::guest::{Guest, PROGRAMS, c};

fn events(guest: &mut Guest) -> Vec<(u32, String)> {
    guest.notices(false).into_iter().map(|(notice, name)| (notice.events, name)).collect()
}

fn hears_the_host_and_not_itself() {
    let mut guest = Guest::new("");
    let work = guest.node("work");
    let no_programs = PROGRAMS.write();
    let own = guest.create(work, "own", 0o644, 0).unwrap().node;
    guest.write(own, 0, 0, b"text").unwrap();
    guest.call(opcode::RELEASE, own, &[]).unwrap();
    drop(no_programs);
    guest.call(opcode::RENAME, work, &[work.as_bytes(), &c("own"), &c("mine")]).unwrap();
    guest.server.poll();
    assert!(guest.doorbell.read(&mut [0]).is_err());

    guest.host("echo one >work/file");
    guest.server.poll();
    assert_eq!(guest.doorbell.read(&mut [0; 8]).unwrap(), 1);
    assert_eq!(
        events(&mut guest),
        [IN_CREATE, IN_MODIFY, IN_CLOSE_WRITE].map(|it| (it, "file".into()))
    );

    guest.host("mv work/mine work/moved");
    let [(from, _), (to, name)] = guest.notices(false).try_into().unwrap();
    assert_eq!((from.events, to.events, from.cookie), (IN_MOVED_FROM, IN_MOVED_TO, to.cookie));
    assert_eq!((to.node, to.child, name.as_str()), (work, own, "moved"));
    assert_eq!(guest.read(own).unwrap(), b"text");

    guest.host("rm work/file");
    assert_eq!(events(&mut guest), [(IN_DELETE, "file".into())]);
}

#[test]
fn fanotify_hears_the_host_and_not_itself() {
    hears_the_host_and_not_itself();
}

#[test]
fn inotify_hears_the_host_and_not_itself() {
    // This thread sees a kernel without fanotify.
    let (rules, absent) = ([(libc::SYS_fanotify_init, vec![])], libc::ENOSYS.cast_unsigned());
    let (allow, refuse) = (SeccompAction::Allow, SeccompAction::Errno(absent));
    let filter = SeccompFilter::new(
        rules.into(),
        allow,
        refuse,
        TargetArch::try_from(std::env::consts::ARCH).unwrap(),
    )
    .unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
    hears_the_host_and_not_itself();
}

#[test]
fn an_overlay_directory_is_still_heard_after_it_is_copied_up() {
    let mut guest = Guest::new(
        "mkdir -p ../lower/dir ../upper ../scratch merged
         mount -t overlay -o lowerdir=../lower,upperdir=../upper,workdir=../scratch overlay merged",
    );
    let dir = guest.node("merged/dir");
    guest.host("mkfifo merged/dir/new");
    let (notice, name) = guest.notices(false).swap_remove(0);
    assert_eq!((notice.node, notice.events, name.as_str()), (dir, IN_CREATE, "new"));
}

#[test]
fn a_file_that_is_a_mount_is_watched_itself() {
    let mut guest = Guest::new("touch ../source single; mount --bind ../source single");
    let single = guest.look_up("single");
    assert!(single.attr_valid > 1);
    guest.host("echo new >>../source");
    let (notice, _) = guest.notices(false).swap_remove(0);
    assert_eq!((notice.kind, notice.node, notice.events), (notice::INODE, single.node, IN_MODIFY));
}

#[test]
fn only_what_a_watch_covers_is_cached_for_long() {
    let script = "touch work/file work/linked; ln ../work/linked ../elsewhere";
    let mut guest = Guest::new(script);
    assert!(guest.look_up("work/file").attr_valid > 1);
    assert!(guest.look_up("work/absent").entry_valid > 1);
    assert!(guest.notices(true).is_empty());
    assert_eq!(guest.look_up("work/linked").attr_valid, 1);
    assert_eq!(guest.notices(true)[0].0.kind, notice::EXPIRE_SHORT);

    let file = Guest::with_features(script, !feature::PATCHED).look_up("work/file");
    assert_eq!((file.entry_valid, file.attr_valid, file.attr.flags), (1, 1, 0));
}

#[test]
fn an_open_notices_what_no_watch_reported() {
    let mut guest = Guest::new("touch work/file");
    let file = guest.node("work/file");
    guest.write(file, 0, 0, b"own").unwrap();
    assert_ne!(guest.open(file).unwrap().open_flags & OPEN_KEEP_CACHE, 0);
    guest.host("ln ../work/file ../link; echo changed >../link");
    assert_eq!(guest.open(file).unwrap().open_flags & OPEN_KEEP_CACHE, 0);
    guest.host("touch ../new; mv ../new work/file");
    assert_eq!(guest.open(file).err(), Some(Errno::STALE));
    assert_eq!(guest.read(file).unwrap(), b"changed\n");
}

/// Gives `work/file` new contents, as an editor does. The old file keeps its inode number in use.
fn replace(guest: &Guest, text: &str) {
    guest.host(&format!(
        "ln ../work/file ../before-{text}; printf {text} >../new; mv ../new ../work/file"
    ));
}

#[test]
fn a_call_that_is_repeated_gets_the_file_that_it_looked_up() {
    let mut guest = Guest::new("touch work/file");
    let first = guest.node("work/file");
    replace(&guest, "two");
    assert_eq!(guest.attr(first).err(), Some(Errno::STALE));
    let second = guest.node("work/file");
    replace(&guest, "three");
    assert_eq!(guest.attr(second).unwrap().size, 3);

    // This open began after the change, so it must not get that file.
    assert_eq!(guest.open(second).err(), Some(Errno::STALE));
    let third = guest.node("work/file");
    replace(&guest, "four");
    guest.open(third).unwrap();
    assert_eq!(guest.read(third).unwrap(), b"three");
}

#[test]
fn each_thread_is_told_that_a_file_was_replaced_and_may_then_open_the_old_one() {
    let mut guest = Guest::new("printf one >work/file");
    let file = guest.node("work/file");
    guest.open(file).unwrap();
    replace(&guest, "two");
    for pid in [7, 8] {
        guest.pid = pid;
        assert_eq!(guest.open(file).err(), Some(Errno::STALE));
    }
    guest.open(file).unwrap();
    assert_eq!(guest.read(file).unwrap(), b"one");
}

#[test]
fn only_a_kernel_that_asks_is_given_times_of_birth() {
    let mut guest = Guest::new("touch work/file");
    let birth = guest.host("stat -c %.9W work/file").trim().replace('.', "");
    assert_eq!(guest.look_up("work/file").generation, birth.parse::<u64>().unwrap());
    let mut released = Guest::with_features("touch work/file", !feature::BIRTH);
    assert_eq!(released.look_up("work/file").generation, 0);
}

#[test]
fn too_many_changes_expire_everything() {
    let mut guest = Guest::new("");
    guest.host("seq 17000 | xargs touch");
    let notices = guest.notices(false);
    assert_eq!(notices[0].0.kind, notice::EXPIRE_ALL);
}

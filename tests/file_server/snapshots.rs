//! Saving the server, and restoring it into another.

use agentvm::fs::State;
use agentvm::fs::wire::*;
use agentvm_sys::record_lock::Kind;
use rustix::io::Errno;

use crate::guest::{Guest, c};
use crate::locks::{host_file, host_lock};

/// Saves the server and ends it, leaving one that has yet to be restored.
fn stop(mut guest: Guest) -> (Guest, State) {
    let saved = serde_json::to_string(&guest.server.save().unwrap()).unwrap();
    (guest.successor(), serde_json::from_str(&saved).unwrap())
}

#[test]
fn nodes_numbers_and_deleted_files_survive_in_a_copy_of_the_tree() {
    let mut guest = Guest::new("mkdir dir; echo kept >dir/file; echo deleted >gone; touch lost");
    let [file, gone, lost] = ["dir/file", "gone", "lost"].map(|path| guest.look_up(path));
    guest.call(opcode::UNLINK, ROOT, &[&c("gone")]).unwrap();
    let (mut guest, state) = stop(guest);
    guest.host("cp -a dir copy; rm -r dir lost; mv copy dir; ln -s dir/file lost");
    guest.server.restore(state).unwrap();

    assert_eq!(guest.notices(false)[0].0.kind, notice::EXPIRE_ALL);
    let again = guest.look_up("dir/file");
    assert_eq!((again.node, again.attr.ino), (file.node, file.attr.ino));
    assert_eq!(guest.read(file.node).unwrap(), b"kept\n");
    assert_eq!(guest.read(gone.node).unwrap(), b"deleted\n");
    assert_eq!(guest.read(lost.node), Err(Errno::STALE));
    guest.host("mkfifo dir/new");
    assert_eq!(guest.notices(false)[0].1, "new");
}

#[test]
fn locks_are_taken_again_or_the_restore_names_the_file() {
    let mut guest = Guest::new("touch work/db");
    let node = guest.node("work/db");
    guest.lock(node, 1, libc::F_RDLCK, [5, 6]).unwrap();
    let state = guest.server.save().unwrap();
    let mut second = guest.successor();
    second.server.restore(state.clone()).unwrap();
    guest.lock(node, 1, libc::F_UNLCK, [5, 6]).unwrap();
    let host = host_file(&guest, "work/db");
    assert!(!host_lock(&host, Kind::Exclusive, 6, 6));

    second.lock(node, 1, libc::F_UNLCK, [5, 6]).unwrap();
    assert!(host_lock(&host, Kind::Exclusive, 6, 6));
    let error = guest.successor().server.restore(state).unwrap_err().to_string();
    assert!(error.contains("lock on \"/work/db\""), "{error}");
}

#[test]
fn a_saved_lock_with_an_impossible_range_is_refused() {
    let mut guest = Guest::new("touch work/db");
    let node = guest.node("work/db");
    guest.lock(node, 1, libc::F_RDLCK, [5, 6]).unwrap();
    guest.lock(node, 1, libc::F_RDLCK, [8, 9]).unwrap();
    let mut state = serde_json::to_value(guest.server.save().unwrap()).unwrap();
    for end in [1, 1 << 63, u64::MAX] {
        state["session"]["locks"][1][1]["range"]["end"] = end.into();
        let damaged = serde_json::from_value(state.clone()).unwrap();
        let error = guest.successor().server.restore(damaged).unwrap_err().to_string();
        assert!(error.contains("impossible range"), "{error}");
    }
}

#[test]
fn another_version_is_refused() {
    let state = serde_json::json!({ "version": 2, "session": null });
    let error = Guest::new("").server.restore(serde_json::from_value(state).unwrap()).unwrap_err();
    assert!(error.to_string().contains("version 2"), "{error}");
}

#[test]
fn a_deleted_directory_is_still_a_deleted_directory() {
    let mut guest =
        Guest::new("mkdir -p work/a/b; mkdir work/by-host; chmod 710 work/a/b work/by-host");
    let [work, outer, inner, by_host] =
        ["work", "work/a", "work/a/b", "work/by-host"].map(|path| guest.node(path));
    guest.list(by_host);
    guest.call(opcode::RMDIR, outer, &[&c("b")]).unwrap();
    guest.call(opcode::RMDIR, work, &[&c("a")]).unwrap();
    let look_outside = "ls -A work; stat -c %y work";
    let outside = guest.host(&format!("rmdir work/by-host; {look_outside}"));
    let look = |guest: &mut Guest| {
        [outer, inner, by_host].map(|node| {
            let attr = guest.attr(node).map(|it| (it.ino, it.mode, it.nlink));
            (attr, guest.create(node, "new", 0o644, 0).map(drop))
        })
    };
    let before = look(&mut guest);
    assert!(before.iter().all(|(attr, made)| attr.is_ok() && *made == Err(Errno::NOENT)));
    for _ in 0..2 {
        let state;
        (guest, state) = stop(guest);
        guest.server.restore(state).unwrap();
        assert_eq!((look(&mut guest), &guest.host(look_outside)), (before, &outside));
    }
}

//! Mounts under review, and hidden files.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use agentvm::fs::wire::*;
use agentvm::fs::{Bases, Guards, Hidden, TreePath};
use agentvm::review::{self, Review};
use proptest::prelude::*;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::deeds::{self, Deed};
use crate::guest::{Guest, c};

fn reviewed() -> (Guest, Review) {
    let bases = |view: &Path| {
        Bases(
            File::options()
                .read(true)
                .append(true)
                .create(true)
                .open(view.join("../bases"))
                .unwrap(),
        )
    };
    let guest = Guest::guarded(&deeds::overlay_script(), u64::MAX, |view| Guards {
        reviewed: vec![("/over".into(), bases(view))],
        ..Guards::default()
    });
    let [host, mount] =
        ["../lower", "over"].map(|path| File::open(guest.path(path)).unwrap().into());
    let (source, destination, bases) =
        (guest.path("../lower"), "/over".into(), bases(&guest.path("")));
    (guest, Review { source, destination, host, guest: mount, bases })
}

/// The bytes of all but directories, and these bits of their modes.
fn files(root: &Path, bits: u32) -> BTreeMap<PathBuf, (u32, (usize, u32))> {
    let all =
        deeds::copy(root).into_iter().filter(|(_, it)| it.mode & libc::S_IFMT != libc::S_IFDIR);
    all.map(|(path, it)| (path, (it.mode & (libc::S_IFMT | bits), it.bytes))).collect()
}

proptest! {
    #![proptest_config(deeds::cases(32))]

    #[test]
    fn the_patch_and_accept_give_what_the_guest_saw_and_discard_what_the_host_has(
        all in prop::collection::vec(deeds::deed(), 0..150),
        is_accepted in prop::bool::weighted(0.7),
    ) {
        let (mut guest, review) = reviewed();
        let (host, mount) = (guest.path("../lower"), guest.path("over"));
        let before = deeds::copy(&host);
        for deed in &all {
            let _ = guest.commit("over", deed);
        }
        prop_assert_eq!(&deeds::copy(&host), &before);

        let changes = review.changes().unwrap();
        let mut patch = File::create(guest.path("../patch")).unwrap();
        for entry in review::entries(&review, &changes).unwrap() {
            entry.write(&TreePath::default(), &mut patch).unwrap();
        }
        guest.host(
            "cd ..; cp -a lower applied; cd applied; test ! -s ../patch || git apply ../patch",
        );
        prop_assert_eq!(files(&guest.path("../applied"), 0o100), files(&mount, 0o100));

        prop_assert!(review.conflicts(&changes).unwrap().is_empty());
        let kept = if is_accepted { &mount } else { &host };
        let expected = files(kept, 0o777);
        let paths: Vec<_> = deeds::copy(kept).into_keys().collect();
        if is_accepted { review.accept(&changes) } else { review.discard(&changes) }.unwrap();
        for side in [&host, &mount] {
            prop_assert_eq!(&files(side, 0o777), &expected);
            prop_assert_eq!(&deeds::copy(side).into_keys().collect::<Vec<_>>(), &paths);
        }
        prop_assert!(review.is_settled().unwrap());
    }
}

#[test]
fn whatever_the_host_did_to_the_same_path_is_a_conflict() {
    let write = || Deed::Write { offset: 0, len: 1, byte: 7 };
    for (path, deed, script) in [
        ("c", write(), "echo >>c"),
        ("c", write(), "rm c"),
        ("c", Deed::Remove, "echo >>c"),
        ("a/c", Deed::Create, "echo >a/c"),
        ("a/a/a", Deed::Create, "rm -r a/a; ln -s /tmp a/a"),
    ] {
        let (mut guest, review) = reviewed();
        guest.commit("over", &(path.into(), deed)).unwrap();
        guest.host(&format!("cd ../lower; echo untouched by the guest >>b/b; {script}"));
        let changes = review.changes().unwrap();
        let conflicts: Vec<_> =
            review.conflicts(&changes).unwrap().iter().map(|it| it.to_string()).collect();
        assert_eq!((changes.len(), conflicts), (1, vec![path.to_owned()]), "{script}");
    }
}

#[test]
fn a_file_that_was_only_opened_does_not_undo_the_hosts_edit() {
    let (mut guest, review) = reviewed();
    let node = guest.node("over/c");
    guest.open(node).unwrap();
    guest.host("echo more >>../lower/c");
    assert!(review.is_settled().unwrap());
}

#[test]
fn a_full_list_of_changes_refuses_new_paths_and_keeps_the_old_ones_writable() {
    let (mut guest, review) = reviewed();
    let [over, known] = ["over", "over/c"].map(|path| guest.node(path));
    guest.write(known, 0, 0, b"x").unwrap();
    review.bases.0.set_len(1 << 30).unwrap();
    assert_eq!(guest.create(over, "new", 0o644, 0).err(), Some(Errno::DQUOT));
    assert!(!guest.path("over/new").exists());
    assert_eq!(guest.write(known, 0, 0, b"y"), Ok(1));
}

#[test]
fn a_moved_directory_keeps_its_nodes() {
    let (mut guest, _review) = reviewed();
    let [directory, file] = ["over/a/a", "over/a/a/c"].map(|path| guest.node(path));
    guest.commit("over", &("a".into(), Deed::Rename("b/moved".into(), 0))).unwrap();
    assert_eq!(guest.node("over/b/moved/a"), directory);
    assert_eq!(guest.read(file).unwrap(), b"1\n2\n3\n4\n5\n6\n7\n8\n9\n");
}

#[test]
fn no_request_reaches_a_hidden_file() {
    let script = "mkdir work/ci; touch .env work/.env work/plain work/ci/key";
    let hidden = Hidden::parse(&[".env", "ci/key"]).unwrap();
    let mut guest = Guest::guarded(script, u64::MAX, |_| Guards { hidden, ..Guards::default() });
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

//! What a rewind leaves in git folders. `tests/undo/cases/rewind/git.sh` does this with git itself.

use crate::deeds::Deed;
use crate::undo::Logged;

const HASH: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

/// Has the guest make a file of five bytes, and the folders above it.
fn make(logged: &mut Logged, top: &str, path: &str) {
    for (end, _) in path.match_indices('/') {
        let _ = logged.guest.commit(top, &(path[..end].into(), Deed::Directory));
    }
    for deed in [Deed::Create, Deed::Write { offset: 0, len: 5, byte: b'x' }] {
        logged.guest.commit(top, &(path.into(), deed)).unwrap();
    }
}

fn objects() -> [String; 4] {
    [
        format!("lfs/objects/01/23/{HASH}"),
        format!("objects/01/{}", &HASH[..38]),
        format!("objects/pack/pack-{HASH}.idx"),
        format!("objects/pack/pack-{HASH}.pack"),
    ]
}

fn files(logged: &Logged, folder: &str) -> Vec<String> {
    let listed =
        logged.guest.host(&format!("cd {folder}; find * -type f -size 5c | LC_ALL=C sort"));
    listed.lines().map(Into::into).collect()
}

#[test]
fn objects_stay_in_every_kind_of_repository_and_nothing_else_does() {
    for (folder, is_git) in [
        ("work/.git", true),
        ("work/.git/modules/a/b", true),
        ("work/bare", true),
        ("work/plain", false),
    ] {
        let mut logged = Logged::new();
        logged.guest.host(&format!("mkdir -p {folder}/objects; ! {is_git} || touch {folder}/HEAD"));
        let start = logged.snapshot();
        let others = ["objects/01/tmp_obj_a", "objects/info/alternates", "refs/heads/new"];
        objects().iter().map(|it| &**it).chain(others).for_each(|it| make(&mut logged, folder, it));
        if is_git {
            logged.guest.host(&format!("cd {folder}/objects/01; touch * {}", &HASH[1..39]));
            logged.guest.commit(folder, &("objects/01/tmp_obj_a".into(), Deed::Remove)).unwrap();
            make(&mut logged, folder, "objects/01/tmp_obj_b");
        }
        assert_eq!(logged.conflicts(start), [""; 0], "{folder}");
        logged.rewind(start, u64::MAX);
        assert_eq!(files(&logged, folder), if is_git { objects().to_vec() } else { vec![] });
    }
}

#[test]
fn an_object_that_the_guest_made_and_removed_comes_back_whole() {
    for is_in_one_segment in [true, false] {
        let mut logged = Logged::new();
        logged.guest.host("mkdir -p work/.git/objects; touch work/.git/HEAD");
        let start = logged.snapshot();
        // Files take their times from a coarse clock.
        logged.guest.host("sleep 0.02");
        objects().iter().for_each(|it| make(&mut logged, "work/.git", it));
        if !is_in_one_segment {
            logged.snapshot();
        }
        for path in objects().into_iter().chain(["objects/01".into()]) {
            logged.guest.commit("work/.git", &(path, Deed::Remove)).unwrap();
        }
        logged.rewind(start, u64::MAX);
        assert_eq!(files(&logged, "work/.git"), objects());
    }
}

#[test]
fn of_a_new_repository_only_the_objects_in_a_mount_stay() {
    let mut logged = Logged::new();
    logged.guest.host("mkdir rootfs");
    let start = logged.snapshot();
    for top in ["work", "rootfs"] {
        for path in objects().iter().map(|it| &**it).chain(["HEAD"]) {
            make(&mut logged, top, &format!("new/.git/{path}"));
        }
    }
    logged.rewind(start, u64::MAX);
    assert_eq!(files(&logged, "work/new/.git"), objects());
    assert_eq!(logged.guest.host("ls -A rootfs"), "");
}

#[test]
fn a_repository_that_was_moved_is_moved_back_whole() {
    let mut logged = Logged::new();
    objects().iter().for_each(|it| make(&mut logged, "work", &format!("one/{it}")));
    logged.guest.host("touch work/one/HEAD");
    let start = logged.snapshot();
    logged.guest.commit("work", &("one".into(), Deed::Rename("two".into(), 0))).unwrap();
    logged.rewind(start, u64::MAX);
    assert_eq!(files(&logged, "work/one"), objects());
    assert!(!logged.guest.path("work/two").exists());
}

//! Comparing snapshots by the undo log.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use agentvm::fs::TreePath;
use agentvm::fs::undo_log::{self, Differences, Log, SIDES, Scope};
use proptest::prelude::*;
use tempfile::TempDir;

use crate::deeds::{self, Deed};
use crate::undo::{Logged, Start, path};

fn compare(
    logged: &Logged,
    (from, to): (Start, Option<Start>),
    is_wanted: &dyn Fn(&TreePath) -> bool,
) -> (Differences, TempDir) {
    let out = TempDir::new().unwrap();
    let [root, folder] = [&logged.guest.path(""), out.path()].map(|it| File::open(it).unwrap());
    let log = |(first, since): Start| Log { segments: &logged.segments[first..], since, torn: 0 };
    let (ends, scope) = ((log(from), to.map(log)), Scope::whole_view());
    (undo_log::compare(root.as_fd(), ends, &scope, is_wanted, folder.as_fd()).unwrap(), out)
}

/// The mode and the bytes of each path below `top`, from `root`.
fn contents(root: &Path, top: &str) -> BTreeMap<PathBuf, (u32, (usize, u32))> {
    let all = if root.join(top).exists() { deeds::copy(&root.join(top)) } else { BTreeMap::new() };
    all.into_iter().map(|(path, it)| (Path::new(top).join(path), (it.mode, it.bytes))).collect()
}

proptest! {
    #![proptest_config(deeds::cases(30))]

    #[test]
    fn any_two_moments_differ_as_plain_copies_of_them_do(
        top in prop_oneof![Just("work"), Just("over")],
        rounds in prop::collection::vec(prop::collection::vec(deeds::deed(), 0..60), 3),
    ) {
        let mut logged = Logged::new();
        let (root, mut moments) = (logged.guest.path(""), Vec::new());
        for (round, deeds) in rounds.iter().enumerate() {
            moments.push((Some(logged.snapshot()), contents(&root, top)));
            if let (2, Some(first)) = (round, moments[0].0) {
                logged.rewind(first, u64::MAX);
                logged.snapshot();
            }
            for deed in deeds {
                let _ = logged.guest.commit(top, deed);
            }
        }
        moments.push((None, contents(&root, top)));
        let untouched = deeds::copy(&root.join(top));

        for (from, to) in [(0, 1), (0, 2), (1, 2), (2, 0), (0, 3), (1, 3), (2, 3)] {
            let ((from, old), (to, new)) = (&moments[from], &moments[to]);
            let (changes, out) = compare(&logged, (from.unwrap(), *to), &|_| true);
            let found: Vec<_> = changes.paths.iter().map(|it| PathBuf::from(it.to_string())).collect();
            let mut expected: Vec<_> =
                old.keys().chain(new.keys()).filter(|it| old.get(*it) != new.get(*it)).collect();
            expected.sort();
            expected.dedup();
            prop_assert_eq!(found.iter().collect::<Vec<_>>(), expected);
            prop_assert_eq!(changes.unknown, []);
            for (side, whole) in SIDES.iter().zip([old, new]) {
                let mut copied = contents(&out.path().join(side), top);
                for path in &found {
                    prop_assert_eq!(copied.remove(path), whole.get(path).copied(), "{:?}", path);
                }
                prop_assert!(copied.values().all(|(mode, _)| mode & libc::S_IFMT == libc::S_IFDIR));
            }
        }
        prop_assert_eq!(deeds::copy(&root.join(top)), untouched);
    }
}

#[test]
fn holes_stay_holes_and_the_filter_is_obeyed() {
    let mut logged = Logged::new();
    logged.guest.host("truncate -s 100G work/sparse");
    let start = logged.snapshot();
    for name in ["sparse", "c"] {
        let write = Deed::Write { offset: 1 << 30, len: 1, byte: 7 };
        logged.guest.commit("work", &(name.into(), write)).unwrap();
    }
    let (changes, out) = compare(&logged, (start, None), &|it| *it != path("work/c"));
    assert_eq!(changes.paths, [path("work/sparse")]);
    for side in SIDES {
        let status = out.path().join(side).join("work/sparse").metadata().unwrap();
        assert_eq!((status.len(), status.blocks() < 1000), (100 << 30, true));
    }
}

#[test]
fn a_file_whose_old_bytes_were_lost_from_outside_is_named() {
    let mut logged = Logged::new();
    let start = logged.snapshot();
    logged
        .guest
        .commit("work", &("b/b".into(), Deed::Write { offset: 0, len: 1, byte: 7 }))
        .unwrap();
    logged.guest.host("rm work/b/b");
    let (Differences { paths, unknown, .. }, _out) = compare(&logged, (start, None), &|_| true);
    assert_eq!((paths, unknown), (vec![], vec![path("work/b/b")]));
}

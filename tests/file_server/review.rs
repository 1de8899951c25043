//! Mounts under review: random changes through the server, and what becomes of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use agentvm::fs::wire::*;
use agentvm::fs::{HidePatterns, ShareOptions, TreePath};
use agentvm::undo::review::patch::{FileDiff, Style};
use agentvm::undo::review::{
    self, Action, Description, MergePlan, Pathspec, Review, Shown, Wanted,
};
use proptest::prelude::*;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::deeds::{self, Deed};
use crate::guest::{Guest, c, run};

/// A guest that has `../project`, which `script` has filled, under review at `w`.
fn reviewed(script: &str) -> Guest {
    // `git apply` cannot put a folder in the place of a link to itself, even by git's own patch.
    let fill = format!("{}; ln -sfn nowhere b/c", deeds::FILL);
    let script = format!("mkdir w ../project; cd ../project; {fill}; {script}");
    Guest::guarded(&script, u64::MAX, |view| {
        let (folder, hide) = (view.join("../review"), vec![".env".to_owned()]);
        let description = Description {
            source: view.join("../project").canonicalize().unwrap(),
            destination: "/w".into(),
            is_named: true,
            hide: hide.clone(),
            excluded: Vec::new(),
            is_lazy: true,
            is_overlay: false,
        };
        Review::create(&folder, description.clone()).unwrap();
        run("mount --bind ../review/tree w", view);
        let reviewed = vec![description.for_server(&folder).unwrap()];
        ShareOptions {
            hidden: HidePatterns::parse(&hide).unwrap(),
            reviewed,
            ..ShareOptions::default()
        }
    })
}

fn open(guest: &Guest) -> Review {
    let folder = guest.path("../review");
    Review::open(&folder, Description::read(&folder).unwrap().unwrap()).unwrap()
}

fn plan_accept(review: &mut Review) -> MergePlan {
    let wanted = Wanted { paths: &Pathspec::default(), flagged: true, ignored: true };
    let changes = review.changes().unwrap();
    review.plan_accept(&changes, &wanted).unwrap().0
}

fn settle(review: &mut Review, action: Action) {
    let mut record = review.begin(action, review::now());
    if action == Action::Accept {
        let plan = plan_accept(review);
        assert_eq!(plan.conflicts, []);
        review.accept(plan, &mut record).unwrap();
    } else {
        let changes = review.changes().unwrap();
        review.discard(&changes, &Pathspec::default(), &mut record).unwrap();
    }
    record.finish(review).unwrap();
}

fn changed(guest: &Guest) -> Vec<String> {
    open(guest).changes().unwrap().files.keys().map(ToString::to_string).collect()
}

/// Each path's kind and bytes, and these bits of a file's mode.
fn files(root: &Path, bits: u32) -> BTreeMap<PathBuf, (u32, (usize, u32))> {
    let bits = |mode| libc::S_IFMT | if mode & libc::S_IFMT == libc::S_IFDIR { 0 } else { bits };
    deeds::copy(root)
        .into_iter()
        .map(|(path, it)| (path, (it.mode & bits(it.mode), it.bytes)))
        .collect()
}

/// Looks into every folder and writes nothing to every file, so that no placeholder is left.
fn fill(guest: &mut Guest, path: &str) {
    let node = guest.node(path);
    match guest.attr(node).unwrap().mode & libc::S_IFMT {
        libc::S_IFDIR => {
            for (name, _) in guest.list(node).into_iter().filter(|(it, _)| it != "." && it != "..")
            {
                fill(guest, &format!("{path}/{name}"));
            }
        }
        libc::S_IFREG => {
            guest.open(node).unwrap();
            guest.call(opcode::RELEASE, node, &[]).unwrap();
        }
        _ => {}
    }
}

proptest! {
    #![proptest_config(deeds::cases(32))]

    #[test]
    fn the_patch_and_accept_give_what_the_guest_saw_and_discard_what_the_host_has(
        all in prop::collection::vec(deeds::deed(), 0..150),
        is_accepted in prop::bool::weighted(0.7),
        ignored in prop_oneof![Just(""), Just("/a/"), Just("b")],
    ) {
        let mut guest = reviewed(&format!("echo {ignored} >.gitignore"));
        let (host, mount) = (guest.path("../project"), guest.path("w"));
        let before = deeds::copy(&host);
        for deed in &all {
            let _ = guest.commit("w", deed);
        }
        fill(&mut guest, "w");
        prop_assert_eq!(&deeds::copy(&host), &before);

        let mut review = open(&guest);
        let (changes, mut patch) = (review.changes().unwrap(), File::create(guest.path("../patch")).unwrap());
        let inside = |path: &TreePath| path.below(&b"w".to_vec().try_into().unwrap()).unwrap();
        review.for_each_diff(&changes, |_, _| true, &mut Shown::default(), |file| {
            let file = FileDiff { old_path: inside(&file.old_path), path: inside(&file.path), ..file };
            Ok(file.write(Style::Exact, &mut patch)?)
        }).unwrap();
        guest.host("cd ..; cp -a project applied; cd applied; git apply --allow-empty ../patch");
        let [mut applied, mut seen] = [&guest.path("../applied"), &mount].map(|it| files(it, 0o100));
        for side in [&mut applied, &mut seen] {
            side.retain(|_, (mode, _)| *mode != libc::S_IFDIR);
        }
        prop_assert_eq!(applied, seen);

        let (action, kept, written) =
            if is_accepted { (Action::Accept, &mount, &host) } else { (Action::Discard, &host, &mount) };
        let (expected, replaced) = (files(kept, 0o777), files(written, 0o777));
        settle(&mut review, action);
        prop_assert!(review.is_settled().unwrap());
        if let Some(record) = review.undo_record().unwrap() {
            prop_assert_eq!(review.undo_conflicts(&record).unwrap(), []);
            review.undo(record).unwrap();
        }
        prop_assert_eq!(files(written, 0o777), replaced);
        prop_assert!(review.changes().unwrap().files.keys().eq(changes.files.keys()));

        settle(&mut review, action);
        fill(&mut guest, "w");
        prop_assert_eq!(&files(&host, 0o777), &expected);
        prop_assert_eq!(&files(&mount, 0o777), &expected);
        prop_assert!(open(&guest).is_settled().unwrap());
    }

    #[test]
    fn placeholders_behave_like_the_files_that_they_stand_for(all in prop::collection::vec(deeds::deed(), 0..100)) {
        let outcomes = ["", "/[ab]"].map(|ignored| {
            let mut guest = reviewed(&format!("echo '{ignored}' >.gitignore"));
            let results: Vec<_> = all.iter().map(|deed| guest.commit("w", deed)).collect();
            fill(&mut guest, "w");
            guest.host("rm w/.gitignore");
            (results, files(&guest.path("w"), 0o777))
        });
        prop_assert_eq!(&outcomes[0], &outcomes[1]);
    }
}

#[test]
fn what_the_host_did_to_the_same_path_is_a_conflict_unless_it_merges() {
    let write = || Deed::Write { offset: 0, len: 1, byte: 7 };
    for (path, deed, script, is_conflict) in [
        ("c", write(), "echo >>c", true),
        ("c", write(), "rm c", true),
        ("c", Deed::Remove, "echo >>c", true),
        ("a/c", Deed::Create, "echo >a/c", true),
        ("a/a/a", Deed::Create, "rm -r a/a; ln -s /tmp a/a", true),
        ("a/a/c", write(), "echo 10 >>a/a/c", false),
        ("c", write(), "chmod +x c", false),
    ] {
        let mut guest = reviewed("true");
        guest.commit("w", &(path.into(), deed)).unwrap();
        guest.host(&format!("cd ../project; echo untouched by the guest >>b/b; {script}"));
        assert_eq!(changed(&guest), [path]);
        let conflicts: Vec<_> =
            plan_accept(&mut open(&guest)).conflicts.iter().map(ToString::to_string).collect();
        assert_eq!(conflicts, Vec::from_iter(is_conflict.then_some(path)), "{script}");
    }
}

#[test]
fn a_file_that_was_only_opened_is_no_change_and_one_whose_time_was_put_back_is() {
    let mut guest = reviewed("head -c 17M /dev/zero >large");
    fill(&mut guest, "w");
    guest.host("echo more >>../project/c");
    assert!(open(&guest).is_settled().unwrap());
    guest.host("for it in a/b large; do printf x | dd of=w/$it conv=notrunc status=none; touch -r ../project/$it w/$it; done");
    assert_eq!(changed(&guest), ["a/b", "large"]);
}

#[test]
fn a_large_ignored_file_is_read_through_and_never_at_a_stale_length() {
    let mut guest = reviewed("echo /a >.gitignore; echo secret >a/.env");
    assert_eq!(guest.host("ls -A w/a"), "");
    let node = guest.node("w/a/b");
    let read_only = OpenIn::default();
    let open =
        |guest: &mut Guest| guest.call(opcode::OPEN, node, &[read_only.as_bytes()]).map(drop);
    assert_eq!(open(&mut guest), Ok(()));
    assert!(guest.read(node).unwrap().starts_with(b"1\n2\n3\n"));
    assert_eq!(
        guest.host("ls -A w/a; stat -c %b w/a/b").split_whitespace().collect::<Vec<_>>(),
        ["a", "b", "0"]
    );

    guest.host("echo more >>../project/a/b");
    assert_eq!(open(&mut guest), Err(Errno::STALE));
    assert_eq!(
        guest.attr(node).unwrap().size,
        guest.path("../project/a/b").metadata().unwrap().len()
    );
    assert_eq!(open(&mut guest), Ok(()));
    assert_eq!(changed(&guest), [""; 0]);
    guest.host("rm ../project/a/b");
    assert_eq!(open(&mut guest), Err(Errno::STALE));
    assert_eq!(guest.look_up("w/a/b").node, 0);
}

#[test]
fn the_guest_can_neither_see_nor_set_a_placeholders_mark() {
    let mut guest = reviewed("echo /a >.gitignore");
    let (node, name) = (guest.node("w/a"), c("user.agentvm.placeholder"));
    let room = Size { size: 100, padding: 0 };
    assert_eq!(guest.call(opcode::LISTXATTR, node, &[room.as_bytes()]), Ok(Vec::new()));
    assert_eq!(
        guest.call(opcode::SETXATTR, node, &[SetxattrIn::default().as_bytes(), &name]),
        Err(Errno::OPNOTSUPP)
    );
}

#[test]
fn without_the_journal_edits_are_still_found_and_copies_are_none() {
    let mut guest = reviewed("echo /a >.gitignore");
    fill(&mut guest, "w");
    guest.host("echo edit | tee -a w/c >>w/a/a/c; rm ../review/copied");
    assert_eq!(changed(&guest), ["a/a/c", "c"]);
}

//! The undo log, and rewinding by it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use agentvm::fs::undo_log::{
    ABANDONED_LEN, ChangeKind, ChangedPath, EMPTY_LEN, Log, Reach, Rewind, RewindPlan, Scope,
    Summary,
};
use agentvm::fs::wire::{FsyncIn, opcode};
use agentvm::fs::{NewSegment, TreePath};
use proptest::prelude::*;
use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use crate::deeds::{self, Deed, FILL};
use crate::guest::Guest;

/// A segment's index, and the time.
pub type Start = (usize, i64);

pub struct Logged {
    pub guest: Guest,
    pub segments: Vec<File>,
}

impl Logged {
    pub fn new() -> Self {
        let script = format!("(cd work; {FILL}); {}", deeds::overlay_script());
        Self { guest: Guest::new(&script), segments: Vec::new() }
    }

    fn segment(&mut self) -> File {
        self.segments.push(tempfile::tempfile().unwrap());
        self.segments.last().unwrap().try_clone().unwrap()
    }

    fn snapshot_within(&mut self, room: u64) -> Start {
        let log = self.segment();
        self.guest.server.recorder().record(Some(NewSegment::required(log, room))).unwrap();
        (self.segments.len() - 1, agentvm_protocol::wall_clock().as_nanos().try_into().unwrap())
    }

    pub fn snapshot(&mut self) -> Start {
        self.snapshot_within(u64::MAX)
    }

    fn plan(&self, (segment, time): Start) -> anyhow::Result<RewindPlan> {
        let root = File::open(self.guest.path("")).unwrap();
        Ok(Rewind::plan(root.as_fd(), &self.segments[segment..], time)?.plan)
    }

    pub fn conflicts(&self, start: Start) -> Vec<String> {
        self.plan(start).unwrap().conflicts.iter().map(ToString::to_string).collect()
    }

    /// Gives up after `steps`, if there are more.
    pub fn rewind(&mut self, (segment, time): Start, steps: u64) {
        let (root, log) = (File::open(self.guest.path("")).unwrap(), self.segment());
        let rewind = Rewind::plan(root.as_fd(), &self.segments[segment..], time).unwrap();
        let die = |done, _| assert!(done < steps || resume_unwind(Box::new(())));
        let apply = AssertUnwindSafe(|| rewind.apply((log, true), die));
        if let Ok(outcome) = catch_unwind(apply) {
            outcome.unwrap();
        }
    }

    fn write(&mut self, path: &str) -> rustix::io::Result<()> {
        self.guest.commit("work", &(path.into(), Deed::Write { offset: 0, len: 1, byte: 7 }))
    }
}

#[derive(Clone, Debug)]
enum Step {
    Do((String, Deed)),
    Snapshot,
    Rewind { to: prop::sample::Index, cut_off_after: u64 },
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        30 => deeds::deed().prop_map(Step::Do),
        1 => Just(Step::Snapshot),
        1 => (any::<prop::sample::Index>(), 0..12u64)
            .prop_map(|(to, cut_off_after)| Step::Rewind { to, cut_off_after }),
    ]
}

proptest! {
    #![proptest_config(deeds::cases(40))]

    #[test]
    fn any_snapshot_comes_back_in_any_order(
        top in prop_oneof![Just("work"), Just("over")],
        steps in prop::collection::vec(step(), 0..300),
    ) {
        let mut logged = Logged::new();
        let root = logged.guest.path(top);
        let mut points = vec![(logged.snapshot(), deeds::copy(&root))];
        let go_to = |logged: &mut Logged, (start, copy): &mut (Start, deeds::Copy), cut_off_after| {
            for steps in [cut_off_after, u64::MAX] {
                prop_assert_eq!(logged.conflicts(*start), [""; 0]);
                logged.rewind(*start, steps);
            }
            prop_assert_eq!(deeds::differences(&deeds::copy(&root), copy), [""; 0]);
            *start = logged.snapshot();
            Ok(())
        };
        for step in steps {
            match step {
                Step::Do(deed) => drop(logged.guest.commit(top, &deed)),
                Step::Snapshot => points.push((logged.snapshot(), deeds::copy(&root))),
                Step::Rewind { to, cut_off_after } => {
                    go_to(&mut logged, to.get_mut(&mut points), cut_off_after)?;
                }
            }
        }
        points.iter_mut().try_for_each(|point| go_to(&mut logged, point, 1))?;
    }
}

#[test]
fn a_change_from_outside_is_a_conflict_whenever_it_came() {
    for (before, between, after, path) in [
        ("sleep 0.02; echo >>c", "", "", "work/c"),
        ("", "echo >>c", "", "work/c"),
        ("", "", "echo >>c", "work/c"),
        ("", "", "cp c d; mv d c", "work/c"),
        ("", "", "rm c", "work/c"),
        ("", "", "touch a/c/stranger", "work/a/c/stranger"),
    ] {
        let mut logged = Logged::new();
        let start = logged.snapshot();
        logged.guest.commit("work", &("a/c".into(), Deed::Directory)).unwrap();
        for script in [before, between] {
            logged.guest.host(&format!("cd work; {script}"));
            logged.write("c").unwrap();
        }
        logged.guest.host(&format!("cd work; echo untouched by the guest >>b/b; {after}"));
        assert_eq!(logged.conflicts(start), [path], "{before}, {between}, {after}");
    }
}

#[test]
fn a_write_to_a_removed_name_is_undone_under_the_name_that_is_left() {
    for is_removed_first in [true, false] {
        let mut logged = Logged::new();
        let node = logged.guest.node("work/a/b");
        logged.guest.open(node).unwrap();
        let remove = |it: &mut Logged| it.guest.commit("work", &("a/b".into(), Deed::Remove));
        if is_removed_first {
            remove(&mut logged).unwrap();
        }
        let start = logged.snapshot();
        if !is_removed_first {
            remove(&mut logged).unwrap();
        }
        logged.guest.write(node, 0, 0, b"X").unwrap();
        assert_eq!(logged.guest.host("head -n1 work/b/a"), "X\n");
        logged.rewind(start, u64::MAX);
        assert_eq!(logged.guest.host("head -n1 work/b/a"), "1\n", "{is_removed_first}");
    }
}

#[test]
fn twins_on_two_file_systems_are_told_apart() {
    let mut logged = Logged::new();
    // Files that are made in one tick of the clock have the same birth.
    logged.guest.host(
        "mkdir one two; mount -t tmpfs tmpfs one; mount -t tmpfs tmpfs two
        for try in $(seq 100); do
            rm -f one/c two/c; echo one >one/c; echo two >two/c
            [ \"$(stat -c %i%w one/c)\" != \"$(stat -c %i%w two/c)\" ] || exit 0
        done; exit 1",
    );
    let start = logged.snapshot();
    for top in ["one", "two"] {
        logged.guest.commit(top, &("c".into(), Deed::Truncate(0))).unwrap();
    }
    logged.rewind(start, u64::MAX);
    assert_eq!(logged.guest.host("cat one/c two/c"), "one\ntwo\n");
}

#[test]
fn a_change_that_cannot_be_logged_is_not_made() {
    let mut logged = Logged::new();
    let (start, before) = (logged.snapshot_within(20_000), deeds::copy(&logged.guest.path("work")));
    logged.write("c").unwrap();
    for deed in [Deed::Remove, Deed::Truncate(0)] {
        assert_eq!(logged.guest.commit("work", &("a/b".into(), deed)), Err(Errno::DQUOT));
    }
    assert_eq!(logged.guest.host("wc -l <work/a/b"), "20000\n");
    logged.rewind(start, u64::MAX);
    assert_eq!(deeds::copy(&logged.guest.path("work")), before);
}

#[test]
fn a_log_that_is_cut_off_damaged_or_newer_is_refused() {
    type Harm = fn(&File, u64) -> std::io::Result<()>;
    let harms: [(Harm, &str); 4] = [
        (|log, len| log.set_len(len - 1), "cut off"),
        (|log, _| log.write_all_at(b"?", 45), "damaged"),
        (|log, len| log.write_all_at(b"?", len - 1), "damaged"),
        (|log, _| log.write_all_at(&[2], 16), "version 2"),
    ];
    for (harm, reason) in harms {
        let mut logged = Logged::new();
        let start = logged.snapshot();
        logged.write("c").unwrap();
        harm(&logged.segments[0], logged.segments[0].metadata().unwrap().len()).unwrap();
        let error = format!("{:#}", logged.plan(start).unwrap_err());
        assert!(error.contains(reason), "{error}");
    }
}

pub fn path(text: &str) -> TreePath {
    text.as_bytes().to_vec().try_into().unwrap()
}

#[test]
fn a_scope_leaves_out_other_mounts_and_names_those_that_are_missing() {
    let mut logged = Logged::new();
    let (_, since) = logged.snapshot();
    for file in ["work/c", "work/a/a/c", "work/b/b", "over/c"] {
        let (top, name) = file.rsplit_once('/').unwrap();
        logged.guest.commit(top, &(name.into(), Deed::Remove)).unwrap();
    }
    let mounts = [
        ("work", Reach::Included),
        ("work/a", Reach::Excluded),
        ("work/b", Reach::Missing),
        ("work/untouched", Reach::Missing),
    ];
    let scope = Scope(mounts.map(|(at, reach)| (path(at), reach)).into());
    let root = File::open(logged.guest.path("")).unwrap();
    let log = Log { segments: &logged.segments, since, torn: 0 };
    let RewindPlan { steps, missing, .. } =
        Rewind::plan_within(root.as_fd(), log, &scope).unwrap().plan;
    assert_eq!(steps.into_iter().map(|it| it.0).collect::<Vec<_>>(), [path("work/c")]);
    assert_eq!(missing, [path("work/b")]);
}

#[test]
fn a_torn_segment_counts_as_far_as_it_is_sound() {
    type Harm = fn(&File, u64, u64) -> std::io::Result<()>;
    let harms: [Harm; 3] = [
        |log, synced, _| log.set_len(synced),
        |log, synced, len| log.write_all_at(&vec![0; (len - synced).try_into().unwrap()], synced),
        |log, _, len| log.write_all_at(&[0; 100], len - 200),
    ];
    for harm in harms {
        let mut logged = Logged::new();
        let (_, since) = logged.snapshot();
        let len = |logged: &Logged| logged.segments[0].metadata().unwrap().len();
        logged.write("c").unwrap();
        let synced = len(&logged);
        logged.write("a/b").unwrap();
        harm(&logged.segments[0], synced, len(&logged)).unwrap();

        let root = File::open(logged.guest.path("")).unwrap();
        let log = Log { segments: &logged.segments, since, torn: 1 };
        let rewind = Rewind::plan_within(root.as_fd(), log, &Scope::whole_view()).unwrap();
        rewind.apply((tempfile::tempfile().unwrap(), true), |_, _| {}).unwrap();
        assert_eq!(logged.guest.host("cat work/c"), "c\n");
    }
}

#[test]
fn the_log_is_synced_when_the_guest_syncs() {
    let mut logged = Logged::new();
    let node = logged.guest.node("work/c");
    let mut sync = |log: File| {
        logged.guest.server.recorder().record(Some(NewSegment::required(log, u64::MAX))).unwrap();
        let fsync = logged.guest.call(opcode::FSYNC, node, &[FsyncIn::new_zeroed().as_bytes()]);
        [fsync, logged.guest.call(opcode::SYNCFS, node, &[&[0; 8]])].map(|it| it.map(drop))
    };
    assert_eq!(sync(tempfile::tempfile().unwrap()), [Ok(()); 2]);
    // It takes writes, and cannot be synced.
    let unsyncable = File::options().write(true).open("/dev/null").unwrap();
    assert_eq!(sync(unsyncable), [Err(Errno::INVAL); 2]);
}

#[test]
fn an_optional_log_has_only_its_mounts_and_is_abandoned_rather_than_refuse_a_change() {
    let mut logged = Logged::new();
    let scope = Scope([(path("work"), Reach::Included), (path("work/a"), Reach::Excluded)].into());
    let begin = |logged: &mut Logged, room| {
        let segment = NewSegment { file: logged.segment(), room, optional: Some(scope.clone()) };
        logged.guest.server.recorder().record(Some(segment)).unwrap();
    };
    let len = |logged: &Logged| logged.segments.last().unwrap().metadata().unwrap().len();

    begin(&mut logged, u64::MAX);
    logged.write("a/b").unwrap();
    assert_eq!(len(&logged), EMPTY_LEN);
    logged.write("c").unwrap();
    let log = Log { segments: &logged.segments, since: 0, torn: 0 };
    let changed = ChangedPath { path: "/work/c".into(), change: ChangeKind::Modified };
    assert_eq!(Summary::of(log, &Scope::whole_view()).unwrap().paths, [changed]);

    begin(&mut logged, EMPTY_LEN);
    logged.guest.commit("work", &("c".into(), Deed::Remove)).unwrap();
    assert_eq!(len(&logged), ABANDONED_LEN);
    assert!(!logged.guest.path("work/c").exists() && logged.plan((0, 0)).is_err());
}

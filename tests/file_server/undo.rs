//! The undo log, and rewinding by it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use agentvm::fs::undo::{Rewind, Survey};
use proptest::prelude::*;
use rustix::io::Errno;

use crate::deeds::{self, Deed, FILL};
use crate::guest::Guest;

/// A segment's index, and the time.
type Start = (usize, i64);

struct Logged {
    guest: Guest,
    segments: Vec<File>,
}

impl Logged {
    fn new() -> Self {
        let script = format!("(cd work; {FILL}); {}", deeds::overlay_script());
        Self { guest: Guest::new(&script), segments: Vec::new() }
    }

    fn segment(&mut self) -> File {
        self.segments.push(tempfile::tempfile().unwrap());
        self.segments.last().unwrap().try_clone().unwrap()
    }

    fn snapshot_within(&mut self, room: u64) -> Start {
        let log = self.segment();
        self.guest.server.witness().record(Some((log, room))).unwrap();
        (self.segments.len() - 1, agentvm_protocol::wall_clock().as_nanos().try_into().unwrap())
    }

    fn snapshot(&mut self) -> Start {
        self.snapshot_within(u64::MAX)
    }

    fn survey(&self, (segment, time): Start) -> anyhow::Result<Survey> {
        let root = File::open(self.guest.path("")).unwrap();
        Ok(Rewind::plan(root.as_fd(), &self.segments[segment..], time)?.survey)
    }

    fn conflicts(&self, start: Start) -> Vec<String> {
        self.survey(start).unwrap().conflicts.iter().map(ToString::to_string).collect()
    }

    /// Gives up after `steps`, if there are more.
    fn rewind(&mut self, (segment, time): Start, steps: u64) {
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
        let error = format!("{:#}", logged.survey(start).unwrap_err());
        assert!(error.contains(reason), "{error}");
    }
}

//! `agentvm doctor --bench`: times a few tasks under agentvm and under the host's own runtime.

mod bundle;
mod runtime;

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use self::runtime::Runtime;
use super::report::{Report, say};
use super::{bug_report, config, find_program, installation, paths};

/// A task is repeated until this has passed, so that all of them take about a minute at most.
const TIME_PER_TASK: Duration = Duration::from_secs(5);
const MAX_ROUNDS: usize = 21;

/// What is timed.
#[derive(Clone, Copy)]
enum Task {
    Start,
    Exec,
    /// A command for a shell that is already running in the container.
    Script(&'static str),
}

/// Each task, after its name and its description.
const TASKS: [(&str, &str, Task); 8] = [
    ("start", "run `true`, with no engine", Task::Start),
    ("exec", "exec `true`", Task::Exec),
    (
        "compute",
        "count to 50,000 in the shell",
        Task::Script("i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done"),
    ),
    (
        "programs",
        "start 50 programs",
        Task::Script("i=0; while [ $i -lt 50 ] && /bin/true; do i=$((i + 1)); done; [ $i = 50 ]"),
    ),
    ("list", "list 500 mounted files", Task::Script("ls -lnR tree >/dev/null")),
    ("files", "copy and remove them", Task::Script("cp -r tree copy && rm -r copy")),
    (
        "write",
        "write 64 MiB to a mount",
        Task::Script("dd if=/dev/zero of=large bs=1M count=64 status=none && rm large"),
    ),
    (
        "stdout",
        "send 64 MiB through stdout",
        Task::Script("dd if=/dev/zero bs=1M count=64 status=none"),
    ),
];

pub fn run(explicit_config: Option<&Path>, out: &mut impl Report) -> Result<()> {
    let settings = config::load(explicit_config)?;
    installation::check_apparmor()?;
    let found = ["runc", "crun"].into_iter().find_map(|name| Some((name, find_program(name)?)));
    let (name, other) = found.context("there is no runtime to compare with; install runc")?;

    out.begin_section("Host")?;
    say(out, "agentvm", format_args!("{} on {}", env!("CARGO_PKG_VERSION"), settings.backend))?;
    say(out, name, bug_report::version_of(&other))?;
    say(out, "linux", rustix::system::uname().release().to_string_lossy())?;
    bug_report::host().into_iter().try_for_each(|(subject, text)| say(out, subject, text))?;

    let config = paths::find_config(explicit_config)?;
    let ours = vec![std::env::current_exe()?.into(), "--config".into(), config.into()];
    in_scratch_folder(&settings.cache_dir, |folder| {
        let mut runtimes = [
            Runtime::start("agentvm", ours, folder)?,
            Runtime::start(name, vec![other.into()], folder)?,
        ];
        out.begin_section("Times")?;
        TASKS.into_iter().try_for_each(|(subject, description, task)| {
            let times = measure(&mut runtimes, task).context(description)?;
            say(out, subject, format_args!("{}: {description}", summarize(times, name)))
        })
    })
}

/// The folder is always the same, so that a run removes what an interrupted one has left.
fn in_scratch_folder(cache_dir: &Path, work: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = cache_dir.join("bench");
    let describe = || format!("make {}", folder.display());
    DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_context(describe)?;
    let lock = File::open(&folder).with_context(describe)?;
    lock.try_lock().map_err(|_| anyhow!("another `doctor --bench` is running; wait for it"))?;
    let clear = || {
        let mut entries = fs::read_dir(&folder)?;
        entries.try_for_each(|entry| fs::remove_dir_all(entry?.path()))
    };
    let cleared = || clear().with_context(|| format!("empty {}", folder.display()));
    cleared()?;
    work(&folder).and(cleared())
}

/// The runtimes take turns, so that a change in the host's load falls on both. The first round
/// fills caches, and does not count.
fn measure(runtimes: &mut [Runtime; 2], task: Task) -> Result<[Vec<Duration>; 2]> {
    let began = Instant::now();
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..=MAX_ROUNDS {
        for (runtime, times) in runtimes.iter_mut().zip(&mut times) {
            let time = runtime.time(task)?;
            times.extend((round > 0).then_some(time));
        }
        if round > 0 && began.elapsed() >= TIME_PER_TASK {
            break;
        }
    }
    Ok(times)
}

/// Takes agentvm's times and the other runtime's, of which each has at least one.
fn summarize(times: [Vec<Duration>; 2], other: &str) -> String {
    let rounds = times[0].len();
    let [ours, theirs] = times.map(|mut times| {
        times.sort();
        let middle = [(times.len() - 1) / 2, times.len() / 2].map(|index| times[index]);
        (middle[0] + middle[1]).as_secs_f64() * 1000.0 / 2.0
    });
    format!("{:>6.2}x  {ours:.1} ms, {other} {theirs:.1} ms, median of {rounds}", ours / theirs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_of_the_medians() {
        let times = [[900, 30, 10, 20], [10, 1, 10, 11]];
        let times = times.map(|all| all.map(Duration::from_millis).to_vec());
        assert_eq!(summarize(times, "runc"), "  2.50x  25.0 ms, runc 10.0 ms, median of 4");
    }

    #[test]
    fn the_scratch_folder_starts_and_ends_empty_and_has_one_user() {
        let cache = tempfile::tempdir().unwrap();
        let folder = cache.path().join("bench");
        fs::create_dir_all(folder.join("left")).unwrap();
        let outcome = in_scratch_folder(cache.path(), |folder| {
            assert_eq!(fs::read_dir(folder)?.count(), 0);
            fs::create_dir(folder.join("new"))?;
            in_scratch_folder(cache.path(), |_| Ok(()))
        });
        assert!(outcome.unwrap_err().to_string().contains("is running"));
        assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    }
}

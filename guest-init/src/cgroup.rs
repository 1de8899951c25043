//! Manages the guest's cgroup that holds the container and its execs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agentvm_protocol::spec::Limits;
use agentvm_sys::mount::Tree;
use agentvm_sys::process::Child;
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Pid;

const ROOT: &str = "/sys/fs/cgroup";
const PATH: &str = "/sys/fs/cgroup/workload";
const STATS: [&str; 9] = [
    "cpu.stat",
    "memory.current",
    "memory.events",
    "memory.max",
    "memory.peak",
    "memory.stat",
    "memory.swap.current",
    "pids.current",
    "pids.max",
];
/// A process that is waiting for a file never freezes, and must not keep the rest from pausing.
const FREEZE_TIMEOUT: Duration = Duration::from_secs(2);

/// The guest's cgroup for the container and its execs, through which they are limited, measured,
/// frozen and signalled.
pub struct WorkloadCgroup {
    directory: OwnedFd,
    memory_events: File,
    oom_kills: u64,
}

impl WorkloadCgroup {
    pub fn create() -> Result<Self> {
        fs::write(format!("{ROOT}/cgroup.subtree_control"), "+cpu +cpuset +io +memory +pids")?;
        fs::create_dir(PATH)?;
        let memory_events = File::open(file("memory.events"))?;
        Ok(Self { directory: File::open(PATH)?.into(), memory_events, oom_kills: 0 })
    }

    pub fn directory(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }

    /// Where an exec goes: the group that it names, or else wherever `init` has moved itself, since
    /// a group that has enabled controllers for its children takes no processes.
    pub fn group_for_exec(&self, named: Option<&Path>, init: Pid) -> Result<OwnedFd> {
        let Some(path) = named else {
            let membership = fs::read_to_string(format!("/proc/{}/cgroup", init.as_raw_nonzero()))?;
            let path = membership.lines().find_map(|line| line.strip_prefix("0::"));
            return Ok(File::open(format!("{ROOT}{}", path.unwrap_or_default()))?.into());
        };
        let group = Tree::new(self.directory()).find(path);
        group.with_context(|| format!("open cgroup {}", path.display()))
    }

    /// In reverse order, so that there is swap before a lower limit on memory needs it.
    pub fn apply(&self, limits: &Limits) -> Result<()> {
        limits.iter().rev().try_for_each(|(name, value)| {
            let written = File::options()
                .write(true)
                .open(file(name))
                .and_then(|file| file.write_at(value.as_bytes(), 0));
            written.map(drop).with_context(|| format!("set {name} to {value:?}"))
        })
    }

    pub fn stats(&self) -> BTreeMap<String, String> {
        let read = |name: &&str| Some(((*name).to_owned(), fs::read_to_string(file(name)).ok()?));
        STATS.iter().filter_map(read).collect()
    }

    /// All the CPU time that the workload has used.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(Duration::from_micros(counter(&File::open(file("cpu.stat"))?, "usage_usec")?))
    }

    pub fn freeze(&self) -> Result<()> {
        let events = File::open(file("cgroup.events"))?;
        fs::write(file("cgroup.freeze"), "1")?;
        let deadline = Some(Instant::now() + FREEZE_TIMEOUT);
        while counter(&events, "frozen")? == 0
            && agentvm_sys::fd::poll_until(&mut [PollFd::new(&events, PollFlags::PRI)], deadline)?
        {
        }
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        Ok(fs::write(file("cgroup.freeze"), "0")?)
    }

    pub fn signal_all(&self, number: i32) {
        signal_below(Path::new(PATH), number);
    }

    /// Ready when [`WorkloadCgroup::take_oom_kill`] may return true.
    pub fn memory_events(&self) -> PollFd<'_> {
        PollFd::new(&self.memory_events, PollFlags::PRI)
    }

    /// Whether the kernel has killed for lack of memory since we last asked.
    pub fn take_oom_kill(&mut self) -> Result<bool> {
        let kills = counter(&self.memory_events, "oom_kill")?;
        Ok(std::mem::replace(&mut self.oom_kills, kills) < kills)
    }
}

fn file(name: &str) -> PathBuf {
    Path::new(PATH).join(name)
}

/// The value of one "key value" line.
fn counter(file: &File, key: &str) -> Result<u64> {
    let mut buffer = [0; 256];
    let len = file.read_at(&mut buffer, 0)?;
    let lines = str::from_utf8(&buffer[..len])?.lines();
    let value = lines.filter_map(|line| line.split_once(' ')).find(|&(name, _)| name == key);
    Ok(value.with_context(|| format!("the cgroup does not count {key}"))?.1.parse()?)
}

/// Processes and groups come and go meanwhile, so no failure is an error.
fn signal_below(group: &Path, number: i32) {
    let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
        let _ = Child::open(pid).and_then(|process| process.signal(number));
    }
    for entry in fs::read_dir(group).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            signal_below(&entry.path(), number);
        }
    }
}

//! Sets a new process's user, capabilities, limits and scheduling.

use agentvm_protocol::spec::{Container, Process};
use anyhow::{Context, Result};
use rustix::fs::{Gid, Mode, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::kernel;

const DEFAULT_UMASK: u32 = 0o022;

/// Needs the guest's own `/proc`, since the container may have none.
pub fn adjust_oom_score(process: &Process) -> Result<()> {
    let write = |score: i32| std::fs::write("/proc/self/oom_score_adj", score.to_string());
    process.oom_score_adj.map_or(Ok(()), write).context("set oom_score_adj")
}

/// Applies the settings that take privilege to apply.
pub fn set_attributes(container: &Container, process: &Process) -> Result<()> {
    rustix::process::umask(Mode::from_raw_mode(process.umask.unwrap_or(DEFAULT_UMASK)));
    for &limit in &process.rlimits {
        kernel::set_rlimit(limit)
            .with_context(|| format!("error setting rlimit type {}", limit.resource))?;
    }
    kernel::use_cpus(|cpu| process.cpu_affinity.as_ref().is_none_or(|cpus| cpus.contains(&cpu)))
        .context("set the CPU affinity")?;
    process.scheduler.map_or(Ok(()), kernel::set_scheduler).context("error setting scheduler")?;
    process
        .io_priority
        .map_or(Ok(()), kernel::set_io_priority)
        .context("failed to set io priority")?;
    container.personality.map_or(Ok(()), kernel::set_personality).context("set the personality")
}

/// Takes the process's user, groups and capabilities, and gives up all others.
pub fn assume(process: &Process) -> Result<()> {
    // A newer engine may name capabilities that this kernel lacks.
    let known = rustix::thread::capabilities(None)?.permitted;
    let set = |mask| CapabilitySet::from_bits_retain(mask) & known;
    let wanted = process.capabilities;
    agentvm_sys::capabilities::bound_to(set(wanted.bounding))
        .context("unable to apply bounding set")?;

    rustix::thread::set_keep_capabilities(true)?;
    let groups: Vec<Gid> = process.groups.iter().copied().map(Gid::from_raw).collect();
    rustix::thread::set_thread_groups(&groups).context("setgroups")?;
    rustix::thread::set_thread_gid(Gid::from_raw(process.gid)).context("setgid")?;
    rustix::thread::set_thread_uid(Uid::from_raw(process.uid)).context("setuid")?;
    rustix::thread::set_keep_capabilities(false)?;

    let sets = CapabilitySets {
        effective: set(wanted.effective),
        permitted: set(wanted.permitted),
        inheritable: set(wanted.inheritable),
    };
    rustix::thread::set_capabilities(None, sets).context("unable to apply caps")?;
    // Linux refuses the rest, and runc goes on without them.
    let ambient = set(wanted.ambient & wanted.permitted & wanted.inheritable);
    agentvm_sys::capabilities::raise_ambient(ambient).context("unable to raise ambient caps")
}

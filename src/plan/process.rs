//! The spec's `process`, for the first process and for execs.

use agentvm_protocol::spec::{Capabilities, Process, Rlimit, Scheduler};
use anyhow::{Context, Result, bail, ensure};
use oci_spec::runtime as oci;
use rustix::thread::CapabilitySet;

/// More CPUs than any host has.
const MAX_CPU: usize = 8191;

/// The result has no descriptors yet.
pub fn translate(process: &oci::Process) -> Result<Process> {
    let (args, env) =
        (process.args().clone().unwrap_or_default(), process.env().clone().unwrap_or_default());
    ensure!(!args.is_empty(), "args must not be empty");
    ensure!(
        !args.iter().any(|arg| arg.contains('\0')),
        "process.args holds a null byte; remove it"
    );
    ensure!(process.cwd().is_absolute(), "Cwd must be an absolute path");
    env.iter().try_for_each(|pair| check_variable(pair))?;
    let user = process.user();
    let groups = user.additional_gids().clone().unwrap_or_default();
    let mut ids = groups.iter().copied().chain([user.uid(), user.gid()]);
    ensure!(ids.all(|id| id != u32::MAX), "process.user: {} is not a valid id", u32::MAX);
    let affinity =
        process.exec_cpu_affinity().as_ref().and_then(|cpus| cpus.cpu_affinity_final().as_deref());
    Ok(Process {
        args,
        env,
        cwd: process.cwd().clone(),
        uid: user.uid(),
        gid: user.gid(),
        groups,
        umask: user.umask(),
        capabilities: process.capabilities().as_ref().map(capabilities).unwrap_or_default(),
        rlimits: process.rlimits().iter().flatten().map(rlimit).collect(),
        no_new_privileges: process.no_new_privileges().unwrap_or_default(),
        oom_score_adj: process.oom_score_adj(),
        scheduler: process.scheduler().as_ref().map(scheduler).transpose()?,
        io_priority: process.io_priority().as_ref().map(io_priority).transpose()?,
        cpu_affinity: affinity.filter(|list| !list.is_empty()).map(cpu_list).transpose()?,
        ..Process::default()
    })
}

/// Adds each of `inherited` that the process has no limit of its own for.
pub fn inherit_rlimits(process: &mut Process, inherited: &[Rlimit]) {
    for limit in inherited {
        if process.rlimits.iter().all(|own| own.resource != limit.resource) {
            process.rlimits.push(*limit);
        }
    }
}

/// Values are never quoted, since they may be secrets.
pub fn check_variable(pair: &str) -> Result<()> {
    match pair.split_once('=') {
        None => bail!("invalid environment variable: missing '='"),
        Some(("", _)) => bail!("invalid environment variable: name cannot be empty"),
        Some((name, _)) if pair.contains('\0') => {
            bail!("invalid environment variable {name:?}: it holds a null byte")
        }
        Some(_) => Ok(()),
    }
}

/// Parses a list such as "0-3,7".
pub fn cpu_list(list: &str) -> Result<Vec<usize>> {
    let mut is_listed = vec![false; MAX_CPU + 1];
    for range in list.split(',').map(str::trim).filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let bounds = first.parse::<usize>().ok().zip(last.parse().ok());
        let (first, last) = (bounds.filter(|&(first, last)| first <= last && last <= MAX_CPU))
            .with_context(|| format!("invalid CPU list {list:?}; write it as in 0-3,7"))?;
        is_listed[first..=last].fill(true);
    }
    Ok((0..=MAX_CPU).filter(|&cpu| is_listed[cpu]).collect())
}

/// A capability's bit, by a name such as "CAP_KILL".
pub fn capability(name: &str) -> Option<u64> {
    CapabilitySet::from_name(name.strip_prefix("CAP_").unwrap_or(name)).map(|set| set.bits())
}

fn capabilities(sets: &oci::LinuxCapabilities) -> Capabilities {
    let mask = |set: &Option<oci::Capabilities>| {
        set.iter()
            .flatten()
            .filter_map(|one| capability(&one.to_string()))
            .fold(0, |mask, bit| mask | bit)
    };
    Capabilities {
        bounding: mask(sets.bounding()),
        effective: mask(sets.effective()),
        permitted: mask(sets.permitted()),
        inheritable: mask(sets.inheritable()),
        ambient: mask(sets.ambient()),
    }
}

fn rlimit(limit: &oci::PosixRlimit) -> Rlimit {
    use oci::PosixRlimitType as Kind;
    let resource = match limit.typ() {
        Kind::RlimitAs => libc::RLIMIT_AS,
        Kind::RlimitCore => libc::RLIMIT_CORE,
        Kind::RlimitCpu => libc::RLIMIT_CPU,
        Kind::RlimitData => libc::RLIMIT_DATA,
        Kind::RlimitFsize => libc::RLIMIT_FSIZE,
        Kind::RlimitLocks => libc::RLIMIT_LOCKS,
        Kind::RlimitMemlock => libc::RLIMIT_MEMLOCK,
        Kind::RlimitMsgqueue => libc::RLIMIT_MSGQUEUE,
        Kind::RlimitNice => libc::RLIMIT_NICE,
        Kind::RlimitNofile => libc::RLIMIT_NOFILE,
        Kind::RlimitNproc => libc::RLIMIT_NPROC,
        Kind::RlimitRss => libc::RLIMIT_RSS,
        Kind::RlimitRtprio => libc::RLIMIT_RTPRIO,
        Kind::RlimitRttime => libc::RLIMIT_RTTIME,
        Kind::RlimitSigpending => libc::RLIMIT_SIGPENDING,
        Kind::RlimitStack => libc::RLIMIT_STACK,
    };
    Rlimit { resource, soft: limit.soft(), hard: limit.hard() }
}

fn scheduler(scheduler: &oci::Scheduler) -> Result<Scheduler> {
    use oci::{LinuxSchedulerFlag as Flag, LinuxSchedulerPolicy as Policy};
    let policy = match scheduler.policy() {
        Policy::SchedOther => libc::SCHED_OTHER,
        Policy::SchedFifo => libc::SCHED_FIFO,
        Policy::SchedRr => libc::SCHED_RR,
        Policy::SchedBatch => libc::SCHED_BATCH,
        Policy::SchedIdle => libc::SCHED_IDLE,
        Policy::SchedDeadline => libc::SCHED_DEADLINE,
        Policy::SchedIso => {
            bail!("process.scheduler: Linux has no SCHED_ISO; choose another policy")
        }
    };
    let bit = |flag: &Flag| match flag {
        Flag::SchedResetOnFork => libc::SCHED_FLAG_RESET_ON_FORK,
        Flag::SchedFlagReclaim => libc::SCHED_FLAG_RECLAIM,
        Flag::SchedFlagDLOverrun => libc::SCHED_FLAG_DL_OVERRUN,
        Flag::SchedFlagKeepPolicy => libc::SCHED_FLAG_KEEP_POLICY,
        Flag::SchedFlagKeepParams => libc::SCHED_FLAG_KEEP_PARAMS,
        Flag::SchedFlagUtilClampMin => libc::SCHED_FLAG_UTIL_CLAMP_MIN,
        Flag::SchedFlagUtilClampMax => libc::SCHED_FLAG_UTIL_CLAMP_MAX,
    };
    let nice = scheduler.nice().unwrap_or_default();
    ensure!((-20..=19).contains(&nice), "process.scheduler.nice must be from -20 to 19");
    Ok(Scheduler {
        policy: policy.cast_unsigned(),
        flags: scheduler
            .flags()
            .iter()
            .flatten()
            .fold(0, |flags, flag| flags | bit(flag))
            .cast_unsigned()
            .into(),
        nice,
        priority: scheduler
            .priority()
            .unwrap_or_default()
            .try_into()
            .context("process.scheduler.priority")?,
        runtime: scheduler.runtime().unwrap_or_default(),
        deadline: scheduler.deadline().unwrap_or_default(),
        period: scheduler.period().unwrap_or_default(),
    })
}

fn io_priority(priority: &oci::LinuxIOPriority) -> Result<i32> {
    const CLASS_SHIFT: u32 = 13;
    let class = match priority.class() {
        oci::IOPriorityClass::IoprioClassRt => 1,
        oci::IOPriorityClass::IoprioClassBe => 2,
        oci::IOPriorityClass::IoprioClassIdle => 3,
    };
    let level = i32::try_from(priority.priority()).ok().filter(|level| (0..=7).contains(level));
    Ok(class << CLASS_SHIFT | level.context("process.ioPriority.priority must be from 0 to 7")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_counts_once_however_often_it_is_listed() {
        assert_eq!(cpu_list("7, 0-2,1").unwrap(), [0, 1, 2, 7]);
        assert_eq!(cpu_list(&"0-8191,".repeat(10_000)).unwrap().len(), MAX_CPU + 1);
        assert!(cpu_list("0-8192").is_err());
    }
}

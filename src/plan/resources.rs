//! Divides `linux.resources`. Memory and process limits bind the workload, in the guest. The rest
//! bind the whole sandbox, on the host. Engines send 0 for what they leave unset, except for pids.

use agentvm_protocol::spec::{Limits, Process};
use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxMemory, LinuxResources};

use super::{Host, process};

/// The annotation in which Podman and CRI-O name themselves.
pub const MANAGER: &str = "io.container.manager";
/// On the host, a process limit counts our threads and a proxy for each exec. This leaves room.
const MIN_HOST_PIDS: i64 = 512;

pub fn cpuset(resources: &LinuxResources) -> Option<&str> {
    resources.cpu().as_ref()?.cpus().as_deref().filter(|list| !list.trim().is_empty())
}

/// Linux gives a deadline only to a process that may use every CPU. The guest's kernel may not know
/// all of the host's, and would promise what the host does not keep.
pub fn check_scheduler(
    process: &Process,
    resources: &LinuxResources,
    host: &impl Host,
) -> Result<()> {
    let cpus = cpuset(resources).unwrap_or_default();
    if process.scheduler.is_some_and(|it| it.policy == libc::SCHED_DEADLINE.cast_unsigned()) {
        ensure!(
            cpus.is_empty() || process::cpu_list(cpus)?.len() >= host.size().cpus,
            "process scheduler can't be used together with AllowedCPUs; drop SCHED_DEADLINE or the cpuset"
        );
    }
    Ok(())
}

pub fn memory_limit(resources: &LinuxResources) -> Result<Option<u64>> {
    match resources
        .unified()
        .as_ref()
        .and_then(|files| files.get("memory.max"))
        .map(|text| text.trim())
    {
        Some("max") => Ok(None),
        Some(text) => {
            text.parse().map(Some).context("linux.resources.unified: give memory.max in bytes")
        }
        None => Ok(resources.memory().as_ref().and_then(LinuxMemory::limit).and_then(positive)),
    }
}

/// What `linux.resources.memory` means for `memory.swap.max`, if anything, under this `limit`.
pub fn swap_limit(resources: &LinuxResources, limit: Option<u64>) -> Result<Option<String>> {
    let is_unified = resources.unified().iter().any(|files| files.contains_key("memory.swap.max"));
    let Some(memory) = resources.memory().filter(|_| !is_unified) else { return Ok(None) };
    // The spec's figure is for memory and swap together.
    Ok(match (memory.swap().unwrap_or_default(), limit) {
        (0, _) | (1.., None) => None,
        (..0, _) => Some("max".into()),
        (total, Some(limit)) => {
            let swap = total.cast_unsigned().checked_sub(limit);
            Some(swap.context("the limit on memory and swap is below that on memory")?.to_string())
        }
    })
}

fn positive(value: i64) -> Option<u64> {
    u64::try_from(value).ok().filter(|&value| value > 0)
}

fn belongs_to_guest(file: &str) -> bool {
    let memory = ["memory.high", "memory.max", "memory.oom.group", "memory.swap.max"];
    file.starts_with("pids.") || memory.contains(&file)
}

/// Podman and CRI-O write a pids limit of 0 when they mean none, and name themselves in `manager`.
pub fn correct_pids_limit(resources: &mut LinuxResources, manager: Option<&String>) {
    if manager.is_some_and(|name| name == "libpod" || name == "cri-o")
        && let Some(pids) = resources.pids_mut().as_mut().filter(|pids| pids.limit() == 0)
    {
        pids.set_limit(-1);
    }
}

/// The workload's limits, at creation or for an update.
pub fn for_guest(resources: &LinuxResources) -> Result<Limits> {
    let maximum = |value: i64| positive(value).map_or("max".to_owned(), |value| value.to_string());
    let is_set = |value: &i64| *value != 0;
    let mut limits = Limits::new();
    if let Some(memory) = resources.memory() {
        ensure!(
            memory.disable_oom_killer() != Some(true),
            "linux.resources.memory.disableOOMKiller is not supported: the guest has cgroup v2; \
             drop --oom-kill-disable"
        );
        limits.extend(
            memory.limit().filter(is_set).map(|limit| ("memory.max".into(), maximum(limit))),
        );
    }
    let pids = resources.pids().as_ref().map(|pids| pids.limit());
    // As in runc 1.4, a limit of 0 leaves room for the first process and no other.
    let pids = pids.map(|limit| if limit == 0 { 1 } else { limit });
    limits.extend(pids.map(|limit| ("pids.max".into(), maximum(limit))));
    // The host enforces the quota. Language runtimes read it here, to size their thread pools.
    if let Some(cpu) = resources.cpu()
        && let Some(quota) = cpu.quota().filter(is_set)
    {
        let period = cpu.period().filter(|&period| period > 0).map(|period| format!(" {period}"));
        limits.insert("cpu.max".into(), maximum(quota) + &period.unwrap_or_default());
    }
    for (file, value) in
        resources.unified().iter().flatten().filter(|(file, _)| belongs_to_guest(file))
    {
        ensure!(
            !file.contains('/'),
            "linux.resources.unified: {file:?} must be a file's name, with no slash"
        );
        limits.insert(file.clone(), value.clone());
    }
    Ok(limits)
}

/// The host's limits, but for those on memory, which follow from the [`Allocation`](super::Allocation).
pub fn for_host_group(resources: &LinuxResources) -> LinuxResources {
    let memory = resources.memory().as_ref().map(|asked| {
        let mut memory = LinuxMemory::default();
        memory.set_reservation(asked.reservation()).set_swappiness(asked.swappiness());
        memory
    });
    let mut unified = resources.unified().clone();
    // The host could swap even a guest that has no swap of its own.
    let binds_host = |file: &str| !belongs_to_guest(file) || file == "memory.swap.max";
    unified.iter_mut().for_each(|files| files.retain(|file, _| binds_host(file)));
    let pids = resources.pids().map(|mut pids| {
        if pids.limit() >= 0 {
            pids.set_limit(pids.limit().max(MIN_HOST_PIDS));
        }
        pids
    });
    let mut host = resources.clone();
    host.set_devices(None).set_pids(pids).set_memory(memory).set_unified(unified);
    host
}

/// The limits of a new cgroup on the host, with those of `memory` unless it has none.
pub fn for_new_host_group(resources: &LinuxResources, memory: LinuxMemory) -> LinuxResources {
    let mut host = for_host_group(resources);
    if memory.limit().and_then(positive).is_some() {
        let mut all = host.memory().unwrap_or_default();
        all.set_limit(memory.limit()).set_swap(memory.swap());
        host.set_memory(Some(all));
    }
    host
}

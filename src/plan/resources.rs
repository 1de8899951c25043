//! Divides `linux.resources`. Memory and process limits bind the workload, in the guest. The rest
//! bind the whole sandbox, on the host. Engines send 0 for what they leave unset, except for pids.

use agentvm_protocol::spec::{Limits, Process};
use anyhow::{Context, Result, bail, ensure};
use oci_spec::runtime::{LinuxMemory, LinuxResources};

use super::{BackendKind, Host, Settings, Shape, process};

/// The annotation in which Podman and CRI-O name themselves.
pub const MANAGER: &str = "io.container.manager";
const MIB: u64 = 1 << 20;
const MIN_MEMORY_MIB: u32 = 192;
/// No limit makes a VM larger than this many times the host's memory.
const MAX_OVERCOMMIT: u32 = 2;
/// On the host, a process limit counts our threads and a proxy for each exec. This leaves room.
const MIN_HOST_PIDS: i64 = 512;

pub fn shape(resources: &LinuxResources, settings: &Settings, host: &impl Host) -> Result<Shape> {
    let wanted = match (memory_limit(resources)?, settings.default_memory_mib) {
        (Some(limit), _) => {
            guest_memory_for(limit).min(host.memory_mib().saturating_mul(MAX_OVERCOMMIT))
        }
        (None, Some(chosen)) => chosen,
        (None, None) => (host.memory_mib() / 2).min(settings.backend.max_default_memory_mib()),
    };
    let cpuset = resources
        .cpu()
        .as_ref()
        .and_then(|cpu| cpu.cpus().as_deref())
        .filter(|list| !list.is_empty());
    let cpus =
        cpuset.map_or(Ok(host.cpus()), |list| process::cpu_list(list).map(|cpus| cpus.len()))?;
    let vcpus = u8::try_from(cpus).unwrap_or(u8::MAX).min(settings.max_vcpus).max(1);
    Ok(Shape { memory_mib: size_class(wanted), vcpus })
}

/// Linux gives a deadline only to a process that may use every CPU. The guest's kernel cannot see
/// the cpuset, and would promise what the host does not keep.
pub fn check_scheduler(
    process: &Process,
    resources: &LinuxResources,
    host: &impl Host,
) -> Result<()> {
    let cpus = resources.cpu().as_ref().and_then(|cpu| cpu.cpus().as_deref()).unwrap_or_default();
    if process.scheduler.is_some_and(|it| it.policy == libc::SCHED_DEADLINE.cast_unsigned()) {
        ensure!(
            cpus.is_empty() || process::cpu_list(cpus)?.len() >= host.cpus(),
            "process scheduler can't be used together with AllowedCPUs; drop SCHED_DEADLINE or the cpuset"
        );
    }
    Ok(())
}

/// The limit, plus the kernel and its 64 bytes for each page.
fn guest_memory_for(limit: u64) -> u32 {
    let limit = u32::try_from(limit.div_ceil(MIB)).unwrap_or(u32::MAX);
    limit.saturating_add(64 + limit / 32)
}

/// Four classes to each doubling, so that few templates serve many limits.
fn size_class(mib: u32) -> u32 {
    let mib = mib.clamp(MIN_MEMORY_MIB, 1 << 24);
    mib.next_multiple_of(1 << (mib.ilog2() - 2))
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

fn positive(value: i64) -> Option<u64> {
    u64::try_from(value).ok().filter(|&value| value > 0)
}

fn belongs_to_guest(file: &str) -> bool {
    file.starts_with("pids.") || matches!(file, "memory.high" | "memory.max" | "memory.oom.group")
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

/// Refuses a memory limit that the VM is too small to honour.
pub fn check_update(resources: &LinuxResources, shape: Shape) -> Result<()> {
    let fits = |limit: u64| guest_memory_for(limit) <= shape.memory_mib;
    if memory_limit(resources)?.is_some_and(|limit| !fits(limit)) {
        let most = (0..shape.memory_mib).rfind(|&mib| fits(u64::from(mib) * MIB)).unwrap_or(0);
        bail!(
            "linux.resources.memory.limit can be at most {most} MiB in this container's VM, whose \
             size is fixed; create the container again with the larger limit"
        );
    }
    Ok(())
}

/// What an update changes on the host. Its memory limit follows the VM's size, and so stays.
pub fn for_host_group(resources: &LinuxResources) -> LinuxResources {
    let memory = resources.memory().as_ref().map(|asked| {
        let mut memory = LinuxMemory::default();
        memory.set_reservation(asked.reservation()).set_swappiness(asked.swappiness());
        memory
    });
    let mut unified = resources.unified().clone();
    unified.iter_mut().for_each(|files| files.retain(|file, _| !belongs_to_guest(file)));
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

/// The guest's page cache is never reported free, so any limit below its RAM would kill the VM.
pub fn for_new_host_group(
    resources: &LinuxResources,
    shape: Shape,
    backend: BackendKind,
) -> Result<LinuxResources> {
    let mut host = for_host_group(resources);
    if let Some(limit) = memory_limit(resources)? {
        let ram = i64::from(shape.memory_mib) << 20;
        let processes = i64::from(backend.host_overhead_mib()) << 20;
        let page_tables = ram / 128;
        let host_limit = ram + page_tables + processes;
        // The spec's figure is for memory and swap together.
        let swap = resources.memory().as_ref().and_then(LinuxMemory::swap).map(|total| {
            match positive(total) {
                Some(total) => host_limit.saturating_add_unsigned(total.saturating_sub(limit)),
                None => total,
            }
        });
        let mut memory = host.memory().unwrap_or_default();
        memory.set_limit(Some(host_limit)).set_swap(swap);
        host.set_memory(Some(memory));
    }
    Ok(host)
}

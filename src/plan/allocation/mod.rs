//! Works out how much of its VM a container gets, and the limits that follow on both sides.

use agentvm_protocol::spec::{Limits, RAM_MIB, SWAP_MIB};
use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxMemory, LinuxResources};
use serde::{Deserialize, Serialize};

use super::{BackendKind, Settings, Shape, process, resources};

const MIB: u64 = 1 << 20;
const MIN_MEMORY_MIB: u32 = 192;
/// What the guest's kernel and guest-init need beside the workload, in the smallest VM.
const KERNEL_MIB: u32 = 96;
/// A saved guest may have limits that its container no longer has.
const NO_LIMITS: [&str; 4] = ["cpu.max", "memory.high", "memory.max", "pids.max"];

/// What the host has to give.
#[derive(Clone, Copy, Debug)]
pub struct HostSize {
    pub memory_mib: u32,
    pub swap_mib: u32,
    pub online_cpus: usize,
    /// Those that the runtime may use, and so a container without a cpuset.
    pub cpus: usize,
}

/// A container's limits as they were last set, and its share of the VM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// For the workload's cgroup in the guest.
    pub limits: Limits,
    /// The RAM that the host keeps in memory.
    memory_mib: u32,
    /// The guest swaps to this much more RAM, which the host may swap. It never shrinks, since a
    /// lower limit leaves what has been swapped where it is.
    swap_mib: u32,
    /// With a swappiness of 0, the host would kill the VM rather than swap it.
    never_swaps: bool,
    cpus: usize,
}

impl HostSize {
    /// The VM that every container starts from. It can grow to all that the host could give.
    pub fn template(self, settings: &Settings) -> Shape {
        let most = ram_for(self.memory_mib).saturating_add(with_tables(self.swap_mib));
        let most = most.max(settings.default_memory_mib.unwrap_or_default());
        let vcpus = u8::try_from(self.online_cpus).unwrap_or(u8::MAX);
        Shape::smallest(vcpus.min(settings.max_vcpus).max(1), most)
    }

    /// A guest's page cache is memory that the host cannot reclaim, so it must not get all of it.
    fn default_memory_mib(self, settings: &Settings) -> u32 {
        settings.default_memory_mib.unwrap_or(self.memory_mib / 2).max(MIN_MEMORY_MIB)
    }
}

impl Allocation {
    pub fn new(resources: &LinuxResources, settings: &Settings, host: HostSize) -> Result<Self> {
        let unlimited = Self {
            limits: Limits::new(),
            memory_mib: 0,
            swap_mib: 0,
            never_swaps: false,
            cpus: host.cpus,
        };
        unlimited.updated(resources, settings, host)
    }

    /// Changes what `resources` sets, and keeps the rest.
    pub fn updated(
        &self,
        resources: &LinuxResources,
        settings: &Settings,
        host: HostSize,
    ) -> Result<Self> {
        let mut next = self.clone();
        next.limits.extend(resources::for_guest(resources)?);
        let limit = next.bytes("memory.max")?;
        if let Some(swap) = resources::swap_limit(resources, limit)? {
            next.limits.insert("memory.swap.max".into(), swap);
        }
        if let Some(swappiness) = resources.memory().and_then(|memory| memory.swappiness()) {
            next.never_swaps = swappiness == 0;
        }
        if limit.is_some() && next.limits.contains_key("memory.swap.max") && !next.never_swaps {
            let allowed = next.bytes("memory.swap.max")?.map_or(u32::MAX, to_mib);
            next.swap_mib = allowed.min(host.swap_mib).max(self.swap_mib);
        }
        next.memory_mib = match limit {
            Some(limit) => ram_for(to_mib(limit).min(host.memory_mib)),
            None => host.default_memory_mib(settings),
        };
        if let Some(list) = resources::cpuset(resources) {
            next.cpus = process::cpu_list(list)?.len();
        }
        Ok(next)
    }

    /// `shape`, with the RAM that this needs if it can grow.
    pub fn grow(&self, shape: Shape) -> Shape {
        shape.grown_to(self.wanted_mib())
    }

    /// The RAM that the guest uses in a VM of this shape. Without a limit, none is taken away.
    pub fn ram_mib(&self, shape: Shape) -> u32 {
        if shape.is_elastic() && self.has_memory_limit() {
            self.wanted_mib().min(shape.memory_mib)
        } else {
            shape.memory_mib
        }
    }

    /// The vCPUs that the workload uses in a VM of this shape.
    pub fn vcpus(&self, shape: Shape) -> u8 {
        let cpus = u8::try_from(self.cpus).ok().filter(|_| shape.is_elastic());
        cpus.unwrap_or(u8::MAX).min(shape.vcpus).max(1)
    }

    /// What to tell a guest that has no limits yet.
    pub fn for_new_guest(&self, shape: Shape) -> Limits {
        let mut limits = self.limits.clone();
        if !shape.is_elastic() {
            limits.remove("memory.swap.max");
            return limits;
        }
        limits.insert(RAM_MIB.into(), self.ram_mib(shape).to_string());
        if self.never_swaps {
            limits.insert("memory.swap.max".into(), "0".into());
        }
        limits.extend((self.swap_mib > 0).then(|| (SWAP_MIB.into(), self.swap_mib.to_string())));
        limits.extend((self.vcpus(shape) < shape.vcpus).then(|| self.cpuset(shape)));
        limits
    }

    /// What to tell a guest, whatever limits it has had.
    pub fn for_guest(&self, shape: Shape) -> Limits {
        let mut limits = Limits::from(NO_LIMITS.map(|file| (file.into(), "max".into())));
        if shape.is_elastic() {
            limits.extend([self.cpuset(shape), ("memory.swap.max".into(), "0".into())]);
        }
        limits.extend(self.for_new_guest(shape));
        limits
    }

    /// The host's limits on memory, once the guest keeps to this allocation.
    pub fn for_host(&self, shape: Shape, backend: BackendKind) -> LinuxMemory {
        let ram_mib = if shape.is_elastic() { self.memory_mib } else { shape.memory_mib };
        self.host_memory(ram_mib, shape, backend)
    }

    /// The same while the guest may still use all of the VM's RAM.
    pub fn for_host_meanwhile(&self, shape: Shape, backend: BackendKind) -> LinuxMemory {
        self.host_memory(shape.memory_mib, shape, backend)
    }

    /// The most that the workload can hold, in memory and swap together.
    pub fn allowed_bytes(&self) -> Option<u64> {
        let swap = self.bytes("memory.swap.max").ok()?.unwrap_or(u64::MAX);
        Some(
            self.bytes("memory.max")
                .ok()??
                .saturating_add(swap.min(u64::from(self.swap_mib) * MIB)),
        )
    }

    pub fn has_memory_limit(&self) -> bool {
        self.limits.get("memory.max").is_some_and(|limit| limit.trim() != "max")
    }

    /// The guest's page cache is never reported free, so any limit below its RAM would kill the VM.
    fn host_memory(&self, ram_mib: u32, shape: Shape, backend: BackendKind) -> LinuxMemory {
        let mut memory = LinuxMemory::default();
        if !self.has_memory_limit() {
            return *memory.set_limit(Some(-1));
        }
        // Neither kernel gives back its tables for the RAM that the guest has had.
        let tables_mib = shape.memory_mib / 32;
        let limit = [ram_mib, tables_mib, backend.host_overhead_mib()].map(i64::from);
        let limit = limit.iter().sum::<i64>() << 20;
        // The spec's figure is for memory and swap together.
        let swap = self.limits.get("memory.swap.max").map(|text| text.trim().parse());
        let total = swap.map(|swap| swap.map_or(-1, |swap| limit.saturating_add_unsigned(swap)));
        *memory.set_limit(Some(limit)).set_swap(total)
    }

    fn wanted_mib(&self) -> u32 {
        let mib = self.memory_mib.saturating_add(with_tables(self.swap_mib));
        mib.checked_next_multiple_of(Shape::BLOCK_MIB).unwrap_or(mib)
    }

    fn cpuset(&self, shape: Shape) -> (String, String) {
        ("cpuset.cpus".into(), format!("0-{}", self.vcpus(shape) - 1))
    }

    /// `None` for no limit.
    fn bytes(&self, file: &str) -> Result<Option<u64>> {
        let text = self.limits.get(file).map(|text| text.trim()).filter(|&text| text != "max");
        let bytes = text.map(str::parse).transpose();
        bytes.with_context(|| format!("linux.resources.unified: give {file} in bytes"))
    }
}

/// Refuses a memory limit that a guest of a fixed size is too small to honour.
pub fn check_fits(resources: &LinuxResources, shape: Shape) -> Result<()> {
    /// What the release that made such guests left to the kernel.
    const FIXED_KERNEL_MIB: u32 = 64;
    let fits = |mib: u32| with_tables(mib).saturating_add(FIXED_KERNEL_MIB) <= shape.memory_mib;
    ensure!(
        shape.is_elastic() || resources::memory_limit(resources)?.is_none_or(|it| fits(to_mib(it))),
        "linux.resources.memory.limit can be at most {} MiB in this container's VM, which an \
         earlier release started; restart the container first",
        (0..shape.memory_mib).rfind(|&mib| fits(mib)).unwrap_or(0)
    );
    Ok(())
}

fn ram_for(limit_mib: u32) -> u32 {
    with_tables(limit_mib).saturating_add(KERNEL_MIB).max(MIN_MEMORY_MIB)
}

/// The kernel keeps 64 bytes for each page, and some pages free.
fn with_tables(mib: u32) -> u32 {
    mib.saturating_add(mib / 32)
}

fn to_mib(bytes: u64) -> u32 {
    u32::try_from(bytes.div_ceil(MIB)).unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests;

//! `update`, and keeping the guest and the host's cgroup to a container's limits.
//!
//! The host's limit must cover all that the guest may use, or the host would kill the whole VM. So
//! it is first raised to cover the VM's RAM, and lowered only once the guest has shrunk.

use std::collections::BTreeMap;
use std::time::Duration;

use agentvm_protocol::spec::Limits;
use agentvm_sys::errors::one_line;
use anyhow::{Result, ensure};
use oci_spec::runtime::{LinuxMemory, LinuxResources};

use super::host_process::host_size;
use super::lock::Locked;
use super::record::{Record, Status};
use super::store::Container;
use crate::jail::cgroup::Version;
use crate::monitor::Request;
use crate::plan::allocation::check_fits;
use crate::plan::confinement::merge_limits;
use crate::plan::{Allocation, Shape, resources};

/// A guest that hangs must not hold up its own rewind for long.
const STATS_TIMEOUT: Duration = Duration::from_secs(3);

impl Locked<Container> {
    pub fn update(&mut self, resources: &LinuxResources) -> Result<()> {
        ensure!(self.status() != Status::Stopped, "container not running");
        let mut resources = resources.clone();
        let manager = self.record.annotations.get(resources::MANAGER);
        resources::correct_pids_limit(&mut resources, manager);
        check_fits(&resources, self.record.shape)?;
        let Record { allocation, settings, cgroup, .. } = &self.record;
        let updated = allocation.as_ref().map(|it| it.updated(&resources, settings, host_size()));
        let (updated, mut limits) = (updated.transpose()?, resources::for_guest(&resources)?);
        self.check_usage(&resources, updated.as_ref())?;

        let old_quota = cgroup.cpu_max();
        cgroup.apply(&resources::for_host_group(&resources))?;
        // An update may name only the period, and the guest's copy of the quota must follow.
        let quota = cgroup.cpu_max().filter(|it| Some(it) != old_quota.as_ref());
        let quota = quota.map(|quota| ("cpu.max".to_owned(), quota));
        if let Some(mut allocation) = updated {
            allocation.limits.extend(quota);
            self.reallocate(allocation)?;
        } else {
            limits.extend(quota);
            limits.remove("memory.swap.max");
            self.tell_guest(limits)?;
        }
        merge_limits(&mut self.record.updated_limits, &serde_json::to_value(resources)?);
        self.save()
    }

    /// Makes room for a saved guest in a new VM of this shape, and stores the shape.
    /// [`Container::apply_limits`] must follow once that guest runs.
    pub fn replace_shape(&self, shape: Shape) -> Result<()> {
        let Record { allocation, settings, .. } = &self.record;
        if let Some(allocation) = allocation.as_ref().filter(|it| it.has_memory_limit()) {
            self.limit_host(allocation.for_host_meanwhile(shape, settings.backend))?;
        }
        let mut record = self.record.clone();
        record.shape = shape;
        self.save_record(&record)
    }

    /// Has a paused guest find an update's limits first thing when it goes on.
    pub(super) fn queue_update(&self) -> Result<()> {
        let allocation = self.record.allocation.as_ref().filter(|_| self.record.is_resizing);
        allocation.map_or(Ok(()), |it| self.tell_guest(it.for_guest(self.record.shape)))
    }

    /// Does what an update of a paused container has left undone.
    pub(super) fn finish_update(&mut self) -> Result<()> {
        if std::mem::take(&mut self.record.is_resizing) {
            if let Err(error) = self.apply_limits(self.record.shape) {
                log::warn!("the update during the pause is incomplete: {}", one_line(&error));
            }
            self.save()?;
        }
        Ok(())
    }

    fn reallocate(&mut self, allocation: Allocation) -> Result<()> {
        let (shape, backend) = (allocation.grow(self.record.shape), self.record.settings.backend);
        if self.record.allocation.iter().chain([&allocation]).any(Allocation::has_memory_limit) {
            self.limit_host(allocation.for_host_meanwhile(shape, backend))?;
        }
        if self.awaits_machine() {
            // There is no machine yet, and `start` applies these.
            (self.record.allocation, self.record.shape) = (Some(allocation), shape);
            return Ok(());
        }
        if shape != self.record.shape {
            self.machine()?.grow(shape)?;
            self.record.shape = shape;
            self.save()?;
        }
        if self.status() == Status::Paused {
            // Only the last of several updates must reach the guest.
            (self.record.allocation, self.record.is_resizing) = (Some(allocation), true);
            return Ok(());
        }
        let earlier = self.record.allocation.replace(allocation);
        self.apply_limits(shape).inspect_err(|_| {
            self.record.allocation = earlier;
            let _ = self.apply_limits(shape);
        })
    }
}

impl Container {
    /// Brings the guest of a VM with this shape, and then the host's cgroup, to the stored limits.
    pub fn apply_limits(&self, shape: Shape) -> Result<()> {
        let Some(allocation) = &self.record.allocation else { return Ok(()) };
        self.tell_guest(allocation.for_guest(shape))?;
        if allocation.has_memory_limit() {
            self.limit_host(allocation.for_host(shape, self.record.settings.backend))?;
        }
        Ok(())
    }

    /// The lowest limit under which a copy of the guest, as it is now, would be sure to run on.
    pub fn needed_bytes(&self) -> u64 {
        /// For the program's own pages, and what it asks for next.
        const HEADROOM: u64 = 16 << 20;
        let allowed = self.record.allocation.as_ref().and_then(Allocation::allowed_bytes);
        let needed = self.held_bytes().map(|held| held.saturating_add(held / 32 + HEADROOM));
        needed.into_iter().chain(allowed).min().unwrap_or(0)
    }

    /// The workload's memory that only its end would free, if the guest says.
    pub(super) fn held_bytes(&self) -> Option<u64> {
        if self.record.status == Status::Paused {
            return self.record.held_at_pause;
        }
        let stats = self.monitor().and_then(|it| it.with_timeout(STATS_TIMEOUT)?.stats()).ok()?;
        let counters = stats.get("memory.stat")?.lines().filter_map(|line| line.split_once(' '));
        let counters: BTreeMap<_, _> = counters.collect();
        let number = |text: Option<&str>| text.and_then(|it| it.trim().parse().ok()).unwrap_or(0);
        let counter = |name| number(counters.get(name).copied());
        let swapped = number(stats.get("memory.swap.current").map(String::as_str));
        let held = ["anon", "shmem", "kernel", "sock"].map(counter).into_iter();
        Some(held.fold(swapped, u64::saturating_add).saturating_sub(counter("slab_reclaimable")))
    }

    /// Refuses a limit below what is in use where runc would. Otherwise the guest kills for it.
    fn check_usage(&self, resources: &LinuxResources, updated: Option<&Allocation>) -> Result<()> {
        let Some(limit) = resources::memory_limit(resources)? else { return Ok(()) };
        if resources.memory().as_ref().and_then(LinuxMemory::check_before_update) == Some(true) {
            let stats = self.monitor()?.stats()?;
            let used = stats.get("memory.current").and_then(|used| used.trim().parse().ok());
            let used: u64 = used.unwrap_or(0);
            ensure!(used < limit, "rejecting memory limit {limit} <= usage {used}");
        }
        if self.record.cgroup.version() == Version::V1 && !self.awaits_machine() {
            let held = self.held_bytes().unwrap_or(0);
            ensure!(
                held <= updated.and_then(Allocation::allowed_bytes).unwrap_or(limit),
                "unable to set memory limit to {limit} (current usage: {held}); free some first"
            );
        }
        Ok(())
    }

    fn awaits_machine(&self) -> bool {
        self.record.starts_from_snapshot && self.record.status == Status::Created
    }

    fn tell_guest(&self, limits: Limits) -> Result<()> {
        self.monitor()?.call(&Request::Update(limits))
    }

    fn limit_host(&self, memory: LinuxMemory) -> Result<()> {
        self.record.cgroup.apply(LinuxResources::default().set_memory(Some(memory)))
    }
}

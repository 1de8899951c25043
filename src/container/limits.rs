//! `update`, and keeping the guest and the host's cgroup to a container's limits.
//!
//! The host's limit must cover all that the guest may use, or the host would kill the whole VM. So
//! it is first raised to cover the VM's RAM, and lowered only once the guest has shrunk.

use std::time::Duration;

use agentvm_protocol::spec::Limits;
use agentvm_sys::errors::one_line;
use anyhow::{Result, ensure};
use oci_spec::runtime::{LinuxMemory, LinuxResources};

use super::host_process::host_size;
use super::lock::Locked;
use super::record::{Record, Status};
use super::store::Container;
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
        self.check_usage(&resources)?;
        let Record { allocation, settings, cgroup, .. } = &self.record;
        let updated = allocation.as_ref().map(|it| it.updated(&resources, settings, host_size()));
        let (updated, mut limits) = (updated.transpose()?, resources::for_guest(&resources)?);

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
        self.limit_host(allocation.for_host_meanwhile(shape, backend))?;
        if self.record.starts_from_snapshot && self.status() == Status::Created {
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
            // The guest finds this first thing when it goes on.
            self.tell_guest(allocation.for_guest(shape))?;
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

    /// The workload's memory that only its end would free, or 0 if the guest does not say.
    pub fn held_bytes(&self) -> u64 {
        let stats = self.monitor().and_then(|it| it.with_timeout(STATS_TIMEOUT)?.stats());
        let stats = stats.unwrap_or_default();
        let file = |name| stats.get(name).map_or("", |text| text.trim());
        let lines = file("memory.stat").lines().filter_map(|line| line.split_once(' '));
        let held = lines.filter(|(name, _)| ["anon", "shmem"].contains(name)).map(|line| line.1);
        let figures = held.chain([file("memory.swap.current")]).filter_map(|it| it.parse().ok());
        figures.fold(0, u64::saturating_add)
    }

    fn check_usage(&self, resources: &LinuxResources) -> Result<()> {
        if resources.memory().as_ref().and_then(LinuxMemory::check_before_update) == Some(true)
            && let Some(limit) = resources::memory_limit(resources)?
        {
            let stats = self.monitor()?.stats()?;
            let used = stats.get("memory.current").and_then(|used| used.trim().parse().ok());
            let used: u64 = used.unwrap_or(0);
            ensure!(used < limit, "rejecting memory limit {limit} <= usage {used}");
        }
        Ok(())
    }

    fn tell_guest(&self, limits: Limits) -> Result<()> {
        self.monitor()?.call(&Request::Update(limits))
    }

    fn limit_host(&self, memory: LinuxMemory) -> Result<()> {
        self.record.cgroup.apply(LinuxResources::default().set_memory(Some(memory)))
    }
}

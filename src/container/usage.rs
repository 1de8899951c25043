//! A sandbox's CPU time and memory. Its totals are saved beside its audit log when it is deleted.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::procfs::Family;
use super::{Container, ContainerData};
use crate::stored;

const VERSION: u32 = 1;

/// Of all the sandbox's host processes, and so of its guest. `None` where nothing counted.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Resources {
    pub cpu_seconds: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
}

impl Resources {
    /// For one run after another.
    pub fn then(self, next: Self) -> Self {
        Self {
            cpu_seconds: self.cpu_seconds.into_iter().chain(next.cpu_seconds).reduce(|a, b| a + b),
            peak_memory_bytes: self.peak_memory_bytes.max(next.peak_memory_bytes),
        }
    }
}

impl ContainerData {
    fn resources_file(&self) -> PathBuf {
        self.audit_folder().join("resources.json")
    }

    /// Of the runs that have ended.
    pub fn resources(&self) -> Result<Resources> {
        Ok(stored::read(&self.resources_file(), VERSION)?.unwrap_or_default())
    }
}

impl Container {
    /// Of this run.
    pub fn resources(&self) -> Resources {
        let stats = self.record.cgroup.stats();
        let family = self.family();
        let cpu = Some(stats.cpu.usage.total as f64 / 1e9).filter(|&seconds| seconds > 0.0);
        let peak = Some(stats.memory.usage.max).filter(|&bytes| bytes > 0);
        Resources {
            cpu_seconds: cpu.or_else(|| Some(family.as_ref()?.cpu_seconds())),
            peak_memory_bytes: peak.or_else(|| Some(family.as_ref()?.memory_bytes(&["VmHWM"]))),
        }
    }

    /// What it holds of the host's memory, if it is running.
    pub fn memory_bytes(&self) -> Option<u64> {
        let family = self.family()?;
        let charged = self.record.cgroup.stats().memory.usage.usage;
        Some(if charged > 0 { charged } else { family.memory_bytes(&["RssAnon", "RssShmem"]) })
    }

    /// Its host processes, for when it has no cgroup to count for it.
    fn family(&self) -> Option<Family> {
        Some(Family::of(self.monitor_process().ok()??.pid().as_raw_pid()))
    }

    pub(super) fn save_resources(&self) -> Result<()> {
        let kept = self.kept();
        if self.record.guard.is_none() || !kept.audit_folder().exists() {
            return Ok(());
        }
        stored::write(&kept.resources_file(), VERSION, &kept.resources()?.then(self.resources()))
    }
}

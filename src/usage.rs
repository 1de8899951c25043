//! A sandbox's CPU time and memory. Its totals are saved beside its audit log when it is deleted.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::container::procfs::ProcessTree;
use crate::container::{Container, ContainerData};
use crate::stored;

const VERSION: u32 = 1;

/// The CPU time and peak memory of a sandbox's host processes, and so of its guest. A figure is
/// `None` where nothing counted it.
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

fn file(data: &ContainerData) -> PathBuf {
    data.audit_folder().join("resources.json")
}

pub fn of_ended_runs(data: &ContainerData) -> Result<Resources> {
    Ok(stored::read(&file(data), VERSION)?.unwrap_or_default())
}

pub fn of_this_run(container: &Container) -> Resources {
    let stats = container.record.cgroup.stats();
    let tree = processes(container);
    let cpu = Some(stats.cpu.usage.total as f64 / 1e9).filter(|&seconds| seconds > 0.0);
    let peak = Some(stats.memory.usage.max).filter(|&bytes| bytes > 0);
    Resources {
        cpu_seconds: cpu.or_else(|| Some(tree.as_ref()?.cpu_seconds())),
        peak_memory_bytes: peak.or_else(|| Some(tree.as_ref()?.memory_bytes(&["VmHWM"]))),
    }
}

/// What it holds of the host's memory, if it is running.
pub fn memory_bytes(container: &Container) -> Option<u64> {
    let tree = processes(container)?;
    let charged = container.record.cgroup.stats().memory.usage.usage;
    Some(if charged > 0 { charged } else { tree.memory_bytes(&["RssAnon", "RssShmem"]) })
}

/// Its host processes, for when it has no cgroup to count for it.
fn processes(container: &Container) -> Option<ProcessTree> {
    Some(ProcessTree::of(container.monitor_process().ok()??.pid().as_raw_pid()))
}

/// Adds this run to the totals beside the audit log, if there is one.
pub fn save(container: &Container) -> Result<()> {
    let data = container.data();
    if container.record.profile_state.is_none() || !data.audit_folder().exists() {
        return Ok(());
    }
    stored::write(&file(&data), VERSION, &of_ended_runs(&data)?.then(of_this_run(container)))
}

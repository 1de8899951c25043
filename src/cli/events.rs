//! `events`: prints a container's statistics and out-of-memory kills as runc does.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use agentvm_sys::fd;
use anyhow::{Result, ensure};
use clap::Args;
use rustix::event::PollFlags;
use serde_json::{Value, json};

use super::{Globals, output};
use crate::container::{Container, Status};
use crate::jail::cgroup::{Stats, Version};
use crate::monitor::Request;

/// A guest that takes longer to give its figures is described by the host's.
const GUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The arguments of `agentvm events`.
#[derive(Debug, Args)]
pub struct Events {
    /// The time between two reports of figures
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Print the figures once, and exit
    #[arg(long)]
    stats: bool,
    /// The container's id, the start of it, or its name in `agentvm ls`
    #[arg(value_name = "ID")]
    pub name: String,
}

impl Events {
    pub fn run(self, globals: &Globals) -> Result<()> {
        ensure!(!self.interval.is_zero(), "duration interval must be greater than 0");
        let container = globals.find(&self.name)?;
        let id = &container.record.id;
        ensure!(container.status() != Status::Stopped, "container with id {id} is not running");
        let report = || emit(&json!({"type": "stats", "id": id, "data": figures(&container)}));
        if self.stats {
            return report().map(drop);
        }

        let watch = container.monitor()?;
        watch.send(&Request::AwaitOutOfMemory)?;
        let (mut last_report, mut is_read) = (Instant::now(), true);
        while is_read {
            let left = self.interval.saturating_sub(last_report.elapsed());
            is_read = if !fd::ready_within(watch.as_fd(), PollFlags::IN, left)? {
                last_report = Instant::now();
                report()?
            } else if watch.wait_until_done().is_ok() {
                // If the kill ended the container, the next wait says so.
                let _ = watch.send(&Request::AwaitOutOfMemory);
                emit(&json!({"type": "oom", "id": id}))?
            } else {
                break;
            };
        }
        Ok(())
    }
}

/// On the host, memory and pids describe the VM. The guest's describe the workload.
fn figures(container: &Container) -> Stats {
    let host = container.record.cgroup.stats();
    let ask = || container.monitor()?.with_timeout(GUEST_TIMEOUT)?.stats();
    let Ok(files) = ask() else { return host };
    // The cpuset is the host's, and a list of ranges can be costly to expand.
    let read = |file: &str| files.get(file).filter(|_| !file.starts_with("cpuset.")).cloned();
    let guest = Stats::gather(Version::V2, read);
    // The quota is the host's, so its account is the one to judge by, if there is one.
    let cpu = if host.cpu.usage.total > 0 { host.cpu } else { guest.cpu };
    Stats { cpu, memory: guest.memory, pids: guest.pids, ..host }
}

/// Returns whether anyone still reads.
fn emit(event: &Value) -> Result<bool> {
    output::emit_json(&event.to_string())
}

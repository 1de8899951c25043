//! `update`: changes a running container's limits.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use oci_spec::runtime::LinuxResources;
use serde_json::json;

use super::{Globals, Target};

/// The arguments of `agentvm update`.
#[derive(Debug, Args)]
pub struct Update {
    /// A file with part of linux.resources as JSON, or - for stdin, in place of the flags below
    #[arg(short, long, value_name = "FILE")]
    resources: Option<PathBuf>,
    /// The memory limit, such as 512m; -1 for none
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<i64>,
    /// The soft memory limit
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_reservation: Option<i64>,
    /// The limit on memory and swap together; -1 for none
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_swap: Option<i64>,
    /// The period of the CPU quota
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_period: Option<u64>,
    /// CPU time in each period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_quota: Option<i64>,
    /// Unused quota that may be saved up
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_burst: Option<u64>,
    /// The weight against other containers
    #[arg(long, value_name = "N")]
    cpu_share: Option<u64>,
    /// 1 to run only when the host is otherwise idle
    #[arg(long, value_name = "0|1")]
    cpu_idle: Option<i64>,
    /// The period of the real-time budget
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_period: Option<u64>,
    /// Real-time CPU time in each period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_runtime: Option<i64>,
    /// The host's CPUs to run on
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,
    /// The host's memory nodes to use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,
    /// The most processes; -1 for no limit
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,
    /// The I/O weight, from 10 to 1000
    #[arg(long, value_name = "N")]
    blkio_weight: Option<u16>,
    #[arg(long, hide = true)]
    l3_cache_schema: Option<String>,
    #[arg(long, hide = true)]
    mem_bw_schema: Option<String>,
    /// Linux has dropped these limits, and runc ignores them too.
    #[arg(long, alias = "kernel-memory-tcp", hide = true)]
    kernel_memory: Option<String>,
    #[command(flatten)]
    target: Target,
}

impl Update {
    pub fn run(self, globals: &Globals) -> Result<()> {
        ensure!(
            self.l3_cache_schema.is_none() && self.mem_bw_schema.is_none(),
            "--l3-cache-schema and --mem-bw-schema are not supported: the guest has no resctrl; \
             drop them"
        );
        let resources = match &self.resources {
            Some(path) => crate::container::read_json(path, "give part of linux.resources")?,
            None => self.flagged()?,
        };
        self.target.lock(globals)?.update(&resources)
    }

    fn flagged(&self) -> Result<LinuxResources> {
        Ok(serde_json::from_value(json!({
            "memory": {
                "limit": self.memory,
                "reservation": self.memory_reservation,
                "swap": self.memory_swap,
            },
            "cpu": {
                "period": self.cpu_period,
                "quota": self.cpu_quota,
                "burst": self.cpu_burst,
                "shares": self.cpu_share,
                "idle": self.cpu_idle,
                "realtimePeriod": self.cpu_rt_period,
                "realtimeRuntime": self.cpu_rt_runtime,
                "cpus": self.cpuset_cpus,
                "mems": self.cpuset_mems,
            },
            "pids": self.pids_limit.map(|limit| json!({"limit": limit})),
            "blockIO": {"weight": self.blkio_weight},
        }))?)
    }
}

fn size(text: &str) -> Result<i64> {
    if text == "-1" {
        return Ok(-1);
    }
    crate::host::config::parse_size(text)
        .and_then(|bytes| bytes.try_into().ok())
        .context("write a size such as 512m")
}

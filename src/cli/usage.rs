//! `agentvm usage`: prints a container's CPU time, memory and traffic.

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::figures::fine_size;
use super::{Globals, print_json, print_lines, table};
use crate::audit::{self, Traffic};
use crate::usage::{self, Resources};

/// The arguments of `agentvm usage`.
#[derive(Debug, Args)]
pub struct Usage {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name, or the start of its id
    pub name: String,
}

/// All that `usage` prints of one container.
#[derive(Serialize)]
struct Figures {
    #[serde(flatten)]
    resources: Resources,
    /// Only a profile's broker counts these.
    hosts: Option<Vec<Traffic>>,
}

impl Usage {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let (container, data) = globals.find_even_if_gone(&self.name)?;
        let running = container.as_ref().map(usage::of_this_run).unwrap_or_default();
        let folder = Some(data.audit_folder()).filter(|folder| folder.exists());
        let mut hosts = folder.map(|folder| audit::traffic(&folder)).transpose()?;
        if let Some(hosts) = &mut hosts {
            hosts.sort_by_key(|it| {
                std::cmp::Reverse(it.sent_bytes.saturating_add(it.received_bytes))
            });
        }
        let figures = Figures { resources: usage::of_ended_runs(&data)?.then(running), hosts };
        match self.json {
            true => print_json(&serde_json::to_string_pretty(&figures)?),
            false => print_lines(figures.describe()),
        }
    }
}

impl Figures {
    fn describe(self) -> String {
        let cpu =
            self.resources.cpu_seconds.map_or("-".into(), |seconds| format!("{seconds:.2} s"));
        let memory = self.resources.peak_memory_bytes.map_or("-".into(), fine_size);
        let row = |it: Traffic| [it.host, fine_size(it.sent_bytes), fine_size(it.received_bytes)];
        let hosts = match self.hosts {
            Some(hosts) => table::render(["HOST", "SENT", "RECEIVED"], hosts.into_iter().map(row)),
            None => "Bytes are counted only under a profile.".into(),
        };
        format!("CPU time      {cpu}\nPeak memory   {memory}\n\n{hosts}")
    }
}

//! `agentvm doctor`: checks the host, and can time it or print all that a bug report needs.

use anyhow::Result;
use clap::Args;

use super::globals::Globals;
use super::report::print_rows;
use crate::host::{bench, bug_report, doctor};

/// The arguments of `agentvm doctor`.
#[derive(Debug, Args)]
pub struct Doctor {
    /// Also print the versions, settings and sandboxes that a bug report needs, without any secret
    #[arg(long)]
    report: bool,
    /// In place of the checks, time a few tasks under agentvm and under runc, which takes a minute
    #[arg(long, conflicts_with = "report")]
    bench: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Doctor {
    /// Returns the exit code, which is 0 if containers can run.
    pub fn run(self, globals: &Globals) -> Result<i32> {
        let config = globals.config.as_deref();
        if self.bench {
            return print_rows(self.json, |out| bench::run(config, out).map(|()| 0));
        }
        print_rows(self.json, |out| match self.report {
            true => bug_report::write(config, globals.sandboxes(), out),
            false => doctor::run(config, doctor::Audience::Owner, out),
        })
    }
}

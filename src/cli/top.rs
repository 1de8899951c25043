//! `agentvm top`: prints the processes that run inside a sandbox.

use agentvm_protocol::processes::{ProcessInfo, ProcessList};
use anyhow::{Context, Result};
use clap::Args;

use super::figures::fine_size;
use super::output::{print_value, remark};
use super::{Globals, print_lines, table};

/// The arguments of `agentvm top`.
#[derive(Debug, Args)]
pub struct Top {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name, or the start of its id
    pub name: String,
}

impl Top {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let list = globals.find_running(&self.name, "start it first")?.processes();
        let list = list.with_context(|| format!("cannot list the processes of {}", self.name))?;
        if self.json {
            return print_value(&list);
        }
        let ProcessList { processes, omitted } = list;
        let header = ["PID", "USER", "STATE", "TIME", "MEMORY", "COMMAND"];
        print_lines(table::render(header, processes.into_iter().map(cells)))?;
        if omitted > 0 {
            remark(format_args!("not shown: {omitted} more"));
        }
        Ok(())
    }
}

fn cells(process: ProcessInfo) -> [String; 6] {
    let hundredths = process.cpu_milliseconds / 10;
    [
        process.pid.to_string(),
        process.user.unwrap_or_else(|| process.uid.to_string()),
        process.state.into(),
        format!("{}:{:02}.{:02}", hundredths / 6000, hundredths / 100 % 60, hundredths % 100),
        fine_size(process.memory_bytes),
        process.command,
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_the_time_as_top_shows_it_and_the_uid_for_want_of_a_name() {
        let process =
            ProcessInfo { uid: 7, state: 'R', cpu_milliseconds: 62_039, ..ProcessInfo::default() };
        assert_eq!(cells(process), ["0", "7", "R", "1:02.03", "0 B", ""]);
    }
}

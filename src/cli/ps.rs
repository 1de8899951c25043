//! `ps`. Engines look these numbers up on the host, so they are never the guest's.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::table::Format;
use super::{Globals, print_json, print_lines};

/// The arguments of `agentvm ps`.
#[derive(Debug, Args)]
pub struct Ps {
    /// The form of the output
    #[arg(short, long, default_value = "table")]
    format: Format,
    /// The container's name, then arguments for the host's ps [default: -ef]
    #[arg(value_name = "ID", required = true, trailing_var_arg = true)]
    operands: Vec<String>,
}

impl Ps {
    pub fn name(&self) -> Option<&str> {
        self.operands.first().map(String::as_str)
    }

    pub fn run(self, globals: &Globals) -> Result<()> {
        let (id, arguments) = self.operands.split_first().context("name a container")?;
        let pids = globals.open_by_id_or_name(id)?.pids()?;
        if self.format == Format::Json {
            return print_json(&serde_json::to_string(&pids)?);
        }
        let output = Command::new("ps")
            .args(arguments)
            .args(arguments.is_empty().then_some("-ef"))
            .output()
            .context("run ps")?;
        ensure!(
            output.status.success(),
            "ps failed: {}",
            String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default()
        );
        print_lines(select(&String::from_utf8_lossy(&output.stdout), &pids)?)
    }
}

/// The header, and the lines for these processes.
fn select(table: &str, pids: &[i32]) -> Result<String> {
    let header = table.lines().next().unwrap_or_default();
    let column = header
        .split_whitespace()
        .position(|name| name == "PID")
        .context("couldn't find PID field in ps output")?;
    let pid = |line: &str| line.split_whitespace().nth(column)?.parse().ok();
    let lines = table.lines().filter(|line| pid(line).is_some_and(|pid| pids.contains(&pid)));
    Ok(std::iter::once(header).chain(lines).collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_chosen_by_the_pid_column() {
        assert_eq!(select("UID PID\n7 1\n1 7\n", &[7]).unwrap(), "UID PID\n1 7");
        assert!(select("CMD\nsh\n", &[7]).is_err());
    }
}

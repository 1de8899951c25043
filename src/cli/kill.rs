//! `kill`: sends a signal to a container's processes.

use anyhow::{Context, Result};
use clap::Args;
use nix::sys::signal::Signal;

use super::{Globals, Target};

const DEFAULT_SIGNAL: &str = "TERM";
const LAST_SIGNAL: i32 = 64;

/// The arguments of `agentvm kill`.
#[derive(Debug, Args)]
pub struct Kill {
    /// Signal every process in the container, and succeed if there is none
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    target: Target,
    /// A name or number
    #[arg(default_value = DEFAULT_SIGNAL)]
    signal: String,
}

impl Kill {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let container = self.target.open(globals)?;
        let signal = &self.signal;
        container
            .kill(parse(signal).with_context(|| format!("unknown signal {signal:?}"))?, self.all)
    }
}

fn parse(text: &str) -> Option<i32> {
    // As under runc, an empty operand is a missing one.
    let text = if text.is_empty() { DEFAULT_SIGNAL } else { text };
    if let Ok(number) = text.parse() {
        return (0..=LAST_SIGNAL).contains(&number).then_some(number);
    }
    let upper = text.to_ascii_uppercase();
    let signal: Signal =
        format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper)).parse().ok()?;
    Some(signal as i32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_a_number_or_a_name_in_any_case() {
        let parsed = ["0", "37", "kill", "SigTerm", "65", "-1", "SIG", ""].map(parse);
        assert_eq!(parsed, [Some(0), Some(37), Some(9), Some(15), None, None, None, Some(15)]);
    }
}

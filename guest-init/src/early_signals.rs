//! Delays the signals that reach the first process while it is still setting its handlers.
//!
//! Linux drops a signal that PID 1 does not handle. On a host, a small program has set its handlers
//! and begun to wait before anyone can react to its start. A guest can be slower, so we wait.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use agentvm_sys::process::Child;

/// From the program's start.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(10);
/// These act on PID 1 without a handler.
const NEVER_HELD: [i32; 3] = [libc::SIGKILL, libc::SIGSTOP, libc::SIGCONT];

/// Holds signals for a first process that has just started, until it is ready to handle them.
#[derive(Default)]
pub struct EarlySignals {
    until: Option<Instant>,
    held: BTreeSet<i32>,
}

impl EarlySignals {
    pub fn program_started(&mut self) {
        self.until = Some(Instant::now() + GRACE_PERIOD);
    }

    pub fn send(&mut self, init: &Child, number: i32) {
        let is_early = self.until.is_some_and(|until| Instant::now() < until);
        let status =
            || std::fs::read_to_string(format!("/proc/{}/status", init.pid().as_raw_nonzero()));
        if is_early
            && !NEVER_HELD.contains(&number)
            && status().is_ok_and(|status| !expects(&status, number))
        {
            self.held.insert(number);
        } else {
            // It may just have ended, which the host will hear.
            let _ = init.signal(number);
        }
    }

    /// Returns when to call this again.
    pub fn retry(&mut self, init: &Child) -> Option<Instant> {
        std::mem::take(&mut self.held).into_iter().for_each(|number| self.send(init, number));
        (!self.held.is_empty()).then(|| Instant::now() + RETRY)
    }
}

/// Whether the process whose `/proc/PID/status` this is sleeps, and catches or blocks the signal.
fn expects(status: &str, number: i32) -> bool {
    let masks = status
        .lines()
        .filter_map(|line| line.strip_prefix("SigCgt:").or(line.strip_prefix("SigBlk:")));
    let bit =
        u32::try_from(number - 1).ok().and_then(|shift| 1_u64.checked_shl(shift)).unwrap_or(0);
    status.contains("\nState:\tS")
        && masks
            .filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok())
            .any(|mask| mask & bit != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_expected_by_a_sleeper_that_catches_or_blocks_it() {
        let status = "Name:\tsh\nState:\tS (sleeping)\nSigBlk:\t0000000000000001\n\
                      SigIgn:\t0000000000000002\nSigCgt:\t8000000000004000\n";
        assert_eq!(
            [1, 2, 15, 64, 0].map(|number| expects(status, number)),
            [true, false, true, true, false]
        );
        assert!(!expects(&status.replace("S (sleeping)", "R (running)"), 15));
    }
}

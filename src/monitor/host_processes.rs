//! Watches the sandbox's other host processes. The end of any is the end of the sandbox.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use agentvm_sys::errors;
use agentvm_sys::process::Child;

use super::failure::{BROKEN, KILLED, clip_reason};
use super::log_tail::LogTail;

/// A process's sockets close a moment before it has finished ending, and another may fail of that
/// and end first.
const ENDING_TIME: Duration = Duration::from_millis(500);

/// The machine's and the broker's processes, which the monitor watches, and the log that says why
/// one ended.
pub struct HostProcesses {
    processes: Vec<(&'static str, Child)>,
    pub(super) log: LogTail,
}

impl HostProcesses {
    pub const MACHINE: &str = "the machine";

    /// `log` is the pipe that they and the guest's kernel write to. It must not block, and our own
    /// stderr must lead to it so that it never ends.
    pub fn new(log: OwnedFd) -> Self {
        Self { processes: Vec::new(), log: LogTail::new(log) }
    }

    pub fn add(&mut self, name: &'static str, processes: impl IntoIterator<Item = Child>) {
        self.processes.extend(processes.into_iter().map(|process| (name, process)));
    }

    /// Ends the machine, and waits until it has let go of the container's files.
    pub(super) fn kill_machine(&mut self) {
        let machine: Vec<_> = self.processes.extract_if(.., |it| it.0 == Self::MACHINE).collect();
        machine.iter().for_each(|(_, process)| process.kill());
        for (_, process) in machine {
            // A security module refuses the signal until the process has taken our label.
            while process.ends_within(Duration::from_millis(100)).is_ok_and(|ended| !ended) {
                process.kill();
            }
            let _ = process.wait();
        }
        self.log.clear();
    }

    /// Each is readable once its process has ended.
    pub(super) fn pidfds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.processes.iter().map(|(_, process)| process.as_fd())
    }

    fn are_all_running(&self) -> bool {
        self.ended().next().is_none()
    }

    fn ended(&self) -> impl Iterator<Item = &(&'static str, Child)> {
        self.processes
            .iter()
            .filter(|(_, process)| process.ends_within(Duration::ZERO).unwrap_or(true))
    }

    /// Why the sandbox has failed, given what the monitor noticed, and the code to exit with.
    pub(super) fn explain(&mut self, noticed: &anyhow::Error) -> (String, u8) {
        let deadline = Instant::now() + ENDING_TIME;
        let was_killed = |process: &Child| {
            process.ends_within(deadline.saturating_duration_since(Instant::now())).unwrap_or(false)
                && process.wait().is_ok_and(|code| code == i32::from(KILLED))
        };
        if let Some((name, _)) = self.ended().chain(&self.processes).find(|it| was_killed(&it.1)) {
            return (format!("{name} was killed"), KILLED);
        }
        let words = self.log.reason().filter(|_| !self.are_all_running() || self.log.shows_panic());
        // An error about a malformed message quotes it.
        let own_words = || clip_reason(errors::one_line(noticed));
        (words.map_or_else(own_words, |words| errors::printable(&words)), BROKEN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::failure::MAX_REASON_LEN;

    #[test]
    fn a_long_message_from_the_guest_gives_a_short_reason() {
        let log = std::io::pipe().unwrap().0;
        rustix::io::ioctl_fionbio(&log, true).unwrap();
        let (reason, code) =
            HostProcesses::new(log.into()).explain(&anyhow::anyhow!("é".repeat(1 << 20)));
        assert_eq!((reason.len(), code), (MAX_REASON_LEN, BROKEN));
    }
}

//! Finds out from the sandbox's log why it ended.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const MAX_LEN: usize = 8 << 10;
const MAX_QUOTED: usize = 400;
/// A panic's own line says more than the trace that follows it, and guest-init's more than that.
const MARKS: [&str; 2] = ["guest-init: ", PANIC];
const PANIC: &str = "Kernel panic - not syncing";

/// Keeps the end of what the guest's kernel and the sandbox's processes have logged, and picks the
/// line that explains a failure.
pub struct LogTail {
    /// Does not block.
    pipe: OwnedFd,
    tail: Vec<u8>,
}

impl LogTail {
    pub fn new(pipe: OwnedFd) -> Self {
        Self { pipe, tail: Vec::new() }
    }

    /// Reads at most a pipe's worth.
    pub fn read(&mut self) {
        let mut buffer = [0; 4096];
        for _ in 0..16 {
            let Ok(len @ 1..) = rustix::io::read(&self.pipe, &mut buffer) else { return };
            crate::debug_log::write_console(&buffer[..len]);
            self.tail.extend(&buffer[..len]);
            self.tail.drain(..self.tail.len().saturating_sub(MAX_LEN));
        }
    }

    /// Drops what has been logged so far.
    pub fn clear(&mut self) {
        self.read();
        self.tail.clear();
    }

    /// Whether the guest's kernel has said all of why it gave up. It may fail to stop by itself.
    pub fn shows_panic(&self) -> bool {
        has_panic(&String::from_utf8_lossy(&self.tail))
    }

    /// The line that best says why the sandbox ended.
    pub fn reason(&mut self) -> Option<String> {
        self.read();
        choose(&String::from_utf8_lossy(&self.tail))
    }
}

fn has_panic(log: &str) -> bool {
    log.split_once(PANIC).is_some_and(|(_, rest)| rest.contains('\n'))
}

fn choose(log: &str) -> Option<String> {
    let lines = || log.lines().rev().map(str::trim).filter(|line| !line.is_empty());
    let marked =
        MARKS.iter().find_map(|mark| lines().find_map(|line| line.get(line.find(mark)?..)));
    Some(marked.or_else(|| lines().next())?.chars().take(MAX_QUOTED).collect())
}

impl AsFd for LogTail {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_preferred_to_what_follows_it() {
        let log =
            "noise\r\n[1.5] Kernel panic - not syncing: sysrq\r\nCall Trace:\r\nthe guest reset\n";
        assert_eq!(choose(log).unwrap(), "Kernel panic - not syncing: sysrq");
        assert_eq!(choose("first\nlast\n\n").unwrap(), "last");
        assert_eq!(choose(" \n"), None);
    }

    #[test]
    fn a_panic_counts_once_its_line_is_whole() {
        assert!(!has_panic("noise\nKernel panic - not syncing: sys"));
        assert!(has_panic("noise\nKernel panic - not syncing: sysrq\n"));
    }
}

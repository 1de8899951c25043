//! Tells whether the host is short of memory, in which case idle guests give up their page cache.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

/// The host is short when less than one part in this many of its memory is available.
const SHORT_SHARE: u64 = 10;

/// The host's `/proc/meminfo`, opened before the monitor is jailed.
pub struct HostMemory(File);

impl HostMemory {
    /// `None` where the host hides that file.
    pub fn open() -> Option<Self> {
        File::open("/proc/meminfo").ok().map(Self)
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub(super) fn is_short(&self) -> bool {
        // Both figures are among the first three lines.
        let mut start = [0; 256];
        let length = self.0.read_at(&mut start, 0).unwrap_or(0);
        shows_shortage(&String::from_utf8_lossy(&start[..length]))
    }
}

fn shows_shortage(meminfo: &str) -> bool {
    let kib = |name: &str| -> Option<u64> {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        value.strip_suffix("kB")?.trim().parse().ok()
    };
    let figures = kib("MemAvailable:").zip(kib("MemTotal:"));
    figures.is_some_and(|(available, total)| available < total / SHORT_SHARE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_is_short_below_a_tenth() {
        let meminfo =
            |kib| format!("MemTotal:   8000 kB\nMemFree:  1 kB\nMemAvailable: {kib} kB\n");
        assert!(shows_shortage(&meminfo(799)));
        assert!(!shows_shortage(&meminfo(800)));
        assert!(!shows_shortage(""));
        assert!(!shows_shortage("MemTotal: 8000 kB\nMemAvailable: 7"));
    }
}

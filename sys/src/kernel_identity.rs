//! The line by which a container tells `doctor` which kernel it runs on.

use std::{fmt, fs, io};

/// With this argument, guest-init prints its kernel's identity and does nothing else.
pub const FLAG: &str = "--print-kernel";
const PREFIX: &str = "agentvm probe: ";

/// A running kernel.
#[derive(Debug, PartialEq, Eq)]
pub struct KernelIdentity {
    pub release: String,
    /// Tells a guest from a host that has the same release.
    pub boot_id: String,
}

impl KernelIdentity {
    pub fn own() -> io::Result<Self> {
        let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}"));
        let (release, boot_id) = (read("osrelease")?, read("random/boot_id")?);
        Ok(Self { release: release.trim().into(), boot_id: boot_id.trim().into() })
    }

    /// Reads what was displayed, which a builder may have put something in front of.
    pub fn find_in(line: &str) -> Option<Self> {
        let mut words = line.split_once(PREFIX)?.1.split_whitespace().map(str::to_owned);
        Some(Self { release: words.next()?, boot_id: words.next()? })
    }
}

impl fmt::Display for KernelIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{} {}", self.release, self.boot_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_found_in_a_builders_log() {
        let own = KernelIdentity::own().unwrap();
        assert_eq!(KernelIdentity::find_in(&format!("#5 0.21 {own}\r")), Some(own));
        assert_eq!(KernelIdentity::find_in(&format!("#5 RUN /probe {FLAG}")), None);
    }
}

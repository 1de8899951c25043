//! Fetches the guest kernel's log, as `dmesg --follow` would show it.
//!
//! The guest is asked for it, so no snapshot ever holds a guest that goes on sending. A kernel that
//! is in trouble cannot answer, but writes to its console, which the monitor logs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;

use crate::container::Container;

const INTERVAL: Duration = Duration::from_millis(250);
/// A guest that a rewind ends never answers.
const TIMEOUT: Duration = Duration::from_secs(5);
/// More than a truthful guest sends in one answer.
const MAX_RECORDS: usize = 4096;

/// A handle on the thread that fetches the log and writes it to the `kernel` topic.
pub struct KernelLog {
    is_new_guest: Arc<AtomicBool>,
}

impl KernelLog {
    /// The thread runs until the process ends.
    pub fn follow(container: Container) -> Result<Self> {
        let is_new_guest = Arc::new(AtomicBool::new(false));
        let handle = Self { is_new_guest: is_new_guest.clone() };
        std::thread::Builder::new().spawn(move || {
            let mut next = Some(0);
            loop {
                // A failure means a new connection. The session notices if the sandbox has ended.
                let _ = poll(&container, &is_new_guest, &mut next);
                std::thread::sleep(INTERVAL);
            }
        })?;
        Ok(handle)
    }

    /// Shows the log from its beginning, since a guest from a snapshot has other records.
    pub fn start_over(&self) {
        self.is_new_guest.store(true, Ordering::Relaxed);
    }
}

/// `next` is the number of the first record not yet shown, or `None` if this guest gives no log.
fn poll(container: &Container, is_new_guest: &AtomicBool, next: &mut Option<u64>) -> Result<()> {
    let monitor = container.monitor()?.with_timeout(TIMEOUT)?;
    loop {
        if is_new_guest.swap(false, Ordering::Relaxed) {
            *next = Some(0);
        }
        if let Some(from) = *next {
            let records = monitor.kernel_log(from)?;
            if records.is_none() {
                log::debug!(
                    target: "kernel",
                    "an earlier release saved this guest, so only its console is shown"
                );
                *next = None;
            }
            for (number, line) in
                records.iter().flat_map(|it| it.lines()).take(MAX_RECORDS).filter_map(parse)
            {
                log::debug!(target: "kernel", "{line}");
                *next = Some(number.saturating_add(1));
            }
        }
        std::thread::sleep(INTERVAL);
    }
}

/// The number of a record of `/dev/kmsg`, and its text after the guest's time since boot.
pub fn parse(record: &str) -> Option<(u64, String)> {
    let (fields, text) = record.split_once(';')?;
    let mut fields = fields.split(',').skip(1).map(|field| field.parse::<u64>().ok());
    let (number, micros) = (fields.next()??, fields.next()??);
    Some((number, format!("[{}.{:06}] {text}", micros / 1_000_000, micros % 1_000_000)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_gives_its_number_and_a_malformed_one_nothing() {
        assert_eq!(parse("6,41,2000305,-;a; b"), Some((41, "[2.000305] a; b".into())));
        for other in ["", ";", " SUBSYSTEM=virtio", "6,41;x", "6,-1,0,-;x", "6,1,1e99,-;x"] {
            assert_eq!(parse(other), None, "{other:?}");
        }
    }
}

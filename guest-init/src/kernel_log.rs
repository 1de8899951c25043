//! Reads the kernel's log for `agentvm debug`.

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// The host asks again for the rest.
const MAX_LEN: usize = 32 << 10;
/// More records than the kernel keeps, so that a process that floods the log cannot hold us here.
const MAX_READS: usize = 4096;

/// The records from number `first` on, one to a line, as `/dev/kmsg` gives them.
pub fn read_from(first: u64) -> String {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut records = String::new();
    let Ok(device) = rustix::fs::open("/dev/kmsg", flags, Mode::empty()) else { return records };
    let mut buffer = [0; 4096];
    for _ in 0..MAX_READS {
        let len = match rustix::io::read(&device, &mut buffer) {
            Ok(len) if records.len() < MAX_LEN => len,
            // Records were overwritten while we read.
            Err(Errno::PIPE) => continue,
            _ => break,
        };
        // The kernel escapes all that is not ASCII.
        let record = str::from_utf8(&buffer[..len]).unwrap_or_default();
        if record.split(',').nth(1).and_then(|number| number.parse().ok()) >= Some(first) {
            records.push_str(record);
        }
    }
    records
}

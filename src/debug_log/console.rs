//! Logs the text of the guest's serial console, line by line.

use std::sync::Mutex;

use super::record::MAX_TEXT_LEN;

/// The line so far. QEMU writes the console a byte at a time.
static UNFINISHED: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Takes the next bytes of the pipe that has the console, and the errors of the sandbox's processes.
pub fn write_console(bytes: &[u8]) {
    if log::log_enabled!(target: "kernel", log::Level::Debug) {
        for line in take_lines(&mut agentvm_sys::lock(&UNFINISHED), bytes) {
            log::debug!(target: "kernel", "console: {line}");
        }
    }
}

fn take_lines(unfinished: &mut Vec<u8>, bytes: &[u8]) -> Vec<String> {
    let mut lines = Vec::new();
    for &byte in bytes {
        if byte == b'\n' {
            lines.push(String::from_utf8_lossy(std::mem::take(unfinished).trim_ascii_end()).into());
        } else if unfinished.len() < MAX_TEXT_LEN {
            unfinished.push(byte);
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_joined_and_an_endless_line_is_bounded() {
        let mut unfinished = Vec::new();
        assert!(take_lines(&mut unfinished, b"on").is_empty());
        assert_eq!(take_lines(&mut unfinished, b"e\r\ntwo\nthr"), ["one", "two"]);
        take_lines(&mut unfinished, &[b'e'; 100_000]);
        assert_eq!(unfinished.len(), MAX_TEXT_LEN);
    }
}

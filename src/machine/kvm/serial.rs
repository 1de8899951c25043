//! Passes on what the guest's kernel writes to its serial port, which tells why it stopped.

use std::io::Write;

const MAX_LINE: usize = 1024;

/// Gathers the port's bytes, so that they reach the log by the line.
#[derive(Debug, Default)]
pub struct LineBuffer(Vec<u8>);

impl LineBuffer {
    pub fn push(&mut self, byte: u8, log: &mut impl Write) {
        if byte != b'\r' {
            self.0.push(byte);
        }
        if byte == b'\n' || self.0.len() == MAX_LINE {
            // A log that nobody reads is no reason to stop the guest.
            let _ = log.write_all(&self.0);
            self.0.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_logged_by_the_line() {
        let (mut buffer, mut log) = (LineBuffer::default(), Vec::new());
        b"one\r\ntwo".iter().for_each(|&byte| buffer.push(byte, &mut log));
        assert_eq!(log, b"one\n");
    }
}

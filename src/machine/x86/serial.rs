//! Emulates as much of a serial port as `earlyprintk` needs to tell why the kernel stopped.

use std::io::Write;

const DATA: u16 = 0x3f8;
const LINE_CONTROL: u16 = DATA + 3;
const LINE_STATUS: u16 = DATA + 5;
const DIVISOR_LATCH: u8 = 0x80;
const TRANSMITTER_EMPTY: u8 = 0x60;
const MAX_LINE: usize = 1024;

/// The guest's I/O ports, of which only the serial port has anything behind it.
#[derive(Debug, Default)]
pub struct Ports {
    line_control: u8,
    line: Vec<u8>,
}

impl Ports {
    pub fn read(&self, port: u16) -> u8 {
        match port {
            LINE_CONTROL => self.line_control,
            LINE_STATUS => TRANSMITTER_EMPTY,
            _ => u8::MAX,
        }
    }

    pub fn write(&mut self, port: u16, byte: u8, log: &mut impl Write) {
        match port {
            LINE_CONTROL => self.line_control = byte,
            DATA if self.line_control & DIVISOR_LATCH == 0 && byte != b'\r' => {
                self.line.push(byte);
                if byte == b'\n' || self.line.len() == MAX_LINE {
                    // A log that nobody reads is no reason to stop the guest.
                    let _ = log.write_all(&self.line);
                    self.line.clear();
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_logged_by_the_line_and_the_baud_rate_is_not() {
        let (mut ports, mut log) = (Ports::default(), Vec::new());
        let setup = [(LINE_CONTROL, DIVISOR_LATCH), (DATA, 12), (LINE_CONTROL, 3)];
        for (port, byte) in setup.into_iter().chain(b"one\r\ntwo".map(|byte| (DATA, byte))) {
            ports.write(port, byte, &mut log);
        }
        assert_eq!(log, b"one\n");
    }
}

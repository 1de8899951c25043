//! Emulates as much of a 16550 serial port as `earlyprintk` needs.

use super::map::PORTS;

const DATA: u64 = PORTS + 0x3f8;
const LINE_CONTROL: u64 = DATA + 3;
const LINE_STATUS: u64 = DATA + 5;
const DIVISOR_LATCH: u8 = 0x80;
const TRANSMITTER_EMPTY: u8 = 0x60;

/// The serial port, which answers for every address that has no other device.
#[derive(Debug, Default)]
pub struct Uart {
    line_control: u8,
}

impl Uart {
    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(match address {
            LINE_CONTROL => self.line_control,
            LINE_STATUS => TRANSMITTER_EMPTY,
            _ => u8::MAX,
        });
    }

    /// Returns the byte that the guest has sent, if this write sends one.
    pub fn write(&mut self, address: u64, data: &[u8]) -> Option<u8> {
        match (address, data) {
            (LINE_CONTROL, &[byte]) => self.line_control = byte,
            (DATA, &[byte]) if self.line_control & DIVISOR_LATCH == 0 => return Some(byte),
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_sent_and_the_baud_rate_is_not() {
        let mut uart = Uart::default();
        let writes = [(LINE_CONTROL, DIVISOR_LATCH), (DATA, 12), (LINE_CONTROL, 3), (DATA, b'a')];
        let sent = writes.map(|(address, byte)| uart.write(address, &[byte]));
        assert_eq!(sent, [None, None, None, Some(b'a')]);
    }
}

//! Emulates as much of a PL011 serial port as `earlycon` needs.

use super::map::UART as DATA;

/// The serial port, which answers for every address that has no other device.
#[derive(Debug, Default)]
pub struct Uart(());

impl Uart {
    /// With no flag set, the port is idle and has room.
    pub fn read(&self, _address: u64, data: &mut [u8]) {
        data.fill(0);
    }

    /// Returns the byte that the guest has sent, if this write sends one.
    pub fn write(&mut self, address: u64, data: &[u8]) -> Option<u8> {
        data.first().copied().filter(|_| address == DATA)
    }
}

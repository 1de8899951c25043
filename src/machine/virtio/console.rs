//! A multiport virtio-console whose only port, number 1, carries the control channel.

use std::io;
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;

use super::device::ConsolePortState;
use super::stream::HostStream;
use super::{Device, DeviceState, Layout, Ring, Wake, Watcher};

const MULTIPORT: u64 = 1 << 1;
const PORT: u32 = 1;

// Port 0 has the first two queues, although it does not exist.
const CONTROL_IN: usize = 2;
const CONTROL_OUT: usize = 3;
const PORT_IN: usize = 4;
const PORT_OUT: usize = 5;

const DEVICE_READY: u16 = 0;
const PORT_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;

/// The virtio-console device, which joins the guest's control port to the monitor's socket.
#[derive(Debug)]
pub struct Console {
    stream: HostStream,
    port: ConsolePortState,
    /// How much of the first outgoing chain has been written.
    sent: usize,
}

impl Console {
    pub fn new(socket: UnixStream, watcher: Watcher) -> io::Result<Self> {
        Ok(Self {
            stream: HostStream::new(socket, watcher)?,
            port: ConsolePortState::default(),
            sent: 0,
        })
    }

    fn read_control_queue(&mut self, ring: &mut Ring) -> Result<()> {
        while let Some(chain) = ring.take()? {
            let mut message = [0; 8];
            chain.readable.read(&mut message)?;
            let [a, b, c, d, e, f, g, h] = message;
            let is_set = [g, h] != [0, 0];
            match (u32::from_le_bytes([a, b, c, d]), u16::from_le_bytes([e, f])) {
                (_, DEVICE_READY) => self.port.owes_add = is_set,
                (PORT, PORT_READY) => self.port.owes_open = is_set,
                (PORT, PORT_OPEN) => self.port.is_open = is_set,
                _ => {}
            }
            ring.complete(chain, 0)?;
        }
        Ok(())
    }

    fn write_control_queue(&mut self, ring: &mut Ring) -> Result<()> {
        let ConsolePortState { owes_add, owes_open, .. } = &mut self.port;
        for (is_owed, event) in [(owes_add, PORT_ADD), (owes_open, PORT_OPEN)] {
            if *is_owed && let Some(chain) = ring.take()? {
                let message = [&PORT.to_le_bytes()[..], &event.to_le_bytes(), &[1, 0]].concat();
                chain.writable.write(&message)?;
                ring.complete(chain, message.len())?;
                *is_owed = false;
            }
        }
        Ok(())
    }

    fn send(&mut self, ring: &mut Ring) -> Result<()> {
        while let Some(chain) = ring.take()? {
            self.sent += self.stream.write(&chain.readable.slices(self.sent..usize::MAX))?;
            if self.sent < chain.readable.size() {
                ring.put_back(chain);
                break;
            }
            self.sent = 0;
            ring.complete(chain, 0)?;
        }
        Ok(())
    }

    fn receive(&mut self, ring: &mut Ring) -> Result<()> {
        while self.port.is_open
            && self.stream.may_have_input()
            && let Some(chain) = ring.take()?
        {
            let len = self.stream.read(&chain.writable.all())?;
            if len == 0 {
                ring.put_back(chain);
                break;
            }
            ring.complete(chain, len)?;
        }
        Ok(())
    }
}

impl Device for Console {
    fn layout(&self) -> Layout {
        // Columns and rows, then the number of ports. Linux fills each incoming queue with pages.
        let config = [0, PORT + 1].map(u32::to_le_bytes).concat();
        Layout { id: VIRTIO_ID_CONSOLE, features: MULTIPORT, queues: &[2, 2, 4, 4, 32, 16], config }
    }

    fn serve(&mut self, wake: Wake, rings: &mut [Ring]) -> Result<()> {
        self.stream.wake(wake);
        self.read_control_queue(&mut rings[CONTROL_OUT])?;
        self.write_control_queue(&mut rings[CONTROL_IN])?;
        self.send(&mut rings[PORT_OUT])?;
        self.receive(&mut rings[PORT_IN])
    }

    fn reset(&mut self) {
        (self.port, self.sent) = (ConsolePortState::default(), 0);
    }

    fn save(&mut self) -> Result<DeviceState> {
        Ok(DeviceState::Console(self.port))
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        let DeviceState::Console(port) = state else { bail!("the state is another device's") };
        self.port = port;
        Ok(())
    }
}

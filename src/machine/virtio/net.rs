//! virtio-net. Frames move between the guest's buffers and the broker's socket with no other copy.
//!
//! A frame stays on its queue until all of it has crossed, so there is no state to save. Each
//! incoming frame takes one chain: without merged buffers, Linux posts chains that fit the MTU.

use std::io;
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU};
use vm_memory::VolatileSlice;

use super::stream::HostStream;
use super::{Device, Layout, Ring, Wake, Watcher};

const INCOMING: usize = 0;
const OUTGOING: usize = 1;

/// Says that the checksums need no check, and that the frame is in one chain.
const HEADER: [u8; 12] = [2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
/// On the socket, each frame follows its length.
const PREFIX_LEN: usize = 4;
/// The longest IPv6 packet, after an Ethernet header. The guest's driver does not keep to the MTU.
const MAX_FRAME: usize = 14 + 40 + 65535;
/// How many frames go in one write.
const BATCH: usize = 32;

/// The virtio-net device, which moves Ethernet frames between the guest and the broker's socket.
#[derive(Debug)]
pub struct Net {
    stream: HostStream,
    /// How much of the first outgoing frame has been written, its prefix included.
    sent: usize,
    prefix: [u8; PREFIX_LEN],
    /// How much of the incoming frame has been read, its prefix included.
    received: usize,
}

impl Net {
    pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
    pub const MTU: u16 = 65520;

    pub fn new(socket: UnixStream, watcher: Watcher) -> io::Result<Self> {
        let stream = HostStream::new(socket, watcher)?;
        Ok(Self { stream, sent: 0, prefix: [0; PREFIX_LEN], received: 0 })
    }

    /// Sends one batch. Returns whether another may follow at once.
    fn send(&mut self, ring: &mut Ring) -> Result<bool> {
        let (mut chains, mut prefixes) = (Vec::new(), Vec::new());
        while chains.len() < BATCH
            && let Some(chain) = ring.take()?
        {
            let len = chain.readable.size().wrapping_sub(HEADER.len());
            ensure!(len <= MAX_FRAME, "a frame has an impossible length");
            prefixes.push(u32::try_from(len)?.to_be_bytes());
            chains.push(chain);
        }
        if chains.is_empty() {
            return Ok(false);
        }

        let mut slices = Vec::new();
        let mut skip = self.sent;
        for (chain, prefix) in chains.iter().zip(&mut prefixes) {
            slices.push(VolatileSlice::from(&mut prefix[skip.min(PREFIX_LEN)..]));
            let start = HEADER.len() + std::mem::take(&mut skip).saturating_sub(PREFIX_LEN);
            slices.extend(chain.readable.slices(start..usize::MAX));
        }
        self.sent += self.stream.write(&slices)?;

        let mut is_full = false;
        for chain in chains {
            let len = PREFIX_LEN + chain.readable.size() - HEADER.len();
            is_full |= self.sent < len;
            if is_full {
                ring.put_back(chain);
            } else {
                self.sent -= len;
                ring.complete(chain, 0)?;
            }
        }
        Ok(!is_full)
    }

    /// Receives one frame. Returns whether all of it has arrived.
    fn receive(&mut self, ring: &mut Ring) -> Result<bool> {
        if self.received < PREFIX_LEN {
            self.received += self.stream.read(&[(&mut self.prefix[self.received..]).into()])?;
        }
        let Some(had) = self.received.checked_sub(PREFIX_LEN) else { return Ok(false) };
        let Some(chain) = ring.take()? else { return Ok(false) };
        let end = HEADER.len() + u32::from_be_bytes(self.prefix) as usize;
        ensure!(end <= chain.writable.size(), "a buffer is too short for a frame");

        // The same read fetches the next frame's length, so that a frame costs one system call.
        let mut next_prefix = [0; PREFIX_LEN];
        let mut slices = chain.writable.slices(HEADER.len() + had..end);
        slices.push((&mut next_prefix[..]).into());
        self.received += self.stream.read(&slices)?;

        let Some(beyond) = self.received.checked_sub(PREFIX_LEN + end - HEADER.len()) else {
            ring.put_back(chain);
            return Ok(false);
        };
        (self.prefix, self.received) = (next_prefix, beyond);
        chain.writable.write(&HEADER)?;
        ring.complete(chain, end)?;
        Ok(true)
    }
}

impl Device for Net {
    fn layout(&self) -> Layout {
        Layout {
            id: VIRTIO_ID_NET,
            features: 1 << VIRTIO_NET_F_MAC | 1 << VIRTIO_NET_F_MTU | 1 << VIRTIO_NET_F_GUEST_CSUM,
            // Each incoming entry holds 68 KiB of the guest's memory.
            queues: &[32, 256],
            // The link's status and the number of queue pairs lie between.
            config: [&Self::MAC[..], &[0; 4], &Self::MTU.to_le_bytes()].concat(),
        }
    }

    fn serve(&mut self, wake: Wake, rings: &mut [Ring]) -> Result<()> {
        self.stream.wake(wake);
        while self.send(&mut rings[OUTGOING])? {}
        while self.receive(&mut rings[INCOMING])? {}
        Ok(())
    }
}

//! Implements the two halves of a stream, and the flow control between them.

use std::collections::VecDeque;

use rustix::io::Errno;

use crate::Endpoint;
use crate::frame::{Frame, StreamId};

/// The most that a sink buffers.
const WINDOW: u32 = 256 << 10;
/// No pipe holds more, so whatever follows was written after we asked.
const MAX_BACKLOG: usize = 1 << 20;

/// The sending half of a stream. Reads a descriptor, and sends what the peer has room for.
#[derive(Debug)]
pub struct Source {
    pub endpoint: Endpoint,
    pub credit: u32,
    /// Whether a read is due. The first is not left to poll(2), which never reports the end of a
    /// FIFO whose writers had all gone before it was opened.
    pub is_ready: bool,
    /// While catching up, how much more may be sent before that counts as done.
    backlog: usize,
}

impl Source {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, credit: 0, is_ready: true, backlog: 0 }
    }

    pub fn catch_up(&mut self) {
        (self.is_ready, self.backlog) = (true, MAX_BACKLOG);
    }

    pub fn is_caught_up(&self) -> bool {
        self.backlog == 0
    }

    pub fn can_send(&self) -> bool {
        self.is_ready && self.credit > 0
    }

    /// Sends one frame, if there is anything to read. Returns whether the source is still open.
    pub fn send(&mut self, id: StreamId, scratch: &mut [u8], out: &mut Vec<u8>) -> bool {
        let room = scratch.len().min(self.credit as usize);
        match self.endpoint.read(&mut scratch[..room]) {
            Err(Errno::AGAIN) => (self.is_ready, self.backlog) = (false, 0),
            Err(Errno::INTR) => {}
            // A terminal ends with EIO.
            Ok(0) | Err(_) => {
                Frame::End(id).append_to(out);
                return false;
            }
            Ok(len) => {
                Frame::Data(id, &scratch[..len]).append_to(out);
                self.credit -= u32::try_from(len).unwrap_or(self.credit);
                self.backlog = self.backlog.saturating_sub(len);
            }
        }
        true
    }
}

/// The error for a peer that sent more than it had credit for.
#[derive(Debug)]
pub struct Overrun;

/// The receiving half of a stream. Writes what the peer sends to a descriptor.
#[derive(Debug)]
pub struct Sink {
    pub endpoint: Endpoint,
    buffer: VecDeque<u8>,
    /// Credit that the peer has not yet used.
    pub granted: u32,
    /// While catching up, how much of the buffer must yet be written.
    backlog: usize,
    pub has_ended: bool,
    pub is_broken: bool,
}

impl Sink {
    pub fn new(endpoint: Endpoint) -> Self {
        let buffer = VecDeque::new();
        Self { endpoint, buffer, granted: 0, backlog: 0, has_ended: false, is_broken: false }
    }

    pub fn catch_up(&mut self) {
        self.backlog = self.buffer.len();
    }

    pub fn is_caught_up(&self) -> bool {
        self.backlog == 0 || self.is_broken
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    pub fn accept(&mut self, data: &[u8]) -> Result<(), Overrun> {
        let len = u32::try_from(data.len()).map_err(|_| Overrun)?;
        self.granted = self.granted.checked_sub(len).ok_or(Overrun)?;
        let written = if self.buffer.is_empty() { self.write(data) } else { Some(0) };
        self.is_broken |= written.is_none();
        self.buffer.extend(&data[written.unwrap_or(data.len())..]);
        Ok(())
    }

    pub fn flush(&mut self) {
        let written = self.write(self.buffer.as_slices().0);
        self.is_broken |= written.is_none();
        let written = written.unwrap_or(self.buffer.len());
        self.buffer.drain(..written);
        self.backlog = self.backlog.saturating_sub(written);
    }

    /// Grants the room that has come free, once that is worth a frame.
    pub fn grant(&mut self, id: StreamId, out: &mut Vec<u8>) {
        let buffered = u32::try_from(self.buffer.len()).unwrap_or(WINDOW);
        let free = WINDOW.saturating_sub(buffered + self.granted);
        if free >= WINDOW / 2 && !self.has_ended {
            self.granted += free;
            Frame::Credit(id, free).append_to(out);
        }
    }

    /// How much was written, or `None` if the reader has gone.
    fn write(&self, bytes: &[u8]) -> Option<usize> {
        match self.endpoint.write(bytes) {
            Err(Errno::AGAIN | Errno::INTR) => Some(0),
            written => written.ok(),
        }
    }
}

//! Reads and writes frames on the socket to the guest's NIC. Each frame follows its length, in four
//! big-endian bytes.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use zerocopy::IntoBytes;

use super::frame::{self, Header};
use super::limits::Chunk;

const PREFIX_LEN: usize = 4;
const INBOX_LEN: usize = 512 << 10;
/// With this much queued, data waits in the host's sockets.
const CONGESTED: usize = 256 << 10;
/// With this much, frames are dropped. Only answers to a guest that does not read get this far.
const FULL: usize = 1 << 20;
const FRAMES_PER_WRITE: usize = 128;

/// Buffers what is read from the guest's NIC, and splits it into frames.
pub struct Inbox {
    buffer: Vec<u8>,
    taken: usize,
}

impl Inbox {
    pub fn new() -> Self {
        Self { buffer: Vec::with_capacity(INBOX_LEN), taken: 0 }
    }

    /// Reads what has arrived. Returns false once the machine has gone.
    pub fn fill(&mut self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        if self.taken == self.buffer.len() || self.buffer.len() + frame::MAX_LEN > INBOX_LEN {
            self.buffer.drain(..std::mem::take(&mut self.taken));
        }
        let space = rustix::buffer::spare_capacity(&mut self.buffer);
        match rustix::net::recv(socket, space, RecvFlags::DONTWAIT) {
            Ok((0, _)) | Err(Errno::CONNRESET) => Ok(false),
            Ok(_) | Err(Errno::AGAIN) => Ok(true),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn take(&mut self) -> io::Result<Option<&[u8]>> {
        let Some((len, rest)) = self.buffer[self.taken..].split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_be_bytes(*len) as usize;
        if len > frame::MAX_LEN {
            return Err(io::Error::other(format!("the guest sent a frame of {len} bytes")));
        }
        Ok(rest.get(..len).inspect(|_| self.taken += PREFIX_LEN + len))
    }
}

/// A frame that waits in the [`Outbox`].
struct Queued {
    head: Vec<u8>,
    /// Shared with the connection that may have to send it again.
    body: Option<Rc<Chunk>>,
}

impl Queued {
    fn parts(&self) -> [&[u8]; 2] {
        [&self.head, self.body.as_deref().map_or(&[], |body| body)]
    }

    fn len(&self) -> usize {
        self.parts().iter().map(|part| part.len()).sum()
    }
}

/// Queues frames for the guest until the NIC's socket takes them.
#[derive(Default)]
pub struct Outbox {
    frames: VecDeque<Queued>,
    queued: usize,
    /// How much of the first frame has been written.
    written: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    pub fn is_congested(&self) -> bool {
        self.queued >= CONGESTED
    }

    pub fn push(&mut self, header: Header, parts: &[&[u8]], body: Option<Rc<Chunk>>) {
        if self.queued >= FULL {
            log::trace!(
                target: "network", "nic: dropped a frame, because the guest is not reading"
            );
            return;
        }
        let head = [&[&[0; PREFIX_LEN], header.as_bytes()], parts].concat().concat();
        let mut frame = Queued { head, body };
        let Ok(len) = u32::try_from(frame.len() - PREFIX_LEN) else { return };
        frame.head[..PREFIX_LEN].copy_from_slice(&len.to_be_bytes());
        self.queued += frame.len();
        self.frames.push_back(frame);
    }

    /// Writes as much as the socket takes.
    pub fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while !self.is_empty() {
            let frames = self.frames.iter().take(FRAMES_PER_WRITE);
            let mut parts: Vec<_> = frames.flat_map(Queued::parts).map(IoSlice::new).collect();
            let mut parts = &mut parts[..];
            IoSlice::advance_slices(&mut parts, self.written);
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags) {
                Ok(written) => self.advance(written),
                // A machine that has gone is noticed by reading.
                Err(Errno::AGAIN | Errno::PIPE | Errno::CONNRESET) => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn advance(&mut self, written: usize) {
        self.written += written;
        while let Some(frame) = self.frames.pop_front_if(|frame| frame.len() <= self.written) {
            self.written -= frame.len();
            self.queued -= frame.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::io::Write;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(16))]

        #[test]
        fn frames_of_any_size_cross_whole_and_in_order(
            lens in prop::collection::vec(0..65535_usize, 1..16),
        ) {
            let (near, far) = UnixStream::pair().unwrap();
            let (mut outbox, mut inbox) = (Outbox::default(), Inbox::new());
            let payloads: Vec<_> = lens.iter().zip(0_u8..).map(|(&len, n)| vec![n; len]).collect();
            for payload in &payloads {
                outbox.push(Header::new(Header::PACKET, 1, 0), &[payload], None);
            }
            let mut received = Vec::new();
            while received.len() < payloads.len() {
                outbox.flush(near.as_fd()).unwrap();
                prop_assert!(inbox.fill(far.as_fd()).unwrap());
                while let Some(frame) = inbox.take().unwrap() {
                    received.push(frame[size_of::<Header>()..].to_vec());
                }
            }
            prop_assert!(received == payloads);
        }
    }

    #[test]
    fn a_guest_that_does_not_read_fills_the_queue_only_so_far() {
        let mut outbox = Outbox::default();
        for _ in 0..1000 {
            outbox.push(Header::new(Header::PACKET, 1, 0), &[&[0; 60_000]], None);
        }
        assert!(outbox.queued < FULL + frame::MAX_LEN);
    }

    #[test]
    fn an_absurd_length_is_an_error() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&u32::MAX.to_be_bytes()).unwrap();
        let mut inbox = Inbox::new();
        inbox.fill(far.as_fd()).unwrap();
        assert!(inbox.take().unwrap_err().to_string().contains("a frame of 4294967295 bytes"));
    }
}

//! Moves a connection's bytes from the guest to the host.
//!
//! They go straight from the frame into the socket. Only what a full socket refuses is kept.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};

use super::segment::Seq;
use crate::broker::limits::{Budget, Chunk};

/// How far the guest may run ahead of the socket.
pub const WINDOW: usize = 512 << 10;

/// Says whether the receiving half of a connection takes more bytes from the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// Bytes inside the window were dropped for want of budget, and the guest must resend them.
    Starved,
    /// The FIN waits behind the backlog. It is acknowledged only once the socket has every byte,
    /// so a guest whose sockets have closed can be stopped without loss.
    Finishing,
    Finished,
}

/// The receiving half of a TCP connection with the guest, which writes its bytes to the host's
/// socket.
#[derive(Default)]
pub struct Upstream {
    /// What we acknowledge.
    pub next: Seq,
    /// Why the socket takes no more. The guest's bytes are then thrown away.
    pub failure: Option<Errno>,
    state: State,
    backlog: VecDeque<Chunk>,
    /// How much of the backlog's first chunk has been written.
    written: usize,
    backlog_len: usize,
}

impl Upstream {
    pub fn window(&self) -> usize {
        if self.is_starved() { 0 } else { WINDOW.saturating_sub(self.backlog_len) }
    }

    pub fn is_starved(&self) -> bool {
        self.state == State::Starved
    }

    pub fn is_finished(&self) -> bool {
        self.state == State::Finished
    }

    /// Takes what is new in a segment. Returns false if it does not join on to what came before.
    pub fn receive(
        &mut self,
        socket: &OwnedFd,
        budget: &Budget,
        seq: Seq,
        payload: &[u8],
        is_last: bool,
    ) -> bool {
        let new = self.next.since(seq).and_then(|seen| payload.get(seen..));
        let Some(new) = new.filter(|_| self.state == State::Open) else { return false };
        let written = if self.backlog.is_empty() { self.write(socket, new) } else { 0 };
        self.next = self.next + written;

        let rest = &new[written..];
        if !rest.is_empty() {
            if self.window() == 0 || budget.left() < rest.len() {
                self.state = State::Starved;
                return true;
            }
            self.backlog.push_back(budget.hold(rest.to_vec()));
            self.backlog_len += rest.len();
            self.next = self.next + rest.len();
        }
        if is_last {
            self.state = State::Finishing;
            self.flush(socket);
        }
        true
    }

    /// Writes what has been waiting for the socket. Returns whether the guest should be told.
    pub fn flush(&mut self, socket: &OwnedFd) -> bool {
        let before = (self.backlog_len, self.state);
        while let Some(chunk) = self.backlog.pop_front() {
            let written = self.write(socket, &chunk[self.written..]);
            self.backlog_len -= written;
            self.written += written;
            if self.written < chunk.len() {
                self.backlog.push_front(chunk);
                return self.backlog_len != before.0;
            }
            self.written = 0;
        }
        self.backlog.shrink_to_fit();
        match self.state {
            State::Starved => self.state = State::Open,
            State::Finishing => {
                // This fails only after a reset, which reading reports.
                let _ = rustix::net::shutdown(socket, Shutdown::Write);
                self.next = self.next + 1;
                self.state = State::Finished;
            }
            State::Open | State::Finished => {}
        }
        (self.backlog_len, self.state) != before
    }

    fn write(&mut self, socket: &OwnedFd, bytes: &[u8]) -> usize {
        if bytes.is_empty() || self.failure.is_some() {
            return bytes.len();
        }
        match rustix::net::send(socket, bytes, SendFlags::NOSIGNAL) {
            Ok(written) => written,
            Err(Errno::AGAIN) => 0,
            Err(errno) => {
                self.failure = Some(errno);
                bytes.len()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(64))]

        /// The guest repeats and skips, the reader dawdles, and the budget runs out.
        #[test]
        fn the_socket_gets_exactly_what_was_acknowledged(
            start: i32,
            steps in prop::collection::vec((0..3000_usize, 0..9000_usize, any::<bool>()), 1..60),
        ) {
            let stream: Vec<u8> = (0..=250).cycle().take(700_000).collect();
            let (near, mut far) = UnixStream::pair().unwrap();
            near.set_nonblocking(true).unwrap();
            far.set_nonblocking(true).unwrap();
            rustix::net::sockopt::set_socket_send_buffer_size(&near, 4096).unwrap();
            let (socket, budget) = (OwnedFd::from(near), Budget::new(20_000));
            let mut upstream = Upstream { next: Seq(start), ..Upstream::default() };
            let mut received = Vec::new();

            for (shift, len, reads) in steps {
                let at = (upstream.next.since(Seq(start)).unwrap() + shift).saturating_sub(2000);
                upstream.receive(&socket, &budget, Seq(start) + at, &stream[at..][..len], false);
                prop_assert!(upstream.backlog_len <= 20_000);
                if reads {
                    far.read_to_end(&mut received).unwrap_err();
                    upstream.flush(&socket);
                }
            }
            while far.read_to_end(&mut received).is_err() && upstream.flush(&socket) {}
            prop_assert!(received == stream[..upstream.next.since(Seq(start)).unwrap()]);
        }
    }
}

//! Passes on what the socket relay has for the container's log and for the service manager.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use agentvm_sys::fd;
use rustix::event::PollFlags;
use rustix::net::{RecvFlags, SendFlags};

/// A pipe takes this much whole, and systemd reads no more of a message.
const MAX_LEN: usize = 4096;

/// The descriptors that the monitor copies from. What cannot be written at once is dropped.
#[derive(Default)]
pub struct Forwarding {
    /// A pipe with lines for the container's log.
    pub notices: Option<OwnedFd>,
    /// Where the container's `sd_notify` messages arrive, and the service manager's socket.
    pub notifications: Option<[OwnedFd; 2]>,
}

impl Forwarding {
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.notices.iter().chain(self.notifications.iter().map(|[from, _]| from)).map(AsFd::as_fd)
    }

    /// Copies one piece from each source that has any. Returns whether one had.
    pub fn forward(&mut self, log: Option<BorrowedFd<'_>>) -> bool {
        let (mut buffer, mut has_copied) = ([0; MAX_LEN], false);
        if let Some(notices) =
            self.notices.as_ref().filter(|it| is_ready(it.as_fd(), PollFlags::IN))
        {
            match rustix::io::read(notices, &mut buffer) {
                Ok(len @ 1..) => {
                    write_if_ready(log, &buffer[..len]);
                    has_copied = true;
                }
                _ => self.notices = None,
            }
        }
        if let Some([from, to]) = &self.notifications
            && let Ok((len, _)) = rustix::net::recv(from, &mut buffer, RecvFlags::DONTWAIT)
        {
            let _ =
                rustix::net::send(to, &buffer[..len], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            has_copied = true;
        }
        has_copied
    }
}

/// Writes to the container's log, unless that would wait.
pub fn write_if_ready(log: Option<BorrowedFd<'_>>, text: &[u8]) {
    let log = log.filter(|&log| is_ready(log, PollFlags::OUT));
    let _ = log.map(|log| rustix::io::write(log, text));
}

fn is_ready(fd: BorrowedFd<'_>, events: PollFlags) -> bool {
    fd::ready_within(fd, events, Duration::ZERO).unwrap_or(false)
}

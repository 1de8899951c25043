//! The monitor's connection to the OOM reporter, which makes a kill in the guest known to the engine.

use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::net::SendFlags;

/// How long the container's exit waits for the last report.
const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends the OOM reporter a byte for each kill in the guest.
pub struct OomReports {
    socket: UnixStream,
    /// Engines look up the monitor's cgroup between `create` and `start`, and a report moves it.
    is_held: bool,
    has_any: bool,
}

impl OomReports {
    pub fn new(socket: UnixStream, is_held: bool) -> Self {
        Self { socket, is_held, has_any: false }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(super) fn add(&mut self) {
        self.has_any = true;
        self.send();
    }

    /// To be called when the container is started.
    pub(super) fn release(&mut self) {
        if std::mem::take(&mut self.is_held) {
            self.send();
        }
    }

    /// Lets the reporter finish, so that the engine hears of a kill before it hears of the exit.
    /// `end_machine` is called only if there is something to report.
    pub(super) fn finish(mut self, end_machine: impl FnOnce()) {
        if self.has_any {
            end_machine();
            self.release();
            let _ = self.socket.shutdown(Shutdown::Write);
            let _ =
                agentvm_sys::fd::ready_within(self.socket.as_fd(), PollFlags::IN, REPORT_TIMEOUT);
        }
    }

    /// If the socket is full, a report is due already.
    fn send(&self) {
        if self.has_any && !self.is_held {
            let _ =
                rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

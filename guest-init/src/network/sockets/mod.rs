//! Relays the Unix sockets whose files are in the host's tree, in both directions.
//!
//! Our kernel patch asks about each bind, and about each call that finds no socket here. A process
//! answers, and carries the connections to the host's relay. It is forked at the first question,
//! so a container that uses no such socket pays nothing.

mod channel;
mod link;
mod relay;

use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use agentvm_sys::fd;
use agentvm_sys::process::Child;
use anyhow::{Context, Result};
use rustix::event::PollFlags;

use self::channel::Channel;

const FINISH_LIMIT: Duration = Duration::from_secs(2);
const REBIND_LIMIT: Duration = Duration::from_secs(5);

/// The relay of the container's sockets, for one host.
pub enum UnixSockets {
    /// The kernel has asked nothing yet.
    Waiting(Channel),
    /// `end_signal` is closed to say that the container has ended.
    Running { process: Child, end_signal: PipeWriter },
}

impl UnixSockets {
    /// `tree` is the root of the host's tree. The kernel asks again about each socket that is bound.
    pub fn open(tree: BorrowedFd<'_>) -> Result<Self> {
        let channel = Channel::open(tree).context("this kernel lacks agentvm's socket patch")?;
        Ok(Self::Waiting(channel))
    }

    /// When this is readable, call [`UnixSockets::start`].
    pub fn first_request(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Waiting(channel) => Some(channel.as_fd()),
            Self::Running { .. } => None,
        }
    }

    /// For a restored guest: returns once the host listens for its sockets again.
    pub fn rebind(&mut self) -> io::Result<()> {
        match self.first_request().map(|it| fd::ready_within(it, PollFlags::IN, Duration::ZERO)) {
            Some(Ok(true)) => self.start_within(REBIND_LIMIT),
            _ => Ok(()),
        }
    }

    pub fn start(&mut self) -> io::Result<()> {
        self.start_within(Duration::ZERO)
    }

    /// Waits at most so long for the binds that the kernel has already asked for.
    fn start_within(&mut self, limit: Duration) -> io::Result<()> {
        let Self::Waiting(channel) = self else { return Ok(()) };
        let ((ended, end_signal), (caught_up, catching_up)) = (io::pipe()?, io::pipe()?);
        let keep = [channel.as_fd().as_raw_fd(), ended.as_raw_fd(), catching_up.as_raw_fd()];
        let channel = &*channel;
        let process = agentvm_sys::process::fork(move || {
            fd::close_all_except(&keep)?;
            relay::serve(channel, &ended, catching_up).inspect_err(crate::kernel::log_error)?;
            Ok(0)
        })?;
        *self = Self::Running { process, end_signal };
        fd::ready_within(caught_up.as_fd(), PollFlags::IN, limit).map(drop)
    }

    /// Waits for what the container has written to be passed on.
    pub fn finish(self) -> io::Result<()> {
        let Self::Running { process, end_signal } = self else { return Ok(()) };
        drop(end_signal);
        process.ends_within(FINISH_LIMIT).map(drop)
    }

    /// Ends the connections, which a new host knows nothing of.
    pub fn abandon(self) {
        if let Self::Running { process, .. } = self {
            process.kill();
        }
    }
}

//! Sends and catches signals by number, since containers use the real-time ones too.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::check;

pub fn send(pidfd: BorrowedFd<'_>, number: i32) -> io::Result<()> {
    let no_info = std::ptr::null::<libc::siginfo_t>();
    // SAFETY: the only pointer is null, which the call allows.
    check(unsafe {
        libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), number, no_info, 0)
    })
    .map(drop)
}

/// Gives a program that is about to be executed the signal state that it expects.
pub fn restore_defaults() -> io::Result<()> {
    // SAFETY: no handler is installed. Rust ignores SIGPIPE, and an ignored signal outlives exec.
    unsafe { nix::sys::signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Lets this process, and the programs that it runs, outlive their terminal.
pub fn ignore_hangup() -> io::Result<()> {
    // SAFETY: no handler is installed.
    unsafe { nix::sys::signal::signal(Signal::SIGHUP, SigHandler::SigIgn) }?;
    Ok(())
}

/// A signal that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Caught {
    pub number: i32,
    /// Whether it reports our own affairs (a child's end, a broken pipe) and not a sender's wish.
    pub is_own: bool,
}

/// Catches every signal that can be caught, and offers them as a descriptor to poll.
#[derive(Debug)]
pub struct Signals(SignalFd);

impl Signals {
    pub fn catch_all() -> io::Result<Self> {
        let all = SigSet::all();
        all.thread_block()?;
        Ok(Self(SignalFd::with_flags(&all, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    /// The next signal that is pending, if any.
    pub fn take(&self) -> io::Result<Option<Caught>> {
        Ok(self.0.read_signal()?.map(|info| {
            let number = info.ssi_signo.cast_signed();
            let is_own = match number {
                libc::SIGCHLD => info.ssi_code > 0,
                libc::SIGPIPE | libc::SIGXFSZ => info.ssi_pid == std::process::id(),
                _ => false,
            };
            Caught { number, is_own }
        }))
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

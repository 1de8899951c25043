//! Sends and catches signals by number, since containers use the real-time ones too.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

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

/// Holds back the signals that would end a command, so that it can first take back its work.
/// One that has come takes effect when this is dropped.
pub struct Interrupts(SignalFd);

impl Interrupts {
    fn set() -> SigSet {
        Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP
    }

    pub fn defer() -> io::Result<Self> {
        let interrupts = Self(SignalFd::with_flags(&Self::set(), SfdFlags::SFD_CLOEXEC)?);
        Ok(Self::set().thread_block().map(|()| interrupts)?)
    }

    /// Fails once one has come.
    pub fn check(&self) -> io::Result<()> {
        let events = rustix::event::PollFlags::IN;
        match crate::fd::ready_within(self.0.as_fd(), events, Duration::ZERO)? {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => Ok(()),
        }
    }

    /// While they are deferred, keeps the terminal's signals from this program too.
    pub fn shield(command: &mut Command) -> &mut Command {
        if SigSet::thread_get_mask().is_ok_and(|mask| mask.contains(Signal::SIGINT)) {
            // SAFETY: the function only makes system calls.
            unsafe { command.process_group(0).pre_exec(restore_defaults) };
        }
        command
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        let _ = Self::set().thread_unblock();
    }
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

//! Runs the exec proxy: the host process that an engine takes for an exec. The monitor relays the
//! exec's streams; the proxy passes on signals, and exits with the exec's code.

use std::os::fd::{AsFd, AsRawFd};

use agentvm_sys::process::CloneFlags;
use agentvm_sys::signal::Signals;
use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use rustix::thread::CapabilitySet;

use super::failure::KILLED;
use super::{Client, Reply, Request, Terminal};
use crate::jail::{Jail, LandlockPolicy, Root, Syscalls, users};

pub(super) fn syscalls() -> Syscalls {
    Syscalls::basic().allow(&[
        libc::SYS_ppoll,
        libc::SYS_recvfrom,
        libc::SYS_recvmsg,
        libc::SYS_sendmsg,
        libc::SYS_sendto,
    ])
}

/// To be called in a forked child, with the connection on which the exec was started.
pub fn serve(monitor: &Client, terminal: Option<&Terminal>) -> Result<u8> {
    let signals = Signals::catch_all()?;
    Terminal::detach_from_caller(terminal)?;
    if !users::can_make_namespaces() {
        nix::sched::unshare(CloneFlags::CLONE_NEWUSER)?;
    }
    let descriptors = &[monitor.as_fd().as_raw_fd(), signals.as_fd().as_raw_fd()];
    Jail {
        root: Root::Empty,
        descriptors,
        capabilities: CapabilitySet::empty(),
        landlock: LandlockPolicy::Closed,
        syscalls: syscalls(),
    }
    .enter()?;

    // Once the monitor has gone, the next reply says so. A resize may have come before we listened.
    let pass_on = |number| drop(monitor.send(&Request::Signal(number)));
    if terminal.is_some() {
        pass_on(libc::SIGWINCH);
    }
    loop {
        let mut fds = [PollFd::new(monitor, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        agentvm_sys::fd::poll_until(&mut fds, None)?;
        if !fds[0].revents().is_empty() {
            match monitor.receive() {
                Ok(Some(Reply::Exited(code))) => return Ok(code),
                Ok(Some(_)) => {}
                // The exec ended with its VM.
                Ok(None) | Err(_) => return Ok(KILLED),
            }
        }
        while let Some(signal) = signals.take()? {
            if !signal.is_own {
                pass_on(signal.number);
            }
        }
    }
}

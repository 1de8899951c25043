//! How a new process is tied to the command's caller.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use agentvm_protocol::spec::WindowSize;
use agentvm_sys::process::Child;
use agentvm_sys::signal::Signals;
use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags};

use crate::atomic_file;
use crate::monitor::{Streams, Terminal};

/// The flags that tie a new process's streams and id to the caller.
#[derive(Debug, Default)]
pub struct Io {
    pub detach: bool,
    pub console_socket: Option<PathBuf>,
    pub pid_file: Option<PathBuf>,
    pub pidfd_socket: Option<PathBuf>,
    pub preserve_fds: u32,
    /// How many of those are from socket activation, which the process is told.
    pub listen_fds: u32,
}

impl Io {
    /// `terminal` is the first size of the process's terminal, if it is to have one.
    pub fn open(
        &self,
        terminal: Option<oci_spec::runtime::Box>,
    ) -> Result<(Streams, Option<Terminal>)> {
        let clamp = |length: u64| u16::try_from(length).unwrap_or(u16::MAX);
        let size = terminal
            .map(|size| WindowSize { rows: clamp(size.height()), columns: clamp(size.width()) });
        let (streams, terminal) = match (size, self.detach, &self.console_socket) {
            (None, _, None) => return Ok((Streams::inherit(self.preserve_fds)?, None)),
            (Some(_), false, None) => Streams::borrow_terminal(self.preserve_fds)?,
            (Some(size), true, Some(socket)) => {
                Streams::lend_terminal(socket, size, self.preserve_fds)?
            }
            (Some(_), true, None) => {
                bail!("cannot allocate tty if agentvm will detach without setting console socket")
            }
            (.., Some(_)) => {
                bail!("cannot use console socket if agentvm will not detach or allocate tty")
            }
        };
        Ok((streams, Some(terminal)))
    }

    /// Tells the caller which process to watch. This comes last, since conmon takes it for success.
    pub fn announce(&self, process: &Child, kind: &str) -> Result<()> {
        if let Some(path) = &self.pidfd_socket {
            UnixStream::connect(path)
                .and_then(|caller| {
                    agentvm_sys::socket::send_bytes(&caller, kind.as_bytes(), &[process.as_fd()])
                })
                .with_context(|| format!("send the pidfd to {}", path.display()))?;
        }
        self.pid_file.as_deref().map_or(Ok(()), |path| write_pid_file(path, process))
    }
}

fn write_pid_file(path: &Path, process: &Child) -> Result<()> {
    let name = path.file_name().context("--pid-file must name a file")?;
    let next = path.with_file_name(format!(".{}", name.display()));
    let pid = process.pid().as_raw_nonzero().to_string();
    atomic_file::replace(path, &next, 0o666, |file| file.write_all(pid.as_bytes()))
        .with_context(|| format!("write the pid file {}", path.display()))
}

/// A monitor or exec proxy that this command has started, and may wait for.
#[derive(Debug)]
pub struct Attached {
    pub process: Child,
    /// Blocked since before the fork, so that neither process loses a signal or dies of one.
    pub signals: Signals,
    pub terminal: Option<Terminal>,
}

impl Attached {
    /// Passes on our signals until the process ends, and returns its exit code.
    pub fn wait(self) -> Result<i32> {
        loop {
            let mut fds = [
                PollFd::new(&self.process, PollFlags::IN),
                PollFd::new(&self.signals, PollFlags::IN),
            ];
            agentvm_sys::fd::poll_until(&mut fds, None)?;
            if !fds[0].revents().is_empty() {
                drop(self.terminal);
                return Ok(self.process.wait()?);
            }
            while let Some(signal) = self.signals.take()? {
                if !signal.is_own {
                    let _ = self.process.signal(signal.number);
                }
            }
        }
    }
}

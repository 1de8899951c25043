//! Keeps a sandbox running for as long as some `launch` uses it, and no longer.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use agentvm_sys::process::{self, Child};
use agentvm_sys::{fd, signal};
use anyhow::{Context, Result};

use super::engine::Engine;
use super::state::SandboxFolder;

/// One launch's use of a sandbox. The last to end stops the container.
pub struct Session<'a> {
    engine: Engine,
    folder: &'a SandboxFolder,
    in_use: File,
    /// A process that ends the session if `launch` is killed, which it learns from the socket.
    watchdog: (Child, UnixStream),
}

impl<'a> Session<'a> {
    /// To be called before the container is started.
    pub fn begin(engine: Engine, folder: &'a SandboxFolder) -> Result<Self> {
        let path = folder.in_use_lock();
        let in_use = File::create(&path).with_context(|| format!("make {}", path.display()))?;
        in_use.lock_shared()?;
        let (ours, mut theirs) = UnixStream::pair()?;
        let watchdog = process::fork(|| {
            let null = File::options().read(true).write(true).open("/dev/null")?;
            (0..3).try_for_each(|number| fd::place(null.as_fd(), number))?;
            drop(null);
            fd::close_all_except(&[theirs.as_raw_fd(), in_use.as_raw_fd()])?;
            // Out of reach of the terminal's signals, but not of its `sudo` ticket.
            rustix::process::setpgid(None, None)?;
            signal::ignore_hangup()?;
            if theirs.read(&mut [0])? == 0 {
                stop_if_last(engine, folder, &in_use)?;
            }
            Ok(0)
        })?;
        Ok(Self { engine, folder, in_use, watchdog: (watchdog, ours) })
    }

    /// Returns whether the container has been stopped. The folder must not be locked.
    pub fn end(self) -> Result<bool> {
        let is_stopped = stop_if_last(self.engine, self.folder, &self.in_use);
        let (watchdog, mut socket) = self.watchdog;
        let _ = socket.write_all(&[0]).and_then(|()| watchdog.wait());
        is_stopped
    }
}

fn stop_if_last(engine: Engine, folder: &SandboxFolder, in_use: &File) -> Result<bool> {
    let _lock = folder.lock()?;
    in_use.unlock()?;
    if in_use.try_lock().is_err() {
        return Ok(false);
    }
    let stopped = engine.inspect(&folder.name).and_then(|found| {
        let running = found.filter(|it| it.is_running && it.mounts(&folder.handover()));
        running.map_or(Ok(()), |container| engine.stop(&container.id))
    });
    in_use.unlock()?;
    stopped.map(|()| true)
}

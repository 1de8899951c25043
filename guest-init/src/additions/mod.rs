//! Shows the container files that are not in its image, such as a profile's CA in the system's
//! bundle, without writing to the image.
//!
//! A file that is mounted over cannot be replaced, so a package manager would fail on it. Instead,
//! a small FUSE file system is mounted over the file's directory. It passes every change on to the
//! directory beneath, and adds our part to what is read. One process serves all these mounts, from
//! outside the workload's cgroup.

mod directory;
mod mounts;
mod nested;
mod nodes;
mod server;
mod wire;

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use agentvm_protocol::spec::{Addition, Container};
use agentvm_sys::process::Child;
use agentvm_sys::{mount, socket};
use anyhow::{Context, Result, bail};
use rustix::fs::Mode;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use self::mounts::RootMounts;
use crate::kernel;

const STACK_LEN: usize = 128 << 10;

/// What a process on its way into the container asks of the serving process.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Comes with the container's root, its first process, and a pipe to close when it is done.
    Mount,
    /// Comes with the listener of a seccomp filter.
    WatchForNested,
}

/// The connection to the process that serves the additions.
pub struct Additions {
    socket: UnixStream,
    /// Whether the container has the privilege that an engine needs.
    may_nest: bool,
}

impl Additions {
    /// Starts nothing if the container has no additions.
    pub fn start(container: &Container) -> Result<Option<Self>> {
        if container.additions.is_empty() {
            return Ok(None);
        }
        let (socket, theirs) = UnixStream::pair()?;
        agentvm_sys::process::fork(move || {
            agentvm_sys::fd::close_all_except(&[theirs.as_raw_fd()])?;
            let additions = container.additions.clone().leak();
            serve(&theirs, additions).inspect_err(kernel::log_error).map(|()| 0)
        })?;
        let bounding = container.process.capabilities.bounding;
        Ok(Some(Self { socket, may_nest: bounding & CapabilitySet::SYS_ADMIN.bits() != 0 }))
    }

    /// Has the additions mounted in the caller's root, and waits for that.
    pub fn mount(&self) -> Result<()> {
        let (root, own) = (mount::locate("/")?, Child::open(rustix::process::getpid())?);
        let (mut ended, done) = io::pipe()?;
        socket::send_with(
            &self.socket,
            &Request::Mount,
            &[root.as_fd(), own.as_fd(), done.as_fd()],
        )?;
        drop(done);
        Ok(ended.read_to_end(&mut Vec::new()).map(drop)?)
    }

    /// Has them mounted in each container that the caller or its descendants will start.
    pub fn watch_for_nested(&self) -> Result<()> {
        if self.may_nest {
            let listener = nested::trap_pivot_root()?;
            socket::send_with(&self.socket, &Request::WatchForNested, &[listener.as_fd()])?;
        }
        Ok(())
    }
}

fn serve(requests: &UnixStream, additions: &'static [Addition]) -> Result<()> {
    // The kernel has applied the caller's.
    rustix::process::umask(Mode::empty());
    kernel::use_cpus(|_| true)?;
    while let Some((request, descriptors)) = socket::receive_with(requests)? {
        if let Err(error) = carry_out(request, descriptors, additions) {
            kernel::log_error(&error);
        }
    }
    Ok(())
}

fn carry_out(request: Request, fds: Vec<OwnedFd>, additions: &'static [Addition]) -> Result<()> {
    let mut fds = fds.into_iter();
    match (request, fds.next(), fds.next()) {
        (Request::Mount, Some(root), Some(process)) => {
            RootMounts::start(root, process, additions.iter().collect())
        }
        (Request::WatchForNested, Some(listener), _) => {
            spawn(move || nested::serve(&listener, additions))
        }
        _ => bail!("a request for the added files lacks its descriptors"),
    }
}

/// Runs `body` in a thread, and logs its failure.
fn spawn(body: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().stack_size(STACK_LEN);
    thread.spawn(|| body().inspect_err(kernel::log_error)).map(drop).context("start a thread")
}

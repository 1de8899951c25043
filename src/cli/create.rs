//! `create`, `start` and `run`: make a container from a bundle, and run it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use super::{Globals, Target};
use crate::container::{Io, NotFound};
use crate::launch::handover;
use crate::runtime::{self, CreateOptions, Created, Notifier};

/// The flags that tie a new process to the caller.
#[derive(Debug, Args)]
pub struct IoFlags {
    /// The Unix socket that is sent the master of the process's terminal
    #[arg(long, value_name = "SOCKET")]
    console_socket: Option<PathBuf>,
    /// The Unix socket that is sent a pidfd for the process
    #[arg(long, value_name = "SOCKET")]
    pidfd_socket: Option<PathBuf>,
    /// The file to write the process's id to
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// Relay this many more descriptors, from 3 on
    #[arg(long, value_name = "N", default_value_t = 0)]
    preserve_fds: u32,
}

impl IoFlags {
    pub fn into_io(self, detach: bool) -> Io {
        Io {
            detach,
            console_socket: self.console_socket,
            pid_file: self.pid_file,
            pidfd_socket: self.pidfd_socket,
            preserve_fds: self.preserve_fds,
            listen_fds: 0,
        }
    }
}

/// The arguments of `agentvm create`.
#[derive(Debug, Args)]
pub struct Create {
    /// The folder that holds config.json
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,
    #[command(flatten)]
    io: IoFlags,
    /// Accepted; the guest always pivots
    #[arg(long)]
    no_pivot: bool,
    /// Accepted; the guest never has the host's keys
    #[arg(long)]
    no_new_keyring: bool,
    #[command(flatten)]
    target: Target,
}

impl Create {
    pub fn run(self, globals: &Globals) -> Result<()> {
        self.create(globals, true, None).map(drop)
    }

    fn create(self, globals: &Globals, detach: bool, checkpoint: Option<&Path>) -> Result<Created> {
        let mut io = self.io.into_io(detach);
        io.listen_fds = activated_sockets();
        io.preserve_fds = io.preserve_fds.saturating_add(io.listen_fds);
        let (id, mut settings) = (self.target.id()?, globals.settings()?);
        let mut spec = runtime::read_spec(&self.bundle)?;
        let options = CreateOptions {
            id,
            bundle: &self.bundle,
            handover: handover::take(&mut spec, &mut settings)?,
            spec,
            settings,
            cgroup_driver: globals.cgroup_driver(),
            rootless: globals.rootless(),
            checkpoint,
            io,
        };
        runtime::create(&globals.store()?, &options)
    }
}

/// `agentvm start`.
pub fn start(target: &Target, globals: &Globals) -> Result<()> {
    let mut container = target.lock(globals)?;
    let notifier = Notifier::open(&container)?;
    runtime::start(&mut container)?;
    drop(container);
    notifier.map_or(Ok(()), |it| it.wait_until_ready(false))
}

/// How many descriptors systemd has passed us.
fn activated_sockets() -> u32 {
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    number("LISTEN_FDS").filter(|_| number("LISTEN_PID") == Some(std::process::id())).unwrap_or(0)
}

/// The arguments of `agentvm run`.
#[derive(Debug, Args)]
pub struct Run {
    /// Return once the process has started
    #[arg(short, long)]
    detach: bool,
    /// Do not delete the container when it ends
    #[arg(long)]
    keep: bool,
    /// Accepted; the container's orphans stay in the guest
    #[arg(long)]
    no_subreaper: bool,
    #[command(flatten)]
    create: Create,
}

impl Run {
    pub fn run(self, globals: &Globals) -> Result<i32> {
        self.run_from(globals, None)
    }

    /// Starts a new container, or goes on with one from a checkpoint.
    pub fn run_from(self, globals: &Globals, checkpoint: Option<&Path>) -> Result<i32> {
        let Created { mut container, monitor, client } =
            self.create.create(globals, self.detach, checkpoint)?;
        let started = Notifier::open(&container).and_then(|notifier| {
            if checkpoint.is_none() {
                runtime::start(&mut container)?;
            }
            Ok(notifier)
        });
        let notifier = match started {
            Ok(notifier) => notifier,
            Err(error) => {
                runtime::delete_after_error(container);
                return Err(error);
            }
        };
        let (id, identity) = (container.record.id.clone(), container.record.monitor);
        drop(container);
        // A restored container said that it was ready before it was saved.
        let is_ready = checkpoint.is_some();
        if self.detach {
            return notifier.map_or(Ok(()), |it| it.wait_until_ready(is_ready)).map(|()| 0);
        }
        let forwarder = notifier.map(|it| std::thread::spawn(move || it.forward_all(is_ready)));
        let code = monitor.wait()?;
        let _ = forwarder.map(std::thread::JoinHandle::join);
        client.finish_timeline();
        log::debug!(target: "timeline", "the sandbox has ended");

        match globals.store()?.lock(&id) {
            Ok(container) if !self.keep && container.record.monitor == identity => {
                runtime::delete(container, true)?
            }
            // Another command may have deleted it, and its id may be in use again.
            Err(error) if !error.is::<NotFound>() => return Err(error),
            _ => {}
        }
        log::debug!(target: "timeline", "deleted");
        Ok(code)
    }
}

//! `kill`, `pause`, `resume`, `ps` and `top`.

use std::time::Duration;

use agentvm_protocol::processes::ProcessList;
use agentvm_sys::errors::one_line;
use anyhow::{Result, bail, ensure};

use super::host_process::OOM_REPORTER;
use super::lock::Locked;
use super::procfs;
use super::record::Status;
use super::store::Container;
use crate::monitor::Request;

/// As long as runc waits for a killed container.
const DEATH_TIMEOUT: Duration = Duration::from_secs(10);
/// A guest that does not quiesce in this time is paused as it is.
const QUIESCE_TIMEOUT: Duration = Duration::from_secs(30);

fn is_closed(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
    let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    matches!(kind, Some(BrokenPipe | ConnectionRefused | ConnectionReset))
}

impl Container {
    /// Takes no lock, and never waits for the guest.
    pub fn kill(&self, signal: i32, all: bool) -> Result<()> {
        let Some(process) = self.monitor_process()? else {
            return if all { Ok(()) } else { bail!("container not running") };
        };
        match (signal, self.record.status) {
            (0, _) => Ok(()),
            // Nothing in the guest has run yet, so there is nothing to flush.
            (libc::SIGKILL, Status::Creating) => Ok(process.signal(signal)?),
            _ => {
                let request =
                    if all { Request::SignalAll(signal) } else { Request::Signal(signal) };
                match self.monitor().and_then(|monitor| monitor.send(&request)) {
                    // The monitor closes its socket before it exits. Until then the container counts
                    // as running, so the signal must succeed, as one to an exiting process does.
                    Err(error) if is_closed(&error) && self.status() != Status::Stopped => Ok(()),
                    sent => sent,
                }
            }
        }
    }

    /// The host's processes that stand for the container's: the monitor, and each exec's proxy.
    pub fn pids(&self) -> Result<Vec<i32>> {
        let Some(monitor) = self.record.monitor.filter(|_| self.status() != Status::Stopped) else {
            return Ok(Vec::new());
        };
        let namespace = |pid: i32| procfs::namespace(pid, "pid").ok();
        let sandbox = namespace(monitor.pid);
        let mut proxies = self.record.cgroup.pids()?;
        proxies.retain(|&pid| namespace(pid).is_some_and(|other| Some(other) != sandbox));
        proxies.retain(|&pid| {
            procfs::read(pid, "comm").trim_end().as_bytes() != OOM_REPORTER.to_bytes()
        });
        // An older KVM puts a worker of its own in each VM's cgroup.
        proxies.retain(|&pid| !procfs::is_kernel_thread(&procfs::read(pid, "stat")));
        Ok([vec![monitor.pid], proxies].concat())
    }

    /// The workload's processes, as the guest reports them.
    pub fn processes(&self) -> Result<ProcessList> {
        ensure!(self.status() != Status::Paused, "the container is paused; unpause it first");
        match self.monitor()?.processes()? {
            Some(list) => Ok(list),
            None if self.status() == Status::Stopped => bail!("container not running"),
            None => {
                bail!("an earlier release of agentvm started this guest; restart the container")
            }
        }
    }

    /// Kills the container, and waits until its monitor, and so all of the sandbox, has gone.
    pub fn end(&self) -> Result<()> {
        let Some(process) = self.monitor_process()? else { return Ok(()) };
        // The monitor gives the guest a moment to flush what it has mapped.
        let is_flushing =
            self.record.status != Status::Created && self.kill(libc::SIGKILL, false).is_ok();
        if !(is_flushing && process.ends_within(DEATH_TIMEOUT / 2)?) {
            process.kill();
        }
        ensure!(process.ends_within(DEATH_TIMEOUT)?, "container init still running");
        Ok(())
    }

    /// Has the guest freeze its workload and write out its files.
    pub fn quiesce(&self) -> Result<()> {
        self.monitor()?.with_timeout(QUIESCE_TIMEOUT)?.call(&Request::Quiesce)
    }

    /// Ends a [quiesce](Self::quiesce).
    pub fn attach(&self) -> Result<()> {
        self.monitor()?.call(&Request::Attach)
    }
}

impl Locked<Container> {
    pub fn pause(&mut self) -> Result<()> {
        ensure!(
            matches!(self.status(), Status::Created | Status::Running),
            "container not running"
        );
        let mut machine = self.machine()?;
        self.record.held_at_pause = self.held_bytes();
        // The record comes first. If we get no further, `resume` puts the container right, whereas
        // a frozen guest that is recorded as running would leave every exec waiting.
        let before = self.record.status;
        self.record.was_started = before == Status::Running;
        self.set_status(Status::Paused)?;
        if let Err(error) = self.quiesce() {
            log::debug!("pausing without the guest's help: {}", one_line(&error));
        }
        machine.pause().inspect_err(|_| drop(self.attach().and_then(|()| self.set_status(before))))
    }

    pub fn resume(&mut self) -> Result<()> {
        ensure!(self.status() == Status::Paused, "container not paused");
        self.machine()?.resume()?;
        self.queue_update()?;
        self.attach()?;
        self.set_status(if self.record.was_started { Status::Running } else { Status::Created })?;
        self.finish_update()
    }
}

//! `exec`. The process runs in the VM or not at all; on the host there is only its proxy.

use agentvm_protocol::spec::Process;
use agentvm_sys::process::CloneFlags;
use agentvm_sys::signal::Signals;
use anyhow::{Context, Result, bail};

use super::io::{Attached, Io};
use super::record::Status;
use super::store::Container;
use crate::monitor::{Terminal, exec_proxy};
use crate::plan::egress;

/// A process to start in a running container, with how it is tied to the caller.
#[derive(Debug)]
pub struct Exec {
    pub process: Process,
    /// The first size of its terminal, if it is to have one.
    pub terminal: Option<oci_spec::runtime::Box>,
    /// Wait for a paused container to be resumed.
    pub ignore_paused: bool,
    pub io: Io,
}

impl Container {
    pub fn exec(
        &self,
        Exec { mut process, terminal, ignore_paused, io }: Exec,
    ) -> Result<Attached> {
        match self.status() {
            Status::Stopped | Status::Creating => bail!("cannot exec in a stopped container"),
            Status::Paused if !ignore_paused => {
                bail!("cannot exec in a paused container (use --ignore-paused to override)")
            }
            _ => {}
        }
        if let Some(profile) = &self.record.profile_state {
            egress::set_variables(&mut process.env, &profile.variables);
        }
        let (streams, terminal) = io.open(terminal)?;
        process.has_bare_newlines = terminal.as_ref().is_some_and(Terminal::is_borrowed);
        let monitor = self.monitor()?;
        // From here on, the exec is killed if we fail and so close the connection.
        monitor.exec(process, streams).context("unable to start container process")?;

        let signals = Signals::catch_all()?;
        let serve = || exec_proxy::serve(&monitor, terminal.as_ref()).map(i32::from);
        let process = self.record.cgroup.spawner().fork(CloneFlags::empty(), serve)?;
        io.announce(&process, "setns").inspect_err(|_| process.kill())?;
        Ok(Attached { process, signals, terminal })
    }
}

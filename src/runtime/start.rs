//! `start`, which lets a created container's process run.

use agentvm_sys::errors::ContainerFault;
use agentvm_sys::hook;
use anyhow::{Result, bail};

use crate::container::{Container, Locked, Status};
use crate::monitor::Request;
use crate::{profile, undo};

pub fn start(container: &mut Locked<Container>) -> Result<()> {
    match container.status() {
        Status::Created => {}
        Status::Stopped => bail!("cannot start a container that has stopped"),
        Status::Running => bail!("cannot start an already running container"),
        status => bail!("cannot start a container in the {status} state"),
    }
    release(container).inspect_err(|_| drop(container.end()))?;
    log::debug!(target: "timeline", "started");
    Ok(())
}

fn release(container: &mut Locked<Container>) -> Result<()> {
    if container.record.has_neighbours {
        container.monitor()?.call(&Request::AddNeighbour)?;
    }
    if container.record.starts_from_snapshot {
        // The command is already running in there, so no failure here is a `ContainerFault`.
        container.record.shape = undo::rewind::start_from_snapshot(container)
            .map_err(|error| anyhow::anyhow!(agentvm_sys::errors::one_line(&error)))?;
    } else {
        profile::sync_network(container)?;
        container.monitor()?.call(&Request::Start)?;
    }
    container.set_status(Status::Running)?;
    let state = container.record.hook_state(Status::Running, None)?;
    Ok(hook::run_all("poststart", &container.record.hooks.poststart, &state)
        .map_err(ContainerFault::from)?)
}

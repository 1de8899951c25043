//! `delete`, which ends a container and removes its state.

use agentvm_sys::errors::one_line;
use agentvm_sys::hook;
use anyhow::{Context, Result, ensure};

use crate::container::{Container, Locked, Status};
use crate::{undo, usage};

/// Without `force`, a container that is running or paused is refused.
pub fn delete(container: Locked<Container>, force: bool) -> Result<()> {
    let (status, record) = (container.status(), &container.record);
    ensure!(
        force || matches!(status, Status::Stopped | Status::Created),
        "cannot delete container {} that is not stopped: {status}",
        record.id
    );
    container.end()?;
    usage::save(&container).unwrap_or_else(warn);
    record.cgroup.remove().context("unable to remove the container's cgroup")?;
    container.remove_state()?;
    undo::after_exit(&container.data());
    let state = record.hook_state(Status::Stopped, None)?;
    for one in record.hooks.poststop.chunks(1) {
        hook::run_all("poststop", one, &state).unwrap_or_else(warn);
    }
    Ok(())
}

/// Deletes a container after another error, which is the one to report.
pub fn delete_after_error(container: Locked<Container>) {
    delete(container, true).unwrap_or_else(warn);
}

fn warn(error: anyhow::Error) {
    log::warn!("{}", one_line(&error));
}

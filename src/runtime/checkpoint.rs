//! `checkpoint`. As with runc, the files that the container shares with the host are not saved.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::delete::delete;
use crate::container::{Container, Locked, Status};
use crate::{private, snapshot};

/// Without `leave_running`, success also deletes the container.
pub fn checkpoint(
    mut container: Locked<Container>,
    directory: &Path,
    leave_running: bool,
) -> Result<()> {
    let was_running = match container.status() {
        Status::Running => true,
        Status::Paused if container.record.was_started => false,
        status => bail!("Container cannot be checkpointed in {status} state"),
    };
    if was_running {
        container.pause()?;
    }
    let saved = save_paused(&container, directory);
    if saved.is_ok() && !leave_running {
        return delete(container, true);
    }
    saved.and(if was_running { container.resume() } else { Ok(()) })
}

fn save_paused(container: &Container, directory: &Path) -> Result<()> {
    // Pausing goes ahead without the guest, but a new monitor must find it between frames.
    container.quiesce().context("the guest did not quiesce")?;
    let record = &container.record;
    let disks = private::checkpoint::Drafts::write(container, directory)
        .context("save the private folders")?;
    let mut machine = container.machine()?;
    let save = || snapshot::save(&mut machine, directory, &record.settings, record.shape);
    let guest = record.labels.share_new_files(save)?;
    disks
        .publish(directory, || guest.remove_older())
        .and_then(|()| guest.publish())
        .with_context(|| format!("write a checkpoint to {}", directory.display()))
}

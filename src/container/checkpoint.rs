//! `checkpoint`. As with runc, the files that the container shares with the host are not saved.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::{Container, Status};
use crate::snapshot;

impl Container {
    /// Without `leave_running`, success also deletes the container.
    pub fn checkpoint(mut self, directory: &Path, leave_running: bool) -> Result<()> {
        let was_running = match self.status() {
            Status::Running => true,
            Status::Paused if self.record.was_started => false,
            status => bail!("Container cannot be checkpointed in {status} state"),
        };
        if was_running {
            self.pause()?;
        }
        let saved = self.save_paused(directory);
        if saved.is_ok() && !leave_running {
            return self.delete(true);
        }
        saved.and(if was_running { self.resume() } else { Ok(()) })
    }

    fn save_paused(&self, directory: &Path) -> Result<()> {
        // Pausing goes ahead without the guest, but a new monitor must find it between frames.
        self.quiesce().context("the guest did not quiesce")?;
        snapshot::save(&mut self.machine()?, directory, &self.record.settings, self.record.shape)
    }
}

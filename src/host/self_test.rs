//! Tests that guests work on this host, by starting one as a container would.

use anyhow::Result;

use crate::container::host_process::host_size;
use crate::machine::BootSource;
use crate::plan::Settings;
use crate::snapshot;

pub const RESTORE_ADVICE: &str = "set `templates = false` to boot at every start";

pub fn boot(settings: &Settings) -> Result<()> {
    super::installation::check_apparmor()?;
    snapshot::test_guest(settings, host_size().template(settings), BootSource::Boot)
}

/// Returns false if guests always boot here. The template stays, for the first container.
pub fn restore(settings: &Settings) -> Result<bool> {
    let shape = host_size().template(settings);
    match snapshot::template(settings, shape)? {
        BootSource::Boot => Ok(false),
        template => snapshot::test_guest(settings, shape, template).map(|()| true),
    }
}

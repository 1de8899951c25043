//! Shows that guests work here, by starting one as a container without limits would.

use anyhow::Result;

use crate::machine::BootSource;
use crate::plan::Settings;
use crate::{runtime, snapshot};

pub const RESTORE_MEND: &str = "set `templates = false` to boot at every start";

pub fn boot(settings: &Settings) -> Result<()> {
    snapshot::prove(settings, runtime::default_shape(settings)?, BootSource::Boot)
}

/// Returns false if guests always boot here. The template stays, for the first container.
pub fn restore(settings: &Settings) -> Result<bool> {
    let shape = runtime::default_shape(settings)?;
    match snapshot::template(settings, shape)? {
        BootSource::Boot => Ok(false),
        template => snapshot::prove(settings, shape, template).map(|()| true),
    }
}

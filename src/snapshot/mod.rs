//! Saved guests: templates, which make a start fast, and checkpoints.

mod format;
pub(crate) mod template;
mod temporary_guest;
mod working_set;

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use agentvm_protocol::{Attach, HostMessage};
use anyhow::{Context, Result};

use self::format::{Draft, SavedGuest};
use crate::machine::{self, BootSource, MachineClient};
use crate::plan::{Settings, Shape};

pub(crate) use format::{Host, checksum};
pub use template::{remove_damaged_templates, template};

/// The file's name in a checkpoint's folder.
const CHECKPOINT: &str = "agentvm.snapshot";

/// Writes a checkpoint of a quiesced guest into `dir`, and leaves the machine paused. The caller
/// publishes it.
pub fn save(
    client: &mut MachineClient,
    dir: &Path,
    settings: &Settings,
    shape: Shape,
) -> Result<Draft> {
    let mut save = || {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let draft = Draft::create(dir.join(CHECKPOINT))?;
        client.save(draft.file())?;
        draft.finish(Host::this(settings)?, shape).map(|()| draft)
    };
    save().with_context(|| format!("write a checkpoint to {}", dir.display()))
}

/// Opens the checkpoint in `dir`, if it is whole and this host can run it.
pub fn open(dir: &Path, settings: &Settings) -> Result<(Shape, BootSource)> {
    let open = || -> Result<_> {
        let snapshot =
            SavedGuest::open(&dir.join(CHECKPOINT))?.context("the folder holds no checkpoint")?;
        snapshot.check_host(&Host::this(settings)?)?;
        snapshot.check_content()?;
        Ok((snapshot.shape(), snapshot.into_origin()?))
    };
    open().with_context(|| format!("cannot use the checkpoint in {}", dir.display()))
}

/// Tests that the backend works: starts a guest with no container, hears from it, and ends it.
/// Any user may call this, from a process with one thread.
pub fn test_guest(settings: &Settings, shape: Shape, boot_source: BootSource) -> Result<()> {
    let is_restored = matches!(boot_source, BootSource::Snapshot(_));
    let machine = machine::prepare(settings, shape, boot_source)?;
    temporary_guest::run(machine, None, |guest| {
        if is_restored {
            guest.send(&HostMessage::Attach(Attach::now(true)?))?;
        } else {
            guest.await_hello()?;
        }
        guest.quiesce()
    })
}

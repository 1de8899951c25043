//! What a fork's copy knows of its original, and the check that it is confined no less.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::container::{Container, ContainerData, Id, read_json};
use crate::plan::Settings;
use crate::plan::confinement::{Confinement, Reach, merge_limits};
use crate::stored;
use crate::undo::store::SnapshotStore;

const VERSION: u32 = 1;

/// How a refusal begins, by which `fork` finds it among the engine's own words.
pub const WEAKER_COPY: &str = "the copy would be confined less than the original in ";

/// The file in a copy's data folder that says what it was made from.
#[derive(Serialize, Deserialize)]
struct Origin {
    /// The image that was made for the copy, and that is to go when the copy has.
    image: String,
    confinement: Confinement,
}

fn read_spec(bundle: &Path) -> Result<Value> {
    let spec: Value = read_json(&bundle.join("config.json"), "restart the container")?;
    ensure!(spec["linux"].is_object(), "config.json has no linux section");
    Ok(spec)
}

/// Its `config.json`, with the limits that `update` has set since.
pub fn present_spec(container: &Container) -> Result<Value> {
    let mut spec = read_spec(&container.record.bundle)?;
    merge_limits(&mut spec["linux"]["resources"], &container.record.updated_limits);
    Ok(spec)
}

fn origin_file(data: &ContainerData) -> PathBuf {
    data.path().join("origin.json")
}

fn origin(data: &ContainerData) -> Result<Option<Origin>> {
    stored::read(&origin_file(data), VERSION)
}

pub(super) fn set_origin(data: &ContainerData, original: &Container, image: &str) -> Result<()> {
    let record = &original.record;
    let confinement = Confinement::new(
        record.id.as_str(),
        &present_spec(original)?,
        serde_json::to_value(&record.settings.profile)?,
        record.profile_state.as_ref().and_then(|state| state.reach.clone()),
    );
    stored::write(&origin_file(data), VERSION, &Origin { image: image.into(), confinement })
}

/// The image that `fork` made, if this is a copy's folder.
pub fn image_of(data: &ContainerData) -> Result<Option<String>> {
    Ok(origin(data)?.map(|origin| origin.image))
}

pub fn forget_origin(data: &ContainerData) -> Result<()> {
    let file = origin_file(data);
    fs::remove_file(&file).with_context(|| format!("remove {}", file.display()))
}

/// Refuses to hand a forked guest to a container that would confine it less than its original.
/// Only the runtime sees what the engine has made of the settings that `fork` asked for.
pub fn check_copy(data: &ContainerData, id: &Id, bundle: &Path, settings: &Settings) -> Result<()> {
    let Some(origin) = origin(data)? else { return Ok(()) };
    if !SnapshotStore::open(data.path())?.pending().is_some_and(|pending| pending.is_copy) {
        return Ok(());
    }
    let profile = &settings.profile;
    let copy = Confinement::new(
        id.as_str(),
        &read_spec(bundle)?,
        serde_json::to_value(profile)?,
        profile.as_ref().map(|profile| Reach::of(&profile.policy)),
    );
    let weaker: Vec<_> = copy.weaker_than(&origin.confinement).into_iter().collect();
    ensure!(
        weaker.is_empty(),
        "{WEAKER_COPY}{}; start a second container yourself",
        weaker.join(" and ")
    );
    Ok(())
}

//! What a fork's copy knows of its original, and the check that it is confined no less.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::bundle::read_json;
use super::{Container, ContainerData, Id};
use crate::plan::Settings;
use crate::plan::confinement::{Confinement, Reach, merge_limits};
use crate::snapshot::SnapshotStore;
use crate::stored;

const VERSION: u32 = 1;

/// How a refusal begins, by which `fork` finds it among the engine's own words.
pub const WEAKER_COPY: &str = "the copy would be confined less than the original in ";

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

impl Container {
    /// Its `config.json`, with the limits that `update` has set since.
    pub fn present_spec(&self) -> Result<Value> {
        let mut spec = read_spec(&self.record.bundle)?;
        merge_limits(&mut spec["linux"]["resources"], &self.record.updated_limits);
        Ok(spec)
    }
}

impl ContainerData {
    fn origin_file(&self) -> PathBuf {
        self.path().join("origin.json")
    }

    fn origin(&self) -> Result<Option<Origin>> {
        stored::read(&self.origin_file(), VERSION)
    }

    pub(super) fn set_origin(&self, original: &Container, image: &str) -> Result<()> {
        let record = &original.record;
        let confinement = Confinement::new(
            record.id.as_str(),
            &original.present_spec()?,
            serde_json::to_value(&record.settings.profile)?,
            record.guard.as_ref().and_then(|guard| guard.reach.clone()),
        );
        stored::write(&self.origin_file(), VERSION, &Origin { image: image.into(), confinement })
    }

    /// The image that `fork` made, if this is a copy's folder.
    pub fn fork_image(&self) -> Result<Option<String>> {
        Ok(self.origin()?.map(|origin| origin.image))
    }

    pub fn forget_origin(&self) -> Result<()> {
        let file = self.origin_file();
        fs::remove_file(&file).with_context(|| format!("remove {}", file.display()))
    }

    /// Refuses to hand a forked guest to a container that would confine it less than its original.
    /// Only the runtime sees what the engine has made of the settings that `fork` asked for.
    pub(super) fn check_copy(&self, id: &Id, bundle: &Path, settings: &Settings) -> Result<()> {
        let Some(origin) = self.origin()? else { return Ok(()) };
        if !SnapshotStore::open(self.path())?.pending().is_some_and(|pending| pending.is_copy) {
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
}

//! Reads the lists of the containers/storage library, in which Podman and CRI-O keep containers.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::ContainerFacts;
use super::client::items;
use crate::container::ContainerInfo;

const LISTS: [&str; 2] = ["containers.json", "volatile-containers.json"];

/// The folder of a bundle at `ROOT/DRIVER-containers/ID/userdata`.
pub fn folder_above(bundle: &Path) -> Option<&Path> {
    bundle.ancestors().nth(2).filter(|_| bundle.ends_with("userdata"))
}

/// The folder of the same name in the store that holds the rootfs.
pub fn folder_beside_rootfs(facts: &ContainerFacts<'_>) -> Option<PathBuf> {
    let name = folder_above(facts.bundle)?.file_name()?;
    facts.rootfs.ancestors().skip(1).map(|above| above.join(name)).find(|it| has_list(it))
}

fn has_list(folder: &Path) -> bool {
    LISTS.iter().any(|list| folder.join(list).exists())
}

/// A container's entry in the folder's lists.
pub fn find(folder: &Path, id: &str) -> Result<Option<Value>> {
    for list in LISTS {
        let list = super::read_json(&folder.join(list))?.unwrap_or_default();
        if let Some(entry) = items(&list).find(|entry| entry["id"] == id) {
            return Ok(Some(entry.clone()));
        }
    }
    Ok(None)
}

/// Fails unless the folder is the one in which the container was listed.
pub fn has(folder: &Path, info: &ContainerInfo) -> Result<bool> {
    let id = info.id.as_str();
    if find(folder, id)?.is_some() || folder.join(id).try_exists()? {
        return Ok(true);
    }
    ensure!(
        has_list(folder) && super::predates(folder, info),
        "the store that held the container is no longer at {}",
        folder.display()
    );
    Ok(false)
}

//! Finds the data folders of containers, also stopped ones, by the names that their users know.

use std::path::Path;

use anyhow::Result;

use crate::container::{Container, ContainerData, ContainerInfo};
use crate::engine::{self, Identity, Presence};

/// What a container's folder is to say of it. `root` is its state root.
pub fn describe(container: &Container, root: &Path) -> ContainerInfo {
    let record = &container.record;
    let (engine, identity) = engine::identify(&record.into()).unzip();
    let Identity { name, engine_id } = identity.unwrap_or_default();
    ContainerInfo {
        id: record.id.clone(),
        name: name.unwrap_or_else(|| record.id.to_string()),
        engine: engine.map(|engine| engine.name().into()),
        engine_id,
        created: record.created.clone(),
        bundle: record.bundle.clone(),
        rootfs: record.rootfs.clone(),
        root: root.to_owned(),
    }
}

/// Records whose the container's data folder is, if it has one.
pub fn save_info(container: &Container, root: &Path) -> Result<()> {
    let data = container.data();
    if data.exists() { data.set_info(&describe(container, root)) } else { Ok(()) }
}

/// What Docker or Podman calls the container now, if their files show that.
fn present_name(info: &ContainerInfo) -> Option<String> {
    engine::identify(&info.into())?.1.name
}

/// Whether the container is known to be beyond starting again.
pub fn is_removed(info: &ContainerInfo) -> bool {
    engine::of(info).is_some_and(|engine| matches!(engine.exists(info), Presence::Gone))
}

/// Whether the container was removed, and its engine has given its name to another.
pub fn has_lost_name(info: &ContainerInfo) -> bool {
    let client = engine::of(info).and_then(|engine| engine.client());
    is_removed(info) && client.is_some_and(|client| client.has_named(&info.name))
}

/// Every folder, under its container's present name, oldest first.
pub fn all(data_dir: &Path) -> Vec<(ContainerData, ContainerInfo)> {
    let mut all = ContainerData::all(data_dir);
    for (_, info) in &mut all {
        info.name = present_name(info).unwrap_or_else(|| info.name.clone());
    }
    all
}

/// The folders of the containers that had this id, else this name, else an id that begins so.
/// The newest comes last.
pub fn find(data_dir: &Path, wanted: &str) -> Result<Vec<(ContainerData, ContainerInfo)>> {
    let mut all = all(data_dir);
    let is_namesake = |(_, info): &(ContainerData, ContainerInfo)| info.name == wanted;
    if all.iter().any(is_namesake) && all.iter().all(|(_, info)| info.id.as_str() != wanted) {
        all.retain(is_namesake);
        return Ok(all);
    }
    let names: Vec<_> = all.iter().map(|(_, info)| (info.id.as_str(), &*info.name)).collect();
    let index = super::running::choose(&names, wanted)?;
    Ok(vec![all.swap_remove(index)])
}

//! Finds what is kept of containers, by the names that their users know.

use std::path::Path;

use anyhow::Result;

use crate::container::{Container, ContainerData, ContainerInfo};
use crate::engine::{self, Identity, Presence};

/// What a container's folder is to say of it. `root` is its state root.
pub fn label(container: &Container, root: &Path) -> ContainerInfo {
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

/// Labels the container's folder, if it has one.
pub fn put_label(container: &Container, root: &Path) -> Result<()> {
    let kept = container.kept();
    if kept.exists() { kept.set_label(&label(container, root)) } else { Ok(()) }
}

/// What Docker or Podman calls the container now, if their files show that.
fn present_name(label: &ContainerInfo) -> Option<String> {
    engine::identify(&label.into())?.1.name
}

/// Whether the container is known to be beyond starting again.
pub fn is_removed(label: &ContainerInfo) -> bool {
    engine::of(label).is_some_and(|engine| matches!(engine.exists(label), Presence::Gone))
}

/// The containers that their engine still has, and that have snapshots or edits to review.
pub fn waiting(data_dir: &Path) -> Vec<(ContainerData, ContainerInfo)> {
    let is_present = |label: &ContainerInfo| {
        engine::of(label).is_some_and(|engine| matches!(engine.exists(label), Presence::Present))
    };
    let mut all = ContainerData::all(data_dir);
    all.retain(|(kept, label)| {
        kept.has_work() && kept.live_container().is_none() && is_present(label)
    });
    all
}

/// The folders of the containers that had this id, else this name, else an id that begins so.
/// The newest comes last.
pub fn find(data_dir: &Path, wanted: &str) -> Result<Vec<(ContainerData, ContainerInfo)>> {
    let mut all = ContainerData::all(data_dir);
    for (_, label) in &mut all {
        label.name = present_name(label).unwrap_or_else(|| label.name.clone());
    }
    let is_namesake = |(_, label): &(ContainerData, ContainerInfo)| label.name == wanted;
    if all.iter().any(is_namesake) && all.iter().all(|(_, label)| label.id.as_str() != wanted) {
        all.retain(is_namesake);
        return Ok(all);
    }
    let labels: Vec<_> = all.iter().map(|(_, label)| (label.id.as_str(), &*label.name)).collect();
    let index = super::choose(&labels, wanted)?;
    Ok(vec![all.swap_remove(index)])
}

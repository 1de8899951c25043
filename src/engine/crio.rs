//! CRI-O. Its bundles are in the store's folder under `/run`, apart from its list of containers.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{ContainerFacts, Engine, Identity, Presence, storage};
use crate::container::ContainerInfo;

/// The [`Engine`] for CRI-O's containers.
pub struct Crio;

impl Engine for Crio {
    fn name(&self) -> &'static str {
        "cri-o"
    }

    /// An image can set Podman's annotations, so they count only if no store lists the container.
    fn identify(&self, facts: &ContainerFacts<'_>) -> Option<Identity> {
        let folders = [
            Some(storage::folder_above(facts.bundle)?.into()),
            storage::folder_beside_rootfs(facts),
        ];
        let entry = folders.iter().flatten().find_map(|it| storage::find(it, facts.id).ok()?);
        let is_ours = match entry {
            Some(entry) => is_in_pod(&entry),
            None => facts.annotations.get("io.container.manager").is_some_and(|it| it == "cri-o"),
        };
        let name = facts.joined([
            "io.kubernetes.pod.namespace",
            "io.kubernetes.pod.name",
            "io.kubernetes.container.name",
        ]);
        is_ours.then(|| Identity { name, ..Identity::default() })
    }

    fn exists(&self, info: &ContainerInfo) -> Presence {
        let folder = storage::folder_beside_rootfs(&info.into()).context("CRI-O's store has moved");
        Presence::from_search(folder.and_then(|folder| storage::has(&folder, info)))
    }

    fn check_restart(&self, _: &ContainerInfo) -> Result<()> {
        bail!("Kubernetes never starts a container again")
    }
}

/// Only CRI-O notes a pod in an entry's metadata, which is JSON inside a string.
fn is_in_pod(entry: &Value) -> bool {
    let metadata = entry["metadata"].as_str().unwrap_or_default();
    serde_json::from_str::<Value>(metadata).is_ok_and(|metadata| metadata["pod-id"].is_string())
}

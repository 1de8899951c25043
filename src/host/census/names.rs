//! Which engine made a container, and what it calls it. A runtime is told neither.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::container::Record;
use crate::jail::caller;

const MAX_FILE_BYTES: u64 = 64 << 20;

pub struct Clues<'a> {
    pub id: &'a str,
    pub bundle: &'a Path,
    pub rootfs: &'a Path,
    pub annotations: &'a BTreeMap<String, String>,
}

impl<'a> Clues<'a> {
    pub fn of(Record { id, bundle, rootfs, annotations, .. }: &'a Record) -> Self {
        Self { id: id.as_str(), bundle, rootfs, annotations }
    }
}

/// The engine is told by the bundle's path alone, since an image can set Podman's annotations.
pub fn identify(clues: &Clues<'_>) -> (Option<&'static str>, Option<String>) {
    let above = |levels| clues.bundle.ancestors().nth(levels);
    let is_named = |levels, name| above(levels).is_some_and(|folder| folder.ends_with(name));
    if is_named(0, "userdata") {
        // STORE/DRIVER-containers/ID/userdata
        return (Some("podman"), above(2).and_then(|folder| podman_name(folder, clues.id)));
    }
    // STATE/io.containerd.runtime.v2.task/NAMESPACE/ID
    if !is_named(2, "io.containerd.runtime.v2.task") {
        (None, None)
    } else if is_named(1, "moby") {
        (Some("docker"), docker_name(clues))
    } else if is_named(1, "k8s.io") {
        (Some("kubernetes"), kubernetes_name(clues.annotations))
    } else {
        (Some("containerd"), clues.annotations.get("nerdctl/name").cloned())
    }
}

fn read(path: &Path) -> Option<Value> {
    serde_json::from_slice(&caller::read_trusted(path, MAX_FILE_BYTES).ok()??).ok()
}

/// Every storage driver keeps the rootfs somewhere below Docker's data root.
fn docker_name(Clues { id, rootfs, .. }: &Clues<'_>) -> Option<String> {
    let file = format!("containers/{id}/config.v2.json");
    let container = rootfs.ancestors().skip(1).find_map(|folder| read(&folder.join(&file)))?;
    Some(container["Name"].as_str()?.trim_start_matches('/').to_owned())
}

fn podman_name(folder: &Path, id: &str) -> Option<String> {
    ["containers.json", "volatile-containers.json"].into_iter().find_map(|file| {
        let list = read(&folder.join(file))?;
        let container = list.as_array()?.iter().find(|container| container["id"] == id)?;
        Some(container["names"][0].as_str()?.to_owned())
    })
}

/// `NAMESPACE/POD/CONTAINER`, and `NAMESPACE/POD` for the pod's own sandbox.
fn kubernetes_name(annotations: &BTreeMap<String, String>) -> Option<String> {
    let keys = ["sandbox-namespace", "sandbox-name", "container-name"];
    let parts = keys.map(|key| annotations.get(&format!("io.kubernetes.cri.{key}")));
    let parts: Vec<&str> = parts.into_iter().flatten().map(String::as_str).collect();
    (!parts.is_empty()).then(|| parts.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn annotations_name_a_container_only_under_containerd() {
        let annotations = [
            ("io.kubernetes.cri.sandbox-namespace", "team"),
            ("io.kubernetes.cri.sandbox-name", "pod"),
            ("io.kubernetes.cri.container-name", "app"),
            ("nerdctl/name", "web"),
        ];
        let annotations = &annotations.map(|(key, value)| (key.into(), value.into())).into();
        for (bundle, engine, name) in [
            ("/s/io.containerd.runtime.v2.task/k8s.io/x", Some("kubernetes"), Some("team/pod/app")),
            ("/s/io.containerd.runtime.v2.task/default/x", Some("containerd"), Some("web")),
            ("/s/overlay-containers/x/userdata", Some("podman"), None),
            ("/s/bundle", None, None),
        ] {
            let bundle = Path::new(bundle);
            let found = identify(&Clues { id: "x", bundle, rootfs: bundle, annotations });
            assert_eq!((found.0, found.1.as_deref()), (engine, name));
        }
    }
}

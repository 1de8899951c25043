//! The mounts of a stopped container whose snapshots are from a release that did not store them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Spec;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::source::{in_view, source_at};
use crate::container::{ContainerData, ContainerInfo};
use crate::jail::caller;
use crate::undo::review;
use crate::undo::store::{Mount, Mounts};

const MAX_FILE_LEN: u64 = 64 << 20;

/// Reads them from the container's bundle, or from Docker's record of it.
pub fn configured_mounts(data: &ContainerData, info: &ContainerInfo) -> Result<Mounts> {
    ensure!(
        !review::exists_in(data),
        "an earlier agentvm took these snapshots, and did not record which mounts are under \
         review; start the container, and try again while it runs"
    );
    let mut mounts = from_bundle(info).or_else(|| from_docker(info)).context(
        "an earlier agentvm took these snapshots, and did not record where the container's mounts \
         are; if the container still exists, start it and try again while it runs",
    )?;
    // The last one at a path covers the others.
    mounts.all.reverse();
    mounts.all.sort_by(|a, b| a.path.cmp(&b.path));
    mounts.all.dedup_by(|later, first| later.path == first.path);
    Ok(mounts)
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&caller::read_trusted(path, MAX_FILE_LEN).ok()??).ok()
}

fn from_bundle(info: &ContainerInfo) -> Option<Mounts> {
    let spec: Spec = read(&info.bundle.join("config.json"))?;
    let mount = |mount: &oci_spec::runtime::Mount| {
        let has =
            |wanted: &[&str]| mount.options().iter().flatten().any(|it| wanted.contains(&&**it));
        let is_bind = has(&["bind", "rbind"]) || mount.typ().as_deref() == Some("bind");
        let is_id_mapped = has(&["idmap", "ridmap"]) || mount.uid_mappings().is_some();
        let source = mount.source().as_ref().filter(|_| is_bind && !is_id_mapped);
        Some(Mount {
            path: in_view(mount.destination())?,
            is_writable: !has(&["ro", "rro"]),
            is_project: false,
            source: source.and_then(|path| source_at(&info.bundle.join(path))),
        })
    };
    let linux = spec.linux().as_ref();
    let id_maps =
        linux.and_then(|it| Some([it.uid_mappings().clone()?, it.gid_mappings().clone()?]));
    Some(Mounts {
        all: spec.mounts().iter().flatten().filter_map(mount).collect(),
        id_maps: id_maps.filter(|[uids, _]| !uids.is_empty()),
        capabilities: 0,
    })
}

/// The part of Docker's file on a container that lists its mounts.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerContainer {
    mount_points: std::collections::BTreeMap<PathBuf, DockerMount>,
}

/// One mount, as Docker has stored it.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerMount {
    source: PathBuf,
    /// Of a volume.
    name: String,
    #[serde(rename = "RW")]
    is_writable: bool,
}

/// Docker removes the bundle when the container stops.
fn from_docker(info: &ContainerInfo) -> Option<Mounts> {
    let file = format!("containers/{}/config.v2.json", info.id);
    let with_record = |root| Some((root, read::<DockerContainer>(&Path::join(root, &file))?));
    let (root, container) = info.rootfs.ancestors().skip(1).find_map(with_record)?;
    // Under `userns-remap` this folder is named UID.GID, and the record lacks the mappings.
    if root.file_name()?.as_encoded_bytes().iter().all(|it| it.is_ascii_digit() || *it == b'.') {
        return None;
    }
    let mount = |(destination, mount): (PathBuf, DockerMount)| {
        let volume = || source_at(&root.join("volumes").join(&mount.name).join("_data"));
        let source = source_at(&mount.source).or_else(volume);
        let (path, is_writable) = (in_view(&destination)?, mount.is_writable);
        Some(Mount { path, is_writable, is_project: false, source })
    };
    let all = container.mount_points.into_iter().filter_map(mount).collect();
    Some(Mounts { all, ..Mounts::default() })
}

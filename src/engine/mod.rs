//! What agentvm asks of the engine that made a container. A runtime is not even told which it is.

mod client;
mod containerd;
mod crio;
pub mod docker;
mod podman;
mod storage;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde_json::Value;

pub use client::{Client, Details};

use crate::container::{ContainerInfo, Id, NotFound, Record, Store};
use crate::jail::caller;

/// The first that knows a container is its engine. Docker runs on containerd, and CRI-O keeps its
/// containers as Podman does, so each comes before the other.
const ENGINES: [&dyn Engine; 5] = [
    &docker::Docker,
    &containerd::Kubernetes,
    &containerd::Containerd,
    &crio::Crio,
    &podman::Podman,
];
const MAX_FILE_BYTES: u64 = 64 << 20;
pub const NEEDS_ROOT: &str = "this needs root, or rootless Docker or Podman";

/// A container engine, such as Docker: how to recognise its containers, and what it can do to them.
pub trait Engine: Sync {
    /// As `ls` shows it, and as a [`ContainerInfo`] stores it.
    fn name(&self) -> &'static str;

    /// Recognises a container of this engine's. It reads only files, since the engine may be
    /// waiting for the command that asks.
    fn identify(&self, facts: &ContainerFacts<'_>) -> Option<Identity>;

    /// Whether the engine still has the container, running or not.
    fn exists(&self, info: &ContainerInfo) -> Presence;

    /// Refuses a container that the engine would not start again after [`Self::stop`].
    fn check_restart(&self, _info: &ContainerInfo) -> Result<()> {
        Ok(())
    }

    /// Ends the container at once, so that no restart policy starts it again.
    fn stop(&self, info: &ContainerInfo) -> Result<()> {
        end(info)
    }

    /// The engine's own command, if agentvm can drive it.
    fn client(&self) -> Option<Client> {
        None
    }

    /// For an ordinary user: a command that runs `program` as root of the engine's user namespace,
    /// to which its containers' files belong. This process may have joined that too.
    fn as_owner(&self, _program: &Path) -> Result<Command> {
        bail!("{NEEDS_ROOT}")
    }

    /// Makes an image of a container's rootfs, and does not pause the container.
    fn commit(&self, _id: &Id, _image: &str) -> Result<()> {
        bail!("only Docker and Podman can make a copy")
    }

    /// Refuses, before any work is done, a container that [`Self::copy`] could not copy.
    fn check_copy(&self, _original: &Details) -> Result<()> {
        Ok(())
    }

    /// Creates a container with the original's settings and networks, and does not start it.
    /// On failure no container is left.
    fn copy(&self, _request: &CopyRequest<'_>) -> Result<Id> {
        bail!("only Docker and Podman can make a copy")
    }
}

/// What an engine says about one of its containers.
#[derive(Debug)]
pub enum Presence {
    Present,
    Gone,
    /// The engine could not be asked, or is not the one that made the container. Nothing may be
    /// deleted on this answer.
    Unknown(anyhow::Error),
}

impl Presence {
    fn from_search(is_found: Result<bool>) -> Self {
        is_found.map_or_else(Self::Unknown, |found| if found { Self::Present } else { Self::Gone })
    }
}

/// What a runtime is told of a container, from which its engine can be recognised.
pub struct ContainerFacts<'a> {
    pub id: &'a str,
    pub bundle: &'a Path,
    pub rootfs: &'a Path,
    pub annotations: &'a BTreeMap<String, String>,
}

impl<'a> From<&'a Record> for ContainerFacts<'a> {
    fn from(Record { id, bundle, rootfs, annotations, .. }: &'a Record) -> Self {
        Self { id: id.as_str(), bundle, rootfs, annotations }
    }
}

impl<'a> From<&'a ContainerInfo> for ContainerFacts<'a> {
    fn from(ContainerInfo { id, bundle, rootfs, .. }: &'a ContainerInfo) -> Self {
        static NONE: BTreeMap<String, String> = BTreeMap::new();
        Self { id: id.as_str(), bundle, rootfs, annotations: &NONE }
    }
}

impl ContainerFacts<'_> {
    /// The values of those of these annotations that it has, with slashes between them.
    fn joined(&self, keys: [&str; 3]) -> Option<String> {
        let parts: Vec<&str> =
            keys.iter().filter_map(|&key| Some(&**self.annotations.get(key)?)).collect();
        (!parts.is_empty()).then(|| parts.join("/"))
    }
}

/// How an engine knows a container that it has recognised.
#[derive(Debug, Default)]
pub struct Identity {
    /// What the container's user calls it.
    pub name: Option<String>,
    /// What tells this installation of the engine from any other, wherever its files are moved.
    pub engine_id: Option<String>,
}

/// The container that `fork` asks an engine to create.
pub struct CopyRequest<'a> {
    pub original: &'a Details,
    /// The original's `config.json`, with the limits that it has now.
    pub spec: &'a Value,
    pub name: &'a str,
    /// An image of the original's rootfs.
    pub image: &'a str,
}

impl CopyRequest<'_> {
    /// The security option that gives a copy its original's SELinux categories. With its own, only
    /// one of the two could use a folder that is mounted with `:Z`.
    fn level_option(&self) -> Option<String> {
        let level = self.spec["process"]["selinuxLabel"].as_str()?.splitn(4, ':').nth(3)?;
        Some(format!("label=level:{level}"))
    }
}

/// `None` for a container that was made by hand.
pub fn identify(facts: &ContainerFacts<'_>) -> Option<(&'static dyn Engine, Identity)> {
    ENGINES.into_iter().find_map(|engine| Some((engine, engine.identify(facts)?)))
}

/// The engine of a container that may have gone.
pub fn of(info: &ContainerInfo) -> Option<&'static dyn Engine> {
    let name = info.engine.as_deref()?;
    // agentvm 0.1.0 also gave these two names to some containers of Docker and of CRI-O.
    let found = identify(&info.into()).filter(|_| matches!(name, "containerd" | "podman"));
    found.map(|(engine, _)| engine).or_else(|| ENGINES.into_iter().find(|it| it.name() == name))
}

/// Kills the container without its engine's help.
pub fn end(info: &ContainerInfo) -> Result<()> {
    match Store::new(info.root.clone()).open(&info.id) {
        Err(error) if error.is::<NotFound>() => Ok(()),
        container => container?.end(),
    }
}

/// One of an engine's own files. `None` if there is no such file.
fn read_json(path: &Path) -> Result<Option<Value>> {
    let json = caller::read_trusted(path, MAX_FILE_BYTES)?;
    let parse = |json: Vec<u8>| serde_json::from_slice(&json);
    json.map(parse).transpose().with_context(|| format!("read {}", path.display()))
}

/// Whether a folder of an engine's was there when the container last started. A newer one in the
/// same place, as on a disk that is not mounted, knows nothing of the container.
fn predates(folder: &Path, info: &ContainerInfo) -> bool {
    let Ok(status) = folder.metadata() else { return false };
    let started = humantime::parse_rfc3339(&info.created);
    // Some file systems keep no time of birth.
    status.created().ok().is_none_or(|born| started.is_ok_and(|started| born <= started))
}

#[cfg(test)]
mod tests;

//! Recognises, asks about, stops and copies Podman's containers.

mod options;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::client::{check_networks, items};
use super::{Client, ContainerFacts, CopyRequest, Details, Engine, Identity, Presence, storage};
use crate::container::{ContainerInfo, Id};

const CLIENT: Client = Client::new("podman");

/// The [`Engine`] for Podman's containers.
pub struct Podman;

impl Engine for Podman {
    fn name(&self) -> &'static str {
        "podman"
    }

    fn identify(&self, facts: &ContainerFacts<'_>) -> Option<Identity> {
        let entry = storage::find(storage::folder_above(facts.bundle)?, facts.id).ok().flatten();
        let name = entry.and_then(|entry| Some(entry["names"][0].as_str()?.to_owned()));
        Some(Identity { name, ..Identity::default() })
    }

    fn exists(&self, info: &ContainerInfo) -> Presence {
        let folder = storage::folder_above(&info.bundle).context("the bundle is not Podman's own");
        Presence::from_search(folder.and_then(|folder| storage::has(folder, info)))
    }

    fn check_restart(&self, info: &ContainerInfo) -> Result<()> {
        CLIENT.check_restart(&info.id)
    }

    fn stop(&self, info: &ContainerInfo) -> Result<()> {
        CLIENT.run(&["stop", "--time=0", info.id.as_str()]).map(drop)
    }

    fn client(&self) -> Option<Client> {
        Some(CLIENT)
    }

    fn as_owner(&self, program: &Path) -> Result<Command> {
        let mut command = CLIENT.command();
        command.arg("unshare").arg(program);
        Ok(command)
    }

    fn commit(&self, id: &Id, image: &str) -> Result<()> {
        CLIENT.run(&["commit", "--pause=false", id.as_str(), image]).map(drop)
    }

    fn check_copy(&self, original: &Details) -> Result<()> {
        original.check_own_network()?;
        let ports = original.0["HostConfig"]["PortBindings"].as_object();
        ensure!(
            ports.is_none_or(|ports| ports.is_empty()),
            "Podman would give a copy the same published ports; run it without --publish"
        );
        Ok(())
    }

    /// Not with `podman container clone`, which leaves out most of what confines a container.
    fn copy(&self, request: &CopyRequest<'_>) -> Result<Id> {
        let original = &request.original.0;
        let wanted = networks(original["Id"].as_str().context("Podman gave no id")?)?;
        let runtime = original["OCIRuntime"].as_str().context("Podman names no runtime")?;
        let command = [format!("--runtime={runtime}"), "create".into()];
        let options = options::like(request, &wanted);
        let printed = CLIENT.run(&[&command[..], &options, &[request.image.into()]].concat())?;
        let id: Id = printed.lines().last().unwrap_or_default().trim().parse()?;
        disconnect_others(&id, &wanted).inspect_err(|_| drop(CLIENT.remove(&id)))?;
        Ok(id)
    }
}

/// A container that is created on no bridge network gets the default one.
fn disconnect_others(copy: &Id, wanted: &[String]) -> Result<()> {
    let joined = networks(copy.as_str())?;
    if check_networks(wanted, &joined).is_ok() {
        return Ok(());
    }
    for network in joined.iter().filter(|network| !wanted.contains(network)) {
        CLIENT.run(&["network", "disconnect", "--", network, copy.as_str()])?;
    }
    check_networks(wanted, &networks(copy.as_str())?)
}

/// The bridge networks that a container is on now.
fn networks(id: &str) -> Result<Vec<String>> {
    let json = CLIENT.run(&["ps", "--all", "--format=json", &format!("--filter=id={id}")])?;
    let listed: Value = serde_json::from_str(&json)?;
    let container = listed.get(0).context("Podman no longer lists the container")?;
    Ok(items(&container["Networks"]).filter_map(|it| Some(it.as_str()?.to_owned())).collect())
}

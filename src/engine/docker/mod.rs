//! Recognises, asks about, stops and copies Docker's containers.

pub mod api;
mod copy;
mod daemon;
pub mod rootless;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub use self::daemon::Daemon;
use super::containerd::namespace;
use super::{Client, ContainerFacts, CopyRequest, Details, Engine, Identity, Presence};
use crate::container::{ContainerInfo, Id};
use crate::jail::caller;

const CLIENT: Client = Client::new("docker");
const MAX_ENGINE_ID_LEN: u64 = 256;

/// Whether `docker` would use the system's socket, and this user may not open that.
pub fn is_for_root_only() -> bool {
    let is_chosen = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let access = rustix::fs::access("/var/run/docker.sock", rustix::fs::Access::WRITE_OK);
    !is_chosen("DOCKER_HOST")
        && !is_chosen("DOCKER_CONTEXT")
        && access == Err(rustix::io::Errno::ACCESS)
        && !has_chosen_context()
}

/// Whether `docker context use` has chosen another daemon, as the installer of a rootless one does.
fn has_chosen_context() -> bool {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let folder = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")));
    let file = folder.and_then(|folder| super::read_json(&folder.join("config.json")).ok()?);
    file.is_some_and(|it| {
        it["currentContext"].as_str().is_some_and(|it| !["", "default"].contains(&it))
    })
}

/// The [`Engine`] for Docker's containers.
pub(super) struct Docker;

impl Engine for Docker {
    fn name(&self) -> &'static str {
        "docker"
    }

    /// A daemon can be given any of containerd's namespaces, so its files count too.
    fn identify(&self, facts: &ContainerFacts<'_>) -> Option<Identity> {
        let namespace = namespace(facts.bundle)?;
        let Some((data_root, container)) = find_in_files(facts) else {
            return is_default_namespace(namespace).then(Identity::default);
        };
        let engine_id = caller::read_trusted(&data_root.join("engine-id"), MAX_ENGINE_ID_LEN);
        Some(Identity {
            name: container["Name"].as_str().map(|name| name.trim_start_matches('/').into()),
            engine_id: engine_id
                .ok()
                .flatten()
                .map(|id| String::from_utf8_lossy(&id).trim().into()),
        })
    }

    /// Files that are missing may only have moved, so only the daemon can say that it is gone.
    fn exists(&self, info: &ContainerInfo) -> Presence {
        if find_in_files(&info.into()).is_some() {
            return Presence::Present;
        }
        Presence::from_search(match api::ask(&format!("/containers/{}/json", info.id), None) {
            Err(error) if error.is::<api::Missing>() => {
                api::ask("/info", None).and_then(|daemon| is_still_stored(info, &daemon))
            }
            found => found.map(|_| true),
        })
    }

    fn check_restart(&self, info: &ContainerInfo) -> Result<()> {
        CLIENT.check_restart(&info.id)
    }

    fn stop(&self, info: &ContainerInfo) -> Result<()> {
        CLIENT.run(&["kill", info.id.as_str()]).map(drop)
    }

    fn client(&self) -> Option<Client> {
        Some(CLIENT)
    }

    fn as_owner(&self, program: &Path) -> Result<Command> {
        rootless::join().map(|()| Command::new(program))
    }

    /// Not with `docker commit`, whose flag for leaving the container unpaused depends on its version.
    fn commit(&self, id: &Id, image: &str) -> Result<()> {
        let (repository, tag) = image.rsplit_once(':').context("the image has no tag")?;
        let path = format!("/commit?container={id}&repo={repository}&tag={tag}&pause=0");
        api::ask(&path, Some(&json!({}))).map(drop)
    }

    fn check_copy(&self, original: &Details) -> Result<()> {
        original.check_own_network()
    }

    fn copy(&self, request: &CopyRequest<'_>) -> Result<Id> {
        copy::create(request)
    }
}

/// `moby`, or under `userns-remap` `moby-UID.GID`.
fn is_default_namespace(namespace: &str) -> bool {
    let ids = namespace.strip_prefix("moby-").and_then(|ids| ids.split_once('.'));
    namespace == "moby"
        || ids.is_some_and(|(uid, gid)| [uid, gid].iter().all(|id| id.parse::<u32>().is_ok()))
}

/// The data root, and the container's file in it. Every storage driver keeps the rootfs below it.
fn find_in_files<'a>(facts: &ContainerFacts<'a>) -> Option<(&'a Path, Value)> {
    let file = format!("containers/{}/config.v2.json", facts.id);
    let read = |folder: &'a Path| Some((folder, super::read_json(&folder.join(&file)).ok()??));
    facts.rootfs.ancestors().skip(1).find_map(read)
}

/// For a container that the daemon with this `/info` does not list. A daemon also leaves out those
/// of another storage driver. Fails unless it is the daemon that made the container.
pub(super) fn is_still_stored(info: &ContainerInfo, daemon: &Value) -> Result<bool> {
    let data_root = Path::new(daemon["DockerRootDir"].as_str().context("Docker has no data root")?);
    let folder = data_root.join("containers");
    let is_maker = match &info.engine_id {
        Some(id) => daemon["ID"] == id.as_str(),
        None => {
            data_root.canonicalize().is_ok_and(|root| info.rootfs.starts_with(root))
                && super::predates(&folder, info)
        }
    };
    ensure!(
        is_maker,
        "the Docker that answers, with its data in {}, may not be the one that made the container",
        data_root.display()
    );
    Ok(folder.join(info.id.as_str()).try_exists()?)
}

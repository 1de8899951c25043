//! The container that a command names, which may have stopped or gone.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};

use crate::container::{Container, ContainerData, ContainerInfo, Lock, NotFound, Status, Store};
use crate::host::census::{self, Sandbox};
use crate::jail::users;

/// A shorter start of an id could well be meant as the name of a container that has stopped.
const MIN_PREFIX_LEN: usize = 4;

/// Where a name is looked for.
pub struct Search {
    pub sandboxes: Vec<Sandbox>,
    pub data_dir: PathBuf,
}

/// No other command works on it until this is dropped.
pub struct Subject {
    pub kept: ContainerData,
    pub label: ContainerInfo,
    /// Older containers of the same name of which something is kept.
    pub namesakes: Vec<(ContainerData, ContainerInfo)>,
    _lock: Lock,
    /// `None` once it has stopped.
    pub container: Option<Container>,
}

impl Subject {
    /// Among several that had the name, it is the running one, else the newest that `is_wanted`.
    pub fn find(search: Search, name: &str, is_wanted: fn(&ContainerData) -> bool) -> Result<Self> {
        let (kept, label, mut namesakes) = identify(search, name, is_wanted)?;
        if !users::can_make_namespaces() {
            ensure!(
                label.engine.as_deref() == Some("podman"),
                "this needs root, or rootless Podman"
            );
            // Its files and namespaces belong to Podman's user namespace.
            let mut again = std::process::Command::new("podman");
            again.arg("unshare").arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
            return Err(anyhow!(again.exec()).context("run `podman unshare`"));
        }
        let container = match Store::new(label.root.clone()).lock(&label.id) {
            Err(error) if error.is::<NotFound>() => None,
            locked => Some(locked?).filter(|it| it.status() != Status::Stopped),
        };
        let _lock = kept.lock()?;
        ensure!(
            container.is_some() || kept.live_container().is_none(),
            "it is starting; try again"
        );
        if container.is_some() {
            kept.set_label(&label)?;
        }
        namesakes.retain(|(other, it)| it.id != label.id && is_wanted(other));
        Ok(Self { kept, label, namesakes, _lock, container })
    }

    pub fn running(&self) -> Result<&Container> {
        self.container.as_ref().ok_or_else(|| anyhow!("it is not running; start it first"))
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        self.kept.remove_if_empty();
    }
}

type Found = (ContainerData, ContainerInfo, Vec<(ContainerData, ContainerInfo)>);

fn identify(search: Search, name: &str, is_wanted: fn(&ContainerData) -> bool) -> Result<Found> {
    let is_exact = |label: &ContainerInfo| label.name == name || label.id.as_str() == name;
    let fits = |label: &ContainerInfo| is_exact(label) || name.len() >= MIN_PREFIX_LEN;
    let live = census::find(search.sandboxes, name);
    let live = live.map(|it| (it.container.kept(), census::kept::label(&it.container, &it.root)));
    let mut kept = census::kept::find(&search.data_dir, name).unwrap_or_default();
    kept.retain(|(_, label)| fits(label));

    let newest = kept.iter().rfind(|(it, _)| is_wanted(it)).or(kept.last()).cloned();
    let (folder, label) = match (live, newest) {
        (Ok(live), _) if is_exact(&live.1) => live,
        (Err(error), _) if !error.is::<NotFound>() => return Err(error),
        (_, Some(newest)) if is_exact(&newest.1) => newest,
        (Ok(live), _) if fits(&live.1) => live,
        (_, Some(newest)) => newest,
        _ => {
            bail!("no sandbox of that name is running or has anything kept; see `agentvm ls --all`")
        }
    };
    Ok((folder, label, kept))
}

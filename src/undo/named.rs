//! The container that a command names, which may have stopped or gone.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::live::LiveContainer;
use super::store::SnapshotStore;
use crate::container::{Container, ContainerData, ContainerInfo, Locked, NotFound, Status, Store};
use crate::engine;
use crate::jail::users;
use crate::sandboxes::{self, Sandbox};

/// Where a name is looked for.
pub struct Search {
    pub sandboxes: Vec<Sandbox>,
    pub data_dir: PathBuf,
}

/// The container that a command names, which may have stopped or been removed. It is locked until
/// this is dropped.
pub struct NamedContainer {
    pub data: Locked<ContainerData>,
    pub info: ContainerInfo,
    /// Older containers of the same name of which something is kept.
    pub namesakes: Vec<(ContainerData, ContainerInfo)>,
    /// `None` once it has stopped.
    pub container: Option<Locked<Container>>,
}

impl NamedContainer {
    /// Among several that had the name, it is the running one, else the newest that `is_wanted`.
    pub fn find(search: Search, name: &str, is_wanted: fn(&ContainerData) -> bool) -> Result<Self> {
        let (data, info, mut namesakes) = identify(search, name, is_wanted)?;
        if !users::can_make_namespaces() {
            let engine = engine::of(&info).context(engine::NEEDS_ROOT)?;
            let mut again = engine.as_owner(&std::env::current_exe()?)?;
            let error = again.args(std::env::args_os().skip(1)).exec();
            return Err(anyhow!(error).context(format!("run {}", again.get_program().display())));
        }
        let container = match Store::new(info.root.clone()).lock(&info.id) {
            Err(error) if error.is::<NotFound>() => None,
            locked => Some(locked?).filter(|it| it.status() != Status::Stopped),
        };
        let data = data.lock()?;
        ensure!(
            container.is_some() || data.live_container().is_none(),
            "the container is starting; try again"
        );
        if container.is_some() {
            data.set_info(&info)?;
        }
        namesakes.retain(|(other, it)| it.id != info.id && is_wanted(other));
        Ok(Self { data, info, namesakes, container })
    }

    /// For the commands about snapshots. Those of an earlier container would undo the work of the
    /// one that has the name now, so only its id reaches them.
    pub fn find_for_snapshots(search: Search, name: &str) -> Result<Self> {
        let named = Self::find(search, name, SnapshotStore::exists_in)?;
        let Self { container, info, .. } = &named;
        ensure!(
            container.is_some() || info.name != name || !sandboxes::stopped::has_lost_name(info),
            "the present {name} has no snapshots; for those of an earlier one, name it as {:.12}",
            info.id.as_str()
        );
        Ok(named)
    }

    /// `None` once it has stopped.
    pub(super) fn live(&self) -> Option<LiveContainer<'_>> {
        self.container.as_ref().map(|container| LiveContainer { container, data: &self.data })
    }

    pub(super) fn running(&self) -> Result<LiveContainer<'_>> {
        self.live().ok_or_else(|| anyhow!("the container is not running; start it first"))
    }
}

impl Drop for NamedContainer {
    fn drop(&mut self) {
        self.data.remove_if_empty();
    }
}

type Found = (ContainerData, ContainerInfo, Vec<(ContainerData, ContainerInfo)>);

fn identify(search: Search, name: &str, is_wanted: fn(&ContainerData) -> bool) -> Result<Found> {
    let is_exact = |info: &ContainerInfo| info.name == name || info.id.as_str() == name;
    let fits = |info: &ContainerInfo| sandboxes::surely_names(name, info.id.as_str(), &info.name);
    let live = sandboxes::find(search.sandboxes, name);
    let live =
        live.map(|it| (it.container.data(), sandboxes::stopped::describe(&it.container, &it.root)));
    let mut data = sandboxes::stopped::find(&search.data_dir, name).unwrap_or_default();
    data.retain(|(_, info)| fits(info));

    let newest = data.iter().rfind(|(it, _)| is_wanted(it)).or(data.last()).cloned();
    let (folder, info) = match (live, newest) {
        (Ok(live), _) if is_exact(&live.1) => live,
        (Err(error), _) if !error.is::<NotFound>() => return Err(error),
        (_, Some(newest)) if is_exact(&newest.1) => newest,
        (Ok(live), _) if fits(&live.1) => live,
        (_, Some(newest)) => newest,
        _ => {
            bail!("no sandbox of that name is running or has anything kept; see `agentvm ls --all`")
        }
    };
    Ok((folder, info, data))
}

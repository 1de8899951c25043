//! The flags that come before the command.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};

use crate::container::{Container, ContainerData, NotFound, Store};
use crate::host::{config, paths};
use crate::jail::caller;
use crate::jail::cgroup::Driver;
use crate::plan::Settings;
use crate::sandboxes::{self, Sandbox};
use crate::undo::Search;

/// The flags that come before the command's name.
#[derive(Debug, Args)]
pub struct Globals {
    /// The configuration file [default: $AGENTVM_CONFIG, or the one that `setup` writes]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The profile for a new container [default: NAME, if this program is called agentvm-NAME]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Where the state of containers is kept [default: /run/agentvm]
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Log to this file and not to stderr
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The form of the log
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Log more, with a timeline of each start
    #[arg(long)]
    pub debug: bool,
    /// Have systemd make the cgroup; linux.cgroupsPath is then slice:prefix:name
    #[arg(long)]
    systemd_cgroup: bool,
    /// What makes the cgroup, as crun takes it
    #[arg(long, value_name = "MANAGER")]
    cgroup_manager: Option<CgroupManager>,
    /// Whether to do without a cgroup that we may not make
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    rootless: Rootless,
    /// Older shims send this. Checkpoints need no CRIU.
    #[arg(long, hide = true)]
    criu: Option<PathBuf>,
}

/// The values of `--log-format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The values of `--cgroup-manager`.
#[derive(Clone, Copy, Debug, ValueEnum)]
enum CgroupManager {
    Cgroupfs,
    Systemd,
    Disabled,
}

/// The values of `--rootless`.
#[derive(Clone, Copy, Debug, ValueEnum)]
enum Rootless {
    True,
    False,
    Auto,
}

impl Globals {
    pub fn settings(&self) -> Result<Settings> {
        config::load_with_profile(self.config.as_deref(), self.profile().as_deref())
    }

    /// containerd gives a runtime no flags of its own, so a link's name can stand for one.
    pub fn profile(&self) -> Option<String> {
        self.profile.clone().or_else(|| {
            let program = PathBuf::from(env::args_os().next()?);
            Some(program.file_name()?.to_string_lossy().strip_prefix("agentvm-")?.to_owned())
        })
    }

    pub fn store(&self) -> Result<Store> {
        let root = std::path::absolute(self.root.clone().unwrap_or_else(default_root))?;
        ensure!(root != Path::new("/"), "--root cannot be /; name a folder for agentvm's state");
        Ok(Store::new(root))
    }

    /// Those under `--root`, or without it those of every engine.
    pub fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        let others = self.root.is_none().then(sandboxes::roots_in_use).into_iter().flatten();
        sandboxes::list(others.chain([self.store()?.root().to_owned()]))
    }

    /// A container as people name it: by its id, the start of that, or its engine's name for it.
    pub fn find(&self, name: &str) -> Result<Container> {
        match name.parse().and_then(|id| self.store()?.open(&id)) {
            Ok(container) => Ok(container),
            Err(_) => Ok(sandboxes::find(self.sandboxes()?, name)?.container),
        }
    }

    /// Like [`Self::find`], for a command that needs it running. `advice` is for one that has stopped.
    pub fn find_running(&self, name: &str, advice: &str) -> Result<Container> {
        match self.find_even_if_gone(name) {
            Ok((Some(container), _)) => Ok(container),
            Ok((None, _)) => bail!("{name} has stopped; {advice}"),
            Err(_) => self.find(name),
        }
    }

    /// The container that one of runc's commands names. Engines give an id in the state root, and
    /// get runc's error if it is not there. Without `--root`, a person's name for it will do too.
    pub fn open_by_id_or_name(&self, name: &str) -> Result<Container> {
        let by_id = name.parse().and_then(|id| self.store()?.open(&id));
        if by_id.is_ok() || self.root.is_some() {
            return by_id;
        }
        let mut all = self.sandboxes().unwrap_or_default();
        all.retain(|it| sandboxes::surely_names(name, it.container.record.id.as_str(), &it.name));
        if all.is_empty() { by_id } else { Ok(sandboxes::find(all, name)?.container) }
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        config::Config::read(&paths::find_config(self.config.as_deref())?)?
            .unwrap_or_default()
            .data_dir()
    }

    pub fn search(&self) -> Result<Search> {
        Ok(Search { sandboxes: self.sandboxes()?, data_dir: self.data_dir()? })
    }

    /// Like [`Self::find`], and otherwise the last container that had this name and left a folder.
    pub fn find_even_if_gone(&self, name: &str) -> Result<(Option<Container>, ContainerData)> {
        let found = self.try_find_even_if_gone(name)?;
        found.with_context(|| format!("{name:?} is not in `agentvm ls --all`"))
    }

    /// `None` if there has been no such container, or it has left nothing.
    pub fn try_find_even_if_gone(
        &self,
        name: &str,
    ) -> Result<Option<(Option<Container>, ContainerData)>> {
        let found = match self.find(name) {
            Ok(container) => {
                let data = container.data();
                return Ok(Some((Some(container), data)));
            }
            Err(error) if error.is::<NotFound>() => {
                sandboxes::stopped::find(&self.data_dir()?, name)
            }
            Err(error) => Err(error),
        };
        match found {
            Err(error) if error.is::<NotFound>() => Ok(None),
            found => Ok(found?.pop().map(|(data, _)| (None, data))),
        }
    }

    pub fn cgroup_driver(&self) -> Driver {
        match (self.cgroup_manager, self.systemd_cgroup) {
            (Some(CgroupManager::Disabled), _) => Driver::Disabled,
            (Some(CgroupManager::Systemd), _) | (_, true) => Driver::Systemd,
            (Some(CgroupManager::Cgroupfs) | None, false) => Driver::Files,
        }
    }

    pub fn rootless(&self) -> Option<bool> {
        match self.rootless {
            Rootless::True => Some(true),
            Rootless::False => Some(false),
            Rootless::Auto => None,
        }
    }
}

/// Podman passes only `XDG_RUNTIME_DIR` to some commands, so the root may depend on nothing else.
fn default_root() -> PathBuf {
    let runtime_dir =
        env::var_os("XDG_RUNTIME_DIR").filter(|dir| !dir.is_empty() && !caller::is_real_root());
    Path::new(&runtime_dir.unwrap_or_else(|| "/run".into())).join("agentvm")
}

//! Makes agentvm known to the engines on this host.

mod docker;
mod podman;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::edit::{self, Edit};
use super::find_program;

/// What users pass to `--runtime`.
const RUNTIME: &str = "agentvm";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Kind {
    Docker,
    Podman,
}

pub struct Engine {
    pub kind: Kind,
    /// The engine's configuration for this user.
    pub file: PathBuf,
}

/// How an engine is to run us.
pub struct Registration<'a> {
    pub program: &'a Path,
    /// Our configuration file, unless it is where we look anyway.
    pub config: Option<&'a Path>,
}

impl Engine {
    /// Those that are installed or configured.
    pub fn all() -> Result<Vec<Self>> {
        let found = [(Kind::Docker, docker::locate()?), (Kind::Podman, podman::locate()?)];
        let present = found.into_iter().filter(|(_, (program, file))| {
            find_program(program).is_some() || file.symlink_metadata().is_ok()
        });
        Ok(present.map(|(kind, (_, file))| Self { kind, file }).collect())
    }

    /// `None` if the engine has this registration already.
    pub fn plan(&self, registration: &Registration<'_>) -> Result<Option<Edit>> {
        let program = registration.program.to_str().context("agentvm's path is not UTF-8")?;
        Edit::plan(&self.file, |text| match self.kind {
            Kind::Docker => docker::register(text, program, registration.config),
            Kind::Podman => podman::register(text, program, &podman::lower_layers(&self.file)),
        })
    }

    /// The program that the engine's file names for us.
    pub fn registered(&self) -> Result<Option<PathBuf>> {
        let text = edit::read_text(&self.file)?;
        let program = match self.kind {
            Kind::Docker => docker::registered(&text),
            Kind::Podman => podman::registered(&text, &podman::lower_layers(&self.file)),
        };
        Ok(program.with_context(|| self.file.display().to_string())?.map(PathBuf::from))
    }

    /// Has the engine read its file again. Returns what the user should know about that.
    pub fn reload(&self) -> Option<&'static str> {
        (self.kind == Kind::Docker).then(|| match docker::reload() {
            Some(()) => "the daemon is reloading its configuration",
            None => "if the daemon is running, reload it: systemctl reload docker",
        })
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
        })
    }
}

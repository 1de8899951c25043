//! Registers agentvm with the engines on this host, and unregisters it.

pub mod buildkit;
mod containerd;
mod docker;
mod dockerd;
mod podman;
mod runtime_name;

use std::fmt;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use self::runtime_name::RuntimeName;
use self::runtime_name::is_ours;
use super::edit::{self, Edit};
use super::find_program;
use crate::atomic_file;

/// The engines that `setup` can register with.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EngineKind {
    Docker,
    Podman,
    Containerd,
}

/// The configuration file in which one engine lists its runtimes.
pub struct EngineConfig {
    pub kind: EngineKind,
    /// The engine's configuration for this user.
    pub file: PathBuf,
}

/// What `setup` writes into an engine's configuration: our program, its flags and the profiles.
pub struct Registration<'a> {
    pub program: &'a Path,
    /// Our configuration file, unless it is where we look anyway.
    pub config: Option<&'a Path>,
    pub profiles: Vec<&'a str>,
    /// Only Docker gives a runtime flags, so each profile gets a script here that adds them.
    pub scripts: PathBuf,
    /// The runtime for containers that ask for none, if that is to change.
    pub default: Option<RuntimeName<'a>>,
}

impl Registration<'_> {
    fn runtimes(&self) -> impl Iterator<Item = RuntimeName<'_>> {
        [None].into_iter().chain(self.profiles.iter().copied().map(Some)).map(RuntimeName)
    }

    /// What to run for `runtime`, with no flags.
    pub fn program_for(&self, runtime: RuntimeName<'_>) -> PathBuf {
        runtime.0.map_or(self.program.to_owned(), |_| self.scripts.join(runtime.to_string()))
    }

    pub fn write_scripts(&self) -> Result<()> {
        let quoted = |path: &Path| format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"));
        let config = self.config.map_or(String::new(), |it| format!(" --config {}", quoted(it)));
        for &profile in &self.profiles {
            let (path, program) =
                (self.program_for(RuntimeName(Some(profile))), quoted(self.program));
            let text = format!("#!/bin/sh\nexec {program}{config} --profile={profile} \"$@\"\n");
            let fill = |file: &mut File| {
                file.write_all(text.as_bytes())?;
                file.set_permissions(Permissions::from_mode(0o755))
            };
            (DirBuilder::new().recursive(true).mode(0o755).create(&self.scripts))
                .and_then(|()| {
                    atomic_file::replace(&path, &path.with_extension("new"), 0o600, fill)
                })
                .with_context(|| format!("write {}", path.display()))?;
        }
        Ok(())
    }
}

/// Removes what [`Registration::write_scripts`] made, and the folder if nothing else is in it.
pub fn remove_scripts(folder: &Path) -> Result<()> {
    for script in fs::read_dir(folder).into_iter().flatten().flatten() {
        if script.file_name().to_str().is_some_and(is_ours) {
            let path = script.path();
            fs::remove_file(&path).with_context(|| format!("remove {}", path.display()))?;
        }
    }
    let _ = fs::remove_dir(folder);
    Ok(())
}

impl EngineConfig {
    /// Those that are installed or configured.
    pub fn all() -> Result<Vec<Self>> {
        let found = [
            (EngineKind::Docker, Some(docker::locate()?)),
            (EngineKind::Podman, Some(podman::locate()?)),
            (EngineKind::Containerd, containerd::locate()),
        ];
        let present = found.into_iter().filter_map(|(kind, place)| {
            let (program, file) = place?;
            (find_program(program).is_some() || file.symlink_metadata().is_ok())
                .then_some(Self { kind, file })
        });
        Ok(present.collect())
    }

    /// `None` if the engine has this registration already.
    pub fn plan(&self, registration: &Registration<'_>) -> Result<Option<Edit>> {
        let change = |text: &str| {
            let add = |text: String, runtime| self.register(&text, runtime, registration);
            let text = registration.runtimes().try_fold(text.to_owned(), add)?;
            let Some(runtime) = registration.default else { return Ok(text) };
            match self.kind {
                EngineKind::Docker => docker::make_default(&text, &runtime.to_string()),
                EngineKind::Podman => podman::make_default(&text, &runtime.to_string()),
                EngineKind::Containerd => containerd::make_default(&text, &runtime.to_string()),
            }
        };
        Edit::plan_reversible(&self.file, change, |text, before| self.unregister(text, before))
    }

    /// `None` if its file has nothing of ours.
    pub fn plan_undo(&self) -> Result<Option<Edit>> {
        Edit::plan_reversal(&self.file, |text, before| self.unregister(text, before))
    }

    fn register(
        &self,
        text: &str,
        runtime: RuntimeName<'_>,
        how: &Registration<'_>,
    ) -> Result<String> {
        let program = match self.kind {
            EngineKind::Docker => how.program.to_owned(),
            EngineKind::Podman | EngineKind::Containerd => how.program_for(runtime),
        };
        let program = program.to_str().with_context(|| format!("{program:?} is not UTF-8"))?;
        let name = runtime.to_string();
        match self.kind {
            EngineKind::Docker => docker::register(text, runtime, program, how.config),
            EngineKind::Podman => {
                podman::register(text, &name, program, &podman::lower_layers(&self.file))
            }
            EngineKind::Containerd => containerd::register(text, &name, program),
        }
    }

    fn unregister(&self, text: &str, before: &str) -> Result<String> {
        match self.kind {
            EngineKind::Docker => docker::unregister(text, before),
            EngineKind::Podman => {
                podman::unregister(text, before, &podman::lower_layers(&self.file))
            }
            EngineKind::Containerd => containerd::unregister(text, before),
        }
    }

    /// Whether its file has the runtime for a profile.
    pub fn knows(&self, profile: &str) -> bool {
        let name = format!("{}\"", RuntimeName(Some(profile)));
        edit::read_text(&self.file).is_ok_and(|text| text.contains(&name))
    }

    /// The program that the engine's file names for us.
    pub fn registered(&self) -> Result<Option<PathBuf>> {
        let text = edit::read_text(&self.file)?;
        let program = match self.kind {
            EngineKind::Docker => docker::registered(&text),
            EngineKind::Podman => podman::registered(&text, &podman::lower_layers(&self.file)),
            EngineKind::Containerd => containerd::registered(&text),
        };
        Ok(program.with_context(|| self.file.display().to_string())?.map(PathBuf::from))
    }

    /// Has the engine read its file again. Returns what the user should know about that.
    pub fn reload(&self) -> Option<&'static str> {
        match self.kind {
            EngineKind::Docker => {
                let file = edit::read_text(&self.file).and_then(|text| docker::parse(&text));
                Some(dockerd::reload(&file.unwrap_or_default()))
            }
            EngineKind::Podman => None,
            EngineKind::Containerd => {
                Some("Kubernetes sees this after: systemctl restart containerd")
            }
        }
    }
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Containerd => "containerd",
        })
    }
}

//! Registers agentvm with the engines on this host, and unregisters it.

pub mod buildkit;
mod containerd;
mod crio;
mod docker;
mod docker_faults;
mod dockerd;
mod dockerd_flags;
mod drop_in;
pub mod nerdctl;
mod podman;
mod podman_layers;
mod probe;
pub mod proofs;
mod runtime_name;

use std::fmt;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use self::dockerd_flags::Flags;
use self::drop_in::{Layer, Runtimes};
pub use self::runtime_name::RuntimeName;
use self::runtime_name::{RUNTIME, is_ours};
use super::edit::{self, Edit};
use super::find_program;
use crate::atomic_file;
use crate::engine::docker::{Daemon, api, rootless};

/// The engines that `setup` can register with.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EngineKind {
    Docker,
    Podman,
    Containerd,
    Crio,
}

/// The configuration file in which one engine lists its runtimes.
pub struct EngineConfig {
    pub kind: EngineKind,
    /// The engine's configuration for this user.
    pub file: PathBuf,
    /// Whether the file is all ours, and is written anew each time.
    pub is_drop_in: bool,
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

    /// For the engines that give a runtime no flags.
    fn without_flags(&self) -> Result<Runtimes> {
        let entry = |it: RuntimeName<'_>| Ok((it.to_string(), utf8(&self.program_for(it))?.into()));
        let programs = self.runtimes().map(entry).collect::<Result<_>>()?;
        Ok(Runtimes { programs, default: self.default.map(|name| name.to_string()) })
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

fn utf8(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{path:?} is not UTF-8"))
}

/// Fails if `docker` leads to a daemon that no `setup` can register with.
pub fn check_docker_client() -> Result<()> {
    Daemon::ask(|path| api::ask(path, None)).map_or(Ok(()), |daemon| daemon.check_supported())
}

impl EngineConfig {
    /// Those that are installed or configured.
    pub fn all() -> Result<Vec<Self>> {
        let sole_file = podman_layers::sole_file();
        let podman = sole_file.clone().map_or_else(podman_layers::drop_in_file, Ok)?;
        let found = [
            (EngineKind::Docker, Some(docker::locate()?), false),
            (EngineKind::Podman, Some(("podman", podman)), sole_file.is_none()),
            (EngineKind::Containerd, containerd::locate(), false),
            (EngineKind::Crio, crio::locate(), true),
        ];
        let present = found.into_iter().filter_map(|(kind, place, is_drop_in)| {
            let (program, file) = place?;
            let engine = Self { kind, file, is_drop_in };
            let is_configured = engine.files().any(|file| file.symlink_metadata().is_ok());
            let is_running = kind == EngineKind::Docker && rootless::daemon_pid().is_some();
            (is_configured || is_running || find_program(program).is_some()).then_some(engine)
        });
        Ok(present.collect())
    }

    /// The file that earlier releases registered in, if that is another.
    pub fn former_file(&self) -> Option<PathBuf> {
        podman_layers::main_file()
            .ok()
            .filter(|_| self.kind == EngineKind::Podman && self.is_drop_in)
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.former_file().into_iter().chain([self.file.clone()])
    }

    /// `None` if the engine has this registration already.
    pub fn plan(&self, registration: &Registration<'_>) -> Result<Option<Edit>> {
        match self.kind {
            EngineKind::Docker => self.plan_docker(registration),
            EngineKind::Podman => self.plan_podman(registration.without_flags()?),
            EngineKind::Containerd => self.plan_containerd(&registration.without_flags()?),
            EngineKind::Crio => {
                let layers = crio::layers();
                let runtimes = crio::registered(&layers).updated(registration.without_flags()?);
                Edit::plan_own(&self.file, Some(crio::drop_in(&runtimes, &layers)?))
            }
        }
    }

    fn plan_docker(&self, how: &Registration<'_>) -> Result<Option<Edit>> {
        let change = |text: &str| {
            let program = utf8(how.program)?;
            let add = |text: String, runtime| docker::register(&text, runtime, program, how.config);
            let text = how.runtimes().try_fold(text.to_owned(), add)?;
            how.default
                .iter()
                .try_fold(text, |text, it| docker::make_default(&text, &it.to_string()))
        };
        let edit = Edit::plan_reversible(&self.file, change, docker::unregister)?;
        if how.default.is_some()
            && let Some(fault) = docker_faults::against_default(
                &self.docker_settings(),
                &Flags::read(rootless::daemon_pid()),
            )
        {
            bail!("{fault}");
        }
        Ok(edit)
    }

    fn plan_podman(&self, wanted: Runtimes) -> Result<Option<Edit>> {
        if !self.is_drop_in {
            let change = |text: &str| {
                let add = |text: String, (name, program): (&String, &String)| {
                    podman::register(&text, name, program, &[])
                };
                let text = wanted.programs.iter().try_fold(text.to_owned(), add)?;
                wanted.default.iter().try_fold(text, |text, name| podman::make_default(&text, name))
            };
            return Edit::plan_reversible(&self.file, change, |text, before| {
                podman::unregister(text, before, &[])
            });
        }
        let earlier = self.files().filter_map(Layer::read).map(|it| podman::runtimes_in(&it));
        let runtimes = earlier.chain([wanted]).fold(Runtimes::default(), Runtimes::updated);
        let mut others = podman_layers::all();
        others.retain(|layer| layer.path != self.file);
        Edit::plan_own(&self.file, Some(podman::drop_in(&runtimes, &others)?))
    }

    fn plan_containerd(&self, wanted: &Runtimes) -> Result<Option<Edit>> {
        // If containerd refuses its files, `faults` says so.
        let dump = containerd::dump(&self.file).ok().flatten();
        let change = |text: &str| {
            let add = |text: String, (name, program): (&String, &String)| {
                containerd::register(&text, name, program, dump.as_ref())
            };
            let text = wanted.programs.iter().try_fold(text.to_owned(), add)?;
            wanted.default.iter().try_fold(text, |text, name| containerd::make_default(&text, name))
        };
        Edit::plan_reversible(&self.file, change, containerd::unregister)
    }

    /// `None` if its file has nothing of ours.
    pub fn plan_undo(&self) -> Result<Option<Edit>> {
        match self.kind {
            EngineKind::Docker => Edit::plan_reversal(&self.file, docker::unregister),
            EngineKind::Podman if !self.is_drop_in => plan_podman_reversal(&self.file),
            EngineKind::Podman | EngineKind::Crio => Edit::plan_own(&self.file, None),
            EngineKind::Containerd => Edit::plan_reversal(&self.file, containerd::unregister),
        }
    }

    /// Takes us out of [`Self::former_file`]. `None` if that has nothing of ours.
    pub fn plan_former_undo(&self) -> Result<Option<Edit>> {
        self.former_file().map_or(Ok(None), |file| plan_podman_reversal(&file))
    }

    /// Whether its file has the runtime for a profile.
    pub fn knows(&self, profile: &str) -> bool {
        let name = format!("{}\"", RuntimeName(Some(profile)));
        self.files().any(|file| edit::read_text(&file).is_ok_and(|text| text.contains(&name)))
    }

    /// The program that the engine's file names for us.
    pub fn registered(&self) -> Result<Option<PathBuf>> {
        let text = edit::read_text(&self.file)?;
        let program = match self.kind {
            EngineKind::Docker => docker::registered(&text),
            EngineKind::Podman => Ok(podman::registered(&podman_layers::all())),
            EngineKind::Containerd => containerd::registered(&text),
            EngineKind::Crio => Ok(crio::registered(&crio::layers()).programs.remove(RUNTIME)),
        };
        Ok(program.with_context(|| self.file.display().to_string())?.map(PathBuf::from))
    }

    /// The program that it names for us, if that exists and is not this one.
    pub fn other_copy(&self) -> Option<PathBuf> {
        let found = find_program(self.registered().ok()??)?;
        (found.canonicalize().ok()? != std::env::current_exe().ok()?).then_some(found)
    }

    /// Whether agentvm is meant to be its default runtime.
    fn wants_default(&self) -> bool {
        match self.kind {
            EngineKind::Docker => docker::is_default(&self.docker_settings()),
            EngineKind::Podman => podman_layers::wants_default(&podman_layers::all()),
            EngineKind::Containerd => containerd::is_default(&self.text()),
            EngineKind::Crio => crio::registered(&crio::layers()).default.is_some(),
        }
    }

    /// For an engine that we are registered with: what else in its configuration defeats that, each
    /// with its fix.
    pub fn faults(&self) -> Vec<String> {
        match self.kind {
            EngineKind::Docker => {
                let flags = Flags::read(rootless::daemon_pid());
                docker_faults::find(
                    &self.file,
                    &self.docker_settings(),
                    &flags,
                    self.wants_default(),
                )
            }
            EngineKind::Podman => {
                podman_layers::faults(&podman_layers::all(), podman_layers::socket().as_deref())
            }
            EngineKind::Containerd => {
                containerd::faults(&self.text(), containerd::dump(&self.file))
            }
            EngineKind::Crio => crio::faults(&crio::layers()),
        }
    }

    /// Has the engine read its file again. Returns what the user should know about that.
    pub fn reload(&self) -> Option<&'static str> {
        match self.kind {
            EngineKind::Docker => Some(dockerd::reload(&self.docker_settings())),
            EngineKind::Podman => podman_layers::socket()
                .map(|_| "its socket sees this after a restart of podman.service"),
            EngineKind::Containerd => {
                Some("Kubernetes sees this after: systemctl restart containerd")
            }
            EngineKind::Crio => Some("Kubernetes sees this after: systemctl restart crio"),
        }
    }

    /// Empty if the file cannot be read, which [`Self::plan`] and [`Self::registered`] report.
    fn text(&self) -> String {
        edit::read_text(&self.file).unwrap_or_default()
    }

    fn docker_settings(&self) -> Value {
        docker::parse(&self.text()).unwrap_or_default()
    }
}

fn plan_podman_reversal(file: &Path) -> Result<Option<Edit>> {
    let lower_layers = podman_layers::below_main_file(file);
    Edit::plan_reversal(file, |text, before| podman::unregister(text, before, &lower_layers))
}

impl fmt::Display for EngineKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Containerd => "containerd",
            Self::Crio => "cri-o",
        })
    }
}

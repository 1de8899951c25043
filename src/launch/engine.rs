//! Chooses the engine for a launch, and asks it about a sandbox's container.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::project::resolved;
use crate::engine::Client;
use crate::engine::docker::Daemon;
use crate::host::find_program;
use crate::jail::caller;

/// The engines that `launch` can drive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum EngineName {
    Docker,
    Podman,
}

/// An engine, and the way in which this user reaches it.
#[derive(Clone, Copy)]
pub struct Engine {
    pub name: EngineName,
    pub client: Client,
    /// Whether it maps the caller to root in a container, unless it is told otherwise.
    pub is_rootless: bool,
}

/// What an engine says of a container.
pub struct Inspected {
    pub id: String,
    pub is_running: bool,
    /// The host's path of each of its mounts.
    sources: Vec<String>,
}

impl Inspected {
    /// Whether the host's folder is mounted in it.
    pub fn mounts(&self, folder: &Path) -> bool {
        self.sources.iter().any(|source| resolved(Path::new(source)) == resolved(folder))
    }
}

impl EngineName {
    fn program(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
        }
    }
}

impl fmt::Display for EngineName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.program())
    }
}

impl Engine {
    /// A user who may not open Docker's socket calls it through `sudo`, as they would by hand.
    fn new(name: EngineName) -> Self {
        let client = Client::new(name.program());
        let needs_sudo = name == EngineName::Docker && crate::engine::docker::is_for_root_only();
        let client = if needs_sudo { client.through_sudo() } else { client };
        Self { name, client, is_rootless: name == EngineName::Podman && !caller::is_real_root() }
    }

    /// The engine of an earlier launch. Docker's client may lead to another daemon by now.
    pub fn again(name: EngineName) -> Result<Self> {
        match name {
            EngineName::Docker => Self::new(name).checked(),
            EngineName::Podman => Ok(Self::new(name)),
        }
    }

    /// The wanted engine, or else the first that has agentvm as a runtime. One that needs no
    /// `sudo` comes first.
    pub fn choose(wanted: Option<EngineName>) -> Result<Self> {
        let names = wanted.map_or(EngineName::value_variants().to_vec(), |name| vec![name]);
        let installed = names.into_iter().filter(|name| find_program(name.program()).is_some());
        let mut engines: Vec<_> = installed.map(Self::new).collect();
        engines.sort_by_key(|engine| engine.client.uses_sudo());
        let mut first_error = None;
        for engine in engines {
            match engine.checked() {
                Ok(engine) => return Ok(engine),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| match wanted {
            Some(name) => anyhow!("{name} is not installed; install it, or leave out --engine"),
            None => anyhow!("neither docker nor podman is installed; install one of them"),
        }))
    }

    fn checked(self) -> Result<Self> {
        if self.name == EngineName::Podman {
            let listed = self.client.run(&["--runtime=agentvm", "ps", "--quiet"]);
            listed.context("podman cannot use the runtime agentvm (run `agentvm setup`)")?;
            return Ok(self);
        }
        ensure!(
            !self.client.uses_sudo() || find_program("sudo").is_some(),
            "you may not use Docker's socket, and sudo is not installed; join the group `docker`, \
             or run this as root"
        );
        let ask = |arguments: [&str; 2]| -> Result<Value> {
            Ok(serde_json::from_str(&self.client.run(&arguments)?)?)
        };
        let daemon = Daemon {
            version: ask(["version", "--format={{json .Server}}"])?,
            info: ask(["info", "--format={{json .}}"])?,
        };
        check_docker(&daemon)?;
        Ok(Self { is_rootless: daemon.has_option("rootless"), ..self })
    }

    /// Whether the caller's files belong to root in a container. Podman can be told to keep the
    /// caller's ids, and Docker cannot.
    pub fn makes_caller_root(self) -> bool {
        self.name == EngineName::Docker && self.is_rootless
    }

    /// `None` if the engine has no container of that name.
    pub fn inspect(self, name: &str) -> Result<Option<Inspected>> {
        let json = match self.client.run(&["container", "inspect", name]) {
            Err(error) if error.to_string().to_lowercase().contains("no such") => return Ok(None),
            json => json?,
        };
        let container = &serde_json::from_str::<Value>(&json)?[0];
        let text = |value: &Value| value.as_str().map(str::to_owned);
        // Engines also take the start of another container's id.
        if container["Name"].as_str().is_none_or(|it| it.trim_start_matches('/') != name) {
            return Ok(None);
        }
        let mounts = container["Mounts"].as_array().into_iter().flatten();
        Ok(Some(Inspected {
            id: text(&container["Id"]).context("the engine gave the container no id")?,
            is_running: container["State"]["Running"] == true
                || container["State"]["Paused"] == true,
            sources: mounts.filter_map(|mount| text(&mount["Source"])).collect(),
        }))
    }

    /// With the engine's progress on stderr, which `run` would have to hide.
    pub fn pull_if_missing(self, image: &str) -> Result<()> {
        if self.client.run(&["image", "inspect", "--", image]).is_ok() {
            return Ok(());
        }
        let mut pull = self.client.command();
        pull.args(["pull", "--", image]).stdout(std::io::stderr());
        let status = pull.status().with_context(|| format!("run {}", self.name))?;
        ensure!(status.success(), "{} cannot get the image {image}; check its name", self.name);
        Ok(())
    }

    pub fn stop(self, id: &str) -> Result<()> {
        self.client.run(&["stop", "-t", "5", id]).map(drop)
    }
}

fn check_docker(daemon: &Daemon) -> Result<()> {
    let runtimes = &daemon.info["Runtimes"];
    ensure!(runtimes.is_object(), "docker cannot reach its daemon; start it, or run `docker info`");
    ensure!(
        !daemon.is_podman(),
        "docker leads to Podman's socket, which ignores the runtime; use --engine podman"
    );
    daemon.check_supported()?;
    ensure!(
        runtimes.get("agentvm").is_some(),
        "docker does not know the runtime agentvm; run `agentvm setup`{}",
        if daemon.has_option("rootless") { "" } else { " as root" }
    );
    ensure!(
        !daemon.has_option("userns"),
        "Docker with userns-remap cannot give your files their own owner in a container; use \
         --engine podman"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(runtimes: Value, option: &str, component: &str) -> String {
        let daemon = Daemon {
            info: json!({"Runtimes": runtimes, "SecurityOptions": [option]}),
            version: json!({"Components": [{"Name": component}]}),
        };
        check_docker(&daemon).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn docker_must_be_docker_with_the_runtime_and_with_the_callers_files() {
        let (ours, runc) = (|| json!({"agentvm": {}, "runc": {}}), || json!({"runc": {}}));
        assert_eq!(refusal(ours(), "name=seccomp,profile=default", "Engine"), "");
        assert_eq!(refusal(ours(), "name=rootless", "Engine"), "");
        assert!(refusal(Value::Null, "", "").contains("cannot reach"));
        assert!(refusal(runc(), "", "Engine").ends_with("`agentvm setup` as root"));
        assert!(refusal(runc(), "name=rootless", "Engine").ends_with("`agentvm setup`"));
        assert!(refusal(ours(), "name=userns", "Engine").contains("userns-remap"));
        assert!(refusal(ours(), "", "Podman Engine").contains("Podman's socket"));
    }
}

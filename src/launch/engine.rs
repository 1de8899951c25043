//! Chooses the engine for a launch, and asks it about a sandbox's container.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::project::resolved;
use crate::engine::Client;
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
    pub fn new(name: EngineName) -> Self {
        let client = Client::new(name.program());
        let needs_sudo = name == EngineName::Docker && crate::engine::docker::is_for_root_only();
        Self { name, client: if needs_sudo { client.through_sudo() } else { client } }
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
            match engine.check() {
                Ok(()) => return Ok(engine),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.unwrap_or_else(|| match wanted {
            Some(name) => anyhow!("{name} is not installed; install it, or leave out --engine"),
            None => anyhow!("neither docker nor podman is installed; install one of them"),
        }))
    }

    fn check(self) -> Result<()> {
        match self.name {
            EngineName::Docker => {
                let format = r#"--format=[{{json .Runtimes}},{{json .SecurityOptions}}]"#;
                check_docker(&serde_json::from_str(&self.client.run(&["info", format])?)?)
            }
            EngineName::Podman => (self.client.run(&["--runtime=agentvm", "ps", "--quiet"]))
                .map(drop)
                .context("podman cannot use the runtime agentvm (run `agentvm setup`)"),
        }
    }

    /// Whether the engine maps the caller to root in a container, unless it is told otherwise.
    pub fn is_rootless(self) -> bool {
        self.name == EngineName::Podman && !caller::is_real_root()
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

/// `info` is the daemon's runtimes and its security options.
fn check_docker(info: &Value) -> Result<()> {
    ensure!(info[0].is_object(), "docker cannot reach its daemon; start it, or run `docker info`");
    ensure!(
        info[0].get("agentvm").is_some(),
        "docker does not know the runtime agentvm; run `agentvm setup` as root"
    );
    let has = |option: &str| info[1].as_array().is_some_and(|all| all.contains(&option.into()));
    if has("name=rootless") || has("name=userns") {
        bail!(
            "rootless Docker and userns-remap cannot give your files their own owner in a \
             container; use --engine podman"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn docker_must_have_the_runtime_and_the_hosts_ids() {
        let refusal = |info| check_docker(&info).err().map(|error| error.to_string());
        let ours = json!({"agentvm": {}, "runc": {}});
        assert_eq!(refusal(json!([ours, ["name=seccomp,profile=default"]])), None);
        assert!(refusal(json!([null, null])).unwrap().contains("cannot reach"));
        assert!(refusal(json!([{"runc": {}}, []])).unwrap().contains("agentvm setup"));
        assert!(refusal(json!([ours, ["name=rootless"]])).unwrap().contains("--engine podman"));
        assert!(refusal(json!([ours, ["name=userns"]])).unwrap().contains("userns-remap"));
    }
}

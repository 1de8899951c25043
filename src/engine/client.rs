//! The commands that `docker` and `podman` have in common.

use std::ffi::OsStr;
use std::process::{Command, Output, Stdio};

use agentvm_sys::signal::Interrupts;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::container::Id;

/// Runs an engine's own command, `docker` or `podman`.
#[derive(Clone, Copy)]
pub struct Client {
    pub program: &'static str,
    uses_sudo: bool,
}

/// One container, as its engine's `inspect` describes it.
pub struct Details(pub(super) Value);

impl Client {
    pub const fn new(program: &'static str) -> Self {
        Self { program, uses_sudo: false }
    }

    /// The same engine, for a user who may reach it only as root.
    pub fn through_sudo(self) -> Self {
        Self { uses_sudo: true, ..self }
    }

    pub fn uses_sudo(self) -> bool {
        self.uses_sudo
    }

    /// The engine's command, to which arguments can be added.
    pub fn command(self) -> Command {
        let mut command = Command::new(if self.uses_sudo { "sudo" } else { self.program });
        command.args(self.uses_sudo.then_some(self.program));
        command
    }

    pub fn inspect(self, id: &Id) -> Result<Details> {
        let program = self.program;
        let json = (self.run(&["container", "inspect", id.as_str()]))
            .with_context(|| format!("`{program}` must be set up to reach this container"))?;
        Ok(Details(serde_json::from_str::<Value>(&json)?.get(0).cloned().unwrap_or_default()))
    }

    /// Refuses a name that no container can have.
    pub fn check_spelling(name: &str) -> Result<()> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        ensure!(
            name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_allowed),
            "{name:?} cannot name a container; use letters, digits and any of _.-"
        );
        Ok(())
    }

    /// Refuses a name that a new container cannot have.
    pub fn check_name(self, name: &str) -> Result<()> {
        Self::check_spelling(name)?;
        ensure!(
            !self.has_named(name),
            "there is a container {name:?} already; choose another name"
        );
        Ok(())
    }

    /// Whether the engine says that one of its containers has this name now.
    pub fn has_named(self, name: &str) -> bool {
        let found = self.run(&["container", "inspect", "--format={{.Name}}", "--", name]);
        found.is_ok_and(|found| found.trim().trim_start_matches('/') == name)
    }

    pub(super) fn check_restart(self, id: &Id) -> Result<()> {
        ensure!(
            self.inspect(id)?.0["HostConfig"]["AutoRemove"] != true,
            "the container was run with --rm, so stopping would remove it; use `agentvm snapshot` or `fork`"
        );
        Ok(())
    }

    pub fn start(self, id: &Id) -> Result<()> {
        self.run(&["start", id.as_str()]).map(drop)
    }

    pub fn remove(self, id: &Id) -> Result<()> {
        self.run(&["rm", "--force", id.as_str()]).map(drop)
    }

    pub fn has_image(self, image: &str) -> Result<bool> {
        Ok(!self.run(&["images", "--quiet", image])?.is_empty())
    }

    /// Succeeds if the image is gone afterwards, and fails if a container uses it.
    pub fn remove_image(self, image: &str) -> Result<()> {
        let is_absent = || self.has_image(image).is_ok_and(|has| !has);
        self.run(&["rmi", image]).map(drop).or_else(|error| is_absent().then_some(()).ok_or(error))
    }

    /// Returns what the command prints. Its complaint is the error.
    pub fn run(self, arguments: &[impl AsRef<OsStr>]) -> Result<String> {
        let program = self.program;
        let output =
            Interrupts::shield(&mut self.command()).args(arguments).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("run {program}"))?;
        self.outcome(&output)
    }

    /// What a command of the engine's has printed, or else its complaint.
    pub fn outcome(self, output: &Output) -> Result<String> {
        let (program, complaint) = (self.program, String::from_utf8_lossy(&output.stderr));
        let lines = || complaint.lines().filter(|line| !line.contains("level=warning"));
        let cause = lines().find(|line| line.starts_with("Error")).or(lines().next());
        ensure!(output.status.success(), "{program}: {}", cause.unwrap_or("the command failed"));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

impl Details {
    /// The destination of each mount, with the host's path or the volume's name.
    pub fn mounts(&self) -> impl Iterator<Item = (&str, &str)> {
        let mounts = items(&self.0["Mounts"]).filter(|mount| mount["Type"] != "tmpfs");
        mounts.filter_map(|mount| Some((mount["Destination"].as_str()?, source_of(mount)?)))
    }

    pub(super) fn network_mode(&self) -> &str {
        self.0["HostConfig"]["NetworkMode"].as_str().unwrap_or_default()
    }

    pub(super) fn check_own_network(&self) -> Result<()> {
        let mode = self.network_mode();
        ensure!(
            mode != "host" && !mode.starts_with("container:") && !mode.starts_with("ns:"),
            "the container shares a network namespace, so a copy could have no address of its own"
        );
        Ok(())
    }
}

/// The items of a list, which an engine gives as null when it is empty.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A mount's volume, or else its path on the host.
pub(super) fn source_of(mount: &Value) -> Option<&str> {
    mount["Name"].as_str().filter(|name| !name.is_empty()).or(mount["Source"].as_str())
}

/// Refuses a copy that is on a network which the original is not on.
pub(super) fn check_networks(original: &[String], copy: &[String]) -> Result<()> {
    let extra = copy.iter().find(|network| !original.contains(network));
    extra.map_or(Ok(()), |network| {
        anyhow::bail!("the copy would be on the network {network}, and the original is not")
    })
}

//! Asks Docker or Podman, through its own client, for what a runtime cannot do by itself.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::docker_api;
use crate::container::Label;

/// One container, as its engine knows it.
pub struct Client {
    program: &'static str,
    id: String,
    details: Value,
}

impl Client {
    /// `None` if neither of the two made the container.
    pub fn of(label: &Label) -> Result<Option<Self>> {
        let mut known = ["docker", "podman"].into_iter();
        let Some(program) = known.find(|&it| label.engine.as_deref() == Some(it)) else {
            return Ok(None);
        };
        Self::inspect(program, label.id.as_str()).map(Some)
    }

    fn inspect(program: &'static str, id: &str) -> Result<Self> {
        let json = run(program, &["container", "inspect", id])
            .with_context(|| format!("`{program}` must be set up to reach this container"))?;
        let details = serde_json::from_str::<Value>(&json)?[0].take();
        Ok(Self { program, id: id.into(), details })
    }

    pub fn program(&self) -> &'static str {
        self.program
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn is_removed_when_stopped(&self) -> bool {
        self.details["HostConfig"]["AutoRemove"] == true
    }

    /// The destination of each mount, with the host's path or the volume's name.
    pub fn mounts(&self) -> impl Iterator<Item = (&str, &str)> {
        let mounts = self.details["Mounts"].as_array().into_iter().flatten();
        mounts.filter(|mount| mount["Type"] != "tmpfs").filter_map(|mount| {
            let name = mount["Name"].as_str().filter(|name| !name.is_empty());
            Some((mount["Destination"].as_str()?, name.or(mount["Source"].as_str())?))
        })
    }

    /// Ends it so that no restart policy starts it again.
    pub fn kill(&self) -> Result<()> {
        let how: &[&str] = if self.program == "docker" { &["kill"] } else { &["stop", "--time=0"] };
        run(self.program, &[how, &[&self.id]].concat()).map(drop)
    }

    pub fn start(&self) -> Result<()> {
        run(self.program, &["start", &self.id]).map(drop)
    }

    pub fn remove(&self) {
        let _ = run(self.program, &["rm", "--force", &self.id]);
    }

    /// Refuses, before any work is done, a copy that could not be made.
    pub fn check_copy(&self, name: &str) -> Result<()> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
        ensure!(
            name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_allowed),
            "{name:?} cannot name a container; use letters, digits and any of _.-"
        );
        let other = Self::inspect(self.program, name).ok();
        let is_taken = other.is_some_and(|it| {
            it.details["Name"].as_str().is_some_and(|it| it.trim_start_matches('/') == name)
        });
        ensure!(!is_taken, "there is a container {name:?} already; choose another name");
        let host = &self.details["HostConfig"];
        let network = host["NetworkMode"].as_str().unwrap_or_default();
        ensure!(
            network != "host" && !network.starts_with("container:") && !network.starts_with("ns:"),
            "it shares a network namespace, so a copy could have no address of its own"
        );
        let has_ports = host["PortBindings"].as_object().is_some_and(|ports| !ports.is_empty());
        ensure!(
            self.program == "docker" || !has_ports,
            "Podman would give a copy the same published ports; run it without --publish"
        );
        Ok(())
    }

    /// Makes an image of its rootfs, and returns the image's id.
    pub fn commit(&self) -> Result<String> {
        let quiet: &[&str] = if self.program == "podman" { &["--quiet"] } else { &[] };
        run(self.program, &[&["commit", "--pause=false"], quiet, &[&self.id]].concat())
            .map(last_line)
    }

    pub fn remove_image(&self, image: &str) {
        let _ = run(self.program, &["rmi", "--no-prune", image]);
    }

    /// Creates a container like this one, on the same networks, from `image`.
    pub fn create_copy(&self, name: &str, image: &str) -> Result<Self> {
        if self.program == "podman" {
            let runtime = self.details["OCIRuntime"].as_str().context("it has no runtime")?;
            let clone = ["--runtime", runtime, "container", "clone", &self.id, name, image];
            return Self::inspect(self.program, &last_line(run(self.program, &clone)?));
        }
        let created =
            post(&format!("/containers/create?name={name}"), &copy_request(&self.details, image))?;
        let copy =
            Self::inspect(self.program, created["Id"].as_str().context("Docker gave no id")?)?;
        let networks = |it: &Self| it.details["NetworkSettings"]["Networks"].as_object().cloned();
        let joined = networks(&copy).unwrap_or_default();
        for network in
            networks(self).unwrap_or_default().keys().filter(|it| !joined.contains_key(*it))
        {
            run(self.program, &["network", "connect", network, &copy.id])
                .inspect_err(|_| copy.remove())?;
        }
        Ok(copy)
    }
}

/// Docker's request for a container like the one described, but for what two cannot both have.
fn copy_request(details: &Value, image: &str) -> Value {
    let (mut config, mut host) = (details["Config"].clone(), details["HostConfig"].clone());
    config["Image"] = image.into();
    for key in ["Hostname", "MacAddress"] {
        config[key] = "".into();
    }
    // Compose would take it for one of its own. The image has the labels too, so they are blanked.
    for (key, value) in config["Labels"].as_object_mut().into_iter().flatten() {
        if key.starts_with("com.docker.compose.") {
            *value = "".into();
        }
    }
    host["ContainerIDFile"] = "".into();
    for bindings in host["PortBindings"].as_object_mut().into_iter().flat_map(|it| it.values_mut())
    {
        bindings.as_array_mut().into_iter().flatten().for_each(|it| it["HostPort"] = "".into());
    }

    host["Mounts"] = mounts_with_named_volumes(details).into();
    config["HostConfig"] = host;
    config
}

/// A volume that has no name would be made anew, and lack the files that the guest has open.
fn mounts_with_named_volumes(details: &Value) -> Vec<Value> {
    let host = &details["HostConfig"];
    let mut mounts = host["Mounts"].as_array().cloned().unwrap_or_default();
    mounts.retain(|it| {
        it["Type"] != "volume" || it["Source"].as_str().is_some_and(|it| !it.is_empty())
    });
    let binds = host["Binds"].as_array().cloned().unwrap_or_default();
    for volume in
        details["Mounts"].as_array().into_iter().flatten().filter(|it| it["Type"] == "volume")
    {
        let (name, target) = (&volume["Name"], &volume["Destination"]);
        let is_bound =
            |bind: &Value| bind.as_str().and_then(|it| it.split(':').next()) == name.as_str();
        if !binds.iter().any(is_bound) && mounts.iter().all(|it| it["Source"] != *name) {
            let read_only = volume["RW"] == false;
            mounts.push(
                json!({"Type": "volume", "Source": name, "Target": target, "ReadOnly": read_only}),
            );
        }
    }
    mounts
}

/// Docker's client has no command that takes a whole configuration, but lends its connection.
fn post(path: &str, body: &Value) -> Result<Value> {
    let mut client = Command::new("docker");
    client.args(["system", "dial-stdio"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut client = client.stderr(Stdio::null()).spawn().context("run docker")?;
    let (input, output) = client.stdin.take().zip(client.stdout.take()).context("no pipes")?;
    let answer = docker_api::post(input, output, path, body);
    client.wait()?;
    answer
}

fn run(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let mut lines = complaint.lines().filter(|line| !line.contains("level=warning"));
    ensure!(output.status.success(), "{program}: {}", lines.next().unwrap_or("it failed"));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn last_line(text: String) -> String {
    text.lines().last().unwrap_or_default().trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_keeps_its_runtime_and_volumes_but_not_its_ports_or_name() {
        let volume =
            |name, at| json!({"Type": "volume", "Name": name, "Destination": at, "RW": true});
        let details = json!({
            "Config": {"Hostname": "a", "Labels": {"com.docker.compose.project": "p", "own": "x"}},
            "HostConfig": {
                "Runtime": "agentvm-strict",
                "Binds": ["named:/n"],
                "PortBindings": {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": "8080"}]},
            },
            "Mounts": [volume("named", "/n"), volume("f00", "/anonymous")],
        });
        let copy = copy_request(&details, "image");
        let host = &copy["HostConfig"];
        assert_eq!([&copy["Hostname"], &host["Runtime"]], ["", "agentvm-strict"]);
        assert_eq!(copy["Labels"], json!({"com.docker.compose.project": "", "own": "x"}));
        assert_eq!(
            host["PortBindings"]["80/tcp"],
            json!([{"HostIp": "127.0.0.1", "HostPort": ""}])
        );
        let shared =
            json!({"Type": "volume", "Source": "f00", "Target": "/anonymous", "ReadOnly": false});
        assert_eq!(host["Mounts"], json!([shared]));
    }
}

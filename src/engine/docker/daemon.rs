//! Tells which kind of daemon is behind a Docker socket, since not all can run agentvm.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::engine::client::items;

/// What a daemon says of itself.
pub struct Daemon {
    /// Its answer to `/info`.
    pub info: Value,
    /// Its answer to `/version`.
    pub version: Value,
}

impl Daemon {
    /// `ask` gets the daemon's answer for a path.
    pub fn ask(ask: impl Fn(&str) -> Result<Value>) -> Result<Self> {
        Ok(Self { info: ask("/info")?, version: ask("/version")? })
    }

    pub fn major_version(&self) -> Option<u32> {
        self.version["Version"].as_str()?.split('.').next()?.parse().ok()
    }

    /// Whether it has a security option, such as `rootless`.
    pub fn has_option(&self, name: &str) -> bool {
        items(&self.info["SecurityOptions"]).any(|option| *option == format!("name={name}"))
    }

    pub fn is_podman(&self) -> bool {
        items(&self.version["Components"]).any(|it| it["Name"] == "Podman Engine")
    }

    /// Refuses a Docker that no `setup` can register with.
    pub fn check_supported(&self) -> Result<()> {
        const FIX: &str = "install Docker Engine from Docker's or your distribution's packages";
        let text = |key| self.info[key].as_str().unwrap_or_default();
        if text("OperatingSystem").starts_with("Docker Desktop") {
            bail!(
                "Docker Desktop runs containers in a VM of its own, where agentvm is not; {FIX}, \
                 and choose it with `docker context use default`"
            );
        }
        if text("DockerRootDir").starts_with("/var/snap/docker/") {
            bail!("Docker's snap is confined, and cannot run agentvm; remove the snap, and {FIX}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_snap_and_docker_desktop_are_refused_by_name() {
        let refusal = |system, root| {
            let info = json!({"OperatingSystem": system, "DockerRootDir": root});
            let checked = Daemon { info, version: Value::Null }.check_supported();
            checked.err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert_eq!(refusal("Ubuntu 24.04 LTS", "/var/lib/docker"), "");
        assert!(refusal("Docker Desktop", "/var/lib/docker").starts_with("Docker Desktop runs"));
        assert!(
            refusal("Ubuntu Core 24", "/var/snap/docker/common/x").starts_with("Docker's snap")
        );
    }

    #[test]
    fn a_version_is_read_as_packages_spell_it() {
        for (text, major) in
            [("20.10.24+dfsg1", Some(20)), ("29.0.0-rc.1", Some(29)), ("dev", None)]
        {
            let daemon = Daemon { info: Value::Null, version: json!({"Version": text}) };
            assert_eq!(daemon.major_version(), major);
        }
    }
}

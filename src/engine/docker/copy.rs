//! Creates a container like another. Docker takes back the configuration that it reports.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{CLIENT, api};
use crate::container::Id;
use crate::engine::client::{check_networks, items};
use crate::engine::{CopyRequest, Details};

pub fn create(request: &CopyRequest<'_>) -> Result<Id> {
    let CopyRequest { original, name, image, .. } = request;
    let mut body = configuration(original, image);
    if let Some(level) = request.level_option() {
        let options = &mut body["HostConfig"]["SecurityOpt"];
        *options = items(options).cloned().chain([level.into()]).collect();
    }
    let created = api::ask(&format!("/containers/create?name={name}"), Some(&body))?;
    let id: Id = created["Id"].as_str().context("Docker gave no id")?.parse()?;
    connect(&id, &networks(original)).inspect_err(|_| drop(CLIENT.remove(&id)))?;
    Ok(id)
}

fn connect(copy: &Id, wanted: &[String]) -> Result<()> {
    let joined = networks(&CLIENT.inspect(copy)?);
    check_networks(wanted, &joined)?;
    wanted.iter().filter(|network| !joined.contains(network)).try_for_each(|network| {
        CLIENT.run(&["network", "connect", "--", network, copy.as_str()]).map(drop)
    })
}

/// Those that it is on now. `NetworkMode` only says which it began on.
fn networks(container: &Details) -> Vec<String> {
    let all = container.0["NetworkSettings"]["Networks"].as_object().into_iter().flatten();
    all.map(|(name, _)| name.clone()).filter(|name| name != "none").collect()
}

/// The original's, but for what two containers cannot both have.
fn configuration(original: &Details, image: &str) -> Value {
    let details = &original.0;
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
    let networks = networks(original);
    let first = networks.iter().find(|&it| it == original.network_mode()).or(networks.first());
    host["NetworkMode"] = first.map_or("none", String::as_str).into();

    host["Mounts"] = mounts_with_named_volumes(details).into();
    config["HostConfig"] = host;
    config
}

/// A volume that has no name would be made anew, and lack the files that the guest has open.
fn mounts_with_named_volumes(details: &Value) -> Vec<Value> {
    let host = &details["HostConfig"];
    let mut mounts: Vec<_> = items(&host["Mounts"]).cloned().collect();
    mounts.retain(|it| {
        it["Type"] != "volume" || it["Source"].as_str().is_some_and(|it| !it.is_empty())
    });
    for volume in items(&details["Mounts"]).filter(|it| it["Type"] == "volume") {
        let (name, target) = (&volume["Name"], &volume["Destination"]);
        let is_bound =
            |bind: &Value| bind.as_str().and_then(|it| it.split(':').next()) == name.as_str();
        if !items(&host["Binds"]).any(is_bound) && mounts.iter().all(|it| it["Source"] != *name) {
            let read_only = volume["RW"] == false;
            mounts.push(
                json!({"Type": "volume", "Source": name, "Target": target, "ReadOnly": read_only}),
            );
        }
    }
    mounts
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
        let copy = configuration(&Details(details), "image");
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

    #[test]
    fn a_copy_begins_on_a_network_that_the_original_is_still_on() {
        for (mode, networks, expected) in [
            ("bridge", json!({}), "none"),
            ("none", json!({"none": {}}), "none"),
            ("bridge", json!({"inner": {}}), "inner"),
            ("b", json!({"a": {}, "b": {}}), "b"),
        ] {
            let details = json!({
                "HostConfig": {"NetworkMode": mode},
                "NetworkSettings": {"Networks": networks},
            });
            let copy = configuration(&Details(details), "image");
            assert_eq!(copy["HostConfig"]["NetworkMode"], expected);
        }
    }
}

//! Finds what would confine a fork's copy less than its original.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::policy::{Mode, Policy};

/// Stands for a container's id in the paths that its engine makes for it alone.
const OWN_ID: &str = "<id>";

/// Settings that a copy must have as they are, if the original has them.
const KEPT: [(&str, &str); 14] = [
    ("/root/readonly", "the read-only rootfs"),
    ("/process/noNewPrivileges", "no-new-privileges"),
    ("/process/apparmorProfile", "the AppArmor profile"),
    ("/linux/seccomp", "the seccomp filter"),
    ("/linux/uidMappings", "the user namespace"),
    ("/linux/gidMappings", "the user namespace"),
    ("/linux/cgroupsPath", "the parent cgroup"),
    ("/linux/resources/cpu/cpus", "the set of CPUs"),
    ("/linux/resources/cpu/mems", "the set of memory nodes"),
    ("/linux/resources/unified", "the cgroup settings"),
    ("/linux/resources/rdma", "the RDMA limits"),
    ("/linux/sysctl", "the sysctls"),
    ("/process/user/uid", "the user"),
    ("/process/user/gid", "the group"),
];

/// Lists from which a copy may lack nothing.
const RESTRICTIONS: [(&str, &str); 7] = [
    ("/linux/maskedPaths", "the masked paths"),
    ("/linux/readonlyPaths", "the read-only paths"),
    ("/linux/resources/hugepageLimits", "the huge page limits"),
    ("/linux/resources/blockIO/throttleReadBpsDevice", "the I/O limits"),
    ("/linux/resources/blockIO/throttleWriteBpsDevice", "the I/O limits"),
    ("/linux/resources/blockIO/throttleReadIOPSDevice", "the I/O limits"),
    ("/linux/resources/blockIO/throttleWriteIOPSDevice", "the I/O limits"),
];

/// Lists to which a copy may add nothing.
const GRANTS: [(&str, &str); 7] = [
    ("/process/capabilities/bounding", "the capabilities"),
    ("/process/capabilities/effective", "the capabilities"),
    ("/process/capabilities/permitted", "the capabilities"),
    ("/process/capabilities/inheritable", "the capabilities"),
    ("/process/capabilities/ambient", "the capabilities"),
    ("/linux/devices", "the devices"),
    ("/linux/resources/devices", "the devices"),
];

/// Numbers that a copy may not exceed.
const LIMITS: [(&str, &str); 3] = [
    ("/linux/resources/memory/limit", "the memory limit"),
    ("/linux/resources/memory/swap", "the swap limit"),
    ("/linux/resources/pids/limit", "the limit on processes"),
];

/// All that confines one container.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confinement {
    /// Its `config.json`, with [`OWN_ID`] for its id.
    spec: Value,
    profile: Value,
    /// `None` without a profile, and for a sandbox that agentvm 0.1.0 started.
    reach: Option<Reach>,
}

/// What a profile's policy lets a container reach, without its secrets and passwords.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reach {
    grants: BTreeSet<String>,
    restrictions: BTreeSet<String>,
}

impl Reach {
    pub fn of(policy: &Policy) -> Self {
        let mut grants: BTreeSet<_> =
            policy.rules.allow.iter().map(|it| format!("allow {it}")).collect();
        for secret in &policy.secrets {
            grants.extend(secret.hosts.iter().map(|host| format!("{} for {host}", secret.name)));
        }
        grants.extend((policy.mode == Mode::Audit).then(|| "audit only".into()));
        grants.extend((policy.mode == Mode::Ask).then(|| "ask".into()));
        grants.extend(policy.allow_engine_socket.then(|| "engine socket".into()));
        grants.extend(policy.sockets.iter().map(|it| format!("socket {}", it.display())));
        let mut restrictions: BTreeSet<_> =
            policy.rules.deny.iter().map(|it| format!("deny {it}")).collect();
        restrictions.extend(policy.lifetime.map(|it| format!("lifetime {}", it.as_secs())));
        restrictions.extend(policy.proxy.as_ref().map(|_| "proxy".into()));
        Self { grants, restrictions }
    }
}

impl Confinement {
    pub fn new(id: &str, spec: &Value, profile: Value, reach: Option<Reach>) -> Self {
        let mut spec = spec.clone();
        // The environment may hold keys, and confines nothing.
        spec.pointer_mut("/process/env").map(Value::take);
        replace_id(&mut spec, id);
        Self { spec, profile, reach }
    }

    /// Names each setting in which `self`, a copy's, is weaker than `original`.
    pub fn weaker_than(&self, original: &Self) -> BTreeSet<String> {
        let both =
            |pointer| [original, self].map(|it| it.spec.pointer(pointer).unwrap_or(&Value::Null));
        let mut found = BTreeSet::new();
        let mut check = |settings: &[(&'static str, &str)], holds: fn(&Value, &Value) -> bool| {
            for &(pointer, name) in settings {
                let [old, new] = both(pointer);
                found.extend((!holds(old, new)).then(|| name.to_owned()));
            }
        };
        check(&KEPT, |old, new| is_unset(old) || old == new);
        check(&RESTRICTIONS, |old, new| contains_all(new, old));
        // Categories only tell containers apart.
        check(&[("/process/selinuxLabel", "the SELinux label")], |old, new| {
            is_unset(old) || selinux_type(old) == selinux_type(new)
        });
        check(&GRANTS, contains_all);
        check(&LIMITS, |old, new| limit(new) <= limit(old));
        check(&[("/linux/resources/cpu", "the CPU limit")], |old, new| cpus(new) <= cpus(old));
        check(&[("/linux/resources/devices", "the devices")], |old, new| {
            items(old).all(|rule| rule["allow"] == true || items(new).any(|it| it == rule))
        });
        check(&[("/process/user", "the groups")], |old, new| {
            let had = |group: &Value| items(&old["additionalGids"]).any(|it| it == group);
            items(&new["additionalGids"]).all(|group| *group == old["gid"] || had(group))
        });
        check(&[("/process/rlimits", "the ulimits")], |old, new| {
            items(old).all(|old| items(new).any(|new| is_within(new, old)))
        });
        check(&[("/linux/namespaces", "the namespaces")], |old, new| {
            // Each has a network namespace of its own, which Podman names by a path.
            let is_like = |old: &Value, new: &Value| {
                old == new || [old, new].iter().all(|it| it["type"] == "network")
            };
            items(old).all(|old| items(new).any(|new| is_like(old, new)))
        });
        let [old, new] = both("/mounts");
        found.extend(weaker_mounts(old, new).map(|path| format!("the mount at {path}")));
        if !self.keeps_profile_of(original) {
            found.insert("the profile, which has changed since the original started".into());
        }
        found
    }

    fn keeps_profile_of(&self, original: &Self) -> bool {
        let keeps = |old: &Reach| {
            self.reach.as_ref().is_some_and(|new| {
                new.grants.is_subset(&old.grants) && new.restrictions.is_superset(&old.restrictions)
            })
        };
        self.profile == original.profile && original.reach.as_ref().is_none_or(keeps)
    }
}

/// Lays the limits of an `update` over earlier ones. Engines send zero for those that stay.
pub fn merge_limits(limits: &mut Value, update: &Value) {
    match update {
        Value::Object(fields) => {
            if !limits.is_object() {
                *limits = Value::Object(Default::default());
            }
            for (key, value) in fields.iter().filter(|(_, it)| !is_unset(it) && **it != 0) {
                merge_limits(&mut limits[key], value);
            }
        }
        Value::Null => {}
        value => value.clone_into(limits),
    }
}

fn replace_id(value: &mut Value, id: &str) {
    match value {
        Value::String(text) => *text = text.replace(id, OWN_ID),
        Value::Array(all) => all.iter_mut().for_each(|it| replace_id(it, id)),
        Value::Object(all) => all.values_mut().for_each(|it| replace_id(it, id)),
        _ => {}
    }
}

/// The destinations of the mounts that are lost, added, from another source or less restricted.
fn weaker_mounts<'a>(old: &'a Value, new: &'a Value) -> impl Iterator<Item = &'a str> {
    let restricts = |option: &&Value| {
        let name = option.as_str().and_then(|it| it.split('=').next());
        matches!(name, Some("ro" | "rro" | "nosuid" | "nodev" | "noexec" | "size" | "hidepid"))
    };
    let keeps = move |old: &Value, new: &Value| {
        ["destination", "type", "source"].iter().all(|&key| old[key] == new[key])
            && items(&old["options"])
                .filter(restricts)
                .all(|it| items(&new["options"]).any(|new| new == it))
    };
    let lost = items(old).filter(move |old| !items(new).any(|new| keeps(old, new)));
    let added = items(new)
        .filter(move |new| items(old).all(|old| old["destination"] != new["destination"]));
    lost.chain(added).map(|mount| mount["destination"].as_str().unwrap_or_default())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn contains_all(list: &Value, wanted: &Value) -> bool {
    items(wanted).all(|wanted| items(list).any(|item| item == wanted))
}

fn selinux_type(label: &Value) -> Option<&str> {
    label.as_str()?.split(':').nth(2)
}

fn is_unset(value: &Value) -> bool {
    value.is_null()
        || *value == false
        || *value == ""
        || value.as_array().is_some_and(Vec::is_empty)
}

/// Zero, a negative number and none at all each mean no limit.
fn limit(value: &Value) -> u64 {
    value.as_u64().filter(|&it| it > 0).unwrap_or(u64::MAX)
}

/// The quota, in millionths of a CPU.
fn cpus(cpu: &Value) -> u64 {
    const DEFAULT_PERIOD: u64 = 100_000;
    let period = cpu["period"].as_u64().filter(|&it| it > 0).unwrap_or(DEFAULT_PERIOD);
    limit(&cpu["quota"]).checked_mul(1_000_000).map_or(u64::MAX, |quota| quota / period)
}

fn is_within(new: &Value, old: &Value) -> bool {
    let is_no_higher = |key| new[key].as_u64().unwrap_or(0) <= old[key].as_u64().unwrap_or(0);
    new["type"] == old["type"] && is_no_higher("soft") && is_no_higher("hard")
}

#[cfg(test)]
mod tests;

//! The spec's namespaces, which our host processes enter, and the settings that belong to them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use agentvm_sys::process::CloneFlags;
use anyhow::{Result, bail, ensure};
use oci_spec::runtime::{Linux, LinuxIdMapping, LinuxNamespaceType as Kind};

const IPC_SYSCTLS: [&str; 4] = ["kernel/msg", "kernel/sem", "kernel/shm", "fs/mqueue/"];

/// A namespace to create, or to join by its path.
#[derive(Clone, Debug, PartialEq)]
pub struct Namespace {
    pub kind: CloneFlags,
    pub path: PathBuf,
}

/// Besides the mount and PID namespaces, which are always the sandbox's own.
#[derive(Debug)]
pub struct Namespaces {
    pub new: CloneFlags,
    pub joined: Vec<Namespace>,
    pub joined_user: Option<PathBuf>,
    /// Those of the user namespace, whether it is new or joined.
    pub id_maps: Option<IdMaps>,
}

/// The uid and gid mappings of a user namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct IdMaps {
    pub uids: Vec<LinuxIdMapping>,
    pub gids: Vec<LinuxIdMapping>,
}

impl IdMaps {
    pub(super) fn from_spec(
        uids: &Option<Vec<LinuxIdMapping>>,
        gids: &Option<Vec<LinuxIdMapping>>,
    ) -> Result<Option<Self>> {
        let (uids, gids) = (uids.clone().unwrap_or_default(), gids.clone().unwrap_or_default());
        ensure!(
            uids.is_empty() == gids.is_empty(),
            "uidMappings and gidMappings go together; give both"
        );
        Ok((!uids.is_empty()).then_some(Self { uids, gids }))
    }

    /// Whether the namespace has ids for this user and group of the host's.
    pub fn has_host_ids(&self, uid: u32, gid: u32) -> bool {
        let has = |maps: &[LinuxIdMapping], id: u32| {
            maps.iter().any(|map| id.checked_sub(map.host_id()).is_some_and(|at| at < map.size()))
        };
        has(&self.uids, uid) && has(&self.gids, gid)
    }

    /// The host's ids for the namespace's root.
    pub fn root(&self) -> Option<(u32, u32)> {
        let of = |maps: &[LinuxIdMapping]| {
            maps.iter().find(|map| map.container_id() == 0).map(LinuxIdMapping::host_id)
        };
        of(&self.uids).zip(of(&self.gids))
    }
}

pub fn translate(linux: &Linux, hostname: Option<&str>) -> Result<Namespaces> {
    let mut namespaces = Namespaces {
        new: CloneFlags::empty(),
        joined: Vec::new(),
        joined_user: None,
        id_maps: None,
    };
    let mut seen = Vec::new();
    for namespace in linux.namespaces().iter().flatten() {
        let kind = namespace.typ();
        ensure!(!seen.contains(&kind), "malformed spec file: duplicated ns {kind}");
        seen.push(kind);
        let flag = CloneFlags::from_bits_retain(kind as i32);
        match (kind, namespace.path().clone().filter(|path| !path.as_os_str().is_empty())) {
            (Kind::Pid | Kind::Mount, Some(_)) => {
                bail!(
                    "joining a {kind} namespace is not supported: it belongs to another kernel; \
                     use exec instead"
                )
            }
            // The guest's clocks are its own.
            (Kind::Pid | Kind::Mount, None) | (Kind::Time, _) => {}
            (Kind::User, Some(path)) => namespaces.joined_user = Some(path),
            (Kind::User, None) => {
                let maps = IdMaps::from_spec(linux.uid_mappings(), linux.gid_mappings())?;
                let has_root = maps.as_ref().is_some_and(|maps| maps.root().is_some());
                ensure!(
                    has_root,
                    "the user namespace maps no root; add id 0 to uidMappings and gidMappings"
                );
                namespaces.id_maps = maps;
            }
            (_, Some(path)) => namespaces.joined.push(Namespace { kind: flag, path }),
            (_, None) => namespaces.new |= flag,
        }
    }
    ensure!(
        seen.contains(&Kind::Pid),
        "sharing the host's pid namespace is not supported: a VM cannot see the host's processes; \
         add a pid namespace, or drop --pid=host"
    );
    let has_mappings = linux.uid_mappings().as_ref().is_some_and(|maps| !maps.is_empty());
    ensure!(
        !has_mappings || seen.contains(&Kind::User),
        "linux.uidMappings needs a user namespace; add one"
    );
    ensure!(
        hostname.is_none_or(str::is_empty) || seen.contains(&Kind::Uts),
        "unable to set hostname without a private UTS namespace"
    );
    // Nothing of ours has a use for the host's.
    if !seen.contains(&Kind::Ipc) {
        namespaces.new |= CloneFlags::CLONE_NEWIPC;
    }
    Ok(namespaces)
}

fn has(linux: &Linux, kind: Kind) -> bool {
    linux.namespaces().iter().flatten().any(|namespace| namespace.typ() == kind)
}

/// The guest could take any, but a spec that runc refuses should not come to depend on us.
pub fn sysctls(linux: &Linux) -> Result<BTreeMap<String, String>> {
    let translate = |(name, value): (&String, &String)| {
        let path = sysctl_path(name);
        let kind = match path.as_str() {
            _ if path.split('/').any(|part| part == "..") => None,
            _ if IPC_SYSCTLS.iter().any(|prefix| path.starts_with(prefix)) => Some(Kind::Ipc),
            _ if path.starts_with("net/") => Some(Kind::Network),
            _ if path.starts_with("user/") => Some(Kind::User),
            "kernel/domainname" => Some(Kind::Uts),
            _ => None,
        };
        ensure!(
            kind.is_some_and(|kind| has(linux, kind)),
            "sysctl {name:?} is not in a separate kernel namespace"
        );
        Ok((path, value.clone()))
    };
    linux.sysctl().iter().flatten().map(translate).collect()
}

/// As in sysctl.d(5): the first separator says whether dots or slashes divide the name.
fn sysctl_path(name: &str) -> String {
    if name.chars().find(|c| matches!(c, '.' | '/')) == Some('/') {
        return name.to_owned();
    }
    name.split('.').map(|part| part.replace('/', ".")).collect::<Vec<_>>().join("/")
}

pub fn time_offsets(linux: &Linux) -> Result<Option<String>> {
    let mut text = String::new();
    for (clock, offset) in linux.time_offsets().iter().flatten() {
        ensure!(has(linux, Kind::Time), "linux.timeOffsets needs a time namespace; add one");
        ensure!(
            matches!(clock.as_str(), "monotonic" | "boottime"),
            "linux.timeOffsets: {clock:?} is no clock; use monotonic or boottime"
        );
        text += &format!(
            "{clock} {} {}\n",
            offset.secs().unwrap_or_default(),
            offset.nanosecs().unwrap_or_default()
        );
    }
    Ok((!text.is_empty()).then_some(text))
}

//! Refuses a container that shares a namespace in a way that two kernels cannot honour.
//!
//! Each container has its own copy of the network stack, so a firewall that one sets would let its
//! neighbours' traffic through, and a shared IPC namespace would share nothing. A privileged
//! container may need `NET_ADMIN` only for its own containers, so it is judged by the rules it sets.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use agentvm_sys::process::CloneFlags;
use anyhow::{Result, bail, ensure};

use crate::container::{Container, Locked, Record, Status, Store, procfs};
use crate::plan::Plan;

/// How containerd, CRI-O and Podman mark the container that only holds a pod's namespaces.
const CONTAINER_TYPES: [&str; 2] =
    ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];
/// That container's programs, for the engines that do not mark it.
const INFRA_COMMANDS: [&[&str]; 2] = [&["/pause"], &["/catatonit", "-P"]];
const POD_IDS: [&str; 2] = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];
/// A container that Kubernetes restarts has a new id, and keeps its name.
const NAMES_IN_POD: [&str; 2] =
    ["io.kubernetes.cri.container-name", "io.kubernetes.container.name"];

/// To be called once the container is stored, so that of two that start together, one sees the other.
pub fn check(store: &Store, container: &mut Locked<Container>, plan: &Plan) -> Result<()> {
    let joined = |kind| plan.namespaces.joined.iter().find(|it| it.kind == kind);
    if let Some(ipc) = joined(CloneFlags::CLONE_NEWIPC) {
        check_ipc(store, &container.record, &ipc.path)?;
    }
    match joined(CloneFlags::CLONE_NEWNET) {
        Some(network) if !container.record.settings.separate_network_stacks => {
            check_network(store, container, &network.path)
        }
        _ => Ok(()),
    }
}

fn check_ipc(store: &Store, record: &Record, path: &Path) -> Result<()> {
    if names_a_pod(record) || !belongs_to_a_container(path) {
        return Ok(());
    }
    let namespace = fs::metadata(path)?.ino();
    let is_its_pod = |other: &Container| {
        is_infra(&other.record) && namespace_of(other, "ipc") == Some(namespace)
    };
    ensure!(
        store.list()?.iter().any(is_its_pod),
        "sharing another container's ipc namespace is not supported: its shared memory, \
         semaphores and queues are in another kernel; drop --ipc container:, or use exec"
    );
    Ok(())
}

fn check_network(store: &Store, container: &mut Locked<Container>, path: &Path) -> Result<()> {
    // A namespace that cannot be opened is reported when it is entered.
    let Ok(namespace) = fs::metadata(path).map(|it| it.ino()) else { return Ok(()) };
    // Podman makes one of these for each container, and names another's by its process.
    let is_new = path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"netns-"));
    if is_new || namespace == procfs::namespace("self", "net")? {
        return Ok(());
    }
    container.record.joined_network = Some(namespace);
    container.save()?;

    let record = &container.record;
    let mut others = store.list()?;
    others.retain(|other| other.record.id != record.id && is_in_network(other, namespace));
    if let Some(other) = others.iter().find(|other| refuses_neighbour(other)) {
        return refuse(
            &format!("the container {:.63}", name_in_pod(&other.record)),
            "this container",
        );
    }
    if record.watches_firewall {
        container.record.has_neighbours =
            !others.is_empty() || names_a_pod(record) || belongs_to_a_container(path);
        container.save()?;
    }

    let record = &container.record;
    let earlier = others.iter().find_map(|it| it.record.firewall_of.clone());
    // Podman marks no infra container, and its command can be any. A pod's members join it by its PID.
    let is_joined = |other: &Record| {
        let by_pid = other.monitor.is_some_and(|it| path.starts_with(format!("/proc/{}", it.pid)));
        by_pid && names_a_pod(record) && !other.may_set_firewall
    };
    let (infra, members): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|other| is_infra(&other.record) || is_joined(&other.record));
    let name = name_in_pod(record);
    let with_firewall = members.iter().find(|it| it.record.may_set_firewall);
    let with_firewall = with_firewall.map(|it| name_in_pod(&it.record));
    if let Some(other) = with_firewall.or(earlier.filter(|earlier| *earlier != name)) {
        return refuse(&format!("the container {other:.63}"), "this container");
    }
    if !record.may_set_firewall {
        return Ok(());
    }
    if let Some(other) = members.first() {
        let other = name_in_pod(&other.record);
        return refuse("this container", &format!("the container {other:.63}"));
    }
    if infra.is_empty() && !names_a_pod(record) && belongs_to_a_container(path) {
        return refuse("this container", "the other container");
    }
    // An init container's rules are meant for the containers that start after it has gone.
    for infra in infra {
        let mut infra = infra.lock()?;
        infra.record.firewall_of = Some(name.clone());
        infra.save()?;
    }
    Ok(())
}

/// Tells a privileged container that it gets a neighbour, and returns whether it has set a firewall.
fn refuses_neighbour(other: &Container) -> bool {
    // One that is being created has set no rule, and finds us by itself.
    other.record.watches_firewall
        && other.record.status != Status::Creating
        && other.monitor().and_then(|monitor| monitor.add_neighbour()).is_ok_and(|added| !added)
}

fn refuse(with_firewall: &str, neighbour: &str) -> Result<()> {
    bail!(
        "sharing a network namespace with a container that has NET_ADMIN is not supported: the \
         firewall, routes and tunnels of {with_firewall} would not apply to {neighbour}, which has \
         another kernel; run the one with NET_ADMIN under runc, or set \
         separate_network_stacks = true in config.toml"
    )
}

/// Whether `path` is `/proc/PID/ns/KIND`, for a process that does not share our mounts.
fn belongs_to_a_container(path: &Path) -> bool {
    let mounts = fs::metadata(path.with_file_name("mnt")).map(|it| it.ino());
    path.starts_with("/proc")
        && mounts.is_ok_and(|it| procfs::namespace("self", "mnt").is_ok_and(|own| own != it))
}

fn is_in_network(container: &Container, namespace: u64) -> bool {
    let record = &container.record;
    match record.joined_network {
        // Its monitor may not have been forked, or may not have joined yet.
        Some(joined) if record.status == Status::Creating => joined == namespace,
        _ => namespace_of(container, "net") == Some(namespace),
    }
}

fn namespace_of(container: &Container, kind: &str) -> Option<u64> {
    let monitor = container.record.monitor.filter(|_| container.status() != Status::Stopped)?;
    procfs::namespace(monitor.pid, kind).ok()
}

fn is_infra(record: &Record) -> bool {
    let is_marked = annotation(record, &CONTAINER_TYPES).is_some_and(|it| it == "sandbox");
    let has_its_command = INFRA_COMMANDS.iter().any(|command| record.process.args == *command);
    (is_marked || has_its_command) && !record.may_set_firewall
}

fn names_a_pod(record: &Record) -> bool {
    annotation(record, &POD_IDS).is_some()
}

fn name_in_pod(record: &Record) -> String {
    annotation(record, &NAMES_IN_POD).cloned().unwrap_or_else(|| record.id.to_string())
}

fn annotation<'a>(record: &'a Record, keys: &[&str]) -> Option<&'a String> {
    keys.iter().find_map(|&key| record.annotations.get(key))
}

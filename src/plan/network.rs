//! What the broker and the socket relay are told of the spec.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agentvm_protocol::spec::{Container, MountSource};
use agentvm_sys::process::CloneFlags;
use rustix::thread::CapabilitySet;

use super::{Namespaces, ViewMount, ViewSource};

/// These decide who may ping and listen, which the broker does in the namespace.
const SHARED_SYSCTLS: [&str; 2] =
    ["net/ipv4/ip_unprivileged_port_start", "net/ipv4/ping_group_range"];

/// Whoever can connect to one of these can run a privileged container on the host.
const ENGINE_SOCKETS: [&str; 6] = [
    "buildkitd.sock",
    "containerd.sock",
    "cri-dockerd.sock",
    "crio.sock",
    "docker.sock",
    "podman.sock",
];

/// The spec's network settings and mounted Unix sockets.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    /// To set in the namespace as well as in the guest.
    pub sysctls: BTreeMap<String, String>,
    /// The guest's number for each mounted Unix socket, and its path in the view.
    pub unix_sockets: Vec<(u16, PathBuf)>,
    /// Whether one of those is named as a container engine's is.
    pub has_engine_socket: bool,
    /// Whether the container was given `NET_ADMIN`. A privileged one, such as Docker-in-Docker,
    /// does not count, since it may need that for its own containers. Its rules are watched instead.
    pub may_set_firewall: bool,
}

pub fn translate(
    guest: &Container,
    view: &[ViewMount],
    namespaces: &Namespaces,
    is_privileged: bool,
) -> Network {
    // That is how engines name the namespace of another container, or of the host.
    let is_borrowed = namespaces
        .joined
        .iter()
        .any(|joined| joined.kind == CloneFlags::CLONE_NEWNET && joined.path.starts_with("/proc"));
    let mut sysctls = guest.sysctls.clone();
    sysctls.retain(|name, _| !is_borrowed && SHARED_SYSCTLS.contains(&name.as_str()));

    let unix_sockets: Vec<_> = (guest.mounts.iter())
        .filter_map(|mount| match mount.source {
            MountSource::HostSocket { number } => Some((number, mount.destination.clone())),
            _ => None,
        })
        .collect();
    let has_engine_socket = engine_socket(view, &unix_sockets).is_some();
    let has_net_admin = guest.process.capabilities.bounding & CapabilitySet::NET_ADMIN.bits() != 0;
    Network {
        sysctls,
        unix_sockets,
        has_engine_socket,
        may_set_firewall: has_net_admin && !is_privileged,
    }
}

/// Whether a socket is named as a container engine's is.
pub fn is_engine_socket(path: &Path) -> bool {
    ENGINE_SOCKETS.iter().any(|name| path.ends_with(name))
}

/// The host's path of a mounted socket that is named as a container engine's is.
pub fn engine_socket<'a>(view: &'a [ViewMount], sockets: &[(u16, PathBuf)]) -> Option<&'a Path> {
    view.iter().find_map(|ViewMount { destination, source }| {
        let ViewSource::Bind { path, .. } = source else { return None };
        let is_socket = sockets.iter().any(|(_, socket)| socket == destination);
        (is_socket && (is_engine_socket(path) || is_engine_socket(destination))).then_some(&**path)
    })
}

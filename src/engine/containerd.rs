//! containerd, by itself and under Kubernetes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{Client, ContainerFacts, Engine, Identity, Presence};
use crate::container::ContainerInfo;

/// The [`Engine`] for containers of `ctr` and `nerdctl`.
pub struct Containerd;

impl Engine for Containerd {
    fn name(&self) -> &'static str {
        "containerd"
    }

    fn identify(&self, facts: &ContainerFacts<'_>) -> Option<Identity> {
        let name = facts.annotations.get("nerdctl/name").cloned();
        namespace(facts.bundle).map(|_| Identity { name, ..Identity::default() })
    }

    fn exists(&self, info: &ContainerInfo) -> Presence {
        Presence::from_search(is_listed(info))
    }
}

/// The [`Engine`] for containers that containerd runs for a kubelet.
pub struct Kubernetes;

impl Engine for Kubernetes {
    fn name(&self) -> &'static str {
        "kubernetes"
    }

    /// The name is `NAMESPACE/POD/CONTAINER`, and `NAMESPACE/POD` for the pod's own sandbox.
    fn identify(&self, facts: &ContainerFacts<'_>) -> Option<Identity> {
        let name = facts.joined([
            "io.kubernetes.cri.sandbox-namespace",
            "io.kubernetes.cri.sandbox-name",
            "io.kubernetes.cri.container-name",
        ]);
        (namespace(facts.bundle)? == "k8s.io").then(|| Identity { name, ..Identity::default() })
    }

    fn exists(&self, info: &ContainerInfo) -> Presence {
        Containerd.exists(info)
    }

    fn check_restart(&self, _: &ContainerInfo) -> Result<()> {
        bail!("Kubernetes never starts a container again")
    }
}

/// The namespace of a bundle at `STATE/io.containerd.runtime.v2.task/NAMESPACE/ID`.
pub fn namespace(bundle: &Path) -> Option<&str> {
    let folder = bundle.parent()?;
    folder.parent()?.ends_with("io.containerd.runtime.v2.task").then_some(())?;
    folder.file_name()?.to_str()
}

/// Asks the daemon whose socket is in the state folder that held the bundle, as it is by default.
fn is_listed(info: &ContainerInfo) -> Result<bool> {
    // Whoever made such a rootfs may run it again, whatever containerd has forgotten.
    ensure!(info.rootfs.starts_with(&info.bundle), "the rootfs is not containerd's own");
    let place = namespace(&info.bundle).zip(info.bundle.ancestors().nth(3));
    let (namespace, state) = place.context("the bundle is not containerd's own")?;
    let socket = state.join("containerd.sock");
    ensure!(socket.exists(), "containerd is not listening at {}", socket.display());
    let listed = Client::new("ctr").run(&[
        &format!("--address={}", socket.display()),
        &format!("--namespace={namespace}"),
        "--timeout=15s",
        "containers",
        "list",
        "--quiet",
    ])?;
    Ok(listed.lines().any(|id| id == info.id.as_str()))
}

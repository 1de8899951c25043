//! What is stored of a container, and what is told of it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use agentvm_protocol::spec::Process;
use agentvm_sys::process::Child;
use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::id::Id;
use super::procfs;
use crate::fs::NamedPath;
use crate::jail::cgroup::Cgroup;
use crate::jail::labels::Labels;
use crate::plan::confinement::Reach;
use crate::plan::{Allocation, Hooks, OCI_VERSION, Plan, Settings, Shape};

const VERSION: u32 = 1;
/// Where the start time is among [`procfs::stat_fields`].
const STARTED_FIELD: usize = 19;

/// The stored state of a container. Podman passes no flags to later commands, so this holds all
/// that they need.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub id: Id,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    /// RFC 3339.
    pub created: String,
    pub annotations: BTreeMap<String, String>,
    /// What the container is for as long as its monitor lives.
    pub status: Status,
    /// While it is paused, whether it had been started.
    pub was_started: bool,
    pub monitor: Option<ProcessId>,
    pub cgroup: Cgroup,
    pub settings: Settings,
    pub shape: Shape,
    /// `None` for a sandbox that agentvm 0.1.0 started.
    #[serde(default)]
    pub allocation: Option<Allocation>,
    /// Whether an update that came during a pause has yet to be applied.
    #[serde(default)]
    pub is_resizing: bool,
    /// The memory that the workload had in use when it was last paused.
    #[serde(default)]
    pub held_at_pause: Option<u64>,
    pub hooks: Hooks,
    /// The first process, which is the template for execs.
    pub process: Process,
    /// A mounted engine socket hands the host to the guest.
    pub has_engine_socket: bool,
    /// Whether it has `NET_ADMIN`, and is not privileged.
    #[serde(default)]
    pub may_set_firewall: bool,
    /// Whether it is privileged, and its monitor knows if it has set a firewall.
    #[serde(default)]
    pub watches_firewall: bool,
    /// Whether it is such a one, and has joined a pod's or another container's network.
    #[serde(default)]
    pub has_neighbours: bool,
    /// The inode of a network namespace that it may share with other containers.
    #[serde(default)]
    pub joined_network: Option<u64>,
    /// For a pod's infra container: the container of the pod that has had `NET_ADMIN`.
    #[serde(default)]
    pub firewall_of: Option<String>,
    /// What the rules for Unix sockets name inside its writable mounts.
    #[serde(default)]
    pub named_sockets: Vec<NamedPath>,
    #[serde(default)]
    pub hostname: String,
    /// The folders of its mounts under review.
    #[serde(default)]
    pub reviewed: Vec<PathBuf>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub private_disks: Vec<PrivateDisk>,
    /// Whether it gets its machine only when it is started, from a snapshot.
    #[serde(default)]
    pub starts_from_snapshot: bool,
    /// The parts of `linux.resources` that `update` has set.
    #[serde(default)]
    pub updated_limits: serde_json::Value,
    #[serde(default)]
    pub labels: Labels,
    /// Present under a profile.
    #[serde(default, rename = "guard")]
    pub profile_state: Option<ProfileState>,
}

/// One of a container's disks for private folders.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrivateDisk {
    /// In the view.
    pub name: String,
    /// On the host.
    pub file: PathBuf,
    /// Where the container has the folders on it.
    pub folders: Vec<PathBuf>,
    /// See [`Plan::mount_points`].
    pub mount_points: Vec<(PathBuf, PathBuf)>,
}

/// What later commands need to know of a container that runs under a profile.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProfileState {
    /// Placeholders, and where the CA is. Every exec gets them too.
    pub variables: Vec<(String, String)>,
    /// The engine's, if no guest can write it.
    pub resolv_conf: Option<PathBuf>,
    /// What the profile allowed at the start. A fork's copy may be allowed no more.
    #[serde(default)]
    pub reach: Option<Reach>,
    /// Whether the profile's mode was `ask` at the start.
    #[serde(default)]
    pub asks: bool,
}

/// A container's status, as the OCI spec names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A process's number and start time, which tell it from a later one with the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    started: u64,
}

impl ProcessId {
    pub fn of(pid: Pid) -> Result<Self> {
        let pid = pid.as_raw_nonzero().get();
        let stat = std::fs::read(format!("/proc/{pid}/stat"))?;
        let stat = String::from_utf8_lossy(&stat);
        let started = procfs::stat_fields(&stat).nth(STARTED_FIELD).and_then(|it| it.parse().ok());
        Ok(Self {
            pid,
            started: started.with_context(|| format!("read the start time of process {pid}"))?,
        })
    }

    /// The process, unless it has ended. An error means that we lack the means to tell.
    pub fn find(self) -> Result<Option<Child>> {
        let Some(pid) = Pid::from_raw(self.pid) else { return Ok(None) };
        let look = || -> Result<_> {
            let process = Child::open(pid)?;
            let is_alive = Self::of(pid)? == self && !process.ends_within(Duration::ZERO)?;
            Ok(is_alive.then_some(process))
        };
        match look() {
            Err(error) if proves_absence(&error) => Ok(None),
            found => found.with_context(|| format!("look for process {}", self.pid)),
        }
    }
}

/// `EINVAL` means that the number is now a thread's.
fn proves_absence(error: &anyhow::Error) -> bool {
    let number = error.downcast_ref().and_then(std::io::Error::raw_os_error);
    matches!(number, Some(libc::ESRCH | libc::ENOENT | libc::EINVAL))
}

/// The output of `state` and `list`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct State<'a> {
    pub oci_version: &'static str,
    pub id: &'a Id,
    pub pid: i32,
    pub status: Status,
    pub bundle: &'a PathBuf,
    pub rootfs: &'a PathBuf,
    pub created: &'a str,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: &'a BTreeMap<String, String>,
    pub owner: String,
}

impl Record {
    pub fn new(
        id: Id,
        (bundle, annotations): (PathBuf, BTreeMap<String, String>),
        plan: &Plan,
        settings: Settings,
        cgroup: Cgroup,
    ) -> Self {
        Self {
            version: VERSION,
            id,
            bundle,
            rootfs: plan.view.root.clone(),
            created: humantime::format_rfc3339_nanos(std::time::SystemTime::now()).to_string(),
            annotations,
            status: Status::Creating,
            was_started: false,
            monitor: None,
            cgroup,
            settings,
            shape: plan.shape,
            allocation: Some(plan.allocation.clone()),
            is_resizing: false,
            held_at_pause: None,
            hooks: plan.hooks.clone(),
            process: plan.guest.process.clone(),
            has_engine_socket: plan.network.has_engine_socket,
            may_set_firewall: plan.network.may_set_firewall,
            watches_firewall: plan.guest.watches_firewall,
            has_neighbours: false,
            joined_network: None,
            firewall_of: None,
            named_sockets: Vec::new(),
            hostname: plan.guest.hostname.clone(),
            reviewed: Vec::new(),
            private_disks: Vec::new(),
            starts_from_snapshot: false,
            updated_limits: serde_json::Value::Null,
            labels: Labels::default(),
            profile_state: None,
        }
    }

    /// The RAM, in MiB, and the vCPUs that the container has of its VM.
    pub fn guest_size(&self) -> (u32, u8) {
        let (shape, allocation) = (self.shape, self.allocation.as_ref());
        allocation
            .map_or((shape.memory_mib, shape.vcpus), |it| (it.ram_mib(shape), it.vcpus(shape)))
    }

    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(json)?;
        ensure!(
            version == VERSION,
            "the state has format {version}, from a newer agentvm; use that one"
        );
        Ok(serde_json::from_slice(json)?)
    }

    pub(super) fn state(&self, status: Status) -> State<'_> {
        State {
            oci_version: OCI_VERSION,
            id: &self.id,
            pid: self
                .monitor
                .filter(|_| status != Status::Stopped)
                .map_or(0, |monitor| monitor.pid),
            status,
            bundle: &self.bundle,
            rootfs: &self.rootfs,
            created: &self.created,
            annotations: &self.annotations,
            owner: String::new(),
        }
    }

    /// What a hook reads. One that runs inside the container sees its process as `pid_inside`.
    pub fn hook_state(&self, status: Status, pid_inside: Option<i32>) -> Result<String> {
        let State { oci_version, id, pid, bundle, annotations, .. } = self.state(status);
        let mut state = serde_json::json!({
            "ociVersion": oci_version,
            "id": id,
            "status": status,
            "bundle": bundle,
        });
        if status != Status::Stopped {
            state["pid"] = pid_inside.unwrap_or(pid).into();
        }
        if !annotations.is_empty() {
            state["annotations"] = serde_json::to_value(annotations)?;
        }
        Ok(state.to_string())
    }
}

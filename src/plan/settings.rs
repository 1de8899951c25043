//! What the host's owner has chosen.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Profile, SnapshotMode};

/// The host's configuration with its defaults filled in, as it applies to one container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub backend: BackendKind,
    /// The guest's uncompressed kernel.
    pub kernel: PathBuf,
    /// The emulator's program.
    pub qemu: PathBuf,
    /// Holds templates and compiled seccomp filters. All of it can be made again.
    pub cache_dir: PathBuf,
    /// Holds what outlives containers, in a folder for each.
    #[serde(default)]
    pub data_dir: PathBuf,
    /// How much of the disk one container's snapshots and undo log may take.
    #[serde(default)]
    pub snapshot_limit_mib: u32,
    pub templates: bool,
    pub max_vcpus: u8,
    /// RAM for a container that has no memory limit.
    pub default_memory_mib: Option<u32>,
    /// How long a guest keeps its page cache while it is idle.
    #[serde(default)]
    pub page_cache_timeout: Duration,
    /// Whether a container with `NET_ADMIN` may share a network, though its rules hold only for itself.
    #[serde(default)]
    pub separate_network_stacks: bool,
    /// The host's sockets, and folders of them, that may be reached through a mounted folder.
    #[serde(default)]
    pub sockets: Vec<PathBuf>,
    /// The one that the engine's runtime names. Without one, nothing is restricted.
    #[serde(default)]
    pub profile: Option<Profile>,
}

impl Settings {
    /// Whether a snapshot is taken at each of an agent's turns.
    pub fn snapshots_turns(&self) -> bool {
        self.profile.as_ref().is_some_and(|it| it.snapshots == SnapshotMode::Turns)
    }
}

/// What runs the guest's CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Kvm,
    Emulator,
}

impl BackendKind {
    /// What a sandbox's host processes may need beside the guest's RAM, with a full table of files.
    pub fn host_overhead_mib(self) -> u32 {
        match self {
            Self::Kvm => 192,
            Self::Emulator => 384,
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kvm => "kvm",
            Self::Emulator => "emulator",
        })
    }
}

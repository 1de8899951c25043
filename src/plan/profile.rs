//! A named set of restrictions from the host's configuration.

use serde::{Deserialize, Serialize};

use crate::policy::Policy;

/// A named set of restrictions: a network policy, the mounts to review and the files to hide.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    /// Not stored: only `create` needs it, and a command or a proxy's URL may hold a password.
    #[serde(skip)]
    pub policy: Policy,
    /// Paths in the container. With any, all writable mounts are reviewed, unless they are `direct`.
    pub review: Vec<String>,
    /// Paths in the container whose mounts are written directly, in spite of `review`.
    #[serde(default)]
    pub direct: Vec<String>,
    /// Patterns for the files that the container does not see.
    pub hide: Vec<String>,
    /// The folders that live on a disk in the guest: from the project, from `~/` or from `/`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub private: Vec<String>,
    #[serde(default)]
    pub snapshots: SnapshotMode,
}

/// When a container's snapshots are taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SnapshotMode {
    /// Only when the owner asks.
    #[default]
    Manual,
    /// Also at each turn of an agent, if files have changed.
    Turns,
}

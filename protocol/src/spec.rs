//! Describes what the guest is asked to run: the OCI spec, checked by the host and reduced to the
//! kernel's terms.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use agentvm_sys::hook::Hook;
use serde::{Deserialize, Serialize};

/// All that guest-init needs to build the container and run its first process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub process: Process,
    pub hostname: String,
    pub domainname: Option<String>,
    pub read_only_root: bool,
    /// `MS_SHARED` or its kin, perhaps with `MS_REC`; or 0.
    pub root_propagation: u64,
    pub mounts: Vec<Mount>,
    pub devices: Vec<Device>,
    pub masked_paths: Vec<PathBuf>,
    pub read_only_paths: Vec<PathBuf>,
    /// Paths below `/proc/sys`, and their values.
    pub sysctls: BTreeMap<String, String>,
    pub limits: Limits,
    /// The instructions of a `BPF_PROG_TYPE_CGROUP_DEVICE` program.
    pub device_filter: Vec<u64>,
    pub seccomp: Option<SeccompFilter>,
    pub personality: Option<u64>,
    /// The text of `/proc/PID/timens_offsets`.
    pub time_offsets: Option<String>,
    pub start_hooks: Vec<Hook>,
    /// What those hooks read on their standard input.
    pub hook_state: String,
    /// How long the guest keeps its page cache while it is idle.
    #[serde(default)]
    pub page_cache_timeout: Duration,
    pub report_timeline: bool,
    /// Whether the host has a [relay](crate::sockets) for Unix sockets.
    #[serde(default)]
    pub relays_sockets: bool,
    /// Whether to send [`GuestMessage::FirewallSet`](crate::GuestMessage::FirewallSet).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub watches_firewall: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub additions: Vec<Addition>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub private_disks: Vec<PrivateDisk>,
    /// In the order in which to register them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub binfmt_handlers: Vec<BinfmtHandler>,
}

/// The file in a volume that holds a nested engine's storage. Its name has the format's version.
pub const ENGINE_DISK: &str = "agentvm-disk-v1.ext4";

/// A file of the host's that holds an ext4, with folders of the container on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrivateDisk {
    /// In the host's tree. It is formatted if it is empty.
    pub file: PathBuf,
    pub folders: Vec<PrivateFolder>,
}

/// One folder on a [`PrivateDisk`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrivateFolder {
    pub destination: PathBuf,
    /// Where it is on the disk.
    pub path: PathBuf,
    /// `MOUNT_ATTR_*` bits.
    pub attributes: u64,
    /// A new folder starts as a copy of what it hides.
    pub copy_up: bool,
    /// Otherwise the folder is left out if the one that is to hold it is missing.
    pub makes_parents: bool,
}

/// One of the host's `binfmt_misc` handlers, which names the interpreter for a kind of program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BinfmtHandler {
    pub name: String,
    pub pattern: BinfmtPattern,
    /// A path in the container, or with the flag `F`, in the host's tree.
    pub interpreter: PathBuf,
    pub flags: String,
}

impl BinfmtHandler {
    /// Whether the kernel opens the interpreter once, so that no image needs to have it.
    pub fn is_fixed(&self) -> bool {
        self.flags.contains('F')
    }
}

/// Says which programs a [`BinfmtHandler`] runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BinfmtPattern {
    Extension(String),
    /// An empty mask compares every bit.
    Magic {
        offset: u32,
        bytes: Vec<u8>,
        mask: Vec<u8>,
    },
}

/// Files that the container sees in one directory, though they are not in its image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Addition {
    /// Nothing is added until the container has this directory.
    pub directory: PathBuf,
    pub files: Vec<AddedFile>,
    /// Whether the containers that run inside this one see them too.
    pub is_for_nested: bool,
}

/// One file of an [`Addition`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AddedFile {
    /// From the addition's directory.
    pub path: PathBuf,
    /// Where its contents are in the host's tree.
    pub source: PathBuf,
    pub kind: AddedFileKind,
}

/// Says how an [`AddedFile`] appears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AddedFileKind {
    /// At the end of the container's own file, if there is one.
    Appended,
    /// As a file, unless the container has one of that name.
    Listed,
    /// Likewise, but only to a program that asks for it by name.
    Unlisted,
}

/// The workload's resource limits, as files of its cgroup and what to write to them.
pub type Limits = BTreeMap<String, String>;

/// The name in [`Limits`] for the guest's RAM. A guest of a fixed size is never sent it.
pub const RAM_MIB: &str = "ram-mib";
/// The same for the part of that RAM to which the workload may swap.
pub const SWAP_MIB: &str = "swap-mib";

/// One mount that guest-init makes in the container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub destination: PathBuf,
    pub source: MountSource,
    /// `MOUNT_ATTR_*` bits.
    pub attributes: u64,
    /// `MS_SHARED` or its kin, perhaps with `MS_REC`; or 0.
    pub propagation: u64,
}

/// Says where a mount's contents come from: the host, or the guest itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MountSource {
    /// What the host has mounted at the same path of the tree that it serves.
    Host,
    /// Likewise, but a Unix socket, which the host knows by this number.
    HostSocket { number: u16 },
    /// A mount of the host's that came along below another. It is left out if it has gone.
    HostBelow,
    /// A folder that an earlier mount has put at this path of the container.
    Alias { path: PathBuf },
    /// A file system of the guest's own.
    Guest {
        kind: String,
        options: Vec<String>,
        /// Start with a copy of what the mount hides.
        copy_up: bool,
    },
}

/// A device node that guest-init makes in the container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub path: PathBuf,
    /// The file's type and permissions.
    pub mode: u32,
    pub major: u32,
    pub minor: u32,
    pub uid: u32,
    pub gid: u32,
}

/// The container's seccomp profile, compiled to classic BPF.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SeccompFilter {
    /// Each is a `struct sock_filter`, read as a little-endian number.
    pub program: Vec<u64>,
    pub flags: u32,
}

/// A program to run in the container, with its user, limits and descriptors.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub cwd: PathBuf,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub umask: Option<u32>,
    pub capabilities: Capabilities,
    pub rlimits: Vec<Rlimit>,
    pub no_new_privileges: bool,
    pub oom_score_adj: Option<i32>,
    pub scheduler: Option<Scheduler>,
    /// As ioprio_set(2) takes it.
    pub io_priority: Option<i32>,
    pub cpu_affinity: Option<Vec<usize>>,
    /// A group below the container's own to run in.
    pub cgroup: Option<PathBuf>,
    /// What the process finds open, by number.
    pub descriptors: Vec<Descriptor>,
    /// Its terminal adds no carriage return to a newline, since the caller's own terminal does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_bare_newlines: bool,
}

/// A process's five capability sets. Each is a mask, by capability number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

/// One resource limit of a process, as setrlimit(2) takes it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rlimit {
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

/// A process's scheduling policy, as the fields of sched_setattr(2).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scheduler {
    pub policy: u32,
    pub flags: u64,
    pub nice: i32,
    pub priority: u32,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
}

/// Says what a new process finds open at one descriptor number. The stream with that number, if
/// there is one, leads to the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Descriptor {
    Null,
    /// A pipe to read.
    Input,
    /// A pipe to write.
    Output,
    /// A stream socket.
    Duplex,
    /// The controlling terminal.
    Terminal(WindowSize),
    /// A copy of the descriptor before it, so that what the two carry stays in order.
    Previous,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

impl From<WindowSize> for rustix::termios::Winsize {
    fn from(size: WindowSize) -> Self {
        Self { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
    }
}

//! Defines the JSON messages that the two ends send to each other. Saved guests speak them, so
//! their names on the wire must not change.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rustix::rand::GetRandomFlags;
use serde::{Deserialize, Serialize};

use crate::spec::{Container, Limits, Process, WindowSize};

/// The number that the host gives a request, and that the answer repeats. A process keeps the
/// number of the request that started it.
pub type Ticket = u32;

/// The container's first process.
pub const INIT: Ticket = 0;

/// The name in [`GuestMessage::Stats`] for records of `/dev/kmsg`.
pub const KERNEL_LOG: &str = "kmsg";

/// The name in [`GuestMessage::Stats`] for a [`ProcessList`](crate::processes::ProcessList) as JSON.
pub const PROCESS_LIST: &str = "processes";

/// A request or a notice from the monitor to guest-init.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostMessage {
    /// Begins a conversation, or goes on with one after [`HostMessage::Quiesce`].
    Attach(Attach),
    /// Freeze the workload and flush its files. The host then sends nothing until it attaches.
    Quiesce,
    /// The time since the Unix epoch. That of [`Attach`] grew stale while the guest was restored,
    /// or the host's clock has since been stepped or changed its rate.
    Clock(Duration),
    /// The time since the Unix epoch. Sent only in answer to [`GuestMessage::ClockQuery`], whose
    /// `asked` it repeats, so a guest that an earlier release saved never gets it.
    ClockAnswer {
        asked: Duration,
        now: Duration,
    },
    /// The host is short of memory. Sent only in answer to [`GuestMessage::CacheIdle`], so a guest
    /// that an earlier release saved never gets it.
    DropCache,
    /// Build the container, and leave its process waiting. The answer has the ticket [`INIT`].
    Create(Box<Container>),
    Start {
        ticket: Ticket,
    },
    /// Run another process in the container.
    Spawn {
        ticket: Ticket,
        process: Box<Process>,
    },
    Signal {
        process: Ticket,
        number: i32,
    },
    /// Signal every process in the container.
    SignalAll {
        number: i32,
    },
    Resize {
        process: Ticket,
        size: WindowSize,
    },
    Update {
        ticket: Ticket,
        limits: Limits,
    },
    Stats {
        ticket: Ticket,
        /// Asks for the file [`KERNEL_LOG`] instead, from this record on. It is not a message of
        /// its own because a guest that an earlier release saved ignores only unknown fields.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        kernel_log_from: Option<u64>,
        /// Asks for the file [`PROCESS_LIST`] instead. It is a field for the same reason.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        lists_processes: bool,
    },
}

/// Tells a guest that a host is listening, and gives it the time and fresh entropy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attach {
    /// The time since the Unix epoch.
    pub clock: Duration,
    /// Entropy, so that clones of one snapshot are strangers.
    pub seed: [u8; 32],
    /// Whether this host end is new, and so knows nothing of the guest's streams.
    pub is_new: bool,
    /// Present if the guest goes on in a sandbox that was there before it.
    #[serde(rename = "revival", default, skip_serializing_if = "Option::is_none")]
    pub resume: Option<ResumeOptions>,
}

/// Tells a guest from a snapshot how to fit into the running sandbox that it is resumed in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResumeOptions {
    /// The execs that the host still relays. Others run on, unheard.
    pub execs: Vec<Ticket>,
    /// A new name, for a copy.
    pub hostname: Option<String>,
}

impl Attach {
    pub fn now(is_new: bool) -> std::io::Result<Self> {
        let mut seed = [0; 32];
        rustix::rand::getrandom(&mut seed, GetRandomFlags::empty())?;
        Ok(Self { clock: wall_clock(), seed, is_new, resume: None })
    }
}

/// The time since the Unix epoch.
pub fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// An answer or an event from guest-init to the monitor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GuestMessage {
    /// The guest has booted. One that is restored says nothing until the host attaches.
    Hello {
        version: u32,
    },
    /// The guest sends nothing more until the host attaches.
    Quiesced,
    /// The request succeeded. For a new process, its streams are open from here on.
    Done {
        ticket: Ticket,
    },
    Failed {
        ticket: Ticket,
        reason: String,
    },
    /// The workload's cgroup v2 files, by name.
    Stats {
        ticket: Ticket,
        files: BTreeMap<String, String>,
    },
    /// The process has ended, and all that it wrote has been sent.
    Exited {
        process: Ticket,
        code: u8,
    },
    /// The kernel has killed a process of the workload for lack of memory.
    OutOfMemory,
    /// The workload is idle, and the guest holds a page cache that it could do without.
    CacheIdle,
    /// The container has set a firewall rule for its network's own traffic.
    FirewallSet,
    /// Asks for the time. `asked` is a clock of the guest's, by which it times the answer.
    ClockQuery {
        asked: Duration,
    },
    /// A step of the timeline that has just been reached. Sent only under `--debug`.
    Step(String),
}

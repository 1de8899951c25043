//! The host's end of the control channel.
//!
//! The monitor is the process that the engine takes for the container, and a stand-in is the one
//! that it takes for an exec. Commands reach the monitor through a [`Client`].

mod client;
mod config;
pub mod exec_proxy;
mod host_processes;
mod last_words;
mod link;
mod machine_sockets;
mod oom;
mod peers;
mod processes;
mod serve;
mod steps;
mod streams;

pub use client::{Client, Reply, Request};
pub use config::{MonitorConfig, StartMode, syscalls};
pub use host_processes::HostProcesses;
pub use machine_sockets::MachineSockets;
pub use oom::{MemoryLimiter, OomTrigger};
pub use serve::serve;
pub use streams::{Streams, Terminal};

/// The exit code of a process that SIGKILL ended.
const KILLED: u8 = 137;
/// The exit code when the sandbox, and not the workload, has failed.
const BROKEN: u8 = 255;
const MAX_REASON_LEN: usize = 4096;

/// Bounds an error's text that may hold the guest's words.
fn clip_reason(mut reason: String) -> String {
    reason.truncate(reason.floor_char_boundary(MAX_REASON_LEN));
    reason
}

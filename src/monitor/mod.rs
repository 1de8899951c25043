//! The host's end of the control channel.
//!
//! The monitor is the process that the engine takes for the container, and a stand-in is the one
//! that it takes for an exec. Commands reach the monitor through a [`Client`].

mod client;
mod config;
pub mod exec_proxy;
mod failure;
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

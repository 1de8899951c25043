//! The monitor is the host's end of the control channel: it relays the container's streams, signals
//! and exit code.
//!
//! It is the process that the engine takes for the container, and an exec proxy is the one that
//! the engine takes for an exec. Commands reach the monitor through a `Client`.

mod channel;
mod client;
mod config;
pub(crate) mod exec_proxy;
mod failure;
mod firewall;
mod forwarding;
mod guest_processes;
mod host_clock;
mod host_memory;
mod host_processes;
mod log_tail;
mod machine_sockets;
mod oom;
mod peers;
mod serve;
mod streams;
mod timeline;

pub(crate) use client::{Client, Reply, Request};
pub(crate) use config::{MonitorConfig, StartMode, syscalls};
pub(crate) use host_clock::HostClock;
pub(crate) use host_memory::HostMemory;
pub(crate) use host_processes::HostProcesses;
pub(crate) use machine_sockets::MachineSockets;
pub(crate) use oom::OomReports;
pub(crate) use serve::serve;
pub(crate) use streams::{Streams, Terminal};

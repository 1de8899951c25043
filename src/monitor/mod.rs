//! The host's end of the control channel.
//!
//! The monitor is the process that the engine takes for the container, and a stand-in is the one
//! that it takes for an exec. Commands reach the monitor through a [`Client`].

mod client;
mod last_words;
mod link;
mod oom;
mod serve;
pub mod stand_in;
mod streams;

pub use client::{Client, Reply, Request};
pub use serve::{Opening, Parts, descriptors, serve, syscalls};
pub use streams::{Streams, Terminal};

/// The exit code of a process that SIGKILL ended.
const KILLED: u8 = 137;

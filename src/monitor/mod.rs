//! The host's end of the control channel.
//!
//! The monitor is the process that the engine takes for the container, and a stand-in is the one
//! that it takes for an exec. Commands reach the monitor through a [`Client`].

mod client;
mod crew;
mod last_words;
mod link;
mod oom;
mod parts;
mod peers;
mod processes;
mod serve;
pub mod stand_in;
mod steps;
mod streams;
mod succession;

pub use client::{Client, Reply, Request};
pub use crew::Crew;
pub use oom::{Ballast, Clamp};
pub use parts::{Opening, Parts, syscalls};
pub use serve::serve;
pub use streams::{Streams, Terminal};
pub use succession::Berth;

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

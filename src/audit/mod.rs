//! Records what a sandbox under a profile tried to reach, and how much it sent, in files that
//! outlive it.
//!
//! The broker has no paths, so the command opens the files and the broker only writes them.

mod counters;
mod files;
mod log;

pub use self::counters::{Traffic, TrafficCounter, TrafficCounters, traffic};
pub use self::log::{Entry, Log, Outcome, Reader, TrafficKind};

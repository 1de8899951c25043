//! Records what a sandbox under a profile tried to reach, and how much it sent, in files that
//! outlive it.
//!
//! The broker has no paths, so the command opens the files and the broker only writes them.

mod counters;
mod denied;
mod files;
mod log;
mod suggest;

pub(crate) use self::counters::{Traffic, traffic};
pub use self::counters::{TrafficCounter, TrafficCounters};
pub use self::denied::{DeniedHost, denied_hosts};
pub(crate) use self::log::Reader;
pub use self::log::{Entry, Log, Outcome, TrafficKind};
pub use suggest::suggestions;

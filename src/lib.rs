//! An OCI runtime that gives each container a light VM with its own kernel.
//!
//! Each module uses only those listed after it, which `tests/layers.rs` checks. A module is public
//! only if the program, a test or a fuzz target needs it. `docs/architecture.md` is the map.

pub mod cli;

pub mod launch;

pub mod host;

mod runtime;

pub mod undo;

pub mod private;

mod profile;
mod sandboxes;
mod usage;

mod engine;

mod container;

pub mod git;

pub mod snapshot;

mod monitor;

pub mod broker;
pub mod sockets;

pub mod audit;

pub mod machine;

pub mod fs;

mod stored;

pub mod jail;

pub mod arch;

pub mod plan;

pub mod policy;

pub mod debug_log;

mod atomic_file;
mod parallel;
mod progress;
mod removal;
mod stalls;

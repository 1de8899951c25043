//! An OCI runtime that gives each container a light VM with its own kernel.
//!
//! Each module uses only those listed after it. `docs/architecture.md` is the map.

pub mod cli;

pub mod undo;

pub mod host;

pub mod engine;

pub mod container;

pub mod review;

pub mod git;

pub mod snapshot;

pub mod monitor;

pub mod broker;

pub mod audit;

pub mod machine;

mod atomic_file;
pub mod fs;

mod stored;

pub mod jail;

pub mod plan;

pub mod policy;

mod parallel;
mod progress;

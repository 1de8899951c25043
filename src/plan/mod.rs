//! Turns `config.json` and the host's settings into work for the host and the guest. No I/O.

pub mod devices;
mod settings;

pub use settings::{BackendKind, Settings, Shape};

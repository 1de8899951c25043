//! Turns `config.json` and the host's settings into work for the host and the guest. No I/O.

mod settings;

pub use settings::{BackendKind, Settings, Shape};

//! The host's configuration, `setup` and `doctor`.

pub mod config;
pub mod text;

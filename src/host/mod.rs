//! The host's configuration, `setup` and `doctor`.

mod backend;
pub mod bench;
pub mod bug_report;
pub mod config;
pub mod debug;
pub mod doctor;
mod edit;
pub mod engines;
mod entry;
pub mod explain;
mod installation;
mod kernel;
pub mod paths;
pub mod profiles;
mod program;
pub mod report;
pub mod root_sandboxes;
mod self_test;
pub mod setup;
mod text;
mod toml;

use std::path::{Path, PathBuf};

pub use self::kernel::base_version as guest_kernel_version;

/// Searches `$PATH`, and the folders that a user's may lack. An absolute path is only checked.
pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let usual = ["/usr/local/bin", "/usr/bin", "/usr/local/sbin", "/usr/sbin"].map(PathBuf::from);
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    folders.chain(usual).map(|folder| folder.join(&name)).find(|program| program.is_file())
}

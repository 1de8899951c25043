//! Where the configuration file and a user's own folders are.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::jail::caller;

pub const SYSTEM_FILE: &str = "/etc/agentvm/config.toml";

/// The file that this user's sandboxes are configured by.
pub fn find_config(explicit: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = chosen(explicit) {
        return Ok(std::path::absolute(path)?);
    }
    Ok(own_config().ok().filter(|path| path.exists()).unwrap_or_else(|| SYSTEM_FILE.into()))
}

/// The file that `setup` writes for this user.
pub fn config_destination(explicit: Option<&Path>) -> Result<PathBuf> {
    chosen(explicit).map_or_else(own_config, |path| Ok(std::path::absolute(path)?))
}

/// The file that `--config` or the environment names.
pub fn chosen(explicit: Option<&Path>) -> Option<PathBuf> {
    explicit.map(Path::to_owned).or_else(|| variable("AGENTVM_CONFIG"))
}

/// Where this user's file is, unless another is named.
pub fn own_config() -> Result<PathBuf> {
    if caller::is_real_root() {
        return Ok(SYSTEM_FILE.into());
    }
    Ok(user_config_dir()?.join("agentvm/config.toml"))
}

pub fn user_config_dir() -> Result<PathBuf> {
    user_dir("XDG_CONFIG_HOME", ".config")
}

/// The folder that the variable names, or else `in_home` in the home folder.
pub fn user_dir(name: &str, in_home: &str) -> Result<PathBuf> {
    match variable(name).filter(|path| path.is_absolute()) {
        Some(path) => Ok(path),
        None => Ok(home()?.join(in_home)),
    }
}

/// A path from a file in `folder`.
pub(super) fn resolve(text: &str, folder: &Path) -> Result<PathBuf> {
    ensure!(!text.is_empty(), "the path is empty");
    match text.strip_prefix("~/") {
        Some(rest) => home().map(|home| home.join(rest)),
        None => Ok(folder.join(text)),
    }
}

pub fn home() -> Result<PathBuf> {
    let from_passwd = || Some(nix::unistd::User::from_uid(caller::outer_uid().into()).ok()??.dir);
    variable("HOME").or_else(from_passwd).context("this user has no home folder; set $HOME")
}

/// The path in an environment variable, unless that is empty.
pub(super) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

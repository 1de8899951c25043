//! Makes the systemd drop-in that has BuildKit use agentvm. BuildKit ignores Docker's default
//! runtime, and only a variable of the daemon's moves it off runc.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host::paths;
use crate::jail::caller;

/// Docker means to remove this, so `doctor` checks that it still works.
pub const VARIABLE: &str = "DOCKER_BUILDKIT_RUNC_COMMAND";

/// A file of our own, which adds to the daemon's systemd unit.
pub fn file() -> Result<PathBuf> {
    let units = match caller::is_real_root() {
        true => PathBuf::from("/etc/systemd/system"),
        false => paths::user_config_dir()?.join("systemd/user"),
    };
    Ok(units.join("docker.service.d/agentvm.conf"))
}

pub fn drop_in(program: &Path, config: Option<&Path>) -> Result<String> {
    let mut text = "# From `agentvm setup --default`.\n[Service]\n".to_owned();
    for (name, path) in [(VARIABLE, Some(program)), ("AGENTVM_CONFIG", config)] {
        let Some(path) = path else { continue };
        let is_plain = |c: char| !c.is_control() && !"\"\\%".contains(c);
        let plain = path.to_str().filter(|path| path.chars().all(is_plain));
        let path = plain.with_context(|| format!("a unit cannot name {path:?}; move the file"))?;
        text += &format!("Environment=\"{name}={path}\"\n");
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_one_value() {
        let text = drop_in(Path::new("/my bin/agentvm"), None).unwrap();
        assert!(text.ends_with("\nEnvironment=\"DOCKER_BUILDKIT_RUNC_COMMAND=/my bin/agentvm\"\n"));
        assert!(drop_in(Path::new("/a\nExecStart=/b"), None).is_err());
    }
}

//! Puts each profile's script on the `PATH`, which is the only place where nerdctl looks for a runtime.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::drop_in::files_in;
use crate::host::paths;
use crate::jail::caller;

/// The folder of this user's own programs.
pub fn folder() -> Result<PathBuf> {
    match caller::is_real_root() {
        true => Ok("/usr/local/bin".into()),
        false => Ok(paths::home()?.join(".local/bin")),
    }
}

/// Whether `link` has yet to be made. Another file of its name is refused.
pub fn is_missing(link: &Path, script: &Path) -> Result<bool> {
    let exists = link.symlink_metadata().is_ok();
    ensure!(
        !exists || link.read_link().is_ok_and(|target| target == script) || is_this_program(link),
        "nerdctl would run {} for that profile, and agentvm did not make it; remove it",
        link.display()
    );
    Ok(!exists)
}

/// agentvm takes the profile from the name by which it is called, so such a link works too.
fn is_this_program(link: &Path) -> bool {
    link.canonicalize().is_ok_and(|target| std::env::current_exe().is_ok_and(|us| us == target))
}

pub fn link(link: &Path, script: &Path) -> Result<()> {
    let folder = link.parent().unwrap_or(link);
    let made = DirBuilder::new().recursive(true).mode(0o755).create(folder);
    made.and_then(|()| symlink(script, link)).with_context(|| format!("make {}", link.display()))
}

/// The links in `folder` that lead to a file in `scripts`.
pub fn links(folder: &Path, scripts: &Path) -> Vec<PathBuf> {
    let is_ours = |link: &PathBuf| fs::read_link(link).is_ok_and(|it| it.parent() == Some(scripts));
    files_in(folder).into_iter().filter(is_ours).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_links_are_kept_and_found() {
        let home = tempfile::tempdir().unwrap();
        let (folder, scripts) = (home.path().join("bin"), home.path().join("runtimes"));
        let (ours, script) = (folder.join("agentvm-ci"), scripts.join("agentvm-ci"));
        assert!(is_missing(&ours, &script).unwrap());
        link(&ours, &script).unwrap();
        assert!(!is_missing(&ours, &script).unwrap());

        let foreign = folder.join("agentvm-other");
        symlink("/usr/bin/runc", &foreign).unwrap();
        assert!(is_missing(&foreign, &scripts.join("agentvm-other")).is_err());
        assert_eq!(links(&folder, &scripts), [ours]);
    }
}

//! Finds the folder that `launch` gives to an agent.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::git;
use crate::host::paths;

/// The project that `launch` would work on if it were run here.
pub fn current() -> Result<PathBuf> {
    let folder = std::env::current_dir().context("find the current folder")?;
    Ok(find(&folder, &resolved(&paths::home()?)))
}

/// The top of the git working tree that holds `current`, or else `current` itself. A repository
/// of dotfiles in the home folder is nobody's project.
pub fn find(current: &Path, home: &Path) -> PathBuf {
    let mut below_home = current.ancestors().take_while(|folder| !home.starts_with(folder));
    let is_top = |folder: &&Path| folder.join(".git").symlink_metadata().is_ok();
    below_home.find(is_top).unwrap_or(current).to_owned()
}

/// Refuses a project through which the guest could read the owner's keys, or write its own rules.
/// `private` are the files and folders that hold those.
pub fn check(project: &Path, home: &Path, private: &[&Path]) -> Result<()> {
    let name = project.to_str().with_context(|| format!("{project:?} is not UTF-8; rename it"))?;
    ensure!(
        name == name.trim() && !name.contains(char::is_control),
        "{name:?} has a control character or ends in a space, so engines cannot mount it; rename it"
    );
    ensure!(
        !home.starts_with(project),
        "{name} holds all of your files, keys included; run this in a project's folder"
    );
    ensure!(
        !project.ancestors().any(git::is_git_dir),
        "{name} is part of a git repository's own folder; run this in the working tree"
    );
    for folder in private.iter().flat_map(|path| with_link_targets(path)) {
        if folder.starts_with(project) || project.starts_with(&folder) {
            bail!(
                "{name} would show the agent your keys and rules in {}; run this in a project's folder",
                folder.display()
            );
        }
    }
    Ok(())
}

/// Where `path` really is, and its entries and theirs. A manager of dotfiles makes those links.
fn with_link_targets(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries =
        |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let below = entries(path).flat_map(move |entry| entries(&entry).chain([entry]));
    [path.to_owned()].into_iter().chain(below.filter(|it| it.is_symlink())).map(|it| resolved(&it))
}

pub fn is_owned_by(project: &Path, uid: u32) -> bool {
    project.metadata().is_ok_and(|folder| folder.uid() == uid)
}

/// The path with no link in it, although its last parts may not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).map_or(path.to_owned(), |it| it.components().collect())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_project_is_the_nearest_working_tree_below_the_home() {
        let home = tempfile::tempdir().unwrap();
        let home = home.path();
        for folder in [".git", "app/.git", "app/src/deep", "app/vendor/lib", "notes/a"] {
            fs::create_dir_all(home.join(folder)).unwrap();
        }
        fs::write(home.join("app/vendor/lib/.git"), "gitdir: elsewhere").unwrap();
        for (current, project) in [
            ("app", "app"),
            ("app/src/deep", "app"),
            ("app/vendor/lib", "app/vendor/lib"),
            ("notes/a", "notes/a"),
        ] {
            assert_eq!(find(&home.join(current), home), home.join(project));
        }
    }

    #[test]
    fn a_project_never_overlaps_the_keys() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        let home = root.join("home");
        fs::create_dir_all(home.join("dotfiles/config")).unwrap();
        std::os::unix::fs::symlink("dotfiles/config", home.join(".config")).unwrap();
        let keys = home.join(".config/agentvm");
        let is_allowed = |project: &Path| check(project, &home, &[&keys]).is_ok();
        assert!(is_allowed(&home.join("app")));
        for refused in ["", "dotfiles", "dotfiles/config/agentvm/keys", "app ", "a\nb"] {
            assert!(!is_allowed(&home.join(refused)), "{refused:?}");
        }
        assert!(!is_allowed(&root) && !is_allowed(Path::new("/")));
    }
}

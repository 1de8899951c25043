//! Checks a profile's `hide` against the mounts of a container that is being created.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use glob::{MatchOptions, Pattern};

use crate::fs::HidePatterns;
use crate::plan::{Profile, View, ViewSource};

/// A bind mount.
struct Bind<'a> {
    source: &'a Path,
    destination: &'a Path,
}

pub(super) fn check_hidden(view: &View, profile: &Profile) -> Result<()> {
    let binds = view.mounts.iter().filter_map(|mount| match &mount.source {
        ViewSource::Bind { path, .. } => {
            Some(Bind { source: path, destination: &mount.destination })
        }
        _ => None,
    });
    let binds: Vec<_> = binds.collect();
    check_destinations(&HidePatterns::parse(&profile.hide)?, &binds)?;
    profile.hide.iter().try_for_each(|pattern| check_absolute(pattern.trim(), &binds))
}

/// A mount could not be made in the guest at a hidden name, or in a hidden folder.
fn check_destinations(hidden: &HidePatterns, binds: &[Bind<'_>]) -> Result<()> {
    for Bind { destination, .. } in binds {
        let is_in_mount = |path: &&Path| {
            path == destination || binds.iter().any(|it| path.starts_with(it.destination))
        };
        ensure!(
            !destination.ancestors().take_while(is_in_mount).any(|it| hidden.covers(names(it))),
            "the profile hides {}; drop that mount, or change `hide`",
            destination.display()
        );
    }
    Ok(())
}

/// One profile serves many containers, so a path in none of this one's mounts is no mistake by
/// itself. It is one if a mount has the file that it names, from the mount's root or the host's.
fn check_absolute(pattern: &str, binds: &[Bind<'_>]) -> Result<()> {
    let (sign, body) = pattern.split_at(pattern.starts_with('!').into());
    let Some(relative) = body.strip_prefix('/') else { return Ok(()) };
    let alone = HidePatterns::parse(&[pattern])?;
    if binds.iter().any(|it| alone.depends_on(names(it.destination))) {
        return Ok(());
    }
    for Bind { source, destination } in binds {
        let on_host = Path::new(body).strip_prefix(source).ok().filter(|it| it != &Path::new(""));
        let in_mount = Some(Path::new(relative)).filter(|_| has_match(source, relative));
        if let Some(rest) = on_host.or(in_mount) {
            let right = destination.join(rest);
            bail!(
                "{pattern:?} in the profile's `hide` is a path in the container, and lies in none \
                 of its mounts; write {:?}",
                format!("{sign}{}", right.display())
            );
        }
    }
    Ok(())
}

fn has_match(folder: &Path, pattern: &str) -> bool {
    let pattern = pattern.trim_end_matches("/**").trim_end_matches('/');
    let pattern = format!("{}/{pattern}", Pattern::escape(&folder.to_string_lossy()));
    let options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
    glob::glob_with(&pattern, options).is_ok_and(|mut paths| paths.any(|it| it.is_ok()))
}

/// An absolute path's names, from the last to the first.
fn names(path: &Path) -> impl Iterator<Item = &[u8]> + Clone {
    path.as_os_str().as_encoded_bytes().rsplit(|&byte| byte == b'/').filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absolute_pattern_is_refused_only_if_it_misses_what_it_seems_to_name() {
        let project = tempfile::tempdir().unwrap();
        std::fs::create_dir(project.path().join("config")).unwrap();
        std::fs::write(project.path().join("config/a.key"), "").unwrap();
        let binds = [Bind { source: project.path(), destination: Path::new("/app") }];
        for pattern in ["config/a.key", "/app/config/*.key", "/*/x", "/other/.env", "!/app/**"] {
            check_absolute(pattern, &binds).unwrap();
        }
        for (pattern, right) in [
            ("/config/*.key", "/app/config/*.key"),
            ("!/config/a.key", "!/app/config/a.key"),
            (&format!("{}/.env", project.path().display()), "/app/.env"),
        ] {
            let error = check_absolute(pattern, &binds).unwrap_err().to_string();
            assert!(error.ends_with(&format!("write {right:?}")), "{error}");
        }
    }

    #[test]
    fn a_mount_cannot_be_in_a_hidden_folder_of_another() {
        let hidden = HidePatterns::parse(&["keys"]).unwrap();
        let is_taken = |destinations: &[&str]| {
            let bind = |it| Bind { source: Path::new("/host"), destination: Path::new(it) };
            check_destinations(&hidden, &destinations.iter().map(bind).collect::<Vec<_>>()).is_ok()
        };
        assert!(is_taken(&["/w", "/keys/a"]));
        assert!(!is_taken(&["/keys"]) && !is_taken(&["/w", "/w/keys/a"]));
    }
}

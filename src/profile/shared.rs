//! Which of the host's files the guest can reach, and that no secret or its source is among them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rustix::fs::{Access, access};

use crate::plan::{View, ViewSource};
use crate::policy::{Policy, SecretSource};

/// The host's files and folders that the guest sees, with whether it can write them.
pub(super) fn shared_paths(view: &View) -> impl Iterator<Item = (PathBuf, bool)> {
    let binds = view.mounts.iter().filter_map(|mount| match &mount.source {
        ViewSource::Bind { path, read_only, .. } => Some((path.canonicalize().ok()?, !read_only)),
        _ => None,
    });
    binds.chain([(view.root.clone(), !view.read_only)])
}

pub(super) fn refuse_visible_secrets(policy: &Policy, view: &View) -> Result<()> {
    for secret in &policy.secrets {
        if let SecretSource::File(file) = &secret.source
            && let Ok(file) = file.canonicalize()
            && let Some((shared, _)) = shared_paths(view).find(|(path, _)| file.starts_with(path))
        {
            bail!(
                "the container could read the secret {} in {}, since {} is mounted; move the file",
                secret.name,
                file.display(),
                shared.display()
            );
        }
    }
    Ok(())
}

/// The secret reader is not jailed. It would run what the guest wrote, or follow its link.
pub(super) fn refuse_writable_sources(policy: &Policy, view: &View) -> Result<()> {
    let writable: Vec<_> = shared_paths(view).filter(|it| it.1).map(|it| it.0).collect();
    for secret in &policy.secrets {
        for file in files_of(&secret.source) {
            let places = places_on_the_way_to(&file);
            if let Some(shared) =
                writable.iter().find(|it| places.iter().any(|place| place.starts_with(it)))
            {
                bail!(
                    "the container could replace {}, which gives the secret {}, since {} is \
                     mounted; move the file, or mount that read-only",
                    file.display(),
                    secret.name,
                    shared.display()
                );
            }
        }
    }
    Ok(())
}

/// The real path of each folder and file that opening `file` passes, through any links.
fn places_on_the_way_to(file: &Path) -> BTreeSet<PathBuf> {
    let (mut places, mut links) = (BTreeSet::new(), BTreeSet::new());
    let mut paths = vec![file.to_owned()];
    while let Some(path) = paths.pop() {
        for step in path.ancestors() {
            places.extend(step.canonicalize());
            if let Ok(target) = step.read_link()
                && let Some(Ok(folder)) = step.parent().map(Path::canonicalize)
                && links.insert(folder.join(&target))
            {
                paths.push(folder.join(target));
            }
        }
    }
    places
}

/// For a command: each place where its program is looked for, and each argument that is a path.
fn files_of(source: &SecretSource) -> Vec<PathBuf> {
    // The secret reader runs there.
    let root = Path::new("/");
    match source {
        SecretSource::File(file) => vec![file.clone()],
        SecretSource::Command { words, .. } => {
            let Some((program, arguments)) = words.split_first() else { return Vec::new() };
            let search = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
            let mut files = Vec::new();
            for file in std::env::split_paths(&search).map(|it| root.join(it).join(program)) {
                let is_found = file.is_file() && access(&file, Access::EXEC_OK).is_ok();
                files.push(file);
                if is_found {
                    break;
                }
            }
            // The value of `--name=value` too.
            let values = arguments.iter().filter_map(|it| Some(it.split_once('=')?.1));
            let words = arguments.iter().map(String::as_str).chain(values);
            let paths = words.filter(|it| it.starts_with('/') || root.join(it).is_file());
            files.into_iter().chain(paths.map(|it| root.join(it))).collect()
        }
        SecretSource::Env(_) => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_through_each_folder_and_a_loop_ends() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |name: &str| scratch.path().canonicalize().unwrap().join(name);
        ["a", "b", "c"].iter().for_each(|name| std::fs::create_dir(at(name)).unwrap());
        symlink("../b/link", at("a/link")).unwrap();
        symlink("../a/./link", at("b/link")).unwrap();
        let places = places_on_the_way_to(&at("a/link"));
        assert_eq!(["a", "b", "c"].map(|name| places.contains(&at(name))), [true, true, false]);
    }
}

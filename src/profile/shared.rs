//! Which of the host's files the guest can reach, and that no secret or its source is among them.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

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
            let mut places = file.ancestors().filter_map(|it| it.canonicalize().ok());
            if let Some(shared) =
                places.find_map(|place| writable.iter().find(|it| place.starts_with(it)))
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

/// For a command: each place where its program is looked for, and each argument that names a file.
fn files_of(source: &SecretSource) -> Vec<PathBuf> {
    match source {
        SecretSource::File(file) => vec![file.clone()],
        SecretSource::Command { words, .. } => {
            let Some((program, arguments)) = words.split_first() else { return Vec::new() };
            let search = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
            let mut files = Vec::new();
            for folder in std::env::split_paths(&search).filter(|it| it.is_absolute()) {
                files.push(folder.join(program));
                if folder.join(program).is_file() {
                    break;
                }
            }
            let named =
                arguments.iter().map(Path::new).filter(|it| it.is_absolute() && it.is_file());
            files.into_iter().chain(named.map(Path::to_owned)).collect()
        }
        SecretSource::Env(_) => Vec::new(),
    }
}

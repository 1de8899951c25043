//! Which of the host's files the guest can reach, and that no secret is among them.

use std::path::PathBuf;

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

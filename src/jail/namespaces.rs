//! Takes a sandbox's first process into the namespaces that the spec names.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use agentvm_sys::process::CloneFlags;
use anyhow::{Context, Result};

use super::users;
use crate::plan::Namespaces;

/// The namespaces that a sandbox is to make or join. They are opened with the host's files and
/// rights, and entered later.
pub struct OpenNamespaces {
    new: CloneFlags,
    joined: Vec<(CloneFlags, File)>,
    user: Option<OwnedFd>,
    /// Whether the fork itself makes the user namespace.
    is_rootless: bool,
}

impl OpenNamespaces {
    pub fn open(namespaces: &Namespaces) -> Result<Self> {
        let open = |path: &std::path::PathBuf| {
            File::open(path).with_context(|| format!("open the namespace {}", path.display()))
        };
        let is_rootless = !users::can_make_namespaces();
        anyhow::ensure!(
            !is_rootless || namespaces.id_maps.is_some() && namespaces.joined_user.is_none(),
            "a rootless container needs a user namespace; `agentvm spec --rootless` writes a sample"
        );
        let user = match (&namespaces.joined_user, &namespaces.id_maps) {
            (Some(path), _) => Some(open(path)?.into()),
            (None, Some(maps)) if !is_rootless => Some(users::make_namespace(maps)?),
            _ => None,
        };
        let joined = namespaces.joined.iter().map(|joined| Ok((joined.kind, open(&joined.path)?)));
        Ok(Self { new: namespaces.new, joined: joined.collect::<Result<_>>()?, user, is_rootless })
    }

    /// If so, the parent must write the id mappings before the child goes on.
    pub fn is_rootless(&self) -> bool {
        self.is_rootless
    }

    pub fn at_fork(&self) -> CloneFlags {
        let mut kinds = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS;
        kinds.set(CloneFlags::CLONE_NEWUSER, self.is_rootless);
        kinds
    }

    /// Comes after the view is built, which takes the caller's own rights.
    pub fn enter(self, hostname: &str) -> Result<()> {
        for (kind, namespace) in &self.joined {
            setns(namespace, *kind).context("join a namespace that config.json names")?;
        }
        if let Some(user) = &self.user {
            setns(user, CloneFlags::CLONE_NEWUSER).context("join the user namespace")?;
        }
        if self.user.is_some() || self.is_rootless {
            users::become_root().context("become the user namespace's root")?;
        }
        // Now, so that they belong to that user namespace, whose root can mount nothing elsewhere.
        let mut new = self.new;
        new.set(CloneFlags::CLONE_NEWNS, self.user.is_some());
        nix::sched::unshare(new).map_err(io::Error::from).context("make namespaces")?;
        if self.new.contains(CloneFlags::CLONE_NEWNET) {
            agentvm_sys::net::bring_up_loopback().context("bring up the loopback")?;
        }
        // The other members of a pod read it from here.
        if self.new.contains(CloneFlags::CLONE_NEWUTS) && !hostname.is_empty() {
            rustix::system::sethostname(hostname.as_bytes()).context("sethostname")?;
        }
        Ok(())
    }
}

fn setns(namespace: impl AsFd, kind: CloneFlags) -> io::Result<()> {
    Ok(nix::sched::setns(namespace, kind)?)
}

//! Works out which of a container's mounts carry Unix sockets, and prepares their relay.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::broker::firewall::FirewallConfig;
use crate::container::{Container, Socket};
use crate::fs::{HidePatterns, NamedPath};
use crate::plan::{Plan, Settings, ViewMount, ViewSource, is_engine_socket};
use crate::policy::Mode;
use crate::sockets::{self, Access, Mount, ProfileRules, Registry, RelayConfig, Shared};

/// A container's mounts and rules, with the host's links resolved.
pub struct SocketPlan {
    mounts: Vec<Mount>,
    access: Access,
    /// What the rules name inside writable mounts.
    pub named: Vec<NamedPath>,
}

impl SocketPlan {
    /// `reviewed` are places among the view's mounts. `notify_folders` are the sources at which the
    /// engine, or we, keep a socket for the service manager.
    pub fn new(
        plan: &Plan,
        reviewed: &[usize],
        settings: &Settings,
        notify_folders: &[PathBuf],
    ) -> Self {
        let (mut mounts, mut writable) = (Vec::new(), Vec::new());
        for (index, mount) in plan.view.mounts.iter().enumerate() {
            let shared = shared(plan, mount, notify_folders).filter(|_| !reviewed.contains(&index));
            if let Some(Shared::Folder(path)) = &shared
                && let ViewSource::Bind { read_only: false, .. } = mount.source
            {
                writable.push((&mount.destination, path.clone()));
            }
            mounts.push(Mount { destination: mount.destination.clone(), shared });
        }
        let folders: Vec<&Path> = writable.iter().map(|(_, path)| &**path).collect();
        let access = Access {
            named: sockets::resolve_rules(&settings.sockets, &folders),
            profile: settings.profile.as_ref().map(|profile| ProfileRules {
                name: profile.name.clone(),
                named: sockets::resolve_rules(&profile.policy.sockets, &folders),
                allows_engine: profile.policy.allow_engine_socket,
                only_audits: profile.policy.mode == Mode::Audit,
            }),
        };
        let mut named = Vec::new();
        for (destination, source) in writable {
            // Where a rule covers the whole mount, no move within it gains anything.
            if !access.rules().any(|rule| source.starts_with(rule)) {
                let inside = access.rules().filter_map(|rule| rule.strip_prefix(&source).ok());
                let name =
                    |rest: &Path| NamedPath { destination: destination.clone(), rest: rest.into() };
                named.extend(inside.map(name));
            }
        }
        Self { mounts, access, named }
    }

    /// Whether a rule names an engine's socket that lies in a mounted folder.
    pub fn opens_engine_socket(&self) -> bool {
        let is_mounted = |rule: &Path| {
            let holds = |it: &Mount| matches!(&it.shared, Some(Shared::Folder(path)) if rule.starts_with(path));
            self.mounts.iter().any(holds)
        };
        self.access.rules().any(|rule| is_engine_socket(rule) && is_mounted(rule))
    }

    /// `None` if the container needs no relay.
    pub fn prepare_relay(
        self,
        container: &Container,
        firewall: Option<&mut FirewallConfig>,
    ) -> Result<Option<RelayConfig>> {
        if self.mounts.iter().all(|mount| mount.shared.is_none()) {
            return Ok(None);
        }
        let settings = &container.record.settings;
        let mut audit = None;
        if let Some(firewall) = firewall {
            let (ours, theirs) = UnixStream::pair()?;
            (audit, firewall.socket_relay) = (Some(ours), Some(theirs));
        }
        Ok(Some(RelayConfig {
            mounts: self.mounts,
            hidden: HidePatterns::parse(settings.profile.as_ref().map_or(&[][..], |it| &it.hide))?,
            access: self.access,
            registry: Registry::open(&settings.cache_dir, &container.record.labels)?,
            commands: container.listen(Socket::Relay)?,
            audit,
        }))
    }
}

fn shared(plan: &Plan, mount: &ViewMount, notify_folders: &[PathBuf]) -> Option<Shared> {
    let ViewMount { destination, source: ViewSource::Bind { path: source, .. } } = mount else {
        return None;
    };
    if destination == Path::new(sockets::notify::FOLDER) && notify_folders.contains(source) {
        return Some(Shared::Notify);
    }
    match plan.network.unix_sockets.iter().find(|(_, it)| it == destination) {
        Some(&(number, _)) => Some(Shared::Socket {
            path: source.canonicalize().ok()?,
            number,
            is_engine: is_engine_socket(source) || is_engine_socket(destination),
        }),
        None => source.is_dir().then(|| source.canonicalize().ok().map(Shared::Folder))?,
    }
}

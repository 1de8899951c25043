//! The command's part in enforcing a profile: what it prepares for the broker, and tells it later.

mod keeper;
mod naming;
mod secret;
mod trust;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use agentvm_sys::errors::host_fault;
use agentvm_sys::socket;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

pub use self::secret::read_file as read_secret;
pub use self::trust::read_ca_file;
use super::data::remove_folder;
use super::store::Socket;
use super::{Container, ContainerData, Status};
use crate::audit::{Log, TrafficCounters};
use crate::broker::firewall::FirewallConfig;
use crate::broker::firewall::control::{FirewallReply, FirewallRequest};
use crate::plan::confinement::Reach;
use crate::plan::{Plan, View, ViewSource, egress};
use crate::policy::{Policy, RuleChange, SecretSource};
use crate::stored;

pub(super) const POLICY_FOLDER: &str = "policy";
const CHANGES_VERSION: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(60);

/// What later commands need to know of a sandbox under a profile.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Guard {
    /// Placeholders, and where the CA is. Every exec gets them too.
    pub variables: Vec<(String, String)>,
    /// The engine's, if no guest can write it.
    resolv_conf: Option<PathBuf>,
    /// What the profile allowed at the start. A fork's copy may be allowed no more.
    #[serde(default)]
    pub reach: Option<Reach>,
}

#[derive(Default, Serialize, Deserialize)]
struct Changes {
    changes: Vec<RuleChange>,
}

impl ContainerData {
    pub fn audit_folder(&self) -> PathBuf {
        self.path().join("audit")
    }

    /// Holds the CA's key and the owner's changes, which a restart or a restore must find again.
    pub fn policy_folder(&self) -> PathBuf {
        self.path().join(POLICY_FOLDER)
    }

    pub fn remove_audit(&self) -> Result<()> {
        remove_folder(&self.audit_folder())
    }

    pub fn remove_policy(&self) -> Result<()> {
        remove_folder(&self.policy_folder())
    }

    fn changes_file(&self) -> PathBuf {
        self.policy_folder().join("changes.json")
    }

    fn changes(&self) -> Result<Vec<RuleChange>> {
        let stored: Option<Changes> = stored::read(&self.changes_file(), CHANGES_VERSION)?;
        Ok(stored.unwrap_or_default().changes)
    }
}

impl Container {
    /// Prepares all that the profile needs, if there is one. `is_continued` says that the guest
    /// comes from a snapshot.
    pub(super) fn post_guard(
        &mut self,
        plan: &mut Plan,
        is_continued: bool,
    ) -> Result<Option<FirewallConfig>> {
        let Some(profile) = self.record.settings.profile.clone() else { return Ok(None) };
        let config = self.draw_up(profile.name.clone(), profile.policy, plan, is_continued);
        config.map(Some).with_context(|| format!("profile {}", profile.name)).map_err(host_fault)
    }

    fn draw_up(
        &mut self,
        profile: String,
        policy: Policy,
        plan: &mut Plan,
        is_continued: bool,
    ) -> Result<FirewallConfig> {
        let kept = self.kept();
        // An engine's id is one container's for ever. One that was typed may now be another's.
        if !is_continued && !self.record.id.is_generated() {
            kept.remove_audit().and(kept.remove_policy())?;
        }
        let folder = kept.policy_folder();
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        made.with_context(|| format!("make {} (choose another data_dir)", folder.display()))?;

        let extra_roots =
            policy.ca_file.as_deref().map(read_ca_file).transpose()?.unwrap_or_default();
        let needs_roots =
            policy.intercepts() || policy.proxy.as_ref().is_some_and(|it| it.is_encrypted);
        let host_roots = if needs_roots { trust::host_roots() } else { Vec::new() };
        let mut guard = Guard { resolv_conf: naming::resolv_conf(&plan.view), ..Guard::default() };
        guard.reach = Some(Reach::of(&policy));
        let mut keeper = None;
        if policy.intercepts() {
            let (socket, authority) =
                keeper::spawn(&policy.secrets, &folder.join("authority.1.key"))?;
            let added = [&extra_roots[..], &[authority]].concat();
            guard.variables = trust::install(plan, self.make_lent_folder()?, &host_roots, &added)?;
            keeper = Some(socket);
        }
        let placeholders =
            policy.secrets.iter().map(|it| (it.name.clone(), it.placeholder.clone()));
        guard.variables.extend(placeholders);
        egress::set_variables(&mut plan.guest.process.env, &guard.variables);
        self.record.guard = Some(guard);
        Ok(FirewallConfig {
            profile,
            policy,
            changes: kept.changes()?,
            hosts: naming::hosts(&plan.view, &self.record.id),
            roots: [host_roots, extra_roots].concat(),
            log: Log::open(&kept.audit_folder()).context("open the audit log")?,
            counters: TrafficCounters::open(&kept.audit_folder())
                .context("open the traffic counters")?,
            commands: self.listen(Socket::Gate)?,
            secret_reader: keeper,
        })
    }

    /// After a failed `create`, removes what no name would ever lead to.
    pub(super) fn withdraw_guard(&self) {
        let kept = self.kept();
        if self.record.settings.profile.is_some() && kept.label().is_ok_and(|it| it.is_none()) {
            let _ = kept.remove_audit().and(kept.remove_policy());
            kept.remove_if_empty();
        }
    }

    /// Tells the broker the engine's resolvers, which Docker settles only after `create`.
    pub(super) fn brief_gate(&self) -> Result<()> {
        let (Some(guard), Some(monitor)) = (&self.record.guard, self.record.monitor) else {
            return Ok(());
        };
        self.order(&FirewallRequest::SetDns(naming::gather(
            guard.resolv_conf.as_deref(),
            monitor.pid,
        )))
    }

    /// Changes the rules of a running sandbox, and of its later runs. It must be locked.
    pub fn amend(&self, new: Vec<RuleChange>) -> Result<()> {
        ensure!(
            self.record.guard.is_some(),
            "this container has no profile, and so no rules; run it with --runtime=agentvm-PROFILE"
        );
        ensure!(self.status() != Status::Stopped, "container not running");
        let (kept, fresh) = (self.kept(), new.len());
        let mut changes = kept.changes()?;
        new.into_iter().try_for_each(|change| change.join(&mut changes))?;
        self.order(&FirewallRequest::SetRuleChanges { changes: changes.clone(), fresh })?;
        stored::write(&kept.changes_file(), CHANGES_VERSION, &Changes { changes })
            .context("the change holds only until the container stops")
    }

    fn order(&self, order: &FirewallRequest) -> Result<()> {
        let gate = self.connect(Socket::Gate)?;
        gate.set_read_timeout(Some(TIMEOUT))?;
        let reply =
            socket::send(&gate, order).and_then(|()| socket::receive::<FirewallReply>(&gate));
        reply.ok().flatten().context("the network broker did not answer")?.map_err(|it| anyhow!(it))
    }
}

/// The host's files and folders that the guest sees, with whether it can write them.
fn shared_paths(view: &View) -> impl Iterator<Item = (PathBuf, bool)> {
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

//! Prepares a new container's firewall, secrets and CA.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use agentvm_protocol::spec::Addition;
use anyhow::{Context, Result, bail};

use super::{Handover, SecretReaderLink, dns, rules, secret_reader, system_trust, trust};
use crate::audit::{Log, TrafficCounters};
use crate::broker::firewall::FirewallConfig;
use crate::container::{Container, Locked, ProfileState, Socket, remove_all};
use crate::plan::confinement::Reach;
use crate::plan::{Plan, Profile};
use crate::policy::Mode;
use crate::policy::{Policy, SecretSource};

/// What a profile adds to a container that is being created.
#[derive(Default)]
pub struct AppliedProfile {
    pub firewall: Option<FirewallConfig>,
    /// The folder with the CA, if the profile intercepts any host.
    pub trust_folder: Option<PathBuf>,
    /// Where the guest shows the CA to programs that read no variable of ours.
    pub additions: Vec<Addition>,
    /// Placeholders for the secrets, and where the CA is.
    pub variables: Vec<(String, String)>,
}

/// Does nothing without a profile. `is_continued` says that the guest comes from a snapshot.
pub fn apply(
    container: &mut Locked<Container>,
    plan: &Plan,
    is_continued: bool,
    handover: Option<&Handover>,
) -> Result<AppliedProfile> {
    let Some(profile) = container.record.settings.profile.clone() else {
        return Ok(AppliedProfile::default());
    };
    let name = format!("profile {}", profile.name);
    prepare(container, profile, plan, is_continued, handover).context(name)
}

fn prepare(
    container: &mut Locked<Container>,
    Profile { name, policy, .. }: Profile,
    plan: &Plan,
    is_continued: bool,
    handover: Option<&Handover>,
) -> Result<AppliedProfile> {
    let data = container.data();
    // An engine's id is one container's for ever. One that was typed may now be another's.
    if !is_continued && !container.record.id.is_generated() {
        remove_all(&data.audit_folder()).and(remove_all(&data.policy_folder()))?;
    }
    let folder = data.policy_folder();
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("make {} (choose another data_dir)", folder.display()))?;

    let extra_roots = match (handover, &policy.ca_file) {
        (Some(handover), _) => handover.roots.clone(),
        (None, Some(file)) => trust::read_ca_file(file)?,
        (None, None) => Vec::new(),
    };
    let needs_roots =
        policy.intercepts() || policy.proxy.as_ref().is_some_and(|it| it.is_encrypted);
    let host_roots = if needs_roots { trust::host_roots() } else { Vec::new() };
    let (mut applied, mut secret_reader) = (AppliedProfile::default(), None);
    if policy.intercepts() {
        let SecretReaderLink { socket, authority } =
            match handover.and_then(|it| it.reader.as_ref()) {
                Some(link) => link.try_clone()?,
                None => {
                    refuse_variables(&policy)?;
                    let key_file = folder.join("authority.1.key");
                    secret_reader::spawn(&policy.secrets, &BTreeMap::new(), &key_file)?
                }
            };
        let (added, folder) =
            ([&extra_roots[..], &[authority]].concat(), container.make_public_folder()?);
        applied.variables = trust::install(plan, &folder, &host_roots, &added)?;
        let placeholders =
            policy.secrets.iter().map(|it| (it.name.clone(), it.placeholder.clone()));
        applied.variables.extend(placeholders);
        applied.additions =
            system_trust::install(&folder, plan.trust_folder(), &added, &applied.variables)?;
        (applied.trust_folder, secret_reader) = (Some(folder), Some(socket));
    }
    container.record.profile_state = Some(ProfileState {
        variables: applied.variables.clone(),
        resolv_conf: dns::resolv_conf(&plan.view),
        reach: Some(Reach::of(&policy)),
        asks: policy.mode == Mode::Ask,
    });
    applied.firewall = Some(FirewallConfig {
        profile: name,
        policy,
        changes: rules::added_rules(&data)?,
        hosts: dns::hosts(&plan.view, &container.record.id),
        roots: [host_roots, extra_roots].concat(),
        log: Log::open(&data.audit_folder()).context("open the audit log")?,
        counters: TrafficCounters::open(&data.audit_folder())
            .context("open the traffic counters")?,
        commands: container.listen(Socket::Firewall)?,
        secret_reader,
        snapshotter: None,
        socket_relay: None,
    });
    Ok(applied)
}

/// An engine runs us with its own environment, and not with that of whoever called it.
fn refuse_variables(policy: &Policy) -> Result<()> {
    match policy.secrets.iter().find(|it| matches!(it.source, SecretSource::Env(_))) {
        Some(secret) => bail!(
            "the secret {} has `env`, which only `agentvm launch` can read; give it a `file` or a `command`",
            secret.name
        ),
        None => Ok(()),
    }
}

/// After a failed `create`, removes the audit log and the CA, to which no name would ever lead.
pub fn roll_back(container: &Container) {
    let data = container.data();
    if container.record.settings.profile.is_some() && data.info().is_ok_and(|it| it.is_none()) {
        let _ = remove_all(&data.audit_folder()).and(remove_all(&data.policy_folder()));
        data.remove_if_empty();
    }
}

//! Changes the network rules of a running sandbox, for `allow` and `deny`.

use std::path::PathBuf;
use std::time::Duration;

use agentvm_sys::socket;
use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::broker::firewall::control::{FirewallReply, FirewallRequest};
use crate::container::{Container, ContainerData, Locked, Socket, Status};
use crate::policy::{Rule, RuleChange};
use crate::stored;

const VERSION: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The file in which the rules that were added outlast a restart.
#[derive(Default, Serialize, Deserialize)]
struct StoredChanges {
    changes: Vec<RuleChange>,
}

fn file(data: &ContainerData) -> PathBuf {
    data.policy_folder().join("changes.json")
}

/// What `allow` and `deny` have added to a container, oldest first.
pub fn added_rules(data: &ContainerData) -> Result<Vec<RuleChange>> {
    Ok(stored::read::<StoredChanges>(&file(data), VERSION)?.unwrap_or_default().changes)
}

/// The new rules hold for this run of the container and for its later ones.
pub fn change_rules(container: &Locked<Container>, new: Vec<RuleChange>) -> Result<()> {
    ensure!(
        container.record.profile_state.is_some(),
        "this container has no profile, and so no rules; run it with --runtime=agentvm-PROFILE"
    );
    ensure!(container.status() != Status::Stopped, "container not running");
    let (data, fresh) = (container.data(), new.len());
    let mut changes = added_rules(&data)?;
    new.into_iter().try_for_each(|change| change.join(&mut changes))?;
    call_firewall::<()>(
        container,
        &FirewallRequest::SetRuleChanges { changes: changes.clone(), fresh },
    )?;
    stored::write(&file(&data), VERSION, &StoredChanges { changes })
        .context("the change holds only until the container stops")
}

/// Takes these out of the rules that were added. `running` is the container, if it is running.
pub fn forget_rules(
    running: Option<&Locked<Container>>,
    data: &ContainerData,
    rules: &[Rule],
) -> Result<()> {
    let mut changes = added_rules(data)?;
    if changes.extract_if(.., |change| rules.contains(&change.rule)).count() == 0 {
        return Ok(());
    }
    let request = FirewallRequest::SetRuleChanges { changes: changes.clone(), fresh: 0 };
    running.map_or(Ok(()), |container| call_firewall(container, &request))?;
    stored::write(&file(data), VERSION, &StoredChanges { changes })
}

pub(super) fn call_firewall<T: DeserializeOwned>(
    container: &Container,
    request: &FirewallRequest,
) -> Result<T> {
    let firewall = container.connect(Socket::Firewall)?;
    firewall.set_read_timeout(Some(TIMEOUT))?;
    let reply = socket::send(&firewall, request)
        .and_then(|()| socket::receive::<FirewallReply<T>>(&firewall));
    reply.ok().flatten().context("the network broker did not answer")?.map_err(|it| anyhow!(it))
}

//! Applies a `[profiles.NAME]` table to a container: checks its mounts, prepares what the broker's
//! firewall needs, and talks to that firewall later. [`policy`](crate::policy) has the rules.

mod apply;
mod handover;
mod questions;
mod rules;

mod dns;
mod hide;
mod secret_reader;
mod system_trust;
mod tracked;
mod trust;

mod secret;
mod shared;

use anyhow::{Context, Result};

use crate::broker::BrokerClient;
use crate::broker::firewall::control::FirewallRequest;
use crate::container::{Container, Socket};
use crate::plan::{Profile, View};

pub use apply::{apply, roll_back};
pub use handover::Handover;
pub use questions::{Answer, answer, asks, open_questions};
pub use rules::{added_rules, change_rules, forget_rules};
pub use secret::{parse as parse_secret, read_file as read_secret};
pub use secret_reader::{SecretReaderLink, spawn as spawn_secret_reader};
pub use trust::read_ca_file;

/// Refuses mounts that would defeat the profile's `hide` or expose one of its secrets.
pub fn check_mounts(profile: &Profile, view: &View) -> Result<()> {
    hide::check_hidden(view, profile)?;
    tracked::refuse_hidden(view, profile)?;
    shared::refuse_visible_secrets(&profile.policy, view)
        .and_then(|()| shared::refuse_writable_sources(&profile.policy, view))
        .with_context(|| format!("profile {}", profile.name))
}

/// Has the broker copy the container's network into the guest, and gives a profile's firewall the
/// engine's resolvers. Some engines set both up only after `create`.
pub fn sync_network(container: &Container) -> Result<()> {
    if let (Some(state), Some(monitor)) =
        (&container.record.profile_state, container.record.monitor)
    {
        let config = dns::gather(state.resolv_conf.as_deref(), monitor.pid);
        rules::call_firewall::<()>(container, &FirewallRequest::SetDns(config))?;
    }
    BrokerClient::new(container.connect(Socket::Broker)?).sync()?;
    log::debug!(target: "timeline", "the guest has its network");
    Ok(())
}

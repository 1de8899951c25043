//! Decides which host the gateway's traffic is for, and so which rules judge it.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::attempt::{Attempt, Verdict};
use super::authority::Authority;
use super::dialer::Dialer;
use super::dns::Resolver;
use super::judge::Judge;
use super::vault::Vault;
use crate::audit::{Outcome, TrafficKind};
use crate::policy::{Host, WEB_PORTS};

/// What the gateway's tasks share.
pub struct Gateway {
    pub judge: Arc<Judge>,
    pub resolver: Arc<Resolver>,
    pub dialer: Dialer,
    pub vault: Vault,
    pub authority: OnceLock<Authority>,
}

impl Gateway {
    /// Decides on traffic to `peer` that says it is for `claim`. A name counts only where we
    /// have found it ourselves, and one that is not allowed is not even looked up.
    pub async fn examine(
        &self,
        kind: TrafficKind,
        claim: Option<&Host>,
        peer: SocketAddr,
        line: Option<(String, String)>,
    ) -> (Attempt, Verdict) {
        let Some(name) = claim.and_then(Host::name) else {
            return self.examine_unnamed(kind, peer, line, claim.is_some());
        };
        let attempt = Attempt { kind, name: Some(name.clone()), peer, line };
        let verdict = self.judge.weigh(&attempt);
        let may_look_up = self.judge.weigh_lookup(name).passes();
        if !verdict.passes() || may_look_up && self.resolver.finds(name, peer.ip()).await {
            return (attempt, verdict);
        }
        match self.examine_unnamed(kind, peer, attempt.line.clone(), true) {
            (unnamed, verdict) if verdict.passes() && !self.judge.intercepts(&attempt) => {
                (unnamed, verdict)
            }
            _ => (attempt, Verdict::refusal(format!("{} is not an address of {name}", peer.ip()))),
        }
    }

    /// On the web's ports many hosts share an address, so there a name's rule is not enough.
    /// Nor is it for traffic that has asked for some other host.
    pub fn examine_unnamed(
        &self,
        kind: TrafficKind,
        peer: SocketAddr,
        line: Option<(String, String)>,
        is_for_another: bool,
    ) -> (Attempt, Verdict) {
        let judge = &self.judge;
        let attempt = Attempt { line, ..judge.identify(kind, peer) };
        let (verdict, nameless) = (judge.weigh(&attempt), attempt.nameless());
        let Some(name) = attempt.name.as_ref().filter(|_| !verdict.is_by_deny_rule()) else {
            return (attempt, verdict);
        };
        let by_address = judge.weigh(&nameless);
        if by_address.passes() && judge.has_secrets(&nameless) {
            return (nameless, by_address);
        }
        if verdict.passes() && judge.intercepts(&attempt) {
            let refusal = Verdict::refusal(format!("it must ask for {name} by name"));
            return (attempt, refusal);
        }
        let needs_address =
            (is_for_another || WEB_PORTS.contains(&peer.port())) && !name.is_local();
        if needs_address && by_address.outcome != Outcome::Allow {
            return (nameless, by_address);
        }
        (attempt, verdict)
    }
}

//! Decides which host inspected traffic is for, and so which rules apply to it.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::attempt::{Attempt, Verdict};
use super::authority::Authority;
use super::dialer::Dialer;
use super::dns::Resolver;
use super::evaluator::RuleEvaluator;
use super::http::StreamBudget;
use super::secret_store::SecretStore;
use crate::audit::{Outcome, TrafficKind};
use crate::policy::{Host, WEB_PORTS};

/// Evaluates traffic by the host name inside it, and holds what the inspector thread's tasks share:
/// the rules, the resolver, the dialer, the secrets and the CA.
pub struct Inspector {
    pub evaluator: Arc<RuleEvaluator>,
    pub resolver: Arc<Resolver>,
    pub dialer: Dialer,
    pub streams: StreamBudget,
    pub secret_store: SecretStore,
    pub authority: OnceLock<Authority>,
}

impl Inspector {
    /// Decides on traffic to `peer` that says it is for `claim`. A name counts only where we
    /// have found it ourselves, and one that is not allowed is not even looked up.
    pub async fn evaluate_claim(
        &self,
        kind: TrafficKind,
        claim: Option<&Host>,
        peer: SocketAddr,
        line: Option<(String, String)>,
    ) -> (Attempt, Verdict) {
        let Some(name) = claim.and_then(Host::name) else {
            return self.evaluate_unnamed(kind, peer, line, claim.is_some());
        };
        let attempt = Attempt { kind, name: Some(name.clone()), peer, line };
        let verdict = self.evaluator.evaluate(&attempt);
        let may_look_up = self.evaluator.evaluate_lookup(name).passes();
        if !verdict.passes() || may_look_up && self.resolver.finds(name, peer.ip()).await {
            return (attempt, verdict);
        }
        match self.evaluate_unnamed(kind, peer, attempt.line.clone(), true) {
            (unnamed, verdict) if verdict.passes() && !self.evaluator.intercepts(&attempt) => {
                (unnamed, verdict)
            }
            _ => (attempt, Verdict::refusal(format!("{} is not an address of {name}", peer.ip()))),
        }
    }

    /// On the web's ports many hosts share an address, so there a name's rule is not enough.
    /// Nor is it for traffic that has asked for some other host.
    pub fn evaluate_unnamed(
        &self,
        kind: TrafficKind,
        peer: SocketAddr,
        line: Option<(String, String)>,
        is_for_another: bool,
    ) -> (Attempt, Verdict) {
        let evaluator = &self.evaluator;
        let attempt = Attempt { line, ..evaluator.identify(kind, peer) };
        let (verdict, without_name) = (evaluator.evaluate(&attempt), attempt.without_name());
        let Some(name) = attempt.name.as_ref().filter(|_| !verdict.is_by_deny_rule()) else {
            return (attempt, verdict);
        };
        let by_address = evaluator.evaluate(&without_name);
        if by_address.passes() && evaluator.has_secrets(&without_name) {
            return (without_name, by_address);
        }
        if verdict.passes() && evaluator.intercepts(&attempt) {
            let refusal = Verdict::refusal(format!("the client must ask for {name} by name"));
            return (attempt, refusal);
        }
        let needs_address =
            (is_for_another || WEB_PORTS.contains(&peer.port())) && !name.is_local();
        if needs_address && by_address.outcome != Outcome::Allow {
            return (without_name, by_address);
        }
        (attempt, verdict)
    }
}

//! Decides which host inspected traffic is for, and so which rules apply to it.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::approvals::Approvals;
use super::attempt::{Attempt, Verdict};
use super::authority::Authority;
use super::dialer::Dialer;
use super::dns::Resolver;
use super::evaluator::RuleEvaluator;
use super::http::StreamBudget;
use super::secret_store::SecretStore;
use super::turns::TurnSignal;
use crate::audit::{Outcome, TrafficKind};
use crate::policy::{Host, WEB_PORTS};

/// Evaluates traffic by the host name inside it, and holds what the inspector thread's tasks share:
/// the rules, the questions, the resolver, the dialer, the secrets and the CA.
pub struct Inspector {
    pub evaluator: Arc<RuleEvaluator>,
    pub approvals: Approvals,
    pub resolver: Arc<Resolver>,
    pub dialer: Dialer,
    pub streams: StreamBudget,
    pub secret_store: SecretStore,
    pub authority: OnceLock<Authority>,
    /// Present if the profile wants a snapshot at each turn.
    pub turns: Option<TurnSignal>,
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
            let (attempt, verdict) = self.evaluate_unnamed(kind, peer, line, claim.is_some());
            return self.settle(attempt, verdict).await;
        };
        let attempt = Attempt::new(kind, Some(name.clone()), peer, line);
        let (verdict, is_unresolved) =
            (self.evaluator.evaluate(&attempt), self.evaluator.is_unresolved(&attempt));
        let (attempt, verdict) = self.settle(attempt, verdict).await;
        let may_look_up = self.evaluator.name_to_look_up(&attempt).is_some();
        if !verdict.passes()
            || is_unresolved
            || may_look_up && self.resolver.finds(name, peer.ip()).await
        {
            return (attempt, verdict);
        }
        match self.evaluate_unnamed(kind, peer, attempt.line.clone(), true) {
            (unnamed, verdict) if verdict.passes() && !self.evaluator.intercepts(&attempt) => {
                (unnamed, verdict)
            }
            _ => (attempt, Verdict::refusal(format!("{} is not an address of {name}", peer.ip()))),
        }
    }

    /// Does what ask mode has put off: asks the owner if no rule decides, and only then looks up a
    /// name whose address was made up. The rules decide again on the real address.
    pub async fn settle(&self, mut attempt: Attempt, verdict: Verdict) -> (Attempt, Verdict) {
        let verdict = self.approvals.ask(&mut attempt, verdict).await;
        if !verdict.passes() || !self.evaluator.is_unresolved(&attempt) {
            return (attempt, verdict);
        }
        let addresses = match self.evaluator.name_to_look_up(&attempt) {
            Some(name) => self.resolver.addresses(name).await,
            None => Vec::new(),
        };
        let resolved = addresses.into_iter().map(|address| {
            let real = Attempt { peer: (address, attempt.peer.port()).into(), ..attempt.clone() };
            let verdict = self.evaluator.evaluate(&real);
            (real, verdict)
        });
        let best = resolved.min_by_key(|(_, verdict)| !verdict.passes());
        best.unwrap_or_else(|| (attempt, Verdict::refusal("the name has no address")))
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
        let needs_address =
            (is_for_another || WEB_PORTS.contains(&peer.port())) && !name.is_local();
        if verdict.passes() && evaluator.intercepts(&attempt)
            || needs_address && evaluator.is_unresolved(&attempt)
        {
            let refusal = Verdict::refusal(format!("the client must ask for {name} by name"));
            return (attempt, refusal);
        }
        if needs_address && by_address.outcome != Outcome::Allow {
            return (without_name, by_address);
        }
        (attempt, verdict)
    }
}

//! Applies the rules to what the guest tries to reach, and records each verdict.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Mutex;

use agentvm_sys::lock;
use anyhow::{Context, Result};
use tokio::sync::watch;

use super::attempt::{Attempt, Verdict};
use super::dns::synthetic;
use crate::audit::{Entry, Log, Outcome, TrafficCounter, TrafficCounters, TrafficKind};
use crate::policy::{
    Decision, Host, HostName, Mode, Policy, Proxy, Request, RuleChange, Rules, Target, is_internal,
};

/// Docker's resolver, which also listens on ports of its own choosing there.
const DOCKER_RESOLVER: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11));
const MAX_RESOLVED_ADDRESSES: usize = 4096;
const MAX_NAMES_AT_ONE_ADDRESS: usize = 8;
const MAX_LOGGED_LEN: usize = 256;

/// Remembers which names the broker itself has resolved to each address, the latest first.
#[derive(Default)]
struct ResolvedNames {
    /// From the engine's hosts file, which the guest reads without asking us.
    fixed: HashMap<IpAddr, Vec<HostName>>,
    recent: HashMap<IpAddr, Vec<HostName>>,
    older: HashMap<IpAddr, Vec<HostName>>,
}

/// Evaluates the guest's traffic against a profile's current rules, and writes the audit log. Both
/// of the broker's threads share it.
pub struct RuleEvaluator {
    pub profile: String,
    /// As it was written. `rules` has the owner's changes too.
    pub policy: Policy,
    pub has_authority: bool,
    rules: watch::Sender<Rules>,
    resolved_names: Mutex<ResolvedNames>,
    log: Mutex<Log>,
    counters: Mutex<TrafficCounters>,
}

impl RuleEvaluator {
    pub fn new(profile: String, policy: Policy, log: Log, counters: TrafficCounters) -> Self {
        Self {
            profile,
            has_authority: policy.intercepts(),
            rules: watch::Sender::new(policy.rules.clone()),
            policy,
            resolved_names: Mutex::default(),
            log: Mutex::new(log),
            counters: Mutex::new(counters),
        }
    }

    pub fn rules(&self) -> watch::Ref<'_, Rules> {
        self.rules.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<Rules> {
        self.rules.subscribe()
    }

    pub fn set_rule_changes(&self, changes: &[RuleChange]) {
        log::debug!(
            target: "network",
            "firewall: using the profile {} with {} changed rules",
            self.profile,
            changes.len(),
        );
        self.rules.send_replace(self.policy.rules.with_changes(changes));
    }

    pub fn note_fixed(&self, name: HostName, address: IpAddr) {
        lock(&self.resolved_names).fixed.entry(address).or_default().push(name);
    }

    pub fn note_resolved(&self, name: &HostName, address: IpAddr) {
        log::trace!(target: "network", "dns {name}: has the address {address}");
        let ResolvedNames { recent, older, .. } = &mut *lock(&self.resolved_names);
        if recent.len() >= MAX_RESOLVED_ADDRESSES {
            *older = std::mem::take(recent);
        }
        let names = recent.entry(address).or_default();
        names.retain(|other| other != name);
        names.truncate(MAX_NAMES_AT_ONE_ADDRESS - 1);
        names.insert(0, name.clone());
    }

    pub fn names_at(&self, address: IpAddr) -> Vec<HostName> {
        let ResolvedNames { fixed, recent, older } = &*lock(&self.resolved_names);
        [recent, older, fixed].iter().filter_map(|it| it.get(&address)).flatten().cloned().collect()
    }

    /// For traffic that names no host: the name at its address that speaks best for it.
    pub fn identify(&self, kind: TrafficKind, peer: SocketAddr) -> Attempt {
        let attempt = Attempt::new(kind, None, peer, None);
        let (names, rules) = (self.names_at(peer.ip()), self.rules());
        let rank =
            |name: &HostName| match rules.decide(Target { name: Some(name), ..attempt.target() }) {
                Decision::Allowed(_) => 0,
                Decision::Denied(_) => 1,
                Decision::Internal => 2,
                Decision::Unlisted => 3,
            };
        let name = names.into_iter().min_by_key(rank);
        Attempt { name, ..attempt }
    }

    pub fn evaluate(&self, attempt: &Attempt) -> Verdict {
        if attempt.peer.ip() == DOCKER_RESOLVER {
            return Verdict::refusal("the engine's resolver answers only through the profile");
        }
        let request = attempt.line.as_ref().map(|(method, path)| Request::new(method, path));
        let target = Target { request: request.as_ref(), ..self.target(attempt) };
        let rules = self.rules();
        let is_inside = is_internal(attempt.peer.ip());
        let decision = match rules.decide(target) {
            Decision::Unlisted if attempt.is_approved && is_inside => Decision::Internal,
            Decision::Unlisted if attempt.is_approved => {
                let reason = "the owner allowed it once".into();
                return Verdict { outcome: Outcome::Allow, reason, ..Verdict::default() };
            }
            decision => decision,
        };
        let suggestion = match (decision, &attempt.line) {
            (Decision::Allowed(_) | Decision::Denied(_), _) => None,
            // A metadata service is not something to allow by pasting.
            _ if matches!(attempt.peer.ip(), IpAddr::V4(ip) if ip.is_link_local()) => None,
            (_, Some((method, path))) if rules.inspects(target) => {
                let place = format!("{}:{}", attempt.host().bracketed(), attempt.peer.port());
                let is_plain = !path.contains('*') && path.len() <= MAX_LOGGED_LEN;
                Some(format!("{method} {place}{path}")).filter(|_| is_plain)
            }
            _ if is_inside && !attempt.name.as_ref().is_some_and(HostName::is_local) => {
                Some(attempt.rule_for(&Host::Address(attempt.peer.ip())))
            }
            _ => Some(attempt.rule_for(&attempt.host())),
        };
        self.verdict(decision, suggestion)
    }

    /// A made-up address says nothing about where the traffic will go, so no rule may match it.
    fn target<'a>(&self, attempt: &'a Attempt) -> Target<'a> {
        let target = attempt.target();
        Target { address: target.address.filter(|_| !self.is_unresolved(attempt)), ..target }
    }

    /// Whether the guest has used the address that ask mode gave it in place of a lookup.
    pub fn is_unresolved(&self, attempt: &Attempt) -> bool {
        let is_made_up = |name| synthetic::address_of(name) == attempt.peer.ip();
        self.policy.mode == Mode::Ask && attempt.name.as_ref().is_some_and(is_made_up)
    }

    /// Whether the owner is asked about an attempt that has got this verdict.
    pub fn may_ask(&self, attempt: &Attempt, verdict: &Verdict) -> bool {
        self.policy.mode == Mode::Ask
            // An answer stands for a rule, so it can lift only a refusal that a rule would.
            && verdict.suggestion.is_some()
            // Without its name, such an address leads nowhere.
            && (attempt.name.is_some() || !synthetic::is_in_range(attempt.peer.ip()))
            && self.rules().leaves_to_owner(self.target(attempt))
    }

    /// The name of an attempt, if it may be looked up.
    pub fn name_to_look_up<'a>(&self, attempt: &'a Attempt) -> Option<&'a HostName> {
        attempt.name.as_ref().filter(|it| attempt.is_approved || self.evaluate_lookup(it).passes())
    }

    /// Evaluates traffic that would leave without inspection.
    ///
    /// `"*"` does not open the ports of the namespace itself, which may be the host's.
    pub fn evaluate_direct(&self, attempt: &Attempt, is_own_address: bool) -> Verdict {
        let verdict = self.evaluate(attempt);
        let is_bare = attempt.name.is_none() && verdict.outcome == Outcome::Allow;
        if is_own_address && is_bare && !self.rules().allows_by_range(attempt.target()) {
            return self.verdict(Decision::Internal, Some(attempt.rule_for(&attempt.host())));
        }
        verdict
    }

    pub fn evaluate_lookup(&self, name: &HostName) -> Verdict {
        let rules = self.rules();
        let decision = rules.decide_lookup(name);
        self.verdict(decision, (decision == Decision::Unlisted).then(|| name.to_string()))
    }

    fn verdict(&self, decision: Decision<'_>, suggestion: Option<String>) -> Verdict {
        let outcome = match decision {
            Decision::Allowed(_) => Outcome::Allow,
            Decision::Denied(_) => Outcome::Deny,
            Decision::Unlisted | Decision::Internal => self.unlisted(),
        };
        let rule = decision.rule().map(ToString::to_string);
        Verdict { outcome, rule, reason: decision.to_string(), suggestion, secrets: Vec::new() }
    }

    /// What becomes of traffic that no rule allows.
    pub fn unlisted(&self) -> Outcome {
        if self.policy.mode == Mode::Audit { Outcome::WouldDeny } else { Outcome::Deny }
    }

    /// Whether the inspector must see each request, for a rule or for a secret.
    pub fn intercepts(&self, attempt: &Attempt) -> bool {
        self.has_authority && (self.has_secrets(attempt) || self.rules().inspects(attempt.target()))
    }

    pub fn has_secrets(&self, attempt: &Attempt) -> bool {
        self.policy.secrets_for(&attempt.host(), attempt.peer.port()).next().is_some()
    }

    pub fn proxy_for(&self, attempt: &Attempt) -> Option<&Proxy> {
        self.policy.proxy_for(&attempt.host())
    }

    pub fn counter(&self, attempt: &Attempt) -> Result<TrafficCounter> {
        lock(&self.counters).of(&attempt.host().to_string()).context("count the traffic")
    }

    /// What cannot be logged must not pass.
    pub fn record(&self, attempt: &Attempt, verdict: &Verdict) -> Result<()> {
        let clip = |text: &String| text[..text.floor_char_boundary(MAX_LOGGED_LEN)].to_owned();
        self.append(Entry {
            port: Some(attempt.peer.port()).filter(|_| attempt.kind != TrafficKind::Ping),
            address: Some(attempt.peer.ip()),
            method: attempt.line.as_ref().map(|(method, _)| clip(method)),
            path: attempt.line.as_ref().map(|(_, path)| clip(path)),
            ..verdict.clone().into_entry(attempt.kind, attempt.host().to_string())
        })
    }

    pub fn record_lookup(&self, name: String, verdict: Verdict) -> Result<()> {
        self.append(verdict.into_entry(TrafficKind::Dns, name))
    }

    pub fn append(&self, entry: Entry) -> Result<()> {
        // The path is left out, since some services put a key there.
        log::debug!(
            target: "network",
            "firewall: {:?} {:?} {}{}: {}",
            entry.decision,
            entry.kind,
            entry.host,
            entry.port.map(|port| format!(" port {port}")).unwrap_or_default(),
            entry.reason,
        );
        let appended = lock(&self.log).append(entry).inspect_err(|error| {
            log::debug!(target: "network", "firewall: cannot write the audit log: {error}");
        });
        appended.context("write the audit log")
    }
}

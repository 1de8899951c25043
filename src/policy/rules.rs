//! Matches traffic against a profile's rules, which are indexed so that a decision costs the same
//! however many there are.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use super::address::{Range, is_internal, is_private};
use super::rule::Hosts;
use super::{Effect, Host, HostName, Protocol, Request, Rule};

/// Where rootless Podman's pasta puts the host.
const PASTA_HOST: Ipv4Addr = Ipv4Addr::new(169, 254, 1, 2);

/// The destination of some traffic, as far as it is known, for rules to be matched against.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    pub protocol: Protocol,
    pub name: Option<&'a HostName>,
    pub address: Option<IpAddr>,
    pub port: u16,
    /// Until it is known, a rule about requests allows the connection, and denies nothing.
    pub request: Option<&'a Request>,
}

impl<'a> Target<'a> {
    pub fn new(protocol: Protocol, host: &'a Host, port: u16) -> Self {
        let address = if let Host::Address(address) = host { Some(*address) } else { None };
        Self { protocol, name: host.name(), address, port, request: None }
    }
}

/// What the rules say about a [`Target`], with the rule that decided it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision<'a> {
    Allowed(&'a Rule),
    Denied(&'a Rule),
    Unlisted,
    /// A rule would allow it, but for its address.
    Internal,
}

impl<'a> Decision<'a> {
    pub fn is_allowed(self) -> bool {
        matches!(self, Self::Allowed(_))
    }

    pub fn rule(self) -> Option<&'a Rule> {
        match self {
            Self::Allowed(rule) | Self::Denied(rule) => Some(rule),
            Self::Unlisted | Self::Internal => None,
        }
    }
}

impl fmt::Display for Decision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allowed(rule) => write!(f, "allow has \"{rule}\""),
            Self::Denied(rule) => write!(f, "deny has \"{rule}\""),
            Self::Unlisted => f.write_str("no rule allows it"),
            Self::Internal => f.write_str("an internal address needs a rule of its own"),
        }
    }
}

/// A list of rules, indexed by the hosts that they are about.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleSet {
    /// In the order in which they were written. The other fields hold indexes into this.
    rules: Vec<Rule>,
    any: Vec<usize>,
    names: HashMap<HostName, Vec<usize>>,
    domains: HashMap<HostName, Vec<usize>>,
    ranges: HashMap<Range, Vec<usize>>,
    prefix_lens: BTreeSet<u8>,
}

impl RuleSet {
    pub fn insert(&mut self, rule: Rule) {
        let peers = match &rule.hosts {
            Hosts::Any => &mut self.any,
            Hosts::Name(name) => self.names.entry(name.clone()).or_default(),
            Hosts::Below(domain) => self.domains.entry(domain.clone()).or_default(),
            &Hosts::Range(range) => {
                self.prefix_lens.insert(range.prefix_len());
                self.ranges.entry(range).or_default()
            }
        };
        peers.push(self.rules.len());
        self.rules.push(rule);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter()
    }

    /// Whether it has a rule for a name, or for the names below a domain.
    pub fn has_names(&self) -> bool {
        !self.names.is_empty() || !self.domains.is_empty()
    }

    /// The rules about a name or an address, the most specific first.
    fn about(&self, name: Option<&HostName>, ip: Option<IpAddr>) -> impl Iterator<Item = &Rule> {
        let exact = name.and_then(|name| self.names.get(name));
        let parents = name.into_iter().flat_map(HostName::parents);
        let ranges = self.prefix_lens.iter().rev().filter_map(move |&len| {
            let range = Range::around(ip?, len);
            self.ranges.get(&range).filter(|_| ip.is_some_and(|ip| range.contains(ip)))
        });
        let domains = parents.filter_map(|parent| self.domains.get(parent));
        let indexes = exact.into_iter().chain(domains).chain(ranges).flatten().chain(&self.any);
        indexes.map(|&index| &self.rules[index])
    }

    /// Those that cover a target's host, protocol and port, whatever the request.
    fn covering(&self, target: Target<'_>, effect: Effect) -> impl Iterator<Item = &Rule> {
        let about = self.about(target.name, target.address);
        about.filter(move |rule| rule.covers(target.protocol, target.port, effect))
    }
}

impl FromIterator<Rule> for RuleSet {
    fn from_iter<I: IntoIterator<Item = Rule>>(rules: I) -> Self {
        let mut set = Self::default();
        rules.into_iter().for_each(|rule| set.insert(rule));
        set
    }
}

/// A profile's `allow` and `deny` lists. A denial wins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    pub allow: RuleSet,
    pub deny: RuleSet,
}

impl Rules {
    pub fn decide<'a>(&'a self, target: Target<'_>) -> Decision<'a> {
        let fits = |rule: &Rule, effect| match (&rule.filter, target.request) {
            (None, _) => true,
            (Some(_), None) => effect == Effect::Allow,
            (Some(filter), Some(request)) => filter.matches(request, effect),
        };
        let mut denials = self.deny.covering(target, Effect::Deny);
        if let Some(rule) = denials.find(|rule| fits(rule, Effect::Deny)) {
            return Decision::Denied(rule);
        }
        let mut decision = Decision::Unlisted;
        for rule in self.allow.covering(target, Effect::Allow) {
            if fits(rule, Effect::Allow) {
                if reaches(rule, target.address) {
                    return Decision::Allowed(rule);
                }
                decision = Decision::Internal;
            }
        }
        decision
    }

    /// Whether a name may be looked up: whether anything could be sent to it.
    pub fn decide_lookup(&self, name: &HostName) -> Decision<'_> {
        match self.deny.about(Some(name), None).find(|rule| rule.is_total()) {
            Some(rule) => Decision::Denied(rule),
            None => {
                let rule = self.allow.about(Some(name), None).next();
                rule.map_or(Decision::Unlisted, Decision::Allowed)
            }
        }
    }

    /// Whether ask mode leaves a target to the owner: no rule is about its host and port, not even
    /// one for some requests, and nothing says that it is internal.
    pub fn leaves_to_owner(&self, target: Target<'_>) -> bool {
        target.protocol == Protocol::Tcp
            && target.port != 0
            && target.name.is_none_or(HostName::may_be_public)
            && !target.address.is_some_and(is_internal)
            && self.decide(target) == Decision::Unlisted
            && self.decide(Target { request: None, ..target }) == Decision::Unlisted
    }

    /// Whether the decision on a connection depends on the requests in it.
    pub fn inspects(&self, target: Target<'_>) -> bool {
        let allowing = || {
            let covering = self.allow.covering(target, Effect::Allow);
            covering.filter(|rule| reaches(rule, target.address))
        };
        self.deny.covering(target, Effect::Deny).any(Rule::is_about_requests)
            || allowing().next().is_some() && allowing().all(Rule::is_about_requests)
    }

    pub fn allows_by_range(&self, target: Target<'_>) -> bool {
        self.allow.covering(target, Effect::Allow).any(|rule| matches!(rule.hosts, Hosts::Range(_)))
    }

    pub(super) fn has_request_rules(&self) -> bool {
        self.allow.iter().chain(self.deny.iter()).any(Rule::is_about_requests)
    }
}

/// Whoever owns a public name chooses its address, so such a name never leads inside.
fn reaches(rule: &Rule, address: Option<IpAddr>) -> bool {
    let Some(address) = address.filter(|&address| is_internal(address)) else { return true };
    match &rule.hosts {
        Hosts::Range(range) => range.is_internal(),
        Hosts::Name(name) if name.as_str() == "localhost" => address.is_loopback(),
        Hosts::Name(name) => {
            name.is_local() && is_private(address) || name.is_host_alias() && address == PASTA_HOST
        }
        Hosts::Any | Hosts::Below(_) => false,
    }
}

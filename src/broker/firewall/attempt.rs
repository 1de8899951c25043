//! Describes one piece of the guest's outgoing traffic, and the verdict on it.

use std::net::SocketAddr;

use crate::audit::{Entry, Outcome, TrafficKind};
use crate::policy::{Host, HostName, Protocol, Target, WEB_PORTS};

/// A connection, datagram or HTTP request that the guest tries to send, as the rules see it.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub kind: TrafficKind,
    pub name: Option<HostName>,
    pub peer: SocketAddr,
    /// An HTTP request's method and path.
    pub line: Option<(String, String)>,
    /// The owner has allowed this one attempt, in ask mode.
    pub is_approved: bool,
}

impl Attempt {
    pub fn new(
        kind: TrafficKind,
        name: Option<HostName>,
        peer: SocketAddr,
        line: Option<(String, String)>,
    ) -> Self {
        Self { kind, name, peer, line, is_approved: false }
    }

    pub fn host(&self) -> Host {
        self.name.clone().map_or(Host::Address(self.peer.ip()), Host::Name)
    }

    pub fn without_name(&self) -> Self {
        Self::new(self.kind, None, self.peer, self.line.clone())
    }

    pub fn target(&self) -> Target<'_> {
        let protocol = match self.kind {
            TrafficKind::Udp => Protocol::Udp,
            TrafficKind::Ping => Protocol::Ping,
            _ => Protocol::Tcp,
        };
        let (name, address) = (self.name.as_ref(), Some(self.peer.ip()));
        Target { protocol, name, address, port: self.peer.port(), request: None }
    }

    /// The rule for this protocol and port of `host`.
    pub fn rule_for(&self, host: &Host) -> String {
        match (self.kind, self.peer.port()) {
            (TrafficKind::Ping, _) => format!("ping://{host}"),
            (TrafficKind::Udp, port) => format!("udp://{}:{port}", host.bracketed()),
            (_, port) if WEB_PORTS.contains(&port) => host.to_string(),
            (_, port) => format!("{}:{port}", host.bracketed()),
        }
    }
}

/// Says whether an [`Attempt`] may pass and why, as the audit log records it.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    pub outcome: Outcome,
    pub rule: Option<String>,
    pub reason: String,
    pub suggestion: Option<String>,
    /// The names of those that go with the request.
    pub secrets: Vec<String>,
}

impl Verdict {
    /// A refusal that holds in audit mode too.
    pub fn refusal(reason: impl Into<String>) -> Self {
        Self { outcome: Outcome::Deny, reason: reason.into(), ..Self::default() }
    }

    /// Says that the decision is left to the owner.
    pub fn asking(reason: impl Into<String>) -> Self {
        Self { outcome: Outcome::Ask, reason: reason.into(), ..Self::default() }
    }

    pub fn passes(&self) -> bool {
        matches!(self.outcome, Outcome::Allow | Outcome::WouldDeny)
    }

    pub fn is_by_deny_rule(&self) -> bool {
        !self.passes() && self.rule.is_some()
    }

    pub fn into_entry(self, kind: TrafficKind, host: String) -> Entry {
        let Self { outcome: decision, rule, reason, suggestion, secrets } = self;
        Entry { decision, kind, host, rule, reason, suggestion, secrets, ..Entry::default() }
    }
}

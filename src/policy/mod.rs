//! Decides what a profile lets a sandbox reach, and where its secrets may go. It does no I/O.
//!
//! `docs/policy.md` is the manual. The broker's firewall enforces what is decided here.

mod address;
mod effect;
mod name;
mod request;
mod rule;
mod rule_change;
mod rules;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use hyper::header::HeaderName;

pub(crate) use address::is_internal;
pub use effect::Effect;
pub use name::{Host, HostName};
pub use request::Request;
pub(crate) use rule::WEB_PORTS;
pub use rule::{Protocol, Rule};
pub use rule_change::RuleChange;
pub use rules::{Decision, RuleSet, Rules, Target};

/// The network settings of a profile: its rules, secrets, proxy and lifetime.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub rules: Rules,
    /// What no rule allows is logged, and let through.
    pub audit_only: bool,
    pub lifetime: Option<Duration>,
    pub dns: Vec<SocketAddr>,
    /// More roots for the servers that the broker dials.
    pub ca_file: Option<PathBuf>,
    pub proxy: Option<Proxy>,
    pub no_proxy: RuleSet,
    pub allow_engine_socket: bool,
    pub secrets: Vec<Secret>,
}

impl Policy {
    /// Whether any TLS may have to be opened, so that the sandbox needs a CA.
    pub fn intercepts(&self) -> bool {
        !self.secrets.is_empty() || self.rules.has_request_rules()
    }

    /// What is inside the company or the engine's network is dialed directly.
    pub fn proxy_for(&self, host: &Host) -> Option<&Proxy> {
        let proxy = self.proxy.as_ref()?;
        let is_near = match host {
            Host::Name(name) => name.is_local(),
            &Host::Address(address) => is_internal(address),
        };
        (!is_near && !self.no_proxy.iter().any(|rule| rule.covers_host(host))).then_some(proxy)
    }

    pub fn secrets_for(&self, host: &Host, port: u16) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(move |secret| secret.rules_for(host, port).next().is_some())
    }
}

/// Says where a secret comes from and which hosts it may go to. Only the secret reader and the
/// broker ever have its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    /// The guest's variable.
    pub name: String,
    pub source: SecretSource,
    pub hosts: Vec<Rule>,
    pub header: HeaderName,
    pub placeholder: String,
}

impl Secret {
    /// Without TLS, only to a host that was written as `http://HOST` or `HOST:80`.
    pub fn may_go_to(&self, host: &Host, port: u16, is_encrypted: bool) -> bool {
        self.rules_for(host, port).any(|rule| is_encrypted || rule.names_cleartext())
    }

    fn rules_for(&self, host: &Host, port: u16) -> impl Iterator<Item = &Rule> {
        self.hosts.iter().filter(move |rule| {
            rule.covers_host(host) && rule.covers(Protocol::Tcp, port, Effect::Allow)
        })
    }
}

/// The file or the command that gives a secret's value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SecretSource {
    File(PathBuf),
    Command { words: Vec<String>, interval: Duration },
}

/// An HTTP proxy through which the broker reaches the outside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    pub host: Host,
    pub port: u16,
    pub is_encrypted: bool,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<String>,
}

#[cfg(test)]
mod tests;

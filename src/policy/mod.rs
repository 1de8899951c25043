//! Decides what a profile lets a sandbox reach, and where its secrets may go. It does no I/O.
//!
//! `docs/policy.md` is the manual. The broker's firewall enforces what is decided here.

mod address;
mod effect;
mod model;
mod name;
mod questions;
mod request;
mod rule;
mod rule_change;
mod rules;

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use hyper::header::HeaderName;

pub(crate) use address::is_internal;
pub use effect::Effect;
pub(crate) use model::{is_model_host, is_model_path};
pub use name::{Host, HostName};
pub use questions::{Question, Questions, TooManyQuestions};
pub use request::Request;
pub(crate) use rule::WEB_PORTS;
pub use rule::{Protocol, Rule};
pub use rule_change::RuleChange;
pub use rules::{Decision, RuleSet, Rules, Target};

/// The network settings of a profile: its rules, secrets, proxy and lifetime.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub rules: Rules,
    pub mode: Mode,
    pub lifetime: Option<Duration>,
    pub dns: Vec<SocketAddr>,
    /// More roots for the servers that the broker dials.
    pub ca_file: Option<PathBuf>,
    pub proxy: Option<Proxy>,
    pub no_proxy: RuleSet,
    /// The host's Unix sockets that may be reached, and folders of them.
    pub sockets: Vec<PathBuf>,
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

/// What becomes of a request that no rule covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// It is blocked.
    #[default]
    Enforce,
    /// It is logged, and let through.
    Audit,
    /// It waits for the owner's answer.
    Ask,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Enforce => "enforce",
            Self::Audit => "audit",
            Self::Ask => "ask",
        })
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
    pub location: SecretLocation,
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

/// The one place in a request where a secret's placeholder is swapped for its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SecretLocation {
    Header(HeaderName),
    /// The name of a query parameter. It has only characters that a URL need not escape.
    Query(String),
}

impl fmt::Display for SecretLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header(name) => write!(f, "{name}"),
            Self::Query(name) => write!(f, "the query parameter {name}"),
        }
    }
}

/// The file, command or variable that gives a secret's value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SecretSource {
    File(PathBuf),
    Command {
        words: Vec<String>,
        interval: Duration,
    },
    /// A variable in the environment of `agentvm launch`.
    Env(String),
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

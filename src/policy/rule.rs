//! Parses and matches one entry of `allow` or `deny`: `[METHODS ][SCHEME://]HOSTS[:PORTS][/PATH]`.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::address::Range;
use super::name::{parse_port, split_port};
use super::request::Filter;
use super::{Effect, Host, HostName, Request};

pub const WEB_PORTS: [u16; 2] = [80, 443];
const MAX_LEN: usize = 1024;

/// The transport protocol that a rule or some traffic uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    Ping,
}

/// The hosts that a rule is about: all, one name, the names below a domain, or a range of
/// addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Hosts {
    Any,
    Name(HostName),
    Below(HostName),
    Range(Range),
}

/// One entry of `allow` or `deny`, which matches traffic by host, protocol, port and HTTP request.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    text: String,
    pub(super) hosts: Hosts,
    protocol: Option<Protocol>,
    ports: Option<RangeInclusive<u16>>,
    is_cleartext: bool,
    pub(super) filter: Option<Filter>,
}

impl Rule {
    /// What a rule leaves unsaid is read narrowly to allow, and widely to deny.
    pub(super) fn covers(&self, protocol: Protocol, port: u16, effect: Effect) -> bool {
        let is_wide = effect == Effect::Deny && self.filter.is_none();
        let is_protocol = match self.protocol {
            Some(own) => own == protocol,
            None => is_wide || protocol == Protocol::Tcp,
        };
        let is_port = match &self.ports {
            Some(ports) => ports.contains(&port),
            None if effect == Effect::Deny || protocol == Protocol::Ping => true,
            None => self.hosts == Hosts::Any && self.filter.is_none() || WEB_PORTS.contains(&port),
        };
        is_protocol && is_port
    }

    pub(super) fn covers_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, _) => true,
            (Hosts::Name(own), Host::Name(name)) => own == name,
            (Hosts::Below(own), Host::Name(name)) => name.parents().any(|it| it == own.as_str()),
            (Hosts::Range(range), &Host::Address(address)) => range.contains(address),
            _ => false,
        }
    }

    /// Whether, as a `deny`, it leaves nothing of its hosts.
    pub(super) fn is_total(&self) -> bool {
        self.protocol.is_none() && self.ports.is_none() && self.filter.is_none()
    }

    pub(super) fn is_about_requests(&self) -> bool {
        self.filter.is_some()
    }

    /// Whether it is for TCP to named hosts or one address, as a secret's destination must be.
    pub fn is_destination(&self) -> bool {
        let is_narrow = match self.hosts {
            Hosts::Any => false,
            Hosts::Range(range) => range.prefix_len() == 128,
            Hosts::Name(_) => true,
            Hosts::Below(ref domain) => !domain.is_local(),
        };
        is_narrow && self.filter.is_none() && self.protocol.is_none_or(|it| it == Protocol::Tcp)
    }

    pub(super) fn names_cleartext(&self) -> bool {
        self.is_cleartext || self.ports == Some(80..=80)
    }

    /// The host, if it is about only one, with the protocol and the first port that it names.
    pub fn single_target(&self) -> Option<(Host, Protocol, Option<u16>)> {
        let host = match &self.hosts {
            Hosts::Name(name) => Host::Name(name.clone()),
            Hosts::Range(range) if range.prefix_len() == 128 => Host::Address(range.first()),
            _ => return None,
        };
        let port = self.ports.as_ref().map(|ports| *ports.start());
        Some((host, self.protocol.unwrap_or(Protocol::Tcp), port))
    }

    pub fn example_request(&self) -> Option<Request> {
        self.filter.as_ref().map(Filter::example)
    }

    fn parse(text: &str) -> Result<Self> {
        let mut words: Vec<_> = text.split_whitespace().collect();
        let place = words.pop().context("the rule is empty")?;
        let methods = words.iter().flat_map(|word| word.split([',', '|']));
        let methods: Vec<_> = methods.filter(|method| !method.is_empty()).collect();
        let (scheme, place) = place.split_once("://").unwrap_or(("", place));
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, usual_port) = match scheme.as_str() {
            "" => (None, None),
            "http" | "ws" => (Some(Protocol::Tcp), Some(80)),
            "https" | "wss" => (Some(Protocol::Tcp), Some(443)),
            "ssh" => (Some(Protocol::Tcp), Some(22)),
            "tcp" => (Some(Protocol::Tcp), None),
            "udp" => (Some(Protocol::Udp), None),
            "ping" | "icmp" => (Some(Protocol::Ping), None),
            _ => bail!("the schemes are https, http, ssh, tcp, udp and ping; or write HOST:PORT"),
        };
        let (hosts, ports, path) = parse_place(place, usual_port.is_none())?;
        let ports = ports.map(parse_ports).transpose()?.or(usual_port.map(|port| port..=port));
        let filter = Filter::new(&methods, path)?;
        let is_web = protocol.is_none_or(|it| it == Protocol::Tcp) && scheme != "ssh";
        ensure!(is_web || filter.is_none(), "only HTTP has methods and paths");
        ensure!(scheme != "udp" || ports.is_some(), "UDP needs a port, as in udp://HOST:123");
        ensure!(protocol != Some(Protocol::Ping) || ports.is_none(), "ping has no ports");
        let is_cleartext = usual_port == Some(80);
        Ok(Self { text: text.to_owned(), hosts, protocol, ports, is_cleartext, filter })
    }
}

/// The hosts, the ports and the path. In a URL, a number after a slash is a path.
fn parse_place(place: &str, may_be_range: bool) -> Result<(Hosts, Option<&str>, &str)> {
    let (authority, path) = place.split_at(place.find('/').unwrap_or(place.len()));
    ensure!(!authority.contains('@'), "leave out the user's name and the @");
    let first = authority.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    if let (Ok(first), Some(rest @ [_, ..])) = (first, path.as_bytes().get(1..))
        && may_be_range
    {
        ensure!(rest[0].is_ascii_digit(), "before a path, an address needs its port or scheme");
        let (len, ports) = split_port(&path[1..]);
        return Ok((Hosts::Range(Range::new(first, len.trim_end_matches(']'))?), ports, ""));
    }
    let (hosts, ports) = split_port(authority);
    let hosts = match hosts.strip_prefix("*.") {
        _ if hosts == "*" => Hosts::Any,
        Some(domain) => Hosts::Below(domain.parse()?),
        None => match hosts.parse()? {
            Host::Name(name) => Hosts::Name(name),
            Host::Address(address) => Hosts::Range(Range::single(address)),
        },
    };
    Ok((hosts, ports, path))
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>> {
    ensure!(!text.contains(','), "give each port a rule of its own");
    let (first, last) = match text {
        "*" => ("1", "65535"),
        _ => text.split_once('-').unwrap_or((text, text)),
    };
    let ports = parse_port(first)?..=parse_port(last)?;
    ensure!(!ports.is_empty(), "the lower port comes first");
    Ok(ports)
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_LEN, "a rule has at most {MAX_LEN} characters");
        Self::parse(text.trim()).with_context(|| format!("{text:?} is not a rule"))
    }
}

/// By meaning, however they are spelled.
impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        (&self.hosts, self.protocol, &self.ports, &self.filter)
            == (&other.hosts, other.protocol, &other.ports, &other.filter)
    }
}

impl Eq for Rule {}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.text
    }
}

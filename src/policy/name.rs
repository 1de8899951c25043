//! Parses hosts into the one spelling that rules, routing and secrets all use.

use std::borrow::Borrow;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};
use serde::{Deserialize, Serialize};

const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;
/// What Docker and Podman call the host.
const HOST_ALIASES: [&str; 2] = ["host.docker.internal", "host.containers.internal"];
/// Top-level domains with no server on the public internet.
const INTERNAL_DOMAINS: [&str; 4] = ["arpa", "internal", "local", "localhost"];

/// A DNS name in canonical form: lower-case ASCII labels with no final dot, which no resolver could
/// take for an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct HostName(String);

impl HostName {
    /// From a DNS message, where a label may hold any byte, even a dot.
    pub fn from_labels<'a>(labels: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let text = |label| str::from_utf8(label).ok().filter(|label| !label.contains('.'));
        labels.map(text).collect::<Option<Vec<_>>>()?.join(".").parse().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// For `a.b.c`, `b.c` and then `c`.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }

    /// A service's name or the host's, which only the engine can give an address.
    pub fn is_local(&self) -> bool {
        !self.0.contains('.') || self.is_host_alias()
    }

    /// Whether it could be the name of a server on the public internet.
    pub fn may_be_public(&self) -> bool {
        self.parents().last().is_some_and(|domain| !INTERNAL_DOMAINS.contains(&domain))
    }

    pub fn is_host_alias(&self) -> bool {
        HOST_ALIASES.contains(&self.as_str())
    }
}

impl FromStr for HostName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        ensure!(!name.is_empty(), "the host name is empty");
        ensure!(name.len() <= MAX_NAME_LEN, "a name has at most {MAX_NAME_LEN} characters");
        match name.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.".contains(c)) {
            None => {}
            Some('*') => bail!("a wildcard is a whole first label, as in *.example.org"),
            Some(c) if c.is_ascii() => bail!("a name cannot hold {c:?}"),
            Some(c) if c.is_alphanumeric() => bail!("write a name with {c:?} in its xn-- form"),
            Some(c) => bail!("the name has the character U+{:04X}; retype it", u32::from(c)),
        }
        ensure!(!name.starts_with('.'), "for the names below a domain, write *.example.org");
        ensure!(
            name.split('.').all(|label| (1..=MAX_LABEL_LEN).contains(&label.len())),
            "each part of a name has 1 to {MAX_LABEL_LEN} characters"
        );
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_number = match last.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|digit| digit.is_ascii_hexdigit()),
            None => last.bytes().all(|digit| digit.is_ascii_digit()),
        };
        ensure!(!is_number, "the host is neither a name nor an address such as 192.0.2.1");
        Ok(Self(name))
    }
}

impl Borrow<str> for HostName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A host, given by its name or by its IP address.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Host {
    Name(HostName),
    /// Never IPv4-mapped.
    Address(IpAddr),
}

impl Host {
    /// Reads `HOST` or `HOST:PORT`.
    pub fn with_port(text: &str) -> Result<(Self, Option<u16>)> {
        let (host, port) = split_port(text);
        Ok((host.parse()?, port.map(parse_port).transpose()?))
    }

    pub fn name(&self) -> Option<&HostName> {
        match self {
            Self::Name(name) => Some(name),
            Self::Address(_) => None,
        }
    }

    /// As it stands before a port.
    pub fn bracketed(&self) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]"),
            host => host.to_string(),
        }
    }
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let inner = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let address = match inner {
            Some(inner) => inner.parse::<Ipv6Addr>().map(IpAddr::from),
            None => text.parse(),
        };
        match address {
            Ok(address) => Ok(Self::Address(address.to_canonical())),
            Err(_) => text.parse().map(Self::Name),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl TryFrom<String> for Host {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Host> for String {
    fn from(host: Host) -> Self {
        host.to_string()
    }
}

/// An IPv6 address has a port only if it is in brackets.
pub(super) fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
        _ => (text, None),
    }
}

pub(super) fn parse_port(text: &str) -> Result<u16> {
    match text.parse() {
        Ok(port @ 1..) if !text.starts_with('+') => Ok(port),
        _ => bail!("a port is a number from 1 to 65535"),
    }
}

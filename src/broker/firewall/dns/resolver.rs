//! Looks up names for the guest. These lookups are the only link between a name and an address that
//! the firewall trusts.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::SetOnce;
use tokio::time::timeout;

use super::synthetic;
use super::tcp::{read_message, write_message};
use crate::broker::firewall::control::DnsConfig;
use crate::broker::firewall::evaluator::RuleEvaluator;
use crate::policy::{Host, HostName};

const TIMEOUT: Duration = Duration::from_secs(2);
const TRIES: usize = 2;
const MAX_RECORDS: usize = 64;

/// The response code and the records of a DNS lookup.
type Answer = (RCODE, Vec<RData<'static>>);

/// Resolves allowed names, from the engine's hosts file or from its name servers.
pub struct Resolver {
    pub(super) evaluator: Arc<RuleEvaluator>,
    hosts: HashMap<HostName, Vec<IpAddr>>,
    settings: SetOnce<DnsSettings>,
}

/// The name servers, search domains and host address that the [`Resolver`] has been given.
struct DnsSettings {
    servers: Vec<SocketAddr>,
    search: Vec<HostName>,
    /// What the engines' names for the host stand for, where the engine has not said.
    host: Option<IpAddr>,
}

impl Resolver {
    pub fn new(evaluator: Arc<RuleEvaluator>, fixed: Vec<(String, IpAddr)>) -> Self {
        let mut hosts: HashMap<HostName, Vec<IpAddr>> = HashMap::new();
        for (name, address) in fixed {
            if let Ok(name) = name.parse::<HostName>() {
                evaluator.note_fixed(name.clone(), address);
                hosts.entry(name).or_default().push(address);
            }
        }
        Self { evaluator, hosts, settings: SetOnce::new() }
    }

    pub fn configure(&self, DnsConfig { servers, search, gateway }: DnsConfig) {
        log::debug!(
            target: "network",
            "dns: the engine's servers are {servers:?}, and its search list is {search:?}",
        );
        let search = search.iter().flat_map(|domain| domain.parse()).collect();
        let alias = self.hosts.iter().find(|(name, _)| name.is_host_alias());
        let host = alias.and_then(|(_, addresses)| addresses.first().copied()).or(gateway);
        let _ = self.settings.set(DnsSettings { servers, search, host });
    }

    /// Whether the guest's resolver has probably made it up, by adding a search domain.
    pub(super) async fn is_from_search_list(&self, name: &HostName) -> bool {
        let search = &self.settings.wait().await.search;
        name.parents().any(|parent| search.iter().any(|domain| domain.as_str() == parent))
    }

    /// Whether `address` is, or lately was, one of `name`'s.
    pub async fn finds(&self, name: &HostName, address: IpAddr) -> bool {
        self.evaluator.names_at(address).contains(name)
            || self.addresses(name).await.contains(&address)
    }

    /// As the guest is told them.
    pub async fn addresses(&self, name: &HostName) -> Vec<IpAddr> {
        let (v4, v6) = tokio::join!(self.records(name, TYPE::A), self.records(name, TYPE::AAAA));
        v4.1.iter().chain(&v6.1).filter_map(address_in).collect()
    }

    pub async fn real_addresses(&self, name: &HostName) -> Vec<IpAddr> {
        let (v4, v6) = tokio::join!(self.resolve(name, TYPE::A), self.resolve(name, TYPE::AAAA));
        v4.1.iter().chain(&v6.1).filter_map(address_in).collect()
    }

    pub(super) async fn records(&self, name: &HostName, kind: TYPE) -> Answer {
        let answer = match self.evaluator.policy.proxy_for(&Host::Name(name.clone())) {
            // Behind a proxy, outside names often do not resolve. It will be given the name.
            Some(_) if !self.hosts.contains_key(name) => {
                return self.synthetic_records(name, kind);
            }
            _ => self.resolve(name, kind).await,
        };
        answer
            .1
            .iter()
            .filter_map(address_in)
            .for_each(|address| self.evaluator.note_resolved(name, address));
        answer
    }

    /// Answers without asking any server.
    pub(super) fn synthetic_records(&self, name: &HostName, kind: TYPE) -> Answer {
        let address = synthetic::address_of(name);
        self.evaluator.note_resolved(name, address);
        answer_with(&[address], kind)
    }

    async fn resolve(&self, name: &HostName, kind: TYPE) -> Answer {
        let DnsSettings { servers, search, host } = self.settings.wait().await;
        if let Some(addresses) = self.hosts.get(name) {
            return answer_with(addresses, kind);
        }
        if let Some(host) = host.filter(|_| name.is_host_alias()) {
            return answer_with(&[host], kind);
        }
        if !name.is_local() {
            let chosen = &self.evaluator.policy.dns;
            return ask_any(if chosen.is_empty() { servers } else { chosen }, name.as_str(), kind)
                .await;
        }
        // Only the engine knows its services.
        for domain in search.iter().filter(|_| !name.is_host_alias()) {
            let answer = ask_any(servers, &format!("{name}.{domain}"), kind).await;
            if !answer.1.is_empty() {
                return answer;
            }
        }
        ask_any(servers, name.as_str(), kind).await
    }
}

fn address_in(record: &RData<'_>) -> Option<IpAddr> {
    match record {
        RData::A(record) => Some(Ipv4Addr::from_bits(record.address).into()),
        RData::AAAA(record) => Some(Ipv6Addr::from_bits(record.address).to_canonical()),
        _ => None,
    }
}

fn answer_with(addresses: &[IpAddr], kind: TYPE) -> Answer {
    let records = addresses.iter().map(|&address| match address {
        IpAddr::V4(address) => RData::A(address.into()),
        IpAddr::V6(address) => RData::AAAA(address.into()),
    });
    (RCODE::NoError, records.filter(|record| record.type_code() == kind).collect())
}

async fn ask_any(servers: &[SocketAddr], name: &str, kind: TYPE) -> Answer {
    for &server in servers.iter().cycle().take(TRIES * servers.len()) {
        match timeout(TIMEOUT, ask(server, name, kind)).await {
            Ok(Ok(answer @ (RCODE::NoError | RCODE::NameError, _))) => return answer,
            Ok(Ok((rcode, _))) => {
                log::debug!(target: "network", "dns {name}: {server} answered {rcode:?}")
            }
            Ok(Err(error)) => {
                log::debug!(target: "network", "dns {name}: cannot ask {server}: {error}")
            }
            Err(_) => log::debug!(target: "network", "dns {name}: {server} did not answer in time"),
        }
    }
    (RCODE::ServerFailure, Vec::new())
}

/// Aliases are left out: the guest would look them up, and they are not allowed.
async fn ask(server: SocketAddr, name: &str, kind: TYPE) -> Result<Answer> {
    let mut id = [0; 2];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    let mut query = Packet::new_query(u16::from_be_bytes(id));
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(
        Name::new_unchecked(name),
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let query = query.build_bytes_vec()?;

    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&query).await?;
    let mut message = Vec::with_capacity(4096);
    while !message.starts_with(&id) {
        message.clear();
        socket.recv_buf(&mut message).await?;
    }
    let is_truncated = message.get(2).is_some_and(|flags| flags & 2 != 0);
    if is_truncated {
        let mut stream = TcpStream::connect(server).await?;
        write_message(&mut stream, &query).await?;
        message = read_message(&mut stream).await?;
    }
    let reply = Packet::parse(&message)?;
    let is_ours = |question: &Question<'_>| question.qname.to_string().eq_ignore_ascii_case(name);
    ensure!(reply.questions.iter().all(is_ours), "the DNS answer is for another name");
    let rcode = reply.rcode();
    let records = reply.answers.into_iter().map(|record| record.rdata.into_owned());
    Ok((rcode, records.filter(|record| record.type_code() == kind).take(MAX_RECORDS).collect()))
}

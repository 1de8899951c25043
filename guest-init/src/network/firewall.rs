//! Notices when the container sets a firewall rule for its network's own traffic, which under runc
//! would also govern its neighbours'. It reads the announcements of nftables.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use agentvm_sys::netlink::Attributes;
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use zerocopy::FromBytes;

const NFTABLES_GROUP: u32 = 1 << (libc::NFNLGRP_NFTABLES - 1);
const BACKLOG_LEN: usize = 4 << 20;
/// The kernel sends at most half of this at once.
const BUFFER_LEN: usize = 16 << 10;
/// So that a flood of changes cannot hold up guest-init.
const READS_PER_TURN: usize = 256;
const MAX_CHAINS: usize = 256;

/// Netlink's header, and then netfilter's, which begins with the family.
const HEADER_LEN: usize = 20;
const FAMILY_OFFSET: usize = 16;
const NEW_CHAIN: u16 = 0x0a03;
const NEW_RULE: u16 = 0x0a06;

// The numbers of attributes, as in Linux's `nf_tables.h`. A chain and a rule name their table alike.
const TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
/// From an `immediate` expression to its data, that one's value, and the verdict in it.
const VERDICT_PATH: [u16; 3] = [2, 2, 2];
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;

/// How the tables and chains of container engines begin. Their rules serve the containers inside.
const ENGINES: [&[u8]; 3] = [b"cni-", b"docker", b"netavark"];

/// Listens to the changes of one network namespace's firewall.
pub struct FirewallWatch {
    socket: OwnedFd,
    chains: LocalChains,
}

impl FirewallWatch {
    /// Watches the namespace that we are in, which must have no chains yet.
    pub fn open() -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::NETFILTER));
        let socket =
            rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, BACKLOG_LEN)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, NFTABLES_GROUP))?;
        Ok(Self { socket, chains: LocalChains::default() })
    }

    /// Reads the changes that have come, and says if one is such a rule. One that was lost may be.
    pub fn finds_rule(&mut self) -> bool {
        let mut buffer = [0; BUFFER_LEN];
        for _ in 0..READS_PER_TURN {
            match rustix::net::recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((len, _)) if !self.chains.are_restricted_by(&buffer[..len]) => {}
                Err(Errno::AGAIN) => break,
                _ => return true,
            }
        }
        false
    }
}

impl AsFd for FirewallWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The input and output chains, each by its family, table and name.
#[derive(Default)]
struct LocalChains(HashSet<(u8, Vec<u8>, Vec<u8>)>);

impl LocalChains {
    fn are_restricted_by(&mut self, mut messages: &[u8]) -> bool {
        while let Ok((len, rest)) = u32::read_from_prefix(messages)
            && let Ok((kind, _)) = u16::read_from_prefix(rest)
            && let Some(body) = messages.get(HEADER_LEN..len as usize)
        {
            if self.judge(kind, messages[FAMILY_OFFSET], Attributes(body)) == Some(true) {
                return true;
            }
            messages = messages.get((len as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        false
    }

    /// Whether one change restricts the traffic. `None` if it is about something else.
    fn judge(&mut self, kind: u16, family: u8, change: Attributes<'_>) -> Option<bool> {
        let is_ip =
            [libc::NFPROTO_INET, libc::NFPROTO_IPV4, libc::NFPROTO_IPV6].contains(&family.into());
        let table = change.get(TABLE).filter(|table| is_ip && !is_engines(table))?;
        let key = |name| Some((family, table.to_vec(), change.get(name)?.to_vec()));
        match kind {
            NEW_CHAIN => {
                let hook = number(Attributes(change.get(CHAIN_HOOK)?), HOOK_NUMBER)?;
                [libc::NF_INET_LOCAL_IN, libc::NF_INET_LOCAL_OUT].contains(&hook).then_some(())?;
                self.0.insert(key(CHAIN_NAME)?);
                Some(
                    number(change, CHAIN_POLICY) == Some(libc::NF_DROP)
                        || self.0.len() > MAX_CHAINS,
                )
            }
            NEW_RULE if self.0.contains(&key(RULE_CHAIN)?) => {
                let is_harmless = verdict(change).is_some_and(|verdict| {
                    number(verdict, VERDICT_CODE) == Some(libc::NF_ACCEPT)
                        || verdict.get(VERDICT_CHAIN).is_some_and(is_engines)
                });
                Some(!is_harmless)
            }
            _ => None,
        }
    }
}

/// What a rule ends in, if that is `accept`, `drop` or a jump.
fn verdict(rule: Attributes<'_>) -> Option<Attributes<'_>> {
    let last = Attributes(Attributes(rule.get(RULE_EXPRESSIONS)?).last()?.1);
    last.get(EXPRESSION_NAME).filter(|name| name == b"immediate\0")?;
    VERDICT_PATH.into_iter().try_fold(last, |outer, kind| outer.get(kind).map(Attributes))
}

fn number(attributes: Attributes<'_>, kind: u16) -> Option<i32> {
    attributes.get(kind)?.try_into().ok().map(i32::from_be_bytes)
}

fn is_engines(name: &[u8]) -> bool {
    let name = name.to_ascii_lowercase();
    ENGINES.iter().any(|engine| name.starts_with(engine))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
        let len = u16::try_from(4 + value.len()).unwrap();
        let mut bytes = [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    fn message(kind: u16, table: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
        let body = [attribute(TABLE, table.as_bytes()), attributes.concat()].concat();
        let len = u32::try_from(HEADER_LEN + body.len()).unwrap();
        [&len.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 10], &[2, 0, 0, 0], &body].concat()
    }

    fn chain(table: &str, hook: i32, policy: i32) -> Vec<u8> {
        let hook = attribute(CHAIN_HOOK, &attribute(HOOK_NUMBER, &hook.to_be_bytes()));
        let policy = attribute(CHAIN_POLICY, &policy.to_be_bytes());
        message(NEW_CHAIN, table, &[attribute(CHAIN_NAME, b"base"), hook, policy])
    }

    fn rule(table: &str, code: i32, target: &str) -> Vec<u8> {
        let verdict = [
            attribute(VERDICT_CODE, &code.to_be_bytes()),
            attribute(VERDICT_CHAIN, target.as_bytes()),
        ];
        let data =
            VERDICT_PATH.iter().rfold(verdict.concat(), |inner, &kind| attribute(kind, &inner));
        let expression = [attribute(EXPRESSION_NAME, b"immediate\0"), data].concat();
        let expressions = attribute(RULE_EXPRESSIONS, &attribute(1, &expression));
        message(NEW_RULE, table, &[attribute(RULE_CHAIN, b"base"), expressions])
    }

    #[test]
    fn only_a_restriction_of_local_traffic_counts() {
        use libc::{
            NF_ACCEPT, NF_DROP, NF_INET_FORWARD, NF_INET_LOCAL_IN, NF_INET_LOCAL_OUT, NFT_JUMP,
        };
        let counts = |table, hook, policy, code, target| {
            let batch = [chain(table, hook, policy), rule(table, code, target)].concat();
            LocalChains::default().are_restricted_by(&batch)
        };
        assert!(counts("filter", NF_INET_LOCAL_OUT, NF_DROP, NF_ACCEPT, ""));
        assert!(counts("filter", NF_INET_LOCAL_IN, NF_ACCEPT, NF_DROP, ""));
        assert!(counts("nat", NF_INET_LOCAL_OUT, NF_ACCEPT, NFT_JUMP, "MESH"));
        assert!(!counts("filter", NF_INET_LOCAL_IN, NF_ACCEPT, NF_ACCEPT, ""));
        assert!(!counts("filter", NF_INET_FORWARD, NF_DROP, NF_DROP, ""));
        assert!(!counts("nat", NF_INET_LOCAL_OUT, NF_ACCEPT, NFT_JUMP, "DOCKER"));
        assert!(!counts("netavark", NF_INET_LOCAL_OUT, NF_ACCEPT, NFT_JUMP, "ports"));
    }
}

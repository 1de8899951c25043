//! Reads a namespace's links, addresses and routes, and makes the netlink requests that copy them
//! to the guest.

mod netlink;

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::io;
use std::net::IpAddr;

use libc::{
    IFA_ADDRESS, IFA_BROADCAST, IFA_FLAGS, IFA_LABEL, IFA_LOCAL, IFLA_ADDRESS, IFLA_IFNAME,
    IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MTU, RTA_DST, RTA_GATEWAY, RTA_METRICS, RTA_MULTIPATH,
    RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_VIA,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use self::netlink::Attributes;
pub use self::netlink::Namespace;
use crate::broker::frame::{LINK_KIND, LOOPBACK, Link};

/// Of addresses, and of routes. Only a router that lends us its own namespace has more.
const MAX_ENTRIES: usize = 4096;

const UP: u32 = libc::IFF_UP.cast_unsigned();
const ON_LINK: u32 = 4;
const EXCLUSIVE: u16 = 0x200;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;

/// The fixed part of a netlink message about a link: Linux's `ifinfomsg`.
#[derive(Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct LinkHeader {
    family_and_type: u32,
    index: Link,
    flags: u32,
    changed_flags: u32,
}

/// The fixed part of a netlink message about an address: Linux's `ifaddrmsg`.
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct AddressHeader {
    family: u8,
    prefix_len: u8,
    flags: u8,
    scope: u8,
    link: Link,
}

/// The fixed part of a netlink message about a route: Linux's `rtmsg`.
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_len: u8,
    source_len: u8,
    service: u8,
    table: u8,
    origin: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

/// A link, address or route, as the body of the request that adds it to the guest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Entry {
    link: Option<Link>,
    body: Vec<u8>,
}

/// The links, addresses and routes that a network namespace had when it was read.
#[derive(Debug, Default)]
pub struct Topology {
    links: Vec<Entry>,
    addresses: Vec<Entry>,
    /// Those without a gateway come first, since the others need them.
    routes: Vec<Entry>,
    owners: HashMap<IpAddr, Link>,
}

impl Topology {
    /// Leaves out links that are down or have only a link-local address, as a bridge's ports do.
    pub fn read(namespace: &Namespace) -> io::Result<Self> {
        let mut addresses = dump(namespace, libc::RTM_GETADDR, read_address)?;
        let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let in_use: HashSet<_> = addresses
            .iter()
            .filter_map(|(ip, address)| address.link.filter(|_| !is_link_local(*ip)))
            .collect();
        if in_use.is_empty() {
            return Ok(Self::default());
        }
        let read_used = |body: &[u8]| read_link(body, &in_use);
        let links = dump(namespace, libc::RTM_GETLINK, read_used)?;
        let kept: HashSet<_> = links.iter().filter_map(|link| link.link).collect();
        let is_kept =
            |entry: &Entry| entry.link.is_none_or(|at| at == LOOPBACK || kept.contains(&at));

        addresses.retain(|(_, address)| is_kept(address));
        let read_kept = |body: &[u8]| read_route(body).filter(|(_, route)| is_kept(route));
        let mut routes = dump(namespace, libc::RTM_GETROUTE, read_kept)?;
        routes.sort_by_key(|&(has_gateway, _)| has_gateway);
        Ok(Self {
            links,
            owners: addresses.iter().filter_map(|(ip, entry)| Some((*ip, entry.link?))).collect(),
            addresses: addresses.into_iter().map(|(_, address)| address).collect(),
            routes: routes.into_iter().map(|(_, route)| route).collect(),
        })
    }

    /// What an engine's bridge network gives a container: one link, its address and a gateway.
    pub fn sample() -> Self {
        const LINK: Link = LOOPBACK + 1;
        let (ipv4, mtu) = (2, 1500_u32);
        let link = LinkHeader { index: LINK, flags: UP, ..LinkHeader::default() };
        let link = netlink::body(
            link.as_bytes(),
            [(IFLA_IFNAME, &b"eth0\0"[..]), (IFLA_MTU, mtu.as_bytes())],
        );
        let address =
            AddressHeader { family: ipv4, prefix_len: 24, flags: 0, scope: 0, link: LINK };
        let address = netlink::body(address.as_bytes(), [(IFA_LOCAL, &[192, 0, 2, 2][..])]);
        let route = RouteHeader {
            family: ipv4,
            table: libc::RT_TABLE_MAIN,
            kind: libc::RTN_UNICAST,
            ..RouteHeader::new_zeroed()
        };
        let route = netlink::body(route.as_bytes(), [(RTA_GATEWAY, &[192, 0, 2, 1][..])]);
        Self {
            links: Vec::from_iter(read_link(&link, &[LINK].into())),
            addresses: Vec::from_iter(read_address(&address).map(|(_, entry)| entry)),
            routes: Vec::from_iter(read_route(&route).map(|(_, entry)| entry)),
            owners: HashMap::new(),
        }
    }

    /// The link that has this address, if it is one of the namespace's.
    pub fn link_of(&self, ip: IpAddr) -> Option<Link> {
        if ip.is_loopback() { Some(LOOPBACK) } else { self.owners.get(&ip).copied() }
    }

    /// The link on which `local` hears from `peer`.
    pub fn link_between(&self, local: IpAddr, peer: IpAddr) -> Option<Link> {
        self.link_of(peer).map(|_| LOOPBACK).or(self.link_of(local))
    }

    /// The requests that take a guest from `old` to this. What the guest added itself stays.
    pub fn changes_since(&self, old: &Self) -> Vec<Vec<u8>> {
        let remains = |gone: &Entry| self.links.iter().any(|link| link.link == gone.link);
        let lost_addresses = without(&old.addresses, &self.addresses);
        // An address takes others with it, and routes too.
        let (kept_addresses, kept_routes): (&[_], &[_]) =
            if lost_addresses.is_empty() { (&old.addresses, &old.routes) } else { (&[], &[]) };
        let steps = [
            (libc::RTM_DELROUTE, 0, without(&old.routes, &self.routes)),
            (libc::RTM_DELADDR, 0, lost_addresses),
            (libc::RTM_DELLINK, 0, old.links.iter().filter(|link| !remains(link)).collect()),
            (libc::RTM_NEWLINK, CREATE, without(&self.links, &old.links)),
            (libc::RTM_NEWADDR, CREATE | EXCLUSIVE, without(&self.addresses, kept_addresses)),
            (libc::RTM_NEWROUTE, CREATE | APPEND, without(&self.routes, kept_routes)),
        ];
        let requests = steps.into_iter().flat_map(|(kind, flags, entries)| {
            entries.into_iter().map(move |entry| {
                log::debug!(
                    target: "network",
                    "link {}: {}",
                    entry.link.unwrap_or_default(),
                    describe(kind, &entry.body),
                );
                netlink::request(kind, flags, &entry.body)
            })
        });
        requests.collect()
    }
}

/// Says for the log what a request of this `kind` adds or removes.
fn describe(kind: u16, body: &[u8]) -> String {
    let after = |header_len| Attributes(body.get(header_len..).unwrap_or_default());
    // Both an address's header and a route's have the prefix's length in their second byte.
    let prefix_len = body.get(1).copied().unwrap_or_default();
    let what = match kind {
        libc::RTM_NEWLINK | libc::RTM_DELLINK => {
            let attributes = after(size_of::<LinkHeader>());
            let name = attributes.get(IFLA_IFNAME).unwrap_or_default();
            let name = name.strip_suffix(&[0]).unwrap_or(name).escape_ascii();
            format!("interface {name} mtu {}", attributes.number(IFLA_MTU).unwrap_or_default())
        }
        libc::RTM_NEWADDR | libc::RTM_DELADDR => {
            let address = read_address(body).map(|(ip, _)| ip.to_string());
            format!("address {}/{prefix_len}", address.unwrap_or_default())
        }
        _ => {
            let ip = |wanted| after(size_of::<RouteHeader>()).get(wanted).and_then(read_ip);
            let to = ip(RTA_DST).map_or("default".into(), |ip| format!("{ip}/{prefix_len}"));
            format!(
                "route {to}{}",
                ip(RTA_GATEWAY).map(|ip| format!(" via {ip}")).unwrap_or_default()
            )
        }
    };
    let is_removal = matches!(kind, libc::RTM_DELLINK | libc::RTM_DELADDR | libc::RTM_DELROUTE);
    format!("{} {what}", if is_removal { "remove" } else { "add" })
}

fn read_ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

fn without<'a, T: Eq + Hash>(these: &'a [T], those: &[T]) -> Vec<&'a T> {
    let those: HashSet<_> = those.iter().collect();
    these.iter().filter(|item| !those.contains(item)).collect()
}

fn dump<T>(
    namespace: &Namespace,
    kind: u16,
    read: impl Fn(&[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut items = Vec::new();
    namespace.dump(kind, |body| items.extend(read(body).filter(|_| items.len() < MAX_ENTRIES)))?;
    Ok(items)
}

fn read_link(body: &[u8], in_use: &HashSet<Link>) -> Option<Entry> {
    let (LinkHeader { index, flags, .. }, rest) = LinkHeader::read_from_prefix(body).ok()?;
    if index == LOOPBACK || flags & UP == 0 || !in_use.contains(&index) {
        return None;
    }
    let attributes = Attributes(rest);
    let header = LinkHeader { index, flags: UP, changed_flags: UP, ..LinkHeader::default() };
    let kind = netlink::body(&[], [(IFLA_INFO_KIND, LINK_KIND.as_bytes())]);
    let mtu = attributes.number(IFLA_MTU)?.min(u16::MAX.into());
    let name = attributes.get(IFLA_IFNAME)?;
    // A tunnel has no Ethernet address, and gets a random one.
    let mac = attributes.get(IFLA_ADDRESS).filter(|mac| mac.len() == 6 && *mac != [0; 6]);
    let copied = [(IFLA_IFNAME, name), (IFLA_MTU, mtu.as_bytes()), (IFLA_LINKINFO, &kind)];
    let copied = copied.into_iter().chain(mac.map(|mac| (IFLA_ADDRESS, mac)));
    Some(Entry { link: Some(index), body: netlink::body(header.as_bytes(), copied) })
}

fn read_address(body: &[u8]) -> Option<(IpAddr, Entry)> {
    let (header, rest) = AddressHeader::read_from_prefix(body).ok()?;
    let attributes = Attributes(rest);
    let local = attributes.get(IFA_LOCAL).or(attributes.get(IFA_ADDRESS))?;
    let ip = match i32::from(header.family) {
        libc::AF_INET => IpAddr::from(<[u8; 4]>::try_from(local).ok()?),
        libc::AF_INET6 => IpAddr::from(<[u8; 16]>::try_from(local).ok()?),
        _ => return None,
    };
    let flags = attributes.number(IFA_FLAGS).unwrap_or(header.flags.into());
    if ip.is_loopback() || flags & libc::IFA_F_DADFAILED != 0 {
        return None;
    }
    // The namespace sees to duplicates and lifetimes.
    let flags =
        flags & libc::IFA_F_NOPREFIXROUTE | if ip.is_ipv6() { libc::IFA_F_NODAD } else { 0 };
    let copied = attributes.only(&[IFA_ADDRESS, IFA_LOCAL, IFA_LABEL, IFA_BROADCAST]);
    let copied = copied.chain([(IFA_FLAGS, flags.as_bytes())]);
    let body = netlink::body(AddressHeader { flags: 0, ..header }.as_bytes(), copied);
    Some((ip, Entry { link: Some(header.link), body }))
}

/// A route of the main table, and whether it has a gateway.
fn read_route(body: &[u8]) -> Option<(bool, Entry)> {
    const GATEWAYS: &[u16] = &[RTA_GATEWAY, RTA_VIA, RTA_MULTIPATH];
    const OTHERS: &[u16] = &[RTA_DST, RTA_OIF, RTA_PRIORITY, RTA_PREFSRC, RTA_METRICS];
    let (header, rest) = RouteHeader::read_from_prefix(body).ok()?;
    let attributes = Attributes(rest);
    let is_ip = matches!(header.family.into(), libc::AF_INET | libc::AF_INET6);
    let is_cached = header.flags & libc::RTM_F_CLONED != 0;
    if !is_ip || is_cached || header.table != libc::RT_TABLE_MAIN || header.source_len != 0 {
        return None;
    }
    let header = RouteHeader { flags: header.flags & ON_LINK, ..header };
    let copied = attributes.only(OTHERS).chain(attributes.only(GATEWAYS));
    let body = netlink::body(header.as_bytes(), copied);
    let has_gateway = attributes.only(GATEWAYS).next().is_some();
    Some((has_gateway, Entry { link: attributes.number(RTA_OIF), body }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sample_has_a_link_an_address_and_a_route() {
        assert_eq!(Topology::sample().changes_since(&Topology::default()).len(), 3);
    }

    #[test]
    fn a_change_is_described_by_its_name_or_its_addresses() {
        let mtu = 1500_u32.to_ne_bytes();
        let link = netlink::body(&[0; 16], [(IFLA_IFNAME, &b"eth0\0"[..]), (IFLA_MTU, &mtu)]);
        assert_eq!(describe(libc::RTM_NEWLINK, &link), "add interface eth0 mtu 1500");

        let ip = &[192, 0, 2, 1][..];
        let address = netlink::body(&[2, 24, 0, 0, 0, 0, 0, 0], [(IFA_LOCAL, ip)]);
        assert_eq!(describe(libc::RTM_DELADDR, &address), "remove address 192.0.2.1/24");
        let route = netlink::body(&[0; 12], [(RTA_GATEWAY, ip)]);
        assert_eq!(describe(libc::RTM_NEWROUTE, &route), "add route default via 192.0.2.1");
    }
}

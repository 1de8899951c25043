use libc::{RTM_DELADDR, RTM_DELLINK, RTM_DELROUTE, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE};

use crate::guest::Guest;
use crate::namespace::{Namespaces, ip};

/// The type of each netlink request.
fn kinds(mut requests: &[u8]) -> Vec<u16> {
    let mut kinds = Vec::new();
    while let Some(&[a, b, c, d, low, high]) = requests.first_chunk() {
        kinds.push(u16::from_ne_bytes([low, high]));
        requests = &requests[u32::from_ne_bytes([a, b, c, d]) as usize..];
    }
    kinds
}

#[test]
fn a_namespace_with_only_idle_links_costs_the_guest_nothing() {
    let _namespaces = Namespaces::empty();
    ip("link add near type veth peer name far
        link set near up");
    assert!(Guest::start().requests().is_empty());
}

#[test]
fn sync_returns_once_the_guest_has_what_the_engine_added_late() {
    let namespaces = Namespaces::empty();
    let guest = Guest::start();
    namespaces.join();
    ip("route add default via 192.0.2.1");
    guest.sync();
    let requests = guest.requests();
    assert_eq!(kinds(&requests)[..3], [RTM_NEWLINK, RTM_NEWADDR, RTM_NEWADDR]);
    for wanted in [&b"eth0\0"[..], b"agentvm", &[192, 0, 2, 2], &[192, 0, 2, 1]] {
        assert!(requests.windows(wanted.len()).any(|bytes| bytes == wanted), "{wanted:?}");
    }
    guest.sync();
    assert!(guest.requests().is_empty());
}

#[test]
fn changes_reach_the_guest_unasked_and_alone() {
    let _namespaces = Namespaces::joined();
    let guest = Guest::start();
    guest.requests();
    ip("route add 198.51.100.0/24 via 192.0.2.1");
    assert_eq!(kinds(&guest.await_requests()), [RTM_NEWROUTE]);
    ip("link delete eth0");
    guest.sync();
    let mut removals = kinds(&guest.requests());
    removals.dedup();
    assert_eq!(removals, [RTM_DELROUTE, RTM_DELADDR, RTM_DELLINK]);
}

#[test]
fn a_large_table_is_sent_in_full() {
    let _namespaces = Namespaces::joined();
    let routes = (0..1000).map(|n| format!("route add 2001:db8:1:{n}::/64 via 2001:db8::1\n"));
    let mut batch = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut batch, routes.collect::<String>().as_bytes()).unwrap();
    ip(&format!("-batch {}", batch.path().display()));
    let routes = kinds(&Guest::start().requests()).into_iter().filter(|&it| it == RTM_NEWROUTE);
    assert_eq!(routes.count(), 1002);
}

use std::net::UdpSocket;

use agentvm::broker::frame::{Header, LOOPBACK};
use smoltcp::wire::{IpProtocol, Ipv4Packet};

use crate::guest::{Guest, at, ip_packet, udp};
use crate::namespace::{ETH0, FAMILIES, Namespaces, ip, patience};
use crate::tcp::pattern;

pub fn bound(address: impl std::net::ToSocketAddrs) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket
}

pub fn receive(socket: &UdpSocket) -> (Vec<u8>, std::net::SocketAddr) {
    let mut buffer = vec![0; 65535];
    let (len, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..len].to_vec(), from)
}

#[test]
fn a_query_leaves_from_the_guests_port_and_its_answer_returns() {
    let namespaces = Namespaces::joined();
    let guest = Guest::start();
    for (own, peer) in FAMILIES {
        let (own, peer) = (at(own, 40000), at(peer, 53));
        let server = namespaces.as_peer(|| bound(peer));
        guest.send_udp(ETH0, own, peer, b"query");
        assert_eq!(receive(&server), (b"query".to_vec(), own));
        server.send_to(&pattern(20_001), own).unwrap();
        assert!(guest.receive_udp() == (ETH0, peer, own, pattern(20_001)));
    }
}

#[test]
fn a_bound_port_answers_from_the_address_that_was_asked() {
    let namespaces = Namespaces::joined();
    ip("address add 192.0.2.3/24 dev eth0");
    let guest = Guest::start();
    assert_eq!(guest.claim(1, IpProtocol::Udp, at("[::]", 53)), 0);
    for (own, peer) in [("192.0.2.3", "192.0.2.1"), FAMILIES[1]] {
        let (own, peer) = (at(own, 53), at(peer, 5000));
        let client = namespaces.as_peer(|| bound(peer));
        client.send_to(b"query", own).unwrap();
        assert_eq!(guest.receive_udp(), (ETH0, peer, own, b"query".to_vec()));
        guest.send_udp(ETH0, own, peer, b"answer");
        assert_eq!(receive(&client), (b"answer".to_vec(), own));
    }
    guest.release(1);
    bound("[::]:53");
}

#[test]
fn a_port_that_was_only_sent_from_can_then_be_bound() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let server = bound("127.0.0.11:53");
    let _alone = crate::namespace::without_children();
    guest.send_udp(LOOPBACK, at("127.0.0.1", 5000), at("127.0.0.11", 53), b"query");
    assert_eq!(guest.claim(1, IpProtocol::Udp, at("0.0.0.0", 5000)), 0);
    server.send_to(b"answer", receive(&server).1).unwrap();
    assert_eq!(guest.receive_udp().3, b"answer");
}

#[test]
fn a_closed_port_is_reported_with_the_datagram_that_met_it() {
    let _namespaces = Namespaces::joined();
    let guest = Guest::start();
    for ((own, peer), unreachable) in FAMILIES.into_iter().zip([[3, 3], [1, 4]]) {
        let (own, peer) = (at(own, 40000), at(peer, 9));
        guest.send_udp(ETH0, own, peer, b"anyone?");
        let icmp_error = guest.receive();
        assert_eq!((icmp_error.source, &icmp_error.payload[..2]), (peer.ip(), &unreachable[..]));
        assert!(icmp_error.payload.ends_with(&udp(own, peer, &[])));
    }
}

#[test]
fn fragments_leave_as_one_datagram() {
    let namespaces = Namespaces::joined();
    let guest = Guest::start();
    let (own, peer) = (at("192.0.2.2", 40000), at("192.0.2.1", 9));
    let server = namespaces.as_peer(|| bound(peer));
    for (part, offset) in udp(own, peer, &pattern(4000)).chunks(1480).zip([0, 1480, 2960]) {
        let mut ip =
            Ipv4Packet::new_unchecked(ip_packet(own.ip(), peer.ip(), IpProtocol::Udp, part));
        ip.set_frag_offset(offset);
        ip.set_more_frags(offset < 2960);
        guest.send_frame(Header::PACKET, ETH0, &ip.into_inner());
    }
    assert!(receive(&server).0 == pattern(4000));
}

#[test]
fn a_ping_keeps_its_identifier_through_a_ping_socket_or_a_raw_one() {
    for group_range in ["0 0", "1 0"] {
        let _namespaces = Namespaces::joined();
        std::fs::write("/proc/sys/net/ipv4/ping_group_range", group_range).unwrap();
        let guest = Guest::start();
        let kinds = [(IpProtocol::Icmp, 8, 0), (IpProtocol::Icmpv6, 128, 129)];
        for ((own, peer), (protocol, request, reply)) in FAMILIES.into_iter().zip(kinds) {
            let (own, peer) = (at(own, 0).ip(), at(peer, 0).ip());
            let mut echo = [request, 0, 0, 0, 0x12, 0x34, 0, 1, b'h', b'i'];
            let checksum = !smoltcp::wire::checksum::data(&echo);
            echo[2..4].copy_from_slice(&checksum.to_be_bytes());
            guest.send(ETH0, own, peer, protocol, &echo);
            let answer = guest.receive();
            assert_eq!((answer.source, answer.destination), (peer, own));
            assert_eq!((answer.payload[0], &answer.payload[4..]), (reply, &echo[4..]));
        }
    }
}

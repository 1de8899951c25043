use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use agentvm::broker::Limits;
use agentvm::broker::frame::{Header, LOOPBACK};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use smoltcp::wire::{IpProtocol, TcpControl, TcpSeqNumber};

use crate::datagrams::{bound, receive};
use crate::guest::{Guest, Stream, at, ip_packet, udp};
use crate::namespace::Namespaces;
use crate::tcp::{connected, pattern};

const SMALL: Limits =
    Limits { connections: 2, claims: 2, ephemeral_ports: 2, buffered_bytes: 1000 };

#[test]
fn at_the_limit_new_connections_are_refused_and_old_ones_go_on() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::with(SMALL);
    assert_eq!(guest.claim(1, IpProtocol::Tcp, at("127.0.0.1", 80)), 0);
    let [(mut first, mut far), (mut second, _far)] = [2000, 2001].map(|at| connected(&guest, at));

    let _server = TcpListener::bind("127.0.0.1:81").unwrap();
    let connect = || Stream::connect(&guest, LOOPBACK, at("127.0.0.1", 2002), at("127.0.0.1", 81));
    assert!(connect().is_none());
    let inbound = TcpStream::connect("127.0.0.1:80").and_then(|mut it| it.read(&mut [0]));
    assert_eq!(inbound.unwrap_err().kind(), ErrorKind::ConnectionReset);

    first.write(b"!");
    assert_eq!(far.read(&mut [0]).unwrap(), 1);
    second.send(TcpControl::Rst, &[]);
    assert!(connect().is_some());
}

#[test]
fn a_closed_connection_frees_its_place() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::with(SMALL);
    for port in 2000..2010 {
        let (mut stream, far) = connected(&guest, port);
        drop(far);
        assert_eq!(stream.read_to_end().1, TcpControl::Fin);
        stream.send(TcpControl::Fin, &[]);
        assert_eq!(stream.receive_until(|it| it.ack == Some(stream.seq)).control, TcpControl::None);
    }
}

#[test]
fn with_no_buffer_to_spare_bytes_still_cross_both_ways() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::with(SMALL);
    let (mut stream, mut far) = connected(&guest, 2000);
    let data = pattern(16 << 20);
    let mut taken = stream.write(&data);
    assert!(taken < data.len());
    let peer = std::thread::spawn(move || {
        let mut received = vec![0; 16 << 20];
        far.read_exact(&mut received).and_then(|()| far.write_all(&pattern(50_000))).unwrap();
        received
    });
    while taken < data.len() {
        stream.receive_until(|segment| segment.window > 0);
        taken += stream.write(&data[taken..]);
    }
    assert!(stream.read_to_end().0 == pattern(50_000));
    assert!(peer.join().unwrap() == data);
}

#[test]
fn ports_are_limited_too() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::with(SMALL);
    let claim = |id: u16| guest.claim(id.into(), IpProtocol::Tcp, at("127.0.0.1", id));
    assert_eq!([1, 2, 3].map(claim), [0, 0, libc::ENOBUFS]);
    guest.release(1);
    assert_eq!(claim(3), 0);

    let server = bound("127.0.0.1:53");
    for port in 2000..2100 {
        guest.send_udp(LOOPBACK, at("127.0.0.1", port), at("127.0.0.1", 53), b"query");
    }
    guest.release(0);
    assert_eq!(receive(&server).1.port(), 2000);
    let table = std::fs::read_to_string("/proc/thread-self/net/udp").unwrap();
    assert_eq!(table.lines().count(), 1 + 1 + SMALL.ephemeral_ports, "{table}");
}

#[test]
fn nonsense_from_the_guest_leaves_the_broker_working() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let (mut stream, _far) = connected(&guest, 2000);
    let (local, peer) = (at("127.0.0.1", 2001), at("127.0.0.1", 9));
    let datagram = ip_packet(local.ip(), peer.ip(), IpProtocol::Udp, &udp(local, peer, b"data"));
    for _ in 0..2000 {
        let mut damaged = datagram.clone();
        let [at, byte, len, link] = random.next_u32().to_le_bytes();
        damaged[usize::from(at) % datagram.len()] = byte;
        damaged.truncate(usize::from(len) / 2);
        guest.send_frame(Header::PACKET, u32::from(link % 3), &damaged);

        let mut nudge = |seq: TcpSeqNumber| {
            let step = random.next_u32().cast_signed() >> (random.next_u32() % 32);
            TcpSeqNumber(seq.0.wrapping_add(step))
        };
        let (seq, ack) = (stream.seq, stream.ack);
        (stream.seq, stream.ack) = (nudge(seq), ack.map(nudge));
        stream.send([TcpControl::None, TcpControl::Syn][usize::from(link % 2)], &damaged);
        (stream.seq, stream.ack) = (seq, ack);
        guest.release(0);
    }
    assert_eq!(guest.claim(1, IpProtocol::Tcp, at("127.0.0.1", 80)), 0);
}

#[test]
fn a_frame_longer_than_any_packet_ends_the_broker_with_the_reason() {
    let _namespaces = Namespaces::empty();
    let mut guest = Guest::start();
    guest.nic.write_all(&u32::MAX.to_be_bytes()).unwrap();
    let error = guest.broker.join().unwrap().unwrap_err();
    assert!(format!("{error:#}").contains("the guest sent a frame of 4294967295 bytes"));
}

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use agentvm::broker::frame::{LOOPBACK, UNIX_SOCKETS};
use rustix::net::sockopt;
use smoltcp::wire::{IpProtocol, TcpControl};

use crate::guest::{Guest, Stream, at};
use crate::namespace::{ETH0, FAMILIES, Namespaces, ip};

pub fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

/// Both ends of a connection from the guest's `port` to a new server on the namespace's loopback.
pub fn connected(guest: &Guest, port: u16) -> (Stream<'_>, TcpStream) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let stream = Stream::connect(guest, LOOPBACK, at("127.0.0.1", port), address).unwrap();
    (stream, server.accept().unwrap().0)
}

fn read_all(mut from: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).map(|_| bytes).unwrap()
}

#[test]
fn a_peer_sees_the_guests_own_address_and_may_answer_after_its_half_close() {
    let namespaces = Namespaces::joined();
    let guest = Guest::start();
    for (own, peer) in FAMILIES {
        let server = namespaces.as_peer(|| TcpListener::bind(at(peer, 80)).unwrap());
        let mut stream = Stream::connect(&guest, ETH0, at(own, 40000), at(peer, 80)).unwrap();
        let (mut far, caller) = server.accept().unwrap();
        assert_eq!(caller, at(own, 40000));

        stream.send(TcpControl::Fin, b"question");
        assert_eq!(read_all(&far), b"question");
        let writer = std::thread::spawn(move || far.write_all(&pattern(1 << 20)));
        assert!(stream.read_to_end() == (pattern(1 << 20), TcpControl::Fin));
        writer.join().unwrap().unwrap();
    }
}

#[test]
fn a_closed_port_is_refused_and_a_missing_route_is_reported() {
    let _namespaces = Namespaces::joined();
    let guest = Guest::start();
    for (own, peer) in FAMILIES {
        assert!(Stream::connect(&guest, ETH0, at(own, 40000), at(peer, 81)).is_none());
    }
    Stream::knock(&guest, ETH0, at("192.0.2.2", 40000), at("203.0.113.1", 80));
    let icmp_error = guest.receive();
    assert_eq!((icmp_error.protocol, &icmp_error.payload[..2]), (IpProtocol::Icmp, &[3, 0][..]));
}

#[test]
fn a_listener_lasts_from_its_claim_to_its_release_and_keeps_the_callers_address() {
    let namespaces = Namespaces::joined();
    let guest = Guest::start();
    assert_eq!(guest.claim(1, IpProtocol::Tcp, at("[::]", 80)), 0);
    for (own, _) in FAMILIES {
        let mut caller = namespaces.as_peer(|| TcpStream::connect(at(own, 80)).unwrap());
        let mut stream = Stream::accept(&guest);
        assert_eq!((stream.link, stream.local), (ETH0, at(own, 80)));
        assert_eq!(stream.peer, caller.local_addr().unwrap());
        caller.write_all(b"hello").unwrap();
        caller.shutdown(Shutdown::Write).unwrap();
        assert_eq!(stream.read_to_end(), (b"hello".to_vec(), TcpControl::Fin));
    }
    guest.release(1);
    let refusal = namespaces.as_peer(|| TcpStream::connect("192.0.2.2:80").unwrap_err());
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn a_caller_inside_the_namespace_arrives_on_loopback() {
    let _namespaces = Namespaces::joined();
    let guest = Guest::start();
    assert_eq!(guest.claim(1, IpProtocol::Tcp, at("0.0.0.0", 80)), 0);
    let _callers = ["127.0.0.1:80", "192.0.2.2:80"].map(|address| {
        let caller = TcpStream::connect(address).unwrap();
        assert_eq!(Stream::accept(&guest).link, LOOPBACK);
        caller
    });
}

#[test]
fn a_port_in_use_is_reported_but_a_repeated_claim_is_not_a_conflict() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let _taken = TcpListener::bind("127.0.0.1:80").unwrap();
    assert_eq!(guest.claim(1, IpProtocol::Tcp, at("0.0.0.0", 80)), libc::EADDRINUSE);
    assert_eq!([2, 2].map(|id| guest.claim(id, IpProtocol::Tcp, at("0.0.0.0", 81))), [0, 0]);
    // The guest sends this only if its own listener has gone.
    assert!(Stream::connect(&guest, LOOPBACK, at("127.0.0.1", 9), at("127.0.0.1", 81)).is_none());
}

#[test]
fn resets_pass_both_ways_after_the_bytes_before_them() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let (mut stream, mut far) = connected(&guest, 2000);
    stream.send(TcpControl::Rst, &[]);
    assert_eq!(far.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);

    let (mut stream, mut far) = connected(&guest, 2001);
    far.write_all(b"last words").unwrap();
    sockopt::set_socket_linger(&far, Some(Duration::ZERO)).unwrap();
    drop(far);
    assert_eq!(stream.read_to_end(), (b"last words".to_vec(), TcpControl::Rst));
}

#[test]
fn a_segment_of_no_connection_is_reset() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let (mut stream, _far) = connected(&guest, 2000);
    stream.local.set_port(2001);
    stream.send(TcpControl::Psh, b"as after a restore");
    let reset = stream.receive();
    assert_eq!((reset.control, Some(reset.seq)), (TcpControl::Rst, stream.ack));
}

#[test]
fn a_slow_reader_closes_the_window_and_the_fin_waits_for_every_byte() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let (mut stream, far) = connected(&guest, 2000);
    let data = pattern(32 << 20);
    let taken = stream.write(&data);
    assert!(taken < data.len());

    stream.send(TcpControl::Fin, &[]);
    assert_eq!(stream.receive().ack, Some(stream.seq - 1));
    let reader = std::thread::spawn(|| read_all(far));
    stream.receive_until(|segment| segment.window > 0);
    stream.seq = stream.seq - 1;
    stream.send(TcpControl::Fin, &[]);
    stream.receive_until(|segment| segment.ack == Some(stream.seq));
    assert!(reader.join().unwrap() == data[..taken]);
}

#[test]
fn the_guests_window_is_kept_to_and_probed_when_closed() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let (mut stream, mut far) = connected(&guest, 2000);
    stream.window = 4;
    stream.write(b"ready");
    far.write_all(b"abcdefgh").unwrap();
    far.shutdown(Shutdown::Write).unwrap();
    let first = stream.receive();
    assert_eq!(first.data, b"abcd");

    (stream.ack, stream.window) = (Some(first.seq + 4), 0);
    stream.send(TcpControl::None, &[]);
    let probe = stream.receive_until(|segment| segment.seq != first.seq);
    assert_eq!((probe.seq, probe.data.len()), (first.seq + 3, 0));
    stream.window = 1000;
    stream.send(TcpControl::None, &[]);
    assert_eq!(stream.read_to_end(), (b"efgh".to_vec(), TcpControl::Fin));
}

#[test]
fn what_the_guest_drops_is_sent_again() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    assert_eq!(guest.claim(1, IpProtocol::Tcp, at("127.0.0.1", 80)), 0);
    let mut caller = TcpStream::connect("127.0.0.1:80").unwrap();
    Stream::called(&guest);
    let mut stream = Stream::accept(&guest);
    caller.write_all(b"twice").unwrap();
    assert_eq!(stream.receive().data, b"twice");
    drop(caller);
    assert_eq!(stream.read_to_end(), (b"twice".to_vec(), TcpControl::Fin));
}

#[test]
fn a_gap_in_the_guests_bytes_is_not_passed_over() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let (mut stream, far) = connected(&guest, 2000);
    let first = stream.seq;
    stream.seq += 3;
    stream.send(TcpControl::Psh, b"def");
    assert_eq!(stream.receive().ack, Some(first));
    stream.seq = first;
    stream.send(TcpControl::Fin, b"abcdef");
    assert_eq!(read_all(far), b"abcdef");
}

#[test]
fn the_guests_keep_alive_finds_a_peer_that_has_vanished() {
    let namespaces = Namespaces::joined();
    std::fs::write("/proc/sys/net/ipv4/tcp_keepalive_probes", "1").unwrap();
    let guest = Guest::start();
    let _server = namespaces.as_peer(|| TcpListener::bind("192.0.2.1:80").unwrap());
    let stream = Stream::connect(&guest, ETH0, at("192.0.2.2", 2000), at("192.0.2.1", 80));
    let mut stream = stream.unwrap();
    namespaces.as_peer(|| ip("address flush dev far"));
    stream.seq = stream.seq - 1;
    stream.send(TcpControl::None, &[]);
    assert_eq!(stream.read_to_end(), (Vec::new(), TcpControl::Rst));
}

#[test]
fn the_link_for_unix_sockets_leads_only_to_the_relay() {
    let _namespaces = Namespaces::empty();
    let guest = Guest::start();
    let address = at("127.0.0.1", 4);
    let on_the_same_port = TcpListener::bind(address).unwrap();
    on_the_same_port.set_nonblocking(true).unwrap();
    let connect = |port| Stream::connect(&guest, UNIX_SOCKETS, at("127.0.0.1", port), address);
    connect(2000).unwrap().send(TcpControl::Fin, b"hello");
    let (port, mut fds) = agentvm_sys::socket::receive_with::<u16>(&guest.relay).unwrap().unwrap();
    let link = UnixStream::from(fds.remove(0));
    link.set_nonblocking(false).unwrap();
    assert_eq!((port, read_all(link)), (4, b"hello".to_vec()));

    guest.relay.shutdown(Shutdown::Both).unwrap();
    assert!(connect(2001).is_none());
    assert_eq!(on_the_same_port.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

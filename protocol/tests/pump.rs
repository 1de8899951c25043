//! Joins two sockets through a pump on each side of a link, as the guest and the host do.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use agentvm_protocol::sockets::{Kind, Pump, Wait};
use proptest::prelude::*;
use rustix::net::{AddressFamily, SocketFlags};

/// One side's pump with its socket and its link, until it has finished.
type Side = Option<(Pump, UnixStream, UnixStream)>;

struct Relayed([Side; 2]);

impl Relayed {
    /// With the two programs' ends.
    fn new(kind: Kind) -> (Self, UnixStream, UnixStream) {
        let side = |link| {
            let (family, flags) = (AddressFamily::UNIX, SocketFlags::NONBLOCK);
            let (own, socket) =
                rustix::net::socketpair(family, kind.socket_type(), flags, None).unwrap();
            (Some((Pump::new(kind, &socket), socket.into(), link)), own.into())
        };
        let links = UnixStream::pair().unwrap();
        let ((near, client), (far, server)) = (side(links.0), side(links.1));
        (Self([near, far]), client, server)
    }

    fn settle(&mut self) {
        for _ in 0..20 {
            for side in &mut self.0 {
                side.take_if(|(pump, socket, link)| {
                    pump.advance(socket.as_fd(), link.as_fd()) == Wait::Finished
                });
            }
        }
    }

    fn is_finished(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }
}

fn read_some(mut socket: &UnixStream) -> Result<Vec<u8>, ErrorKind> {
    let mut buffer = vec![0; 1 << 20];
    socket.read(&mut buffer).map(|len| buffer[..len].to_vec()).map_err(|error| error.kind())
}

#[test]
fn a_half_close_leaves_the_way_back_open() {
    let (mut relayed, mut client, mut server) = Relayed::new(Kind::Stream);
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    relayed.settle();
    assert_eq!([(); 2].map(|()| read_some(&server).unwrap()), [&b"question"[..], b""]);
    server.write_all(b"answer").unwrap();
    drop(server);
    relayed.settle();
    assert_eq!([(); 2].map(|()| read_some(&client).unwrap()), [&b"answer"[..], b""]);
    assert!(relayed.is_finished());
}

#[test]
fn a_close_reaches_a_peer_that_only_writes_and_its_last_words_are_kept() {
    let (mut relayed, mut client, mut server) = Relayed::new(Kind::Stream);
    client.write_all(b"unread").unwrap();
    relayed.settle();
    server.write_all(b"go away").unwrap();
    drop(server);
    client.write_all(b"more").unwrap();
    relayed.settle();
    assert!(relayed.is_finished());
    assert_eq!(client.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(read_some(&client).unwrap(), b"go away");
}

#[test]
fn closing_passes_on_the_datagrams_that_wait() {
    let (mut relayed, client, server) = Relayed::new(Kind::Datagram);
    for message in [&b"one"[..], b"", b"three"] {
        rustix::io::write(&client, message).unwrap();
    }
    relayed.0[0].as_mut().unwrap().0.close();
    relayed.settle();
    assert!(relayed.is_finished());
    assert_eq!([(); 3].map(|()| read_some(&server).unwrap()), [&b"one"[..], b"", b"three"]);
}

#[test]
fn a_frame_that_is_too_long_ends_the_connection() {
    let (mut relayed, _client, server) = Relayed::new(Kind::Seqpacket);
    relayed.0[0].as_mut().unwrap().2.write_all(&[0xfe; 12]).unwrap();
    relayed.settle();
    assert_eq!(read_some(&server).unwrap(), b"");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn data_arrives_whole_and_messages_keep_their_bounds(
        kind in prop::sample::select(&[Kind::Stream, Kind::Datagram, Kind::Seqpacket][..]),
        lens in prop::collection::vec(1..100_000usize, 1..12),
    ) {
        let (mut relayed, mut client, server) = Relayed::new(kind);
        let sent: Vec<Vec<u8>> = (0..).zip(lens).map(|(byte, len)| vec![byte; len]).collect();
        let mut received = Vec::new();
        for message in &sent {
            let mut rest = &message[..];
            while !rest.is_empty() {
                match client.write(rest) {
                    Ok(len) => rest = &rest[len..],
                    Err(_) => {
                        relayed.settle();
                        received.extend(read_some(&server));
                    }
                }
            }
        }
        for _ in 0..12 {
            relayed.settle();
            received.extend(read_some(&server));
        }
        prop_assert!(received.concat() == sent.concat());
        prop_assert!(kind == Kind::Stream || received == sent);
    }
}

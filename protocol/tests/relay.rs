//! Two relays, joined by a socket and turned by hand.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use agentvm_protocol::frame::Frame;
use agentvm_protocol::{Endpoint, Error, Relay, StreamId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const STDOUT: StreamId = StreamId { owner: 0, slot: 1 };
const STDERR: StreamId = StreamId { owner: 0, slot: 2 };

/// The host's relay and the guest's, joined by a socket.
struct Pair {
    guest: Relay,
    host: Relay,
    heard_by_host: Vec<String>,
}

/// A socket for the test to use without blocking, and its other end for a relay.
fn socket() -> (UnixStream, Endpoint) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    (ours, Endpoint::new(theirs).unwrap())
}

impl Pair {
    fn new() -> Self {
        let (near, far) = socket();
        let guest = Relay::new(Endpoint::new(near).unwrap());
        Self { guest, host: Relay::new(far), heard_by_host: Vec::new() }
    }

    /// Opens a stream from the guest to the host, and returns its writer and reader.
    fn stream(&mut self, id: StreamId) -> (UnixStream, UnixStream) {
        let ((writer, source), (reader, sink)) = (socket(), socket());
        self.guest.open_source(id, source);
        self.host.open_sink(id, sink);
        (writer, reader)
    }

    fn turn(&mut self, times: usize) {
        for _ in 0..times {
            self.guest.wait(&[], Some(Instant::now())).unwrap();
            assert_eq!(self.guest.receive::<String>().unwrap(), None);
            self.host.wait(&[], Some(Instant::now())).unwrap();
            while let Some(message) = self.host.receive().unwrap() {
                self.heard_by_host.push(message);
            }
        }
    }

    /// Writes until every buffer on the way is full, and returns how much that took.
    fn fill(&mut self, mut writer: &UnixStream) -> usize {
        let mut total = 0;
        while let Ok(len) = writer.write(&[7; 1 << 16]) {
            total += len;
            assert!(total < 4 << 20, "there is no back-pressure");
            self.turn(4);
        }
        total
    }
}

/// Appends what can be read now. Returns whether the stream has ended.
fn drain(mut reader: &UnixStream, into: &mut Vec<u8>) -> bool {
    reader.read_to_end(into).is_ok()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn bytes_arrive_whole_at_any_pace(
        steps in prop::collection::vec((0..200_000_usize, 0..3_usize, any::<bool>()), 0..16),
    ) {
        let mut pair = Pair::new();
        let (mut writer, reader) = pair.stream(STDOUT);
        let (mut sent, mut received) = (Vec::<u8>::new(), Vec::new());
        for (len, turns, reads) in steps {
            let bytes: Vec<u8> = (0..=250).cycle().skip(sent.len() % 251).take(len).collect();
            sent.extend(&bytes[..writer.write(&bytes).unwrap_or(0)]);
            pair.turn(turns);
            if reads {
                drain(&reader, &mut received);
            }
        }
        drop(writer);
        let ended = (0..200).any(|_| {
            pair.turn(1);
            drain(&reader, &mut received)
        });
        prop_assert!(ended && sent == received);
    }
}

#[test]
fn a_stalled_stream_holds_up_neither_another_nor_a_message() {
    let mut pair = Pair::new();
    let (stalled, _unread) = pair.stream(STDOUT);
    let (mut writer, reader) = pair.stream(STDERR);
    pair.fill(&stalled);

    writer.write_all(b"through").unwrap();
    pair.guest.send(&"urgent").unwrap();
    pair.turn(4);

    let mut received = Vec::new();
    drain(&reader, &mut received);
    assert_eq!(received, b"through");
    assert_eq!(pair.heard_by_host, ["urgent"]);
}

#[test]
fn catching_up_waits_for_the_reader() {
    let mut pair = Pair::new();
    let (writer, reader) = pair.stream(STDOUT);
    let total = pair.fill(&writer);
    pair.guest.catch_up(0);
    pair.turn(4);
    assert!(!pair.guest.has_sent(0));

    let mut received = Vec::new();
    for _ in 0..100 {
        drain(&reader, &mut received);
        pair.turn(1);
    }
    assert!(pair.guest.has_sent(0));
    assert_eq!(received.len(), total);
}

#[test]
fn a_reader_that_goes_breaks_the_writers_pipe() {
    let mut pair = Pair::new();
    let (mut writer, _) = pair.stream(STDOUT);
    writer.write_all(b"unwanted").unwrap();
    pair.turn(6);
    assert_eq!(writer.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn a_held_relay_sends_nothing_until_it_is_released() {
    let mut pair = Pair::new();
    let (mut writer, reader) = pair.stream(STDOUT);
    let mut received = Vec::new();
    pair.guest.hold(true);
    writer.write_all(b"later").unwrap();
    pair.turn(4);
    drain(&reader, &mut received);
    assert_eq!(received, b"");

    pair.guest.hold(false);
    pair.turn(4);
    drain(&reader, &mut received);
    assert_eq!(received, b"later");
}

#[test]
fn data_without_credit_is_an_error() {
    let ((mut hostile, channel), (_reader, sink)) = (socket(), socket());
    let mut host = Relay::new(channel);
    host.open_sink(STDOUT, sink);
    host.hold(true);
    let mut bytes = Vec::new();
    Frame::Data(STDOUT, b"x").append_to(&mut bytes);
    hostile.write_all(&bytes).unwrap();

    host.wait(&[], None).unwrap();
    assert!(matches!(host.receive::<String>(), Err(Error::Overrun)));
}

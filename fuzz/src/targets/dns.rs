//! The guest's DNS query, and what the name server answers the inspector.

use std::io::{Read, Write};
use std::net::{Shutdown, UdpSocket};

use agentvm::broker::firewall::Firewall;
use rustix::event::{PollFd, PollFlags};

use super::Body;
use crate::cell::Cell;
use crate::firewall::{self, PEER};
use crate::input::{script, steps};

const HEADER_LEN: usize = 12;

pub fn prepare(cell: Cell) -> Body {
    let server = cell.namespaces.as_peer(|| UdpSocket::bind((PEER, 53)).unwrap());
    server.set_nonblocking(true).unwrap();
    let (config, secret_reader) = firewall::config(vec![server.local_addr().unwrap()]);
    let firewall = Firewall::start(config).unwrap();
    Box::new(move |input| {
        let _alive = (&cell, &secret_reader);
        let mut steps = steps(input);
        let [query, answer] = [(); 2].map(|()| steps.next().unwrap_or_default().0);
        let reply = exchange(&firewall, &server, query, answer);
        assert!(reply.is_empty() || reply[2..4] == query[..2], "the reply is another query's");
        reply.get(2 + 7).is_some_and(|&records| records > 0)
    })
}

/// Returns the reply, after its length.
fn exchange(firewall: &Firewall, server: &UdpSocket, query: &[u8], answer: &[u8]) -> Vec<u8> {
    let (mut guest, mut reply) = (firewall::dial(firewall, 53), Vec::new());
    let len = u16::try_from(query.len()).unwrap().to_be_bytes();
    guest.write_all(&[&len, query].concat()).unwrap();
    guest.shutdown(Shutdown::Write).unwrap();
    while guest.read_to_end(&mut reply).is_err() {
        let mut asked = [0; 512];
        if let Ok((len, from)) = server.recv_from(&mut asked) {
            check_question(&asked[HEADER_LEN..len]);
            server.send_to(&[&asked[..2], answer].concat(), from).unwrap();
        }
        let mut both = [PollFd::new(&guest, PollFlags::IN), PollFd::new(server, PollFlags::IN)];
        agentvm_sys::fd::poll_until(&mut both, None).unwrap();
    }
    reply
}

/// Nothing may leave but an allowed name, in canonical form, with its type and class.
fn check_question(mut question: &[u8]) {
    let mut labels = Vec::new();
    while let &[len @ 1..=u8::MAX, ref rest @ ..] = question {
        let (label, rest) = rest.split_at(len.into());
        let is_plain = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
        assert!(label.iter().all(is_plain), "{} has left", label.escape_ascii());
        labels.push(str::from_utf8(label).unwrap());
        question = rest;
    }
    assert_eq!(question.len(), 5, "more than a question has left");
    let is_allowed = matches!(labels[..], [.., _, "open", "test"] | ["db"]);
    assert!(is_allowed && labels != ["shut", "open", "test"], "{labels:?} has left");
}

pub fn query(name: &[u8], kind: u8) -> Vec<u8> {
    [b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0", name, &[0, 0, kind, 0, 1]].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let name = b"\x01b\x04open\x04test";
    let records: [(u8, &[u8]); 6] = [
        (1, &[192, 0, 2, 1]),
        (28, b"\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01"),
        (5, b"\x01c\xc0\x0c"),
        (15, b"\0\x0a\x01m\xc0\x0c"),
        (16, b"\x04text"),
        (33, b"\0\x01\0\x01\0\x50\x01s\0"),
    ];
    let exchange = |(kind, data): (u8, &[u8])| {
        let (query, len) = (query(name, kind), data.len().try_into().unwrap());
        let record = [0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 9, 0, len];
        script(&[
            &[&query],
            &[b"\x81\x80\0\x01\0\x01\0\0\0\0", &query[HEADER_LEN..], &record, data],
        ])
    };
    records.map(exchange).into_iter().chain([query(b"\x03API\x04test", 1)]).collect()
}

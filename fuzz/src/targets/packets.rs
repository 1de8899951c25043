//! The guest's frames, against a broker with or without a profile, and a peer that answers.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use agentvm::broker::Limits;
use agentvm::broker::frame::{Header, LOOPBACK, PortMessage, UNIX_SOCKETS};
use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpControl, TcpPacket, TcpSeqNumber};

use super::{Body, dns};
use crate::broker_guest::{Guest, Stream, at, ip_packet, udp};
use crate::cell::Cell;
use crate::firewall;
use crate::input::{Step, script, steps};
use crate::namespace::{ETH0, FAMILIES};

/// Small, so that an input can reach them.
const LIMITS: Limits =
    Limits { connections: 4, claims: 4, ephemeral_ports: 4, buffered_bytes: 128 << 10 };
const PORTS: [u16; 5] = [22, 7, 53, 80, 1];
const CONTROLS: [TcpControl; 5] =
    [TcpControl::None, TcpControl::Psh, TcpControl::Syn, TcpControl::Fin, TcpControl::Rst];
/// The number of a claim that is released only to learn that the broker has caught up.
const BARRIER: u64 = 0x7b1d_93e4_5ac0_268f;

struct Peer {
    cell: Cell,
    listener: TcpListener,
    echo: UdpSocket,
}

struct Session<'a> {
    guest: &'a Guest,
    peer: &'a Peer,
    streams: Vec<Stream<'a>>,
    sockets: Vec<TcpStream>,
    is_answered: bool,
}

pub fn prepare(cell: Cell) -> Body {
    let (listener, echo) = cell
        .namespaces
        .as_peer(|| (TcpListener::bind("[::]:22").unwrap(), UdpSocket::bind("[::]:7").unwrap()));
    listener.set_nonblocking(true).and_then(|()| echo.set_nonblocking(true)).unwrap();
    let peer = Peer { cell, listener, echo };
    Box::new(move |input| {
        let mut steps = steps(input);
        let has_firewall = steps.next().unwrap().byte() % 2 == 1;
        let (config, _secret_reader) = has_firewall.then(|| firewall::config(Vec::new())).unzip();
        let guest = Guest::with_firewall(LIMITS, config);
        let (streams, sockets) = Default::default();
        let mut session =
            Session { guest: &guest, peer: &peer, streams, sockets, is_answered: false };
        for step in steps {
            session.act(step);
            session.catch_up();
        }
        let is_answered = session.is_answered;
        guest.nic.shutdown(Shutdown::Both).unwrap();
        drop(session);
        guest.broker.join().unwrap().expect("no frame of a sound length ends the broker");
        is_answered
    })
}

/// A link, and the guest's and the peer's address.
fn ends(step: &mut Step<'_>) -> (u32, SocketAddr, SocketAddr) {
    let link = step.choose(&[ETH0, LOOPBACK, UNIX_SOCKETS, 99]);
    let (own, peer) = step.choose(&[FAMILIES[0], FAMILIES[1], ("127.0.0.1", "127.0.0.1")]);
    (link, at(own, 5000 + u16::from(step.byte() % 8)), at(peer, step.choose(&PORTS)))
}

impl Session<'_> {
    fn act(&mut self, mut step: Step<'_>) {
        let (guest, action) = (self.guest, step.byte() % 9);
        let (link, own, peer) = ends(&mut step);
        match action {
            0 => guest.send_frame(Header::PACKET, link, step.0),
            1 => guest.send_frame(Header::PORT, link, step.0),
            2 => guest.send(link, own.ip(), peer.ip(), step.byte().into(), step.0),
            3 => guest.send_udp(link, own, peer, step.0),
            4 => self.streams.push(Stream::knock(guest, link, own, peer)),
            5 if !self.streams.is_empty() => self.send_segment(step),
            6 if !self.sockets.is_empty() => self.act_as_peer(step),
            7 => drop(self.peer.echo.send_to(step.0, own)),
            8 if own.ip() == firewall::OWN => {
                let call = || TcpStream::connect_timeout(&own, Duration::from_millis(20));
                self.adopt(self.peer.cell.namespaces.as_peer(call));
            }
            _ => {}
        }
    }

    /// Its numbers are near the right ones, which a fuzzer could not guess.
    fn send_segment(&mut self, mut step: Step<'_>) {
        let index = step.index(self.streams.len());
        let (stream, control) = (&mut self.streams[index], step.choose(&CONTROLS));
        let [seq_error, ack_error] = step.take::<[i16; 2]>().map(i32::from);
        stream.seq.0 = stream.seq.0.wrapping_add(seq_error);
        stream.ack = stream.ack.map(|ack| TcpSeqNumber(ack.0.wrapping_add(ack_error)));
        stream.window = !step.take::<u16>();
        stream.send(control, &filled(step));
    }

    fn act_as_peer(&mut self, mut step: Step<'_>) {
        let index = step.index(self.sockets.len());
        let mut socket = &self.sockets[index];
        match step.byte() % 4 {
            0 => drop(socket.write(&filled(step))),
            1 => drop(socket.read_to_end(&mut Vec::new())),
            2 => drop(socket.shutdown(Shutdown::Write)),
            _ => drop(self.sockets.remove(index)),
        }
    }

    fn adopt(&mut self, socket: std::io::Result<TcpStream>) {
        let Ok(socket) = socket else { return };
        socket.set_nonblocking(true).unwrap();
        // A reset leaves no port waiting for the next input to meet.
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
        self.sockets.push(socket);
    }

    fn catch_up(&mut self) {
        // What a frame causes may take the broker two more rounds to send.
        for _ in 0..3 {
            let release = [&BARRIER.to_be_bytes()[..], &[PortMessage::RELEASE], &[0; 21]].concat();
            self.guest.send_frame(Header::PORT, 0, &release);
            loop {
                let (header, body) = self.guest.receive_frame();
                if header.kind == Header::PACKET {
                    self.hear(header.link.get(), &body);
                } else if body == release {
                    break;
                }
            }
            self.adopt(self.peer.listener.accept().map(|(socket, _)| socket));
            let mut datagram = [0; 4096];
            while let Ok((len, from)) = self.peer.echo.recv_from(&mut datagram) {
                let _ = self.peer.echo.send_to(&datagram[..len], from);
            }
        }
    }

    /// Acknowledges nothing yet, but notes what the next segment should.
    fn hear(&mut self, link: u32, bytes: &[u8]) {
        self.is_answered = true;
        let packet = crate::broker_guest::Packet::parse(link, bytes);
        if packet.protocol != IpProtocol::Tcp {
            return;
        }
        let tcp = TcpPacket::new_checked(&packet.payload[..]).unwrap();
        let local = SocketAddr::new(packet.destination, tcp.dst_port());
        let peer = SocketAddr::new(packet.source, tcp.src_port());
        let is_its = |stream: &Stream<'_>| (stream.local, stream.peer) == (local, peer);
        if tcp.syn() && !self.streams.iter().any(is_its) {
            self.streams.push(Stream::new(self.guest, link, local, peer));
        }
        for stream in self.streams.iter_mut().filter(|stream| is_its(stream)) {
            stream.ack = Some(tcp.seq_number() + tcp.segment_len());
        }
    }
}

/// The rest of the step, and up to 60,000 zeros.
fn filled(mut step: Step<'_>) -> Vec<u8> {
    let zeros = vec![0; usize::from(step.byte()) * 235];
    [step.0, &zeros].concat()
}

fn claim(protocol: IpProtocol) -> Vec<u8> {
    let (id, port) = (u64::from(u8::from(protocol)).to_be_bytes(), 5000u16.to_be_bytes());
    let fields = [PortMessage::CLAIM, protocol.into(), 0, 0];
    [&[1, 0, 0, 0, 0][..], &id, &fields, &[0; 16], &port].concat()
}

/// A datagram for the peer's echo, in two steps.
fn fragments() -> [Vec<u8>; 2] {
    let (own, peer) = (SocketAddr::new(firewall::OWN, 5000), SocketAddr::new(firewall::PEER, 7));
    let datagram = udp(own, peer, &[7; 16]);
    [(0u16, &datagram[..16]), (16, &datagram[16..])].map(|(offset, part)| {
        let mut bytes = ip_packet(own.ip(), peer.ip(), IpProtocol::Udp, part);
        let mut packet = Ipv4Packet::new_unchecked(&mut bytes);
        packet.set_frag_offset(offset);
        packet.set_more_frags(offset == 0);
        [vec![0; 5], bytes].concat()
    })
}

/// From port 5000 to port 22, with a segment size and a window scale.
const SYN_WITH_OPTIONS: &[u8] =
    b"\x13\x88\0\x16\0\0\0\x01\0\0\0\0\x70\x02\xff\xff\0\0\0\0\x02\x04\x05\xb4\x01\x03\x03\x07";

pub fn seeds() -> Vec<Vec<u8>> {
    let segment = |control: u8| [5, 0, 0, 0, 0, 0, control, 0, 0, 0, 0, 0, 0, 0];
    let peer = |action: u8| [6, 0, 0, 0, 0, 0, action, 9];
    let connection = |has_firewall: u8, family: u8, port: u8| {
        script(&[
            &[&[has_firewall]],
            &[&[4, 0, family, 0, port]],
            &[&segment(0)],
            &[&segment(1), b"GET / HTTP/1.1\r\nHost: a.open.test\r\n\r\n"],
            &[&peer(0)],
            &[&segment(3)],
            &[&peer(2)],
            &[&segment(0)],
        ])
    };
    let datagrams = |has_firewall: u8| {
        let (v6_own, v6_peer) = (at(FAMILIES[1].0, 5000), at(FAMILIES[1].1, 7));
        let [first, last] = fragments();
        script(&[
            &[&[has_firewall]],
            &[&first],
            &[&last],
            &[&[3, 0, 0, 1, 2], &dns::query(b"\x03api\x04test", 1)],
            &[&[2, 0, 0, 0, 0, 6], SYN_WITH_OPTIONS],
            &[&[2, 0, 0, 0, 0, 1], &[8, 0, 0, 0, 0, 1, 0, 1]],
            &[&[2, 0, 1, 0, 0, 44], &[17, 0, 0, 0, 0, 0, 0, 1], &udp(v6_own, v6_peer, b"whole")],
        ])
    };
    let served = script(&[
        &[],
        &[&claim(IpProtocol::Tcp)],
        &[&claim(IpProtocol::Udp)],
        &[&[7, 0, 0, 0, 0], b"query"],
        &[&[8]],
        &[&segment(2)],
        &[&peer(0)],
        &[&segment(4)],
    ]);
    let connections = [connection(0, 0, 0), connection(0, 1, 0), connection(1, 0, 3)];
    connections.into_iter().chain([datagrams(0), datagrams(1), served]).collect()
}

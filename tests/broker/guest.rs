//! A guest that does only what a test tells it to.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};

use agentvm::broker::firewall::FirewallConfig;
use agentvm::broker::frame::{Header, Link, PortMessage};
use agentvm::broker::{Broker, BrokerClient, Limits};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
    UdpPacket,
};
use tempfile::TempDir;
use zerocopy::{FromBytes, IntoBytes};

use crate::namespace::{await_children, patience};

pub fn at(ip: &str, port: u16) -> SocketAddr {
    format!("{ip}:{port}").parse().unwrap()
}

/// A packet from the broker.
#[derive(Debug)]
pub struct Packet {
    pub link: Link,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn parse(link: Link, bytes: &[u8]) -> Self {
        let (source, destination, protocol, payload) = if bytes[0] >> 4 == 4 {
            let ip = Ipv4Packet::new_checked(bytes).unwrap();
            assert!(ip.verify_checksum());
            (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
        } else {
            let ip = Ipv6Packet::new_checked(bytes).unwrap();
            (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), ip.payload())
        };
        Self { link, source, destination, protocol, payload: payload.to_vec() }
    }
}

pub struct Guest {
    pub nic: UnixStream,
    pub broker: JoinHandle<anyhow::Result<()>>,
    directory: TempDir,
    /// Where the socket relay would get its links.
    pub relay: UnixStream,
    batches: Receiver<Vec<u8>>,
}

impl Guest {
    pub fn start() -> Self {
        Self::with(Limits::within(4096))
    }

    pub fn with(limits: Limits) -> Self {
        Self::with_firewall(limits, None)
    }

    pub fn with_firewall(limits: Limits, config: Option<FirewallConfig>) -> Self {
        let directory = TempDir::new().unwrap();
        let commands = UnixListener::bind(directory.path().join("commands")).unwrap();
        let (nic, frames) = UnixStream::pair().unwrap();
        let (mut agent, service) = UnixStream::pair().unwrap();
        nic.set_read_timeout(Some(patience())).unwrap();
        let (relay, sockets) = UnixStream::pair().unwrap();
        sockets.set_nonblocking(true).unwrap();
        let broker = thread::spawn(move || {
            let mut broker = Broker::new(frames, service, commands, Some(sockets), limits)?;
            config.map_or(Ok(()), |config| broker.start_firewall(config))?;
            broker.run()
        });
        let (applied, batches) = mpsc::channel();
        thread::spawn(move || -> anyhow::Result<()> {
            loop {
                let mut batch = vec![0; u32::from_le_bytes(read_array(&agent)?) as usize];
                agent.read_exact(&mut batch)?;
                applied.send(batch)?;
                agent.write_all(&[0; 4])?;
            }
        });
        let guest = Self { nic, broker, directory, relay, batches };
        guest.sync();
        guest
    }

    pub fn sync(&self) {
        let socket = UnixStream::connect(self.directory.path().join("commands")).unwrap();
        BrokerClient::new(socket).sync().unwrap();
    }

    /// The netlink requests that have come since the last call.
    pub fn requests(&self) -> Vec<u8> {
        self.batches.try_iter().flatten().collect()
    }

    pub fn await_requests(&self) -> Vec<u8> {
        self.batches.recv_timeout(patience()).unwrap()
    }

    pub fn send_frame(&self, kind: u16, link: Link, body: &[u8]) {
        let frame = [Header::new(kind, link, 0).as_bytes(), body].concat();
        let len = u32::try_from(frame.len()).unwrap().to_be_bytes();
        (&self.nic).write_all(&[&len[..], &frame].concat()).unwrap();
    }

    pub fn receive_frame(&self) -> (Header, Vec<u8>) {
        let len = read_array(&self.nic).expect("a frame from the broker");
        let mut frame = vec![0; u32::from_be_bytes(len) as usize];
        (&self.nic).read_exact(&mut frame).unwrap();
        let (header, body) = Header::read_from_prefix(&frame).unwrap();
        (header, body.to_vec())
    }

    /// Returns the error number. Packets that come before the answer are dropped.
    pub fn ask(&self, operation: u8, id: u64, protocol: IpProtocol, address: SocketAddr) -> i32 {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let message = PortMessage {
            id: id.into(),
            operation,
            protocol: protocol.into(),
            flags: 0,
            error: 0,
            address: ip.octets(),
            port: address.port().into(),
        };
        self.send_frame(Header::PORT, 0, message.as_bytes());
        let mut frames = std::iter::repeat_with(|| self.receive_frame());
        let (_, answer) = frames.find(|(header, _)| header.kind == Header::PORT).unwrap();
        PortMessage::read_from_bytes(&answer).unwrap().error.into()
    }

    pub fn claim(&self, id: u64, protocol: IpProtocol, address: SocketAddr) -> i32 {
        self.ask(PortMessage::CLAIM, id, protocol, address)
    }

    /// Returns once the broker has dealt with all that was sent before.
    pub fn release(&self, id: u64) {
        assert_eq!(self.ask(PortMessage::RELEASE, id, IpProtocol::Tcp, at("0.0.0.0", 0)), 0);
        await_children();
    }

    pub fn send(&self, link: Link, from: IpAddr, to: IpAddr, protocol: IpProtocol, payload: &[u8]) {
        self.send_frame(Header::PACKET, link, &ip_packet(from, to, protocol, payload));
    }

    pub fn receive(&self) -> Packet {
        let (header, bytes) = self.receive_frame();
        Packet::parse(header.link.get(), &bytes)
    }

    pub fn send_udp(&self, link: Link, from: SocketAddr, to: SocketAddr, data: &[u8]) {
        self.send(link, from.ip(), to.ip(), IpProtocol::Udp, &udp(from, to, data));
    }

    pub fn receive_udp(&self) -> (Link, SocketAddr, SocketAddr, Vec<u8>) {
        let Packet { link, source, destination, protocol, payload } = self.receive();
        assert_eq!(protocol, IpProtocol::Udp);
        let udp = UdpPacket::new_checked(&payload[..]).unwrap();
        assert!(udp.verify_checksum(&source.into(), &destination.into()));
        let (from, to) = ((source, udp.src_port()).into(), (destination, udp.dst_port()).into());
        (link, from, to, udp.payload().to_vec())
    }
}

fn read_array(mut socket: &UnixStream) -> std::io::Result<[u8; 4]> {
    let mut bytes = [0; 4];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

pub fn ip_packet(from: IpAddr, to: IpAddr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let ip = IpRepr::new(from.into(), to.into(), protocol, payload.len(), 64);
    let mut bytes = [&vec![0; ip.header_len()], payload].concat();
    ip.emit(&mut bytes, &ChecksumCapabilities::default());
    bytes
}

pub fn udp(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Vec<u8> {
    let fields = [from.port(), to.port(), u16::try_from(8 + data.len()).unwrap(), 0];
    [fields.map(u16::to_be_bytes).as_flattened(), data].concat()
}

/// A segment from the broker.
#[derive(Debug)]
pub struct Segment {
    pub control: TcpControl,
    pub seq: TcpSeqNumber,
    pub ack: Option<TcpSeqNumber>,
    pub window: u16,
    pub data: Vec<u8>,
}

/// The guest's end of a TCP connection. It scales no window.
pub struct Stream<'a> {
    guest: &'a Guest,
    pub link: Link,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub seq: TcpSeqNumber,
    pub ack: Option<TcpSeqNumber>,
    pub window: u16,
}

impl<'a> Stream<'a> {
    pub fn new(guest: &'a Guest, link: Link, local: SocketAddr, peer: SocketAddr) -> Self {
        // Near the wrap, so that every long transfer crosses it.
        let seq = TcpSeqNumber(i32::MAX - 1000);
        Self { guest, link, local, peer, seq, ack: None, window: u16::MAX }
    }

    /// Sends a SYN, and no more.
    pub fn knock(guest: &'a Guest, link: Link, local: SocketAddr, peer: SocketAddr) -> Self {
        let mut stream = Self::new(guest, link, local, peer);
        stream.send(TcpControl::Syn, &[]);
        stream
    }

    /// Gives nothing if the connection is refused.
    pub fn connect(guest: &'a Guest, link: Link, from: SocketAddr, to: SocketAddr) -> Option<Self> {
        let mut stream = Self::knock(guest, link, from, to);
        let answer = stream.receive();
        assert_eq!(answer.ack, Some(stream.seq));
        (answer.control == TcpControl::Syn).then(|| {
            stream.ack = Some(answer.seq + 1);
            stream.send(TcpControl::None, &[]);
            stream
        })
    }

    /// Takes the next SYN, and leaves it unanswered.
    pub fn called(guest: &'a Guest) -> Self {
        let Packet { link, source, destination, payload, .. } = guest.receive();
        let syn = TcpPacket::new_checked(&payload[..]).unwrap();
        assert!(syn.syn() && !syn.ack());
        let (local, peer) = ((destination, syn.dst_port()).into(), (source, syn.src_port()).into());
        Self { ack: Some(syn.seq_number() + 1), ..Self::new(guest, link, local, peer) }
    }

    pub fn accept(guest: &'a Guest) -> Self {
        let mut stream = Self::called(guest);
        stream.send(TcpControl::Syn, &[]);
        stream.receive_until(|segment| segment.ack.is_some());
        stream
    }

    pub fn send(&mut self, control: TcpControl, data: &[u8]) {
        let segment = TcpRepr {
            src_port: self.local.port(),
            dst_port: self.peer.port(),
            control,
            seq_number: self.seq,
            ack_number: self.ack,
            window_len: self.window,
            window_scale: None,
            max_seg_size: (control == TcpControl::Syn).then_some(1460),
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: data,
        };
        let (from, to) = (self.local.ip(), self.peer.ip());
        let mut bytes = vec![0; segment.buffer_len()];
        let mut tcp = TcpPacket::new_unchecked(&mut bytes);
        segment.emit(&mut tcp, &from.into(), &to.into(), &ChecksumCapabilities::ignored());
        self.guest.send(self.link, from, to, IpProtocol::Tcp, &bytes);
        self.seq += segment.segment_len();
    }

    /// The next segment of this connection. Those of others are dropped.
    pub fn receive(&self) -> Segment {
        loop {
            let Packet { source, destination, payload, .. } = self.guest.receive();
            let tcp = TcpPacket::new_checked(&payload[..]).unwrap();
            if (tcp.dst_port(), tcp.src_port()) != (self.local.port(), self.peer.port()) {
                continue;
            }
            let (source, destination) = (source.into(), destination.into());
            assert!(tcp.verify_partial_checksum(&source, &destination));
            let read =
                TcpRepr::parse(&tcp, &source, &destination, &ChecksumCapabilities::ignored());
            let read = read.unwrap();
            return Segment {
                control: read.control,
                seq: read.seq_number,
                ack: read.ack_number,
                window: read.window_len,
                data: read.payload.to_vec(),
            };
        }
    }

    pub fn receive_until(&self, wanted: impl Fn(&Segment) -> bool) -> Segment {
        std::iter::repeat_with(|| self.receive()).find(wanted).unwrap()
    }

    /// Reads and acknowledges until the stream ends. Says whether by a FIN or a reset.
    pub fn read_to_end(&mut self) -> (Vec<u8>, TcpControl) {
        let mut data = Vec::new();
        loop {
            let segment = self.receive_until(|segment| Some(segment.seq) == self.ack);
            self.ack = Some(segment.seq + segment.data.len() + segment.control.len());
            data.extend(&segment.data);
            if segment.control == TcpControl::Rst {
                return (data, segment.control);
            }
            self.send(TcpControl::None, &[]);
            if segment.control == TcpControl::Fin {
                return (data, segment.control);
            }
        }
    }

    /// Sends `data` a packet at a time, until all is acknowledged or the window closes. Returns
    /// how much was taken.
    pub fn write(&mut self, data: &[u8]) -> usize {
        let first = self.seq;
        for part in data.chunks(60_000) {
            self.send(TcpControl::Psh, part);
            let answer = self.receive_until(|it| it.ack == Some(self.seq) || it.window == 0);
            if answer.window == 0 {
                self.seq = answer.ack.unwrap();
                break;
            }
        }
        self.seq - first
    }
}

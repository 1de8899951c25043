//! Parses and builds TCP segments, and does arithmetic on their sequence numbers.

use std::ops::Add;
use std::rc::Rc;

use rustix::io::Errno;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, TcpPacket, TcpRepr, TcpSeqNumber};

pub use smoltcp::wire::TcpControl as Control;

use crate::broker::frame::{Header, LOOPBACK};
use crate::broker::limits::Chunk;
use crate::broker::nic::Outbox;
use crate::broker::packet::{Flow, IcmpError, Packet};

/// What fits in one packet of either IP version.
pub const MAX_PAYLOAD: u16 = u16::MAX - 40 - 20;
/// The segment size of a peer that names none.
pub const DEFAULT_SEGMENT_SIZE: u16 = 536;

/// A TCP sequence number. Unlike smoltcp's, no pair that a guest chooses makes its arithmetic
/// panic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seq(pub i32);

impl Seq {
    /// How far this is past `earlier`, unless it is before it.
    pub fn since(self, earlier: Self) -> Option<usize> {
        usize::try_from(self.0.wrapping_sub(earlier.0)).ok()
    }

    pub fn is_before(self, other: Self) -> bool {
        self.since(other).is_none()
    }

    pub fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1))
    }
}

impl Add<usize> for Seq {
    type Output = Self;

    #[expect(clippy::cast_possible_truncation, reason = "the sum is modulo 2^32")]
    fn add(self, len: usize) -> Self {
        Self(self.0.wrapping_add_unsigned(len as u32))
    }
}

/// The fields of a TCP segment's header that the broker uses.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub control: Control,
    pub seq: Seq,
    pub ack: Option<Seq>,
    pub window: u16,
    pub window_scale: Option<u8>,
    pub max_segment_size: Option<u16>,
}

impl Segment {
    pub fn new(control: Control, seq: Seq, ack: Option<Seq>) -> Self {
        Self { control, seq, ack, window: 0, window_scale: None, max_segment_size: None }
    }

    pub fn parse<'a>(packet: &Packet<'a>) -> Option<(Flow, Self, &'a [u8])> {
        let tcp = TcpPacket::new_checked(packet.payload).ok()?;
        let (source, destination) = (packet.source.into(), packet.destination.into());
        let read = TcpRepr::parse(&tcp, &source, &destination, &ChecksumCapabilities::ignored());
        let read = read.ok()?;
        let segment = Self {
            control: read.control.quash_psh(),
            seq: Seq(read.seq_number.0),
            ack: read.ack_number.map(|ack| Seq(ack.0)),
            window: read.window_len,
            window_scale: read.window_scale,
            max_segment_size: read.max_seg_size,
        };
        Some((packet.flow(read.src_port, read.dst_port), segment, read.payload))
    }

    /// Whether this is the first segment of a connection.
    pub fn opens(&self) -> bool {
        self.control == Control::Syn && self.ack.is_none()
    }

    /// Answers a segment that belongs to no connection.
    pub fn refuse(&self, outbox: &mut Outbox, flow: Flow) {
        let reset = match self.ack {
            _ if self.control == Control::Rst => return,
            Some(ack) => Self::new(Control::Rst, ack, None),
            None => Self::new(Control::Rst, Seq(0), Some(self.seq + 1)),
        };
        reset.send(outbox, flow, DEFAULT_SEGMENT_SIZE, None);
    }

    /// Answers this SYN so that the guest's connect(2) fails as ours did.
    pub fn report_failure(&self, outbox: &mut Outbox, flow: Flow, errno: Errno) {
        // The type and code of ICMP's "destination unreachable".
        let (kind, code) = match (errno, flow.peer.is_ipv4()) {
            // A Unix listener's queue is full. The guest will try again.
            (Errno::AGAIN, _) => return,
            _ if flow.link <= LOOPBACK => return self.refuse(outbox, flow),
            (Errno::NETUNREACH, true) => (3, 0),
            (Errno::NETUNREACH, false) => (1, 0),
            (Errno::HOSTUNREACH | Errno::TIMEDOUT, true) => (3, 1),
            (Errno::HOSTUNREACH | Errno::TIMEDOUT, false) => (1, 3),
            _ => return self.refuse(outbox, flow),
        };
        let ports = [flow.guest.port().to_be_bytes(), flow.peer.port().to_be_bytes()];
        let first_bytes = [ports.as_flattened(), &self.seq.0.to_be_bytes()].concat();
        let unreachable = IcmpError { from: flow.peer.ip(), kind, code, detail: 0 };
        unreachable.send(outbox, flow.link, flow.to_peer(IpProtocol::Tcp), &first_bytes);
    }

    /// Sends one packet, however far `data` exceeds the guest's `segment_size`.
    pub fn send(
        &self,
        outbox: &mut Outbox,
        flow: Flow,
        segment_size: u16,
        data: Option<Rc<Chunk>>,
    ) {
        let fields = TcpRepr {
            src_port: flow.peer.port(),
            dst_port: flow.guest.port(),
            control: self.control,
            seq_number: TcpSeqNumber(self.seq.0),
            ack_number: self.ack.map(|ack| TcpSeqNumber(ack.0)),
            window_len: self.window,
            window_scale: self.window_scale,
            max_seg_size: self.max_segment_size,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        let ip_header = flow.to_guest(IpProtocol::Tcp);
        let (source, destination) = (ip_header.source.into(), ip_header.destination.into());
        let len = fields.header_len() + data.as_ref().map_or(0, |data| data.len());
        let Some(ip) = ip_header.to_bytes(len) else { return };

        let mut space = [0; 60];
        let mut tcp = TcpPacket::new_unchecked(&mut space[..fields.header_len()]);
        fields.emit(&mut tcp, &source, &destination, &ChecksumCapabilities::ignored());
        tcp.set_checksum(ip_header.pseudo_header_sum(len));
        let header = Header::new(Header::PACKET, flow.link, segment_size);
        outbox.push(header, &[&ip, tcp.into_inner()], data);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_and_distance_hold_across_the_wrap() {
        let before = Seq(i32::MAX);
        assert_eq!((before + 10).since(before), Some(10));
        assert!(before.is_before(before + 10));
        assert_eq!(before.since(before + 1), None);
    }
}

//! Parses the guest's IP packets, and builds the ones that are sent to it.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6FragmentHeader, Ipv6Packet, checksum};

use super::frame::{Header, Link};
use super::nic::Outbox;

pub const DNS_PORT: u16 = 53;
const HOP_LIMIT: u8 = 64;

/// A parsed IP packet from the guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packet<'a> {
    pub link: Link,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    pub hop_limit: u8,
    pub fragment: Option<Fragment>,
    pub payload: &'a [u8],
}

/// Says where a fragment belongs in the IP datagram that it was cut from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fragment {
    pub id: u32,
    pub offset: usize,
    pub is_last: bool,
}

impl<'a> Packet<'a> {
    /// Gives nothing for a packet that is malformed, or is not between two plain unicast addresses.
    pub fn parse(link: Link, bytes: &'a [u8]) -> Option<Self> {
        let packet = match bytes.first()? >> 4 {
            4 => Self::parse_ipv4(link, bytes),
            6 => Self::parse_ipv6(link, bytes),
            _ => None,
        };
        packet.filter(|packet| is_unicast(packet.source) && is_unicast(packet.destination))
    }

    fn parse_ipv4(link: Link, bytes: &'a [u8]) -> Option<Self> {
        let ip = Ipv4Packet::new_checked(bytes).ok()?;
        let fragment = Fragment {
            id: ip.ident().into(),
            offset: ip.frag_offset().into(),
            is_last: !ip.more_frags(),
        };
        Some(Self {
            link,
            source: ip.src_addr().into(),
            destination: ip.dst_addr().into(),
            protocol: ip.next_header(),
            hop_limit: ip.hop_limit(),
            fragment: (fragment.offset > 0 || !fragment.is_last).then_some(fragment),
            payload: ip.payload(),
        })
    }

    fn parse_ipv6(link: Link, bytes: &'a [u8]) -> Option<Self> {
        let ip = Ipv6Packet::new_checked(bytes).ok()?;
        let mut packet = Self {
            link,
            source: ip.src_addr().into(),
            destination: ip.dst_addr().into(),
            protocol: ip.next_header(),
            hop_limit: ip.hop_limit(),
            fragment: None,
            payload: ip.payload(),
        };
        if packet.protocol == IpProtocol::Ipv6Frag {
            let ([protocol, _, fields @ ..], payload) = packet.payload.split_first_chunk::<8>()?;
            let header = Ipv6FragmentHeader::new_checked(fields).ok()?;
            packet.fragment = Some(Fragment {
                id: header.ident(),
                offset: usize::from(header.frag_offset()) * 8,
                is_last: !header.more_frags(),
            });
            packet.protocol = IpProtocol::from(*protocol);
            packet.payload = payload;
        }
        Some(packet)
    }

    pub fn flow(&self, source_port: u16, destination_port: u16) -> Flow {
        Flow {
            link: self.link,
            guest: SocketAddr::new(self.source, source_port),
            peer: SocketAddr::new(self.destination, destination_port),
        }
    }
}

/// To a socket, an unspecified or IPv4-mapped address is a second name for some other address.
fn is_unicast(ip: IpAddr) -> bool {
    let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
    !(ip.is_unspecified() || ip.is_multicast() || is_broadcast) && ip == ip.to_canonical()
}

/// The two ends of a connection or of a stream of datagrams, and the link on which the guest
/// receives from its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub link: Link,
    pub guest: SocketAddr,
    pub peer: SocketAddr,
}

impl Flow {
    pub(super) fn to_guest(self, protocol: IpProtocol) -> IpHeader {
        IpHeader { source: self.peer.ip(), destination: self.guest.ip(), protocol }
    }

    pub(super) fn to_peer(self, protocol: IpProtocol) -> IpHeader {
        IpHeader { source: self.guest.ip(), destination: self.peer.ip(), protocol }
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "guest {} peer {} link {}", self.guest, self.peer, self.link)
    }
}

/// The addresses and protocol of an IP packet that the broker builds.
#[derive(Clone, Copy, Debug)]
pub struct IpHeader {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
}

impl IpHeader {
    /// The IP header, if `payload_len` bytes fit in one packet.
    pub fn to_bytes(self, payload_len: usize) -> Option<Vec<u8>> {
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            let mut ip = Ipv4Packet::new_unchecked(vec![0; 20]);
            ip.set_version(4);
            ip.set_header_len(20);
            ip.set_total_len(u16::try_from(20 + payload_len).ok()?);
            ip.set_hop_limit(HOP_LIMIT);
            ip.set_next_header(self.protocol);
            ip.set_src_addr(source);
            ip.set_dst_addr(destination);
            ip.fill_checksum();
            return Some(ip.into_inner());
        }
        let mut ip = Ipv6Packet::new_unchecked(vec![0; 40]);
        ip.set_version(6);
        ip.set_payload_len(u16::try_from(payload_len).ok()?);
        ip.set_hop_limit(HOP_LIMIT);
        ip.set_next_header(self.protocol);
        ip.set_src_addr(as_ipv6(self.source));
        ip.set_dst_addr(as_ipv6(self.destination));
        Some(ip.into_inner())
    }

    /// What the IP header adds to the payload's checksum.
    pub fn pseudo_header_sum(&self, payload_len: usize) -> u16 {
        let sum = |ip| match ip {
            IpAddr::V4(ip) => checksum::data(&ip.octets()),
            IpAddr::V6(ip) => checksum::data(&ip.octets()),
        };
        let len = checksum::data(&payload_len.to_be_bytes());
        let protocol = u8::from(self.protocol).into();
        checksum::combine(&[sum(self.source), sum(self.destination), protocol, len])
    }

    /// Sends a UDP or ICMP message, whose eight-byte header has 0 for its checksum.
    pub fn send(&self, outbox: &mut Outbox, link: Link, mut header: [u8; 8], payload: &[u8]) {
        let len = header.len() + payload.len();
        let Some(ip) = self.to_bytes(len) else { return };
        let (at, pseudo_header) = match self.protocol {
            IpProtocol::Icmp => (2, 0),
            IpProtocol::Icmpv6 => (2, self.pseudo_header_sum(len)),
            _ => (6, self.pseudo_header_sum(len)),
        };
        let sum = [pseudo_header, checksum::data(&header), checksum::data(payload)];
        // To UDP, 0 would mean no checksum. Its other spelling is good for ICMP too.
        let sum = Some(!checksum::combine(&sum)).filter(|&sum| sum != 0).unwrap_or(0xffff);
        header[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        outbox.push(Header::new(Header::PACKET, link, 0), &[&ip, &header, payload], None);
    }
}

pub fn as_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

pub fn udp_header(from: SocketAddr, to: SocketAddr, payload_len: usize) -> Option<[u8; 8]> {
    let fields = [from.port(), to.port(), u16::try_from(8 + payload_len).ok()?, 0];
    fields.map(u16::to_be_bytes).as_flattened().try_into().ok()
}

/// The ICMP that goes with an address.
pub fn icmp_for(ip: IpAddr) -> IpProtocol {
    if ip.is_ipv4() { IpProtocol::Icmp } else { IpProtocol::Icmpv6 }
}

/// An ICMP error about a packet that the guest sent.
#[derive(Clone, Copy, Debug)]
pub struct IcmpError {
    pub from: IpAddr,
    pub kind: u8,
    pub code: u8,
    /// The MTU, for a packet that was too big.
    pub detail: u32,
}

impl IcmpError {
    /// The guest finds the socket concerned by the `original` packet's IP header and first bytes.
    pub fn send(&self, outbox: &mut Outbox, link: Link, original: IpHeader, first_bytes: &[u8]) {
        let Some(quoted) = original.to_bytes(first_bytes.len()) else { return };
        log::trace!(
            target: "network",
            "icmp: error {}/{} from {} to the guest",
            self.kind,
            self.code,
            self.from,
        );
        let [a, b, c, d] = self.detail.to_be_bytes();
        let guest = original.source;
        let ip_header =
            IpHeader { source: self.from, destination: guest, protocol: icmp_for(guest) };
        let header = [self.kind, self.code, 0, 0, a, b, c, d];
        ip_header.send(outbox, link, header, &[&quoted, first_bytes].concat());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn packet(source: &str, destination: &str) -> Vec<u8> {
        let (source, destination) = (source.parse().unwrap(), destination.parse().unwrap());
        let ip_header = IpHeader { source, destination, protocol: IpProtocol::Udp };
        [ip_header.to_bytes(4).unwrap(), b"data".to_vec()].concat()
    }

    #[test]
    fn what_we_write_we_can_read() {
        for (source, destination) in [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2")] {
            let bytes = packet(source, destination);
            let read = Packet::parse(7, &bytes).unwrap();
            assert_eq!(read.source.to_string(), source);
            assert_eq!(read.destination.to_string(), destination);
            assert_eq!((read.protocol, read.payload), (IpProtocol::Udp, &b"data"[..]));
        }
    }

    #[test]
    fn only_plain_unicast_destinations_pass() {
        for destination in ["0.0.0.0", "224.0.0.1", "255.255.255.255"] {
            assert_eq!(Packet::parse(7, &packet("192.0.2.1", destination)), None);
        }
        for destination in ["::", "ff02::1", "::ffff:192.0.2.2"] {
            assert_eq!(Packet::parse(7, &packet("2001:db8::1", destination)), None);
        }
    }

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(2000))]

        #[test]
        fn a_damaged_packet_yields_nothing_beyond_its_own_bytes(
            ipv4: bool,
            damage in prop::collection::vec((0..48_usize, any::<u8>()), 0..4),
            len in 0..64_usize,
        ) {
            let mut bytes =
                if ipv4 { packet("192.0.2.1", "192.0.2.2") } else { packet("::1", "::1") };
            bytes.resize(64, 0);
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            if let Some(packet) = Packet::parse(7, &bytes[..len]) {
                prop_assert!(packet.payload.len() <= len);
            }
        }
    }
}

//! Defines the frames that the guest kernel's agentvm driver exchanges with the broker.
//!
//! The kernel's side is in `kernel-config/patches`. Checksums are left unfinished in both
//! directions, as on a veth pair: nothing between the two ends can damage a byte.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A network interface, by its index in the container's namespace.
pub type Link = u32;

/// The guest's way to the socket relay, which the container cannot see.
pub const UNIX_SOCKETS: Link = 0;
pub const LOOPBACK: Link = 1;
/// The netlink kind of the guest's links that stand for the host's.
pub const LINK_KIND: &str = "agentvm";

/// An IPv6 packet of the greatest length, after its header.
pub const MAX_LEN: usize = size_of::<Header>() + 40 + 65535;

/// Begins every frame, and says what the frame holds and which link it is on. It stands where an
/// Ethernet header would, and passes for one with a broadcast destination.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    broadcast: [u8; 6],
    pub link: U32,
    /// For TCP to the guest, the size to cut it into should the guest forward it; otherwise 0.
    pub segment_size: U16,
    pub kind: U16,
}

impl Header {
    /// An IP packet follows.
    pub const PACKET: u16 = 0x88b5;
    /// A [`PortMessage`] follows.
    pub const PORT: u16 = 0x88b6;

    pub fn new(kind: u16, link: Link, segment_size: u16) -> Self {
        Self {
            broadcast: [0xff; 6],
            link: link.into(),
            segment_size: segment_size.into(),
            kind: kind.into(),
        }
    }
}

/// Tells the broker that a guest socket has begun (a claim) or ceased (a release) to receive on a
/// port. The guest's call waits until the broker sends the message back, with `error` filled in. It
/// may be repeated.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub struct PortMessage {
    pub id: U64,
    pub operation: u8,
    pub protocol: u8,
    pub flags: u8,
    pub error: u8,
    /// An IPv4 address is in its mapped form.
    pub address: [u8; 16],
    pub port: U16,
}

impl PortMessage {
    pub const CLAIM: u8 = 1;
    pub const RELEASE: u8 = 2;

    pub const REUSE_ADDRESS: u8 = 1 << 0;
    pub const REUSE_PORT: u8 = 1 << 1;
    pub const IPV6_ONLY: u8 = 1 << 2;

    pub(super) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub(super) fn binding(&self) -> Binding {
        let ip = Ipv6Addr::from(self.address).to_canonical();
        Binding {
            address: SocketAddr::new(ip, self.port.get()),
            dual_stack: ip == Ipv6Addr::UNSPECIFIED && !self.has(Self::IPV6_ONLY),
        }
    }
}

/// The addresses that a guest socket receives on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Binding {
    pub address: SocketAddr,
    /// Bound to `::`, and taking IPv4 too.
    pub dual_stack: bool,
}

impl Binding {
    pub fn covers(&self, address: SocketAddr) -> bool {
        let same_family = |ip: IpAddr| ip.is_ipv4() == address.is_ipv4();
        let ip = self.address.ip();
        self.address.port() == address.port()
            && (ip == address.ip() || self.dual_stack || ip.is_unspecified() && same_family(ip))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(bound: &str, dual_stack: bool, address: &str) -> bool {
        Binding { address: bound.parse().unwrap(), dual_stack }.covers(address.parse().unwrap())
    }

    #[test]
    fn a_wildcard_covers_its_own_family_unless_it_is_dual_stack() {
        assert!(covers("0.0.0.0:80", false, "192.0.2.1:80"));
        assert!(!covers("0.0.0.0:80", false, "192.0.2.1:81"));
        assert!(!covers("0.0.0.0:80", false, "[::1]:80"));
        assert!(!covers("[::]:80", false, "192.0.2.1:80"));
        assert!(covers("[::]:80", true, "192.0.2.1:80"));
        assert!(!covers("127.0.0.1:80", false, "127.0.0.2:80"));
    }
}

//! Defines ranges of addresses, and says which of them are not the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};

/// A range of IP addresses with a common prefix, as CIDR writes it. IPv4 lies in its mapped place,
/// so that both spellings of an address are in the same ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Range {
    first: u128,
    prefix_len: u8,
}

const IPV4: Range = v4([0, 0, 0, 0], 0);
const GLOBAL_IPV6: Range = v6(0x2000, 0, 3);
const NAT64: Range = v6(0x64, 0xff9b, 96);

/// Where an engine puts its containers and the host.
const PRIVATE: [Range; 5] = [
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([172, 16, 0, 0], 12),
    v4([192, 168, 0, 0], 16),
    v6(0xfc00, 0, 7),
];

const SPECIAL: [Range; 9] = [
    v4([0, 0, 0, 0], 8),
    v4([127, 0, 0, 0], 8),
    // Azure's agent, which is a metadata service at a public address.
    v4([168, 63, 129, 16], 32),
    v4([169, 254, 0, 0], 16),
    v4([192, 0, 0, 0], 24),
    v4([224, 0, 0, 0], 3),
    v6(0xfe80, 0, 10),
    // Teredo and 6to4 lead to any IPv4 address.
    v6(0x2001, 0, 32),
    v6(0x2002, 0, 16),
];

const fn v4([a, b, c, d]: [u8; 4], prefix_len: u8) -> Range {
    let first = Ipv4Addr::new(a, b, c, d).to_ipv6_mapped().to_bits();
    Range { first, prefix_len: 96 + prefix_len }
}

const fn v6(a: u16, b: u16, prefix_len: u8) -> Range {
    Range { first: Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0).to_bits(), prefix_len }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn address(bits: u128) -> IpAddr {
    Ipv6Addr::from_bits(bits).to_canonical()
}

impl Range {
    pub fn single(address: IpAddr) -> Self {
        Self::around(address, 128)
    }

    /// As people write it, with a length that counts in the address's own family.
    pub fn new(first: IpAddr, prefix_len: &str) -> Result<Self> {
        let most = if first.is_ipv4() { 32 } else { 128 };
        let len = prefix_len.parse::<u8>().unwrap_or(u8::MAX);
        ensure!(len <= most, "the length of this range is a number from 0 to {most}");
        let range = Self::around(first, len + (128 - most));
        ensure!(
            range.first == bits(first),
            "write {first} for one address, or {}/{len} for the range",
            address(range.first)
        );
        Ok(range)
    }

    /// `prefix_len` is of 128 bits.
    pub fn around(address: IpAddr, prefix_len: u8) -> Self {
        Self { first: bits(address) & !host_mask(prefix_len), prefix_len }
    }

    pub fn prefix_len(self) -> u8 {
        self.prefix_len
    }

    pub fn contains(self, address: IpAddr) -> bool {
        // `::/0` is not meant to hold IPv4.
        let is_same_family = address.to_canonical().is_ipv4() == self.first().is_ipv4();
        is_same_family && Self::around(address, self.prefix_len) == self
    }

    pub fn first(self) -> IpAddr {
        address(self.first)
    }

    /// Whether it was written for internal addresses, and does not just happen to hold some.
    pub fn is_internal(self) -> bool {
        let holds_it =
            |block: &Self| block.prefix_len <= self.prefix_len && block.contains(self.first());
        PRIVATE.iter().chain(&SPECIAL).any(holds_it)
            || self.prefix_len == 128 && is_internal(self.first())
    }
}

fn host_mask(prefix_len: u8) -> u128 {
    u128::MAX.checked_shr(prefix_len.into()).unwrap_or(0)
}

pub fn is_private(address: IpAddr) -> bool {
    PRIVATE.iter().any(|range| range.contains(address))
}

/// Loopback, link-local, private and all else that needs a rule of its own.
pub fn is_internal(ip: IpAddr) -> bool {
    if NAT64.contains(ip) {
        return is_internal(address(IPV4.first | bits(ip) & host_mask(96)));
    }
    !(IPV4.contains(ip) || GLOBAL_IPV6.contains(ip))
        || is_private(ip)
        || SPECIAL.iter().any(|range| range.contains(ip))
}

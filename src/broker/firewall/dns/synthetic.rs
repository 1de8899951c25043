//! Makes up an address for a name that must not be looked up: one that a proxy will resolve, or
//! one that the owner has yet to approve.

use std::net::{IpAddr, Ipv4Addr};

use crate::policy::HostName;

/// 198.18.0.0/15, which is set aside for tests of networks and routed nowhere.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
const COUNT: u32 = 1 << 17;

/// It is the same in every broker, so a restored guest can still use the address that it has.
pub fn address_of(name: &HostName) -> IpAddr {
    Ipv4Addr::from_bits(FIRST + crc32fast::hash(name.as_str().as_bytes()) % COUNT).into()
}

pub fn is_in_range(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if (FIRST..FIRST + COUNT).contains(&address.to_bits()))
}

//! Defines what the broker and guest-init agree on about the network.
//!
//! On the `network` service the broker sends a *batch*: a length in four little-endian bytes, then
//! rtnetlink requests for the container's namespace. guest-init passes them to its kernel and
//! answers with four little-endian bytes: the first error number that matters, or 0.

use std::net::{Ipv4Addr, SocketAddrV4};

/// The longest batch.
pub const MAX_BATCH_LEN: usize = 32 << 10;

/// Where guest-init connects, in the guest's first network namespace, to reach the mounted Unix
/// socket with this number.
pub fn unix_socket_address(number: u16) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::LOCALHOST, number.saturating_add(1))
}

/// The inverse of [`unix_socket_address`].
pub fn unix_socket_number(port: u16) -> Option<u16> {
    port.checked_sub(1)
}

//! Defines what the broker and guest-init agree on about the network.
//!
//! On the `network` service the broker sends a *batch*: a length in four little-endian bytes, then
//! rtnetlink requests for the container's namespace. guest-init passes them to its kernel and
//! answers with four little-endian bytes: the first error number that matters, or 0.

/// The longest batch.
pub const MAX_BATCH_LEN: usize = 32 << 10;

/// The number of the mounted Unix socket that a guest of release 0.1.0 dials at this port, in its
/// first network namespace.
pub fn unix_socket_number(port: u16) -> Option<u16> {
    port.checked_sub(1)
}

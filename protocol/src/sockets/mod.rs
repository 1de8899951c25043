//! Defines how guest-init and the host's socket relay carry Unix sockets between the two kernels.
//!
//! A *link* is a TCP connection from guest-init to [`RELAY_PORT`], which the broker hands to the
//! relay. It begins with one [`Request`] and one [`Reply`], each of them a length in four
//! little-endian bytes and then JSON. What follows is a [`Pump`]'s.

mod pump;

use std::io;

pub use agentvm_sys::peer::Peer;
use rustix::net::SocketType;
use serde::{Deserialize, Serialize};

pub use self::pump::{MAX_DATAGRAM_LEN, Pump, Wait};

/// On the loopback of the guest's first network namespace.
pub const RELAY_PORT: u16 = u16::MAX;
/// Enough for the longest path.
pub const MAX_REQUEST_LEN: usize = 20 << 10;

/// The type of a Unix socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Stream,
    Datagram,
    Seqpacket,
}

impl Kind {
    pub fn from_raw(raw: u32) -> Option<Self> {
        [Self::Stream, Self::Datagram, Self::Seqpacket]
            .into_iter()
            .find(|kind| kind.socket_type().as_raw() == raw)
    }

    pub fn socket_type(self) -> SocketType {
        match self {
            Self::Stream => SocketType::STREAM,
            Self::Datagram => SocketType::DGRAM,
            Self::Seqpacket => SocketType::SEQPACKET,
        }
    }
}

/// What guest-init wants of a link. A path is relative to the root of the host's tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// The link is to lead to the host's socket at this path.
    Connect { path: Vec<u8>, kind: Kind, caller: Peer },
    /// The host is to listen at this path, until the guest ends the link. It then closes its end.
    Bind { path: Vec<u8>, kind: Kind, number: u64 },
    /// The link is to carry that listener's next connection, or all of its datagrams.
    Accept { number: u64 },
}

/// The host's answer to a [`Request`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// With the server for `Connect`, and the client for `Accept`.
    Connected(Peer),
    /// A file cannot be bound twice, so the host may have put a new one at the path.
    Bound { is_replaced: bool },
    /// An error number.
    Failed(i32),
}

/// The bytes of a [`Request`] or a [`Reply`].
pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let len = u32::try_from(json.len()).map_err(io::Error::other)?;
    Ok([&len.to_le_bytes()[..], &json].concat())
}

/// A buffer for the JSON that follows these four bytes.
pub fn buffer_for(len: [u8; 4]) -> io::Result<Vec<u8>> {
    match u32::from_le_bytes(len) as usize {
        len @ ..=MAX_REQUEST_LEN => Ok(vec![0; len]),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

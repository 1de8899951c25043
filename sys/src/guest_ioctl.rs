//! The ioctls and flags that agentvm's patches add to the guest kernel, for guest-init to call.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// On a directory of the host's tree: fetches and applies the file server's notices. An argument
/// other than 0 also expires what the server does not watch.
pub const CATCH_UP: libc::Ioctl = libc::_IO(229, 0xa0);

/// On a socket. The first call gives the NIC to the socket's namespace. A later one removes the
/// links that the last broker asked for, and tells the new one of the ports in use.
pub const ATTACH: libc::Ioctl = 0x89ee;

/// On a socket: waits until the broker has what closed sockets still hold, or for two seconds.
pub const DRAIN: libc::Ioctl = 0x89ef;

/// For mount_setattr(2): while the mount is empty, `rmdir` and `mkdir` of its mount point succeed,
/// and leave it in place.
pub const MOUNT_ATTR_KEEP: u64 = 0x4000_0000;

/// On a Unix socket, with a descriptor in the host's tree. Returns a new channel, which carries
/// [`RelayRequest`]s and [`RelayAnswer`]s. It replaces the last, and asks to bind each socket again.
pub const RELAY_UNIX_SOCKETS: libc::Ioctl = 0x89ed;

/// In the first network namespace, this and a bound socket's number are an abstract name for it.
pub const RELAY_PREFIX: &[u8] = b"agentvm";

/// What the kernel asks about a socket in the host's tree. The path of its file follows.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct RelayRequest {
    pub id: u64,
    /// The number of a bound socket.
    pub socket: u64,
    pub operation: u32,
    /// `SOCK_STREAM` or its kin.
    pub kind: u32,
    pub uid: u32,
    pub gid: u32,
}

impl RelayRequest {
    pub const CONNECT: u32 = 1;
    pub const BIND: u32 = 2;
    pub const CLOSE: u32 = 3;
}

/// Ends a [`RelayRequest`].
#[derive(Clone, Copy, Debug, Immutable, IntoBytes)]
#[repr(C)]
pub struct RelayAnswer {
    pub id: u64,
    pub error: i32,
    /// For `CONNECT`, an unbound socket that is to get the call. For `BIND`, the file that has
    /// replaced the socket's, or -1.
    pub fd: i32,
}

//! The ioctls that agentvm's patches add to the guest kernel, for guest-init to call.

/// On a directory of the host's tree: fetches and applies the file server's notices. An argument
/// other than 0 also expires what the server does not watch.
pub const CATCH_UP: libc::Ioctl = libc::_IO(229, 0xa0);

/// On a socket. The first call gives the NIC to the socket's namespace. A later one removes the
/// links that the last broker asked for, and tells the new one of the ports in use.
pub const ATTACH: libc::Ioctl = 0x89ee;

/// On a socket: waits until the broker has what closed sockets still hold, or for two seconds.
pub const DRAIN: libc::Ioctl = 0x89ef;

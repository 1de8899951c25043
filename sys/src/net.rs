//! Brings up the loopback interface of a new network namespace.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType};

use crate::check;

pub fn bring_up_loopback() -> io::Result<()> {
    /// A `struct ifreq` for reading or setting an interface's flags.
    #[repr(C)]
    struct FlagsRequest {
        name: [u8; 16],
        flags: i32,
        rest: [u8; 20],
    }
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = FlagsRequest { name: [0; 16], flags: libc::IFF_UP, rest: [0; 20] };
    request.name[..2].copy_from_slice(b"lo");
    // SAFETY: `request` has the size of a `struct ifreq`, with a terminated name.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw mut request) })
        .map(drop)
}

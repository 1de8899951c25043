//! Reads and writes the descriptor at the local end of a stream.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, OFlags};
use rustix::io::Result;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

/// A pipe, terminal, file or socket that is read and written without blocking.
#[derive(Debug)]
pub struct Endpoint {
    fd: OwnedFd,
    is_socket: bool,
}

impl Endpoint {
    /// Sets `O_NONBLOCK`, which others who share the open file will see, unless it is a socket.
    pub fn new(fd: impl Into<OwnedFd>) -> Result<Self> {
        let fd = fd.into();
        let kind = FileType::from_raw_mode(rustix::fs::fstat(&fd)?.st_mode);
        if matches!(kind, FileType::Fifo | FileType::CharacterDevice) {
            rustix::fs::fcntl_setfl(&fd, rustix::fs::fcntl_getfl(&fd)? | OFlags::NONBLOCK)?;
        }
        Ok(Self { fd, is_socket: kind == FileType::Socket })
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        Ok(Self { fd: rustix::io::fcntl_dupfd_cloexec(&self.fd, 0)?, is_socket: self.is_socket })
    }

    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        if self.is_socket {
            rustix::net::recv(&self.fd, buffer, RecvFlags::DONTWAIT).map(|(len, _)| len)
        } else {
            rustix::io::read(&self.fd, buffer)
        }
    }

    /// Reads into the spare capacity of `buffer`.
    pub(crate) fn read_more(&self, buffer: &mut Vec<u8>) -> Result<usize> {
        if self.is_socket {
            rustix::net::recv(&self.fd, spare_capacity(buffer), RecvFlags::DONTWAIT)
                .map(|(len, _)| len)
        } else {
            rustix::io::read(&self.fd, spare_capacity(buffer))
        }
    }

    pub(crate) fn write(&self, bytes: &[u8]) -> Result<usize> {
        if self.is_socket {
            rustix::net::send(&self.fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        } else {
            rustix::io::write(&self.fd, bytes)
        }
    }

    /// Passes on the end of input to a socket whose other direction is still in use.
    pub(crate) fn finish_writing(&self) {
        if self.is_socket {
            let _ = rustix::net::shutdown(&self.fd, Shutdown::Write);
        }
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

//! Reads the kernel's questions about Unix sockets, and writes our answers.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use agentvm_protocol::sockets::{Kind, Peer};
use agentvm_sys::guest_ioctl::{RELAY_UNIX_SOCKETS, RelayAnswer, RelayRequest};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

/// The descriptor on which the kernel asks.
pub struct Channel(OwnedFd);

/// One question, which a process in the container waits for.
pub struct Call {
    id: u64,
    /// One of [`RelayRequest`]'s constants.
    pub operation: u32,
    /// Identifies a bound socket.
    pub number: u64,
    pub kind: Kind,
    pub caller: Peer,
    /// From the root of the host's tree.
    pub path: Vec<u8>,
}

impl Channel {
    pub fn open(tree: BorrowedFd<'_>) -> io::Result<Self> {
        let (socket, tree) = (UnixDatagram::unbound()?, libc::c_long::from(tree.as_raw_fd()));
        // SAFETY: the argument is an integer.
        let channel = unsafe { libc::ioctl(socket.as_raw_fd(), RELAY_UNIX_SOCKETS, tree) };
        // SAFETY: the request returns a new descriptor.
        unsafe { agentvm_sys::fd::adopt(channel.into()) }.map(Self)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Does not wait.
    pub fn next_call(&self) -> io::Result<Option<Call>> {
        let mut buffer = [0; size_of::<RelayRequest>() + libc::PATH_MAX as usize];
        let len = match rustix::io::read(&self.0, &mut buffer) {
            Err(Errno::AGAIN) => return Ok(None),
            len => len?,
        };
        let (RelayRequest { id, socket, operation, kind, uid, gid }, path) =
            RelayRequest::read_from_prefix(&buffer[..len]).map_err(|_| Errno::PROTO)?;
        Ok(Some(Call {
            id,
            operation,
            number: socket,
            kind: Kind::from_raw(kind).ok_or(Errno::PROTO)?,
            caller: Peer { uid, gid },
            path: path.strip_prefix(b"/").unwrap_or(path).to_vec(),
        }))
    }

    /// Fails if the caller has been killed meanwhile.
    pub fn answer(
        &self,
        call: &Call,
        outcome: io::Result<Option<BorrowedFd<'_>>>,
    ) -> io::Result<()> {
        let (error, fd) = match outcome {
            Ok(fd) => (0, fd.map_or(-1, |fd| fd.as_raw_fd())),
            Err(error) => (error.raw_os_error().unwrap_or(libc::ECONNREFUSED), -1),
        };
        rustix::io::write(&self.0, RelayAnswer { id: call.id, error, fd }.as_bytes())?;
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! Connects the monitor and the broker to a new machine, after a rewind has ended the last one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentvm_protocol::{Endpoint, Relay, StreamId};
use agentvm_sys::socket;
use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

/// The sockets and the log that a sandbox's next machine is to be started with. The monitor holds
/// them until there is such a machine, so that a command that dies on the way closes nothing.
#[derive(Debug)]
pub struct MachineSockets {
    pub control: UnixStream,
    pub network: UnixStream,
    pub file_service: UnixStream,
    pub log: OwnedFd,
}

impl MachineSockets {
    /// Makes new sockets, and gives their other ends to the relay and to the broker.
    pub(super) fn open(relay: &mut Relay, broker: &UnixStream) -> Result<Self> {
        let (channel, control) = UnixStream::pair()?;
        let (files, file_service) = UnixStream::pair()?;
        // The broker's jail has no call to make its end so.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (links, service) = socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        let (frames, network) = UnixStream::pair()?;
        relay.replace_channel(Endpoint::new(channel)?);
        relay.open_duplex(StreamId::FILES, Endpoint::new(files)?)?;
        relay.open_duplex(StreamId::NETWORK, Endpoint::new(links)?)?;
        socket::send_with(broker, &(), &[frames.as_fd(), service.as_fd()])?;
        let log = std::io::stderr().as_fd().try_clone_to_owned()?;
        Ok(Self { control, network, file_service, log })
    }

    pub(super) fn as_fds(&self) -> [BorrowedFd<'_>; 4] {
        [self.control.as_fd(), self.network.as_fd(), self.file_service.as_fd(), self.log.as_fd()]
    }

    pub(super) fn received(fds: Vec<OwnedFd>) -> Result<Self> {
        let [control, network, file_service, log] =
            <[OwnedFd; 4]>::try_from(fds).ok().context("this command is out of descriptors")?;
        let [control, network, file_service] = [control, network, file_service].map(Into::into);
        Ok(Self { control, network, file_service, log })
    }
}

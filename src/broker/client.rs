//! Lets a command wait for a container's broker to set up the guest's network, or turn on its log.
//!
//! To connect is to ask for the first, and nothing is sent. A command that brings a subscription to
//! the log says so by giving its socket a name, which the broker learns as it accepts.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::debug_log::Subscription;

const TIMEOUT: Duration = Duration::from_secs(120);

/// A command's connection to a container's broker.
#[derive(Debug)]
pub struct BrokerClient(UnixStream);

impl BrokerClient {
    /// `socket` is connected to the broker's `commands` listener.
    pub fn new(socket: UnixStream) -> Self {
        Self(socket)
    }

    /// Returns once the broker that listens at `commands` is logging.
    pub fn start_debug_log(commands: &Path, subscription: &Subscription) -> Result<()> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        // The kernel picks an abstract name.
        rustix::net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(commands)?)?;
        let mut broker = UnixStream::from(socket);
        subscription.send(&broker)?;
        broker.set_read_timeout(Some(TIMEOUT))?;
        Ok(broker.read_exact(&mut [0])?)
    }

    /// Returns when the guest's links, addresses and routes match the namespace's.
    pub fn sync(mut self) -> Result<()> {
        self.0.set_read_timeout(Some(TIMEOUT))?;
        self.0.read_exact(&mut [0]).context("the guest did not set up its network")
    }
}

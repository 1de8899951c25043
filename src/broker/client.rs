//! Lets a command wait for a container's broker to set up the guest's network.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};

const TIMEOUT: Duration = Duration::from_secs(120);

/// A command's connection to a container's broker.
#[derive(Debug)]
pub struct BrokerClient(UnixStream);

impl BrokerClient {
    /// `socket` is connected to the broker's `commands` listener.
    pub fn new(socket: UnixStream) -> Self {
        Self(socket)
    }

    /// Returns when the guest's links, addresses and routes match the namespace's.
    pub fn sync(mut self) -> Result<()> {
        self.0.set_read_timeout(Some(TIMEOUT))?;
        self.0.read_exact(&mut [0]).context("the guest did not set up its network")
    }
}

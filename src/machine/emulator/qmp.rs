//! A client for QEMU's control protocol, QMP. A guest may have taken QEMU over, so its lines of
//! JSON are bounded.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use agentvm_sys::socket;
use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use serde_json::{Value, json};

use super::qemu::Version;

const MAX_LINE: u64 = 64 << 10;
/// QEMU says why on the log, unless the guest's kernel already has.
pub const ENDED: &str = "the emulator has stopped";

/// A connection on which QEMU takes commands and reports events.
pub struct Qmp {
    socket: BufReader<UnixStream>,
    version: Version,
    /// The latest migration's status, from events.
    migration: Option<String>,
}

impl Qmp {
    pub fn handshake(socket: UnixStream) -> Result<Self> {
        let mut qmp = Self { socket: BufReader::new(socket), version: (0, 0), migration: None };
        let greeting = qmp.next()?;
        let number = |name| greeting["QMP"]["version"]["qemu"][name].as_u64().unwrap_or(0);
        qmp.version = (number("major"), number("minor"));
        qmp.execute("qmp_capabilities", json!({}))?;
        Ok(qmp)
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<()> {
        self.call(command, arguments, &[])
    }

    /// Gives QEMU a descriptor, which later commands call `name`.
    pub fn pass_descriptor(&mut self, name: &str, fd: BorrowedFd<'_>) -> Result<()> {
        self.call("getfd", json!({ "fdname": name }), &[fd])
    }

    pub fn await_migration(&mut self) -> Result<()> {
        loop {
            match self.migration.take().as_deref() {
                Some("completed") => return Ok(()),
                Some("failed" | "cancelled") => bail!("QEMU could not transfer the guest's state"),
                _ => drop(self.next()?),
            }
        }
    }

    /// Reads past what QEMU has said unasked, if anything. Fails once QEMU has ended.
    pub fn skip_events(&mut self) -> Result<()> {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        match rustix::net::recv(self.socket.get_ref(), &mut [0], flags) {
            Err(Errno::AGAIN) => Ok(()),
            _ => self.next().map(drop),
        }
    }

    fn call(&mut self, command: &str, arguments: Value, fds: &[BorrowedFd<'_>]) -> Result<()> {
        log::debug!(target: "devices", "qemu: sending {command}");
        let request = json!({ "execute": command, "arguments": arguments }).to_string();
        socket::send_bytes(self.socket.get_ref(), request.as_bytes(), fds).ok().context(ENDED)?;
        loop {
            let message = self.next()?;
            if let Some(reason) = message["error"]["desc"].as_str() {
                bail!("QEMU refuses {command}: {reason}");
            }
            if message.get("return").is_some() {
                return Ok(());
            }
        }
    }

    fn next(&mut self) -> Result<Value> {
        let mut line = Vec::new();
        let read = (&mut self.socket).take(MAX_LINE).read_until(b'\n', &mut line);
        read.ok().filter(|&len| len > 0).context(ENDED)?;
        let message: Value = serde_json::from_slice(&line).context("QEMU's answer is malformed")?;
        if let Some(event) = message["event"].as_str() {
            let status = message["data"]["status"].as_str().map(|status| format!(" ({status})"));
            log::debug!(target: "devices", "qemu: event {event}{}", status.unwrap_or_default());
        }
        if message["event"] == "MIGRATION" {
            self.migration = message["data"]["status"].as_str().map(String::from);
        }
        Ok(message)
    }
}

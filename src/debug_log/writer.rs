//! Sends this process's log lines to `agentvm debug`, while one listens.

use std::fmt::Arguments;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use agentvm_sys::{lock, socket};
use anyhow::{Context, Result};
use log::{Level, LevelFilter};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::filter::{Filter, Topic};
use super::record::Record;

/// A process with only unwanted lines sends nothing, so after this many it looks for the reader.
const SKIPS_PER_CHECK: u32 = 1024;

static WRITER: Mutex<Option<Writer>> = Mutex::new(None);

/// A request to log: which lines are wanted, and the socket to send them to.
#[derive(Debug)]
pub struct Subscription {
    pub filter: Filter,
    pub socket: OwnedFd,
}

impl Subscription {
    /// Puts together a filter and the descriptors that came with its message.
    pub fn received(filter: Filter, mut descriptors: Vec<OwnedFd>) -> Result<Self> {
        Ok(Self { filter, socket: descriptors.pop().context("no socket came for the debug log")? })
    }

    pub fn send(&self, peer: &UnixStream) -> Result<()> {
        Ok(socket::send_with(peer, &self.filter, &[self.socket.as_fd()])?)
    }

    pub fn receive(peer: &UnixStream) -> Result<Self> {
        let (filter, descriptors) =
            socket::receive_with(peer)?.context("`agentvm debug` has ended")?;
        Self::received(filter, descriptors)
    }

    /// Turns the log on in this process and those that it forks, until the reader has gone.
    pub fn start(self) {
        let mut writer = lock(&WRITER);
        log::set_max_level(self.filter.level.into());
        *writer = Some(Writer { subscription: self, lost: 0, skipped: 0 });
    }
}

/// A subscription in use, with its counts.
struct Writer {
    subscription: Subscription,
    /// Lines that did not fit in the socket, since the last one that did.
    lost: u32,
    /// Lines that the filter has rejected.
    skipped: u32,
}

impl Writer {
    /// Returns false if the reader has gone.
    fn send(&mut self, topic: Topic, text: String) -> bool {
        let bytes = Record { topic, lost: self.lost, text }.encode();
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match rustix::net::send(&self.subscription.socket, &bytes, flags) {
            Ok(_) => self.lost = 0,
            Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => {
                self.lost = self.lost.saturating_add(1)
            }
            Err(_) => return false,
        }
        true
    }

    /// Returns false if the reader is found to have gone. It never writes, so only its end can be read.
    fn skip(&mut self) -> bool {
        self.skipped = (self.skipped + 1) % SKIPS_PER_CHECK;
        let read = || rustix::net::recv(&self.subscription.socket, &mut [0], RecvFlags::DONTWAIT);
        self.skipped != 0 || read().err() == Some(Errno::AGAIN)
    }
}

/// The log's socket, which a process must keep when it closes its other descriptors.
pub fn descriptor() -> Option<RawFd> {
    lock(&WRITER).as_ref().map(|writer| writer.subscription.socket.as_raw_fd())
}

pub fn is_enabled(topic: Topic, level: Level) -> bool {
    let mut slot = lock(&WRITER);
    let Some(writer) = slot.as_mut() else { return false };
    let is_wanted = writer.subscription.filter.allows(topic, level);
    if !is_wanted && !writer.skip() {
        stop(&mut slot);
    }
    is_wanted
}

/// Sends one line if it is wanted. This never waits for the reader.
pub fn write(topic: Topic, level: Level, text: &Arguments<'_>) {
    if is_enabled(topic, level) {
        let text = text.to_string();
        let mut slot = lock(&WRITER);
        if slot.as_mut().is_some_and(|writer| !writer.send(topic, text)) {
            stop(&mut slot);
        }
    }
}

fn stop(slot: &mut Option<Writer>) {
    *slot = None;
    log::set_max_level(LevelFilter::Info);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debug_log::{self, Reader};

    fn connect() -> (Reader, Writer) {
        let filter = Filter { level: debug_log::Level::Debug, topics: vec![Topic::Files] };
        let (reader, subscription) = Reader::open(&filter).unwrap();
        (reader, Writer { subscription, lost: 0, skipped: 0 })
    }

    #[test]
    fn lines_that_nobody_reads_are_dropped_and_counted() {
        let (mut reader, mut writer) = connect();
        for _ in 0..100_000 {
            assert!(writer.send(Topic::Files, "flood".into()));
        }
        let kept = std::iter::from_fn(|| reader.read()).count();
        writer.send(Topic::Files, "after".into());
        assert!(kept < 100_000);
        assert_eq!(kept + reader.read().unwrap().lost as usize, 100_000);
    }

    #[test]
    fn the_end_of_the_reader_is_noticed_with_or_without_a_line() {
        let (reader, mut writer) = connect();
        assert!((0..2 * SKIPS_PER_CHECK).all(|_| writer.skip()));
        // Another test may fork, and so keep the socket open for a moment after we close it.
        rustix::net::shutdown(&reader, rustix::net::Shutdown::Both).unwrap();
        assert!(!(0..SKIPS_PER_CHECK).all(|_| writer.skip()));
        assert!(!writer.send(Topic::Files, "unheard".into()));
    }
}

//! Runs one end of the control channel.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::frame::{Frame, MAX_DATA_LEN, Malformed, StreamId};
use crate::stream::{Sink, Source};
use crate::{Endpoint, Ticket};

/// Streams wait while this much is unsent, which is then the most that a message waits behind.
const HIGH_WATER: usize = 128 << 10;
/// How much is read from the channel before any of it is handled.
const READ_BUDGET: usize = 128 << 10;

/// Says why the control channel can no longer be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the control channel closed")]
    Closed,
    #[error("no answer came over the control channel in time")]
    TimedOut,
    #[error("the control channel carried {0}")]
    Frame(#[from] Malformed),
    #[error("the control channel carried data that had no credit")]
    Overrun,
    #[error("the control channel carried a malformed message")]
    Message(#[from] serde_json::Error),
    #[error("the control channel failed")]
    Io(#[from] io::Error),
}

/// Carries messages, and moves each open stream's bytes between the channel and a descriptor.
///
/// Its owner calls [`Relay::receive`] until that gives `None`, then [`Relay::wait`], and so on.
/// Frames for a stream that is not open are dropped, so an end that opens one sends the message
/// which tells its peer to do the same before it next waits.
#[derive(Debug)]
pub struct Relay {
    channel: Endpoint,
    inbound: Vec<u8>,
    /// How much of `inbound` has been handled.
    handled: usize,
    outbound: Vec<u8>,
    scratch: Vec<u8>,
    sources: BTreeMap<StreamId, Source>,
    sinks: BTreeMap<StreamId, Sink>,
    is_held: bool,
}

impl Relay {
    pub fn new(channel: Endpoint) -> Self {
        Self {
            channel,
            inbound: Vec::new(),
            handled: 0,
            outbound: Vec::new(),
            scratch: vec![0; MAX_DATA_LEN as usize],
            sources: BTreeMap::new(),
            sinks: BTreeMap::new(),
            is_held: false,
        }
    }

    /// Queues a message, which the next [`Relay::wait`] sends.
    pub fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        Frame::Message(&serde_json::to_vec(message)?).append_to(&mut self.outbound);
        Ok(())
    }

    /// Sends what is read from `endpoint` to the peer's sink.
    pub fn open_source(&mut self, id: StreamId, endpoint: Endpoint) {
        self.sources.insert(id, Source::new(endpoint));
    }

    /// Writes what the peer's source sends to `endpoint`.
    pub fn open_sink(&mut self, id: StreamId, endpoint: Endpoint) {
        self.sinks.insert(id, Sink::new(endpoint));
    }

    pub fn open_duplex(&mut self, id: StreamId, endpoint: Endpoint) -> io::Result<()> {
        self.open_source(id, endpoint.try_clone()?);
        self.open_sink(id, endpoint);
        Ok(())
    }

    /// The descriptors that a stream still has open.
    pub fn descriptors(&self, id: StreamId) -> impl Iterator<Item = BorrowedFd<'_>> {
        let source = self.sources.get(&id).map(|source| source.endpoint.as_fd());
        source.into_iter().chain(self.sinks.get(&id).map(|sink| sink.endpoint.as_fd()))
    }

    /// Ends the chosen sources as if they had been read to their end.
    pub fn end_sources(&mut self, chosen: impl Fn(StreamId) -> bool) {
        for (id, _) in self.sources.extract_if(.., |&id, _| chosen(id)) {
            Frame::End(id).append_to(&mut self.outbound);
        }
    }

    /// Marks what the owner's sources could read, and what its sinks hold, at this moment.
    pub fn catch_up(&mut self, owner: Ticket) {
        self.sources.range_mut(streams_of(owner)).for_each(|(_, source)| source.catch_up());
        self.sinks.range_mut(streams_of(owner)).for_each(|(_, sink)| sink.catch_up());
    }

    /// Whether the owner's sources have sent all that [`Relay::catch_up`] marked.
    pub fn has_sent(&self, owner: Ticket) -> bool {
        self.sources.range(streams_of(owner)).all(|(_, source)| source.is_caught_up())
    }

    /// Whether the owner's sinks have written all that [`Relay::catch_up`] marked.
    pub fn has_written(&self, owner: Ticket) -> bool {
        self.sinks.range(streams_of(owner)).all(|(_, sink)| sink.is_caught_up())
    }

    /// While held, streams put nothing on the channel, so it stops at a frame boundary.
    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
    }

    /// Starts again with a new peer, which has no credit and knows only the streams to `keep`.
    pub fn reset_for_new_peer(&mut self, keep: impl Fn(StreamId) -> bool) {
        self.sources.retain(|&id, _| keep(id));
        self.sinks.retain(|&id, _| keep(id));
        self.sources.values_mut().for_each(|source| source.credit = 0);
        self.sinks.values_mut().for_each(|sink| sink.granted = 0);
    }

    /// Goes on with another channel, and forgets what was on its way through the last.
    pub fn replace_channel(&mut self, channel: Endpoint) {
        (self.channel, self.handled) = (channel, 0);
        self.inbound.clear();
        self.outbound.clear();
    }

    /// Closes the chosen sources without a word to the peer, and returns what they read from.
    pub fn take_sources(&mut self, chosen: impl Fn(StreamId) -> bool) -> Vec<Endpoint> {
        self.sources.extract_if(.., |&id, _| chosen(id)).map(|(_, it)| it.endpoint).collect()
    }

    /// Tells a new peer which of a process's standard streams have ended here in the meantime.
    pub fn repeat_ends(&mut self, owner: Ticket) {
        let [input, output, errors] = [0, 1, 2].map(|slot| StreamId { owner, slot });
        if !self.sources.contains_key(&input) {
            Frame::End(input).append_to(&mut self.outbound);
        }
        for id in [output, errors].into_iter().filter(|id| !self.sinks.contains_key(id)) {
            Frame::Refuse(id).append_to(&mut self.outbound);
        }
    }

    /// Handles the frames that have arrived, up to the next message.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        while let Some((frame, len)) = Frame::parse(&self.inbound[self.handled..])? {
            self.handled += len;
            match frame {
                Frame::Message(json) => return Ok(Some(serde_json::from_slice(json)?)),
                Frame::Data(id, data) => {
                    if let Some(sink) = self.sinks.get_mut(&id) {
                        sink.accept(data).map_err(|_| Error::Overrun)?;
                    }
                }
                Frame::Credit(id, bytes) => {
                    if let Some(source) = self.sources.get_mut(&id) {
                        source.credit = source.credit.saturating_add(bytes);
                    }
                }
                Frame::End(id) => {
                    if let Some(sink) = self.sinks.get_mut(&id) {
                        sink.has_ended = true;
                    }
                }
                Frame::Refuse(id) => drop(self.sources.remove(&id)),
            }
        }
        self.inbound.drain(..std::mem::take(&mut self.handled));
        Ok(None)
    }

    /// Sends what is queued and waits for the next message, for an owner with nothing else to do.
    pub fn receive_within<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T, Error> {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(message) = self.receive()? {
                return Ok(message);
            }
            if Instant::now() >= deadline {
                return Err(Error::TimedOut);
            }
            self.wait(&[], Some(deadline))?;
        }
    }

    /// Moves what bytes it can, then sleeps until there is more to do, one of `others` is ready or
    /// the deadline passes. Returns which of `others` are ready.
    pub fn wait(
        &mut self,
        others: &[PollFd<'_>],
        deadline: Option<Instant>,
    ) -> Result<Vec<bool>, Error> {
        // The owner may be waiting for the very progress that this makes.
        let made_progress = self.fill_outbound();
        self.flush()?;
        let has_room = self.has_room();
        let is_busy = made_progress || (has_room && self.sources.values().any(Source::can_send));

        let mut channel_events = PollFlags::IN;
        channel_events.set(PollFlags::OUT, !self.outbound.is_empty());
        let is_waiting = |source: &Source| !source.is_ready;
        let is_blocked = |sink: &Sink| !sink.is_empty();
        let mut fds = others.to_vec();
        fds.push(PollFd::new(&self.channel, channel_events));
        let waiting = self.sources.values().filter(|source| is_waiting(source));
        fds.extend(waiting.map(|source| PollFd::new(&source.endpoint, PollFlags::IN)));
        let blocked = self.sinks.values().filter(|sink| is_blocked(sink));
        fds.extend(blocked.map(|sink| PollFd::new(&sink.endpoint, PollFlags::OUT)));

        agentvm_sys::fd::poll_until(
            &mut fds,
            if is_busy { Some(Instant::now()) } else { deadline },
        )?;

        let events: Vec<PollFlags> = fds.iter().map(PollFd::revents).collect();
        let (of_others, of_ours) = events.split_at(others.len());
        let mut ready = of_ours[1..].iter().map(|events| !events.is_empty());
        for source in self.sources.values_mut().filter(|source| is_waiting(source)) {
            source.is_ready = ready.next() == Some(true);
        }
        for sink in self.sinks.values_mut().filter(|sink| is_blocked(sink)) {
            if ready.next() == Some(true) {
                sink.flush();
            }
        }
        if !(of_ours[0] - PollFlags::OUT).is_empty() {
            self.read_channel()?;
        }
        Ok(of_others.iter().map(|events| !events.is_empty()).collect())
    }

    /// Whether the peer is attached, and keeps up with what is sent to it.
    pub fn has_room(&self) -> bool {
        !self.is_held && self.outbound.len() < HIGH_WATER
    }

    /// Gives each stream a turn. Returns whether any source was read.
    fn fill_outbound(&mut self) -> bool {
        if !self.has_room() {
            return false;
        }
        let (out, scratch) = (&mut self.outbound, &mut self.scratch);
        self.sinks.retain(|&id, sink| {
            if sink.is_broken {
                Frame::Refuse(id).append_to(out);
                return false;
            }
            if sink.has_ended && sink.is_empty() {
                sink.endpoint.finish_writing();
                return false;
            }
            sink.grant(id, out);
            true
        });
        let mut any_read = false;
        self.sources.retain(|&id, source| {
            any_read |= source.can_send();
            !source.can_send() || source.send(id, scratch, out)
        });
        any_read
    }

    /// Sends as much of what is queued as the channel takes now.
    pub fn flush(&mut self) -> Result<(), Error> {
        let mut sent = 0;
        while sent < self.outbound.len() {
            match self.channel.write(&self.outbound[sent..]) {
                Ok(0) | Err(Errno::AGAIN) => break,
                Ok(len) => sent += len,
                Err(Errno::INTR) => {}
                // What the peer said before it went is still to be read.
                Err(Errno::PIPE | Errno::CONNRESET) => sent = self.outbound.len(),
                Err(errno) => return Err(Error::Io(errno.into())),
            }
        }
        self.outbound.drain(..sent);
        Ok(())
    }

    fn read_channel(&mut self) -> Result<(), Error> {
        let before = self.inbound.len();
        self.inbound.reserve(READ_BUDGET);
        while self.inbound.len() - before < READ_BUDGET {
            match self.channel.read_more(&mut self.inbound) {
                Ok(0) | Err(Errno::CONNRESET) if self.inbound.len() == before => {
                    return Err(Error::Closed);
                }
                Ok(0) | Err(Errno::AGAIN | Errno::CONNRESET) => break,
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(Error::Io(errno.into())),
            }
        }
        Ok(())
    }
}

fn streams_of(owner: Ticket) -> std::ops::RangeInclusive<StreamId> {
    StreamId { owner, slot: 0 }..=StreamId { owner, slot: u16::MAX }
}

//! `agentvm debug`: turns on one sandbox's log, and follows it until the sandbox or the command ends.

pub mod kernel_log;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use agentvm_sys::fd::poll_until;
use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags};

use self::kernel_log::KernelLog;
use crate::container::Container;
use crate::container::debug::{self, DebugListener};
use crate::debug_log::{Filter, RateLimit, Reader, Topic};

/// How many lines one socket may give before the others, and signals, get their turn.
const LINES_PER_TURN: usize = 256;

/// The log of one sandbox, turned on for as long as this value lives.
pub struct DebugSession {
    filter: Filter,
    interrupts: SignalFd,
    listener: DebugListener,
    /// The first is the one that the monitor writes to, so it ends when the sandbox does.
    readers: Vec<Reader>,
    kernel_log: Option<KernelLog>,
}

impl DebugSession {
    /// Turns on the log of a sandbox that is running.
    pub fn attach(container: Container, filter: Filter) -> Result<Self> {
        let (interrupts, listener) =
            (catch_interrupts()?, DebugListener::for_container(&container)?);
        let (reader, subscription) = Reader::open(&filter)?;
        debug::start_log(&container, &subscription)?;
        Self::new(container, filter, interrupts, listener, reader)
    }

    /// Calls `on_waiting`, and then waits for the next sandbox. `None` if interrupted first.
    pub fn await_next(filter: Filter, on_waiting: impl FnOnce()) -> Result<Option<Self>> {
        let (interrupts, next) = (catch_interrupts()?, DebugListener::for_next()?);
        on_waiting();
        while !wait(&[interrupts.as_fd(), next.as_fd()], None)?[0] {
            let Some((container, command)) = next.accept()? else { continue };
            let listener = DebugListener::for_container(&container)?;
            let (reader, subscription) = Reader::open(&filter)?;
            if subscription.send(&command).is_ok() {
                return Self::new(container, filter, interrupts, listener, reader).map(Some);
            }
        }
        Ok(None)
    }

    fn new(
        container: Container,
        filter: Filter,
        interrupts: SignalFd,
        listener: DebugListener,
        reader: Reader,
    ) -> Result<Self> {
        let (mut readers, mut kernel_log) = (vec![reader], None);
        if filter.topics.contains(&Topic::Kernel) {
            let (reader, subscription) = Reader::open(&filter)?;
            subscription.start();
            readers.push(reader);
            kernel_log = Some(KernelLog::follow(container)?);
        }
        Ok(Self { filter, interrupts, listener, readers, kernel_log })
    }

    /// Gives each line to `show`, until that returns false, a signal comes, or the sandbox ends.
    pub fn follow(mut self, mut show: impl FnMut(Topic, &str) -> Result<bool>) -> Result<()> {
        let mut limit = RateLimit::new(Instant::now());
        // Once the sandbox has ended, only what has been sent already is read.
        let mut deadline = None;
        loop {
            let own = [self.interrupts.as_fd(), self.listener.as_fd()];
            let all: Vec<_> = own.into_iter().chain(self.readers.iter().map(AsFd::as_fd)).collect();
            let ready = wait(&all, deadline)?;
            if ready[0] || deadline.is_some() && !ready.contains(&true) {
                return Ok(());
            }
            for reader in &mut self.readers {
                for record in std::iter::from_fn(|| reader.read()).take(LINES_PER_TURN) {
                    let topic = record.topic;
                    if let Some(text) = limit.apply(record, Instant::now())
                        && !show(topic, &text)?
                    {
                        return Ok(());
                    }
                }
            }
            if self.readers.first().is_none_or(|first| !first.is_open()) {
                deadline = Some(Instant::now());
            }
            self.readers.retain(Reader::is_open);
            if ready[1] {
                self.subscribe_new_machine()?;
            }
        }
    }

    fn subscribe_new_machine(&mut self) -> Result<()> {
        let Some((_, rewind)) = self.listener.accept()? else { return Ok(()) };
        let (reader, subscription) = Reader::open(&self.filter)?;
        self.kernel_log.iter().for_each(KernelLog::start_over);
        // A rewind that has given up waiting goes on without the log.
        self.readers.extend(subscription.send(&rewind).ok().map(|()| reader));
        Ok(())
    }
}

/// Takes the signals that end a command, so that the listener's socket is removed first.
fn catch_interrupts() -> Result<SignalFd> {
    let signals = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    Ok(SignalFd::new(&signals)?)
}

/// Which of the descriptors can be read.
fn wait(fds: &[BorrowedFd<'_>], deadline: Option<Instant>) -> Result<Vec<bool>> {
    let mut fds: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    poll_until(&mut fds, deadline)?;
    Ok(fds.iter().map(|fd| !fd.revents().is_empty()).collect())
}

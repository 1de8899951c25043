//! Runs a thread's event loop on epoll.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

/// An epoll event loop, which reports each event by its token.
#[derive(Debug)]
pub struct Events(Arc<OwnedFd>);

/// Registers descriptors with an event loop, all under one token. Any thread may use it.
#[derive(Clone, Debug)]
pub struct Watcher {
    epoll: Arc<OwnedFd>,
    token: u64,
}

impl Events {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(epoll::create(CreateFlags::CLOEXEC)?)))
    }

    pub fn watcher(&self, token: u64) -> Watcher {
        Watcher { epoll: self.0.clone(), token }
    }

    /// Hands each event's token to `handle`, until that fails.
    pub fn run(&self, mut handle: impl FnMut(u64) -> anyhow::Result<()>) -> anyhow::Error {
        let mut space = [MaybeUninit::uninit(); 8];
        loop {
            let handled = match epoll::wait(&self.0, &mut space, None) {
                Ok((events, _)) => events.iter().try_for_each(|event| handle(event.data.u64())),
                Err(Errno::INTR) => Ok(()),
                Err(errno) => Err(errno.into()),
            };
            if let Err(error) = handled {
                return error;
            }
        }
    }
}

impl Watcher {
    pub fn add(&self, fd: impl AsFd, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(self.token), flags)?)
    }

    pub fn change(&self, fd: impl AsFd, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.epoll, fd, EventData::new_u64(self.token), flags)?)
    }

    pub fn remove(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, fd)?)
    }

    /// Watches an eventfd for each write to it. Its count never needs reading.
    pub fn add_eventfd(&self, fd: impl AsFd) -> io::Result<()> {
        self.add(fd, EventFlags::IN | EventFlags::ET)
    }
}

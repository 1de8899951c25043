//! Watches files with inotify, naming them by descriptor.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Result;
use rustix::path::DecInt;

use crate::fs::name::Name;

/// As many as the kernel queues by default. A busy host could otherwise keep `read` going for ever.
const MAX_EVENTS_PER_READ: usize = 16384;

/// An inotify instance.
pub struct Inotify(OwnedFd);

impl Inotify {
    pub fn new() -> Result<Self> {
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map(Self)
    }

    pub fn add(&self, file: BorrowedFd<'_>, events: u32) -> Result<i32> {
        let events = WatchFlags::from_bits_retain(events) | WatchFlags::EXCL_UNLINK;
        inotify::add_watch(&self.0, DecInt::from_fd(file), events)
    }

    pub fn remove(&self, watch: i32) -> Result<()> {
        inotify::remove_watch(&self.0, watch)
    }

    /// Passes on each waiting event's watch, name and kinds. Returns false if some were lost.
    pub fn read(&self, mut each: impl FnMut(i32, Option<Name>, u32)) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        let mut is_complete = true;
        for _ in 0..MAX_EVENTS_PER_READ {
            let Ok(event) = reader.next() else { return is_complete };
            is_complete &= !event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if !event.events().intersects(ReadFlags::IGNORED | ReadFlags::QUEUE_OVERFLOW) {
                let name = event.file_name().and_then(|name| name.try_into().ok());
                each(event.wd(), name, event.events().bits());
            }
        }
        false
    }
}

impl AsFd for Inotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! fanotify in the mode that needs no privilege: marks on single inodes, and events that carry ids
//! and names, not descriptors. Paths are relative to `/proc/self/fd`, the working directory.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::path::DecInt;

use crate::check;

const MAX_HANDLE: usize = 128;
/// Enough for a full queue. A busy host could otherwise keep `read` going for ever.
const MAX_READS: usize = 512;
const BUFFER: usize = 16384;
/// More than an event takes, with two ids and a name.
const MAX_EVENT: usize = 1024;

/// The id by which fanotify names a file system.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileSystemId([u8; 8]);

impl FileSystemId {
    pub fn of(file: BorrowedFd<'_>) -> io::Result<Self> {
        // The two halves of `fsid_t`, the first in the low bits.
        Ok(Self(rustix::fs::fstatvfs(file)?.f_fsid.to_le_bytes()))
    }
}

/// The id by which fanotify's events name a file: its file system's id, then a `file_handle`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FileId(Box<[u8]>);

impl FileId {
    fn of(file: BorrowedFd<'_>, file_system: FileSystemId) -> io::Result<Self> {
        let encode = |flags: i32| {
            let (mut handle, mut mount) = ([0u32; 2 + MAX_HANDLE / 4], 0i32);
            handle[0] = u32::try_from(MAX_HANDLE).map_err(io::Error::other)?;
            let (call, flags) = (libc::SYS_name_to_handle_at, flags | libc::AT_EMPTY_PATH);
            let (file, path) = (file.as_raw_fd(), c"".as_ptr());
            // SAFETY: `handle` is a `file_handle` that declares its own room, and `mount` an int.
            check(unsafe {
                libc::syscall(call, file, path, &raw mut handle, &raw mut mount, flags)
            })?;
            let bytes = handle.iter().flat_map(|word| word.to_ne_bytes());
            Ok(Self(file_system.0.into_iter().chain(bytes.take(8 + handle[0] as usize)).collect()))
        };
        // Linux before 6.5 lacks the flag, and has only handles that can be opened.
        encode(libc::AT_HANDLE_FID).or_else(|_: io::Error| encode(0))
    }

    /// Splits an event's record into the id and what follows it.
    fn parse(record: &[u8]) -> Option<(Self, &[u8])> {
        let (id, rest) = record.split_at_checked(16 + word(record, 8)? as usize)?;
        Some((Self(id.into()), rest))
    }
}

/// One change that fanotify has reported.
pub struct Event<'a> {
    /// inotify's bits.
    pub events: u32,
    /// Whether this process caused it.
    pub is_own: bool,
    pub directory: Option<FileId>,
    /// The entry in `directory`, or `.` for the directory itself.
    pub name: Option<&'a CStr>,
    pub file: Option<FileId>,
}

/// A fanotify group, which watches the files that are marked in it.
pub struct Fanotify {
    group: OwnedFd,
    own_pid: u32,
}

impl Fanotify {
    pub fn new() -> io::Result<Self> {
        let reports = libc::FAN_REPORT_DFID_NAME | libc::FAN_REPORT_FID;
        // SAFETY: both arguments are integers.
        let group = check(unsafe {
            libc::fanotify_init(libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | reports, 0)
        })?;
        // SAFETY: the kernel has just made this descriptor, so it has no other owner.
        Ok(Self { group: unsafe { OwnedFd::from_raw_fd(group) }, own_pid: std::process::id() })
    }

    /// Watches a file, or a directory and its entries.
    pub fn mark(
        &self,
        file: BorrowedFd<'_>,
        file_system: FileSystemId,
        events: u32,
    ) -> io::Result<FileId> {
        let id = FileId::of(file, file_system)?;
        self.control(libc::FAN_MARK_ADD, file, events).map(|()| id)
    }

    pub fn unmark(&self, file: BorrowedFd<'_>, events: u32) -> io::Result<()> {
        self.control(libc::FAN_MARK_REMOVE, file, events)
    }

    fn control(&self, command: u32, file: BorrowedFd<'_>, events: u32) -> io::Result<()> {
        let (group, path) = (self.group.as_raw_fd(), DecInt::from_fd(file));
        let apply = |events| {
            let path = path.as_c_str().as_ptr();
            // SAFETY: `path` is a C string that outlives the call.
            check(unsafe { libc::fanotify_mark(group, command, events, libc::AT_FDCWD, path) })
        };
        let events = u64::from(events);
        let of_entries = libc::FAN_CREATE | libc::FAN_DELETE | libc::FAN_MOVE;
        match apply(events | libc::FAN_ONDIR | libc::FAN_EVENT_ON_CHILD) {
            Err(error) if error.raw_os_error() == Some(libc::ENOTDIR) => {
                apply(events & !of_entries)
            }
            result => result,
        }
        .map(drop)
    }

    /// Passes on each waiting event. Returns false if some were lost.
    pub fn read(&self, mut each: impl FnMut(Event<'_>)) -> bool {
        let mut buffer = [MaybeUninit::uninit(); BUFFER];
        let mut is_complete = true;
        for _ in 0..MAX_READS {
            let Ok((read, spare)) = rustix::io::read(&self.group, &mut buffer) else {
                return is_complete;
            };
            let mut bytes = &*read;
            while let Some((event, rest)) = self.parse(bytes) {
                is_complete &= u64::from(event.events) & libc::FAN_Q_OVERFLOW == 0;
                each(event);
                bytes = rest;
            }
            if spare.len() >= MAX_EVENT {
                return is_complete;
            }
        }
        false
    }

    /// Splits off one `fanotify_event_metadata` and its records.
    fn parse<'a>(&self, bytes: &'a [u8]) -> Option<(Event<'a>, &'a [u8])> {
        let (event, rest) = bytes.split_at_checked(word(bytes, 0)? as usize)?;
        let mut records = event.get(size_of::<libc::fanotify_event_metadata>()..)?;
        let (events, is_own) = (word(event, 8)?, word(event, 20)? == self.own_pid);
        let mut event = Event { events, is_own, directory: None, name: None, file: None };
        while let &[kind, _, low, high, ..] = records {
            let (record, others) =
                records.split_at_checked(u16::from_ne_bytes([low, high]).into())?;
            let (id, name) = FileId::parse(record.get(4..)?)?;
            if kind == libc::FAN_EVENT_INFO_TYPE_FID {
                event.file = Some(id);
            } else {
                (event.directory, event.name) = (Some(id), CStr::from_bytes_until_nul(name).ok());
            }
            records = others;
        }
        Some((event, rest))
    }
}

impl AsFd for Fanotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.group.as_fd()
    }
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}

//! Takes and tests byte-range locks that belong to an open file description. Nothing here waits.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use serde::{Deserialize, Serialize};

const LAST_BYTE: u64 = i64::MAX.cast_unsigned();

/// The type of a byte-range lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Shared,
    Exclusive,
    Unlocked,
}

impl Kind {
    pub fn from_raw(raw: i32) -> Option<Self> {
        [Self::Shared, Self::Exclusive, Self::Unlocked].into_iter().find(|it| it.to_raw() == raw)
    }

    pub fn to_raw(self) -> i32 {
        match self {
            Self::Shared => libc::F_RDLCK,
            Self::Exclusive => libc::F_WRLCK,
            Self::Unlocked => libc::F_UNLCK,
        }
    }
}

/// The bytes from `start` to `end`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub start: u64,
    pub end: u64,
}

impl Range {
    pub const ALL: Self = Self { start: 0, end: LAST_BYTE };

    pub fn new(start: u64, end: u64) -> Option<Self> {
        (start <= end && end <= LAST_BYTE).then_some(Self { start, end })
    }
}

/// Takes, changes or drops a lock. Fails with `EAGAIN` if another is in the way.
pub fn set(file: BorrowedFd<'_>, kind: Kind, range: Range) -> io::Result<()> {
    control(file, libc::F_OFD_SETLK, kind, range).map(drop)
}

/// A lock that is in the way of this one.
pub fn conflict(
    file: BorrowedFd<'_>,
    kind: Kind,
    range: Range,
) -> io::Result<Option<(Kind, Range)>> {
    let found = control(file, libc::F_OFD_GETLK, kind, range)?;
    let (start, len) = (found.l_start.cast_unsigned(), found.l_len.cast_unsigned());
    let end = if len == 0 { LAST_BYTE } else { start + len - 1 };
    let kind = Kind::from_raw(found.l_type.into()).filter(|&kind| kind != Kind::Unlocked);
    Ok(kind.map(|kind| (kind, Range { start, end })))
}

fn control(
    file: BorrowedFd<'_>,
    command: i32,
    kind: Kind,
    range: Range,
) -> io::Result<libc::flock> {
    let Range { start, end } =
        Range::new(range.start, range.end).ok_or(rustix::io::Errno::INVAL)?;
    let mut lock = libc::flock {
        l_type: i16::try_from(kind.to_raw()).map_err(io::Error::other)?,
        l_whence: 0,
        l_start: start.cast_signed(),
        l_len: if end == LAST_BYTE { 0 } else { (end - start + 1).cast_signed() },
        l_pid: 0,
    };
    // SAFETY: both commands read and write one `flock`, which outlives the call.
    crate::check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) })?;
    Ok(lock)
}

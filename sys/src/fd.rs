//! Closes, copies and polls descriptors by their numbers.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use crate::check;

/// Closes every descriptor above 2 that is not listed.
///
/// This is for a forked child, which never returns to the frames that own them. Whatever owns a
/// descriptor in the child's own frames must be listed or dropped first.
pub fn close_all_except(keep: &[RawFd]) -> io::Result<()> {
    let mut keep: Vec<u32> = keep.iter().filter_map(|&fd| u32::try_from(fd).ok()).collect();
    keep.sort_unstable();
    let mut first = 3;
    for fd in keep {
        if fd > first {
            close_range(first, fd - 1, 0)?;
        }
        first = first.max(fd + 1);
    }
    close_range(first, u32::MAX, 0)
}

/// Keeps `first` and all later descriptors from the programs that we execute.
pub fn close_on_exec_from(first: u32) -> io::Result<()> {
    close_range(first, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
}

fn close_range(first: u32, last: u32, flags: u32) -> io::Result<()> {
    // SAFETY: the arguments are integers; `close_all_except` says why no owner is left dangling.
    check(unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) }).map(drop)
}

/// A copy of a descriptor that we were started with.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the arguments are integers, and a number that is not open gives EBADF.
    let copy = check(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the kernel has just made this descriptor, so it has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Makes `number` a copy of `fd` for the program about to be executed, closing what it was.
pub fn place(fd: BorrowedFd<'_>, number: RawFd) -> io::Result<()> {
    // SAFETY: the arguments are integers. The caller has moved what it still needs off `number`.
    check(unsafe { libc::dup2(fd.as_raw_fd(), number) }).map(drop)
}

/// Takes ownership of the descriptor that a raw system call has just returned.
///
/// # Safety
/// `returned` is -1, or a new descriptor that nothing else owns.
pub unsafe fn adopt(returned: i64) -> io::Result<OwnedFd> {
    let fd = RawFd::try_from(check(returned)?).map_err(io::Error::other)?;
    // SAFETY: the caller vouches that it has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Whether `events`, an error or a hang-up came in time.
pub fn ready_within(fd: BorrowedFd<'_>, events: PollFlags, limit: Duration) -> io::Result<bool> {
    poll_until(&mut [PollFd::from_borrowed_fd(fd, events)], Instant::now().checked_add(limit))
}

/// Whether any descriptor became ready before the deadline, if there is one.
pub fn poll_until(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<bool> {
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        match rustix::event::poll(fds, left.as_ref()) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

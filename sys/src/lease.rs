//! Uses a file lease to tell whether any process has a file open for writing.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::check;

/// `file` is open for reading only. The caller owns it, or has `CAP_LEASE`.
pub fn has_writers(file: BorrowedFd<'_>) -> io::Result<bool> {
    /// From Linux's `fcntl.h`.
    const F_SETSIG: i32 = 10;
    // SAFETY: these requests take an integer.
    let control =
        |request, value: i32| check(unsafe { libc::fcntl(file.as_raw_fd(), request, value) });
    // A writer that arrives meanwhile raises a signal, and the usual one would end the process.
    control(F_SETSIG, libc::SIGURG)?;
    match control(libc::F_SETLEASE, libc::F_RDLCK) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
        taken => taken.and_then(|_| control(libc::F_SETLEASE, libc::F_UNLCK)).map(|_| false),
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_file_has_writers_until_the_last_closes_it() {
        let (writer, path) = tempfile::NamedTempFile::new().unwrap().into_parts();
        let reader = std::fs::File::open(&path).unwrap();
        assert!(has_writers(reader.as_fd()).unwrap());
        drop(writer);
        assert!(!has_writers(reader.as_fd()).unwrap());
    }
}

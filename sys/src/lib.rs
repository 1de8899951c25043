//! Safe wrappers for the system calls that rustix and nix lack, and small helpers on top of them.
//! The host's processes and guest-init share these.

pub mod arch;
pub mod capabilities;
pub mod errors;
pub mod fanotify;
pub mod fd;
pub mod guest_ioctl;
pub mod heap;
pub mod hook;
pub mod kernel_identity;
pub mod lease;
pub mod mount;
pub mod net;
pub mod netlink;
pub mod peer;
pub mod process;
pub mod record_lock;
pub mod signal;
pub mod socket;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Turns the C convention of -1 and `errno` into a result.
pub fn check<T: Copy + Into<i64>>(returned: T) -> io::Result<T> {
    if returned.into() == -1 { Err(io::Error::last_os_error()) } else { Ok(returned) }
}

/// A panic ends the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

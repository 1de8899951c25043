//! A type that proves that a lock is held.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};

/// A value whose folder no other command can lock until this is dropped. Functions that change a
/// container, its snapshots or its reviews take one of these.
#[derive(Debug)]
pub struct Locked<T> {
    value: T,
    _lock: FolderLock,
}

impl<T> Locked<T> {
    pub(super) fn new(value: T, lock: FolderLock) -> Self {
        Self { value, _lock: lock }
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Locked<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// An exclusive `flock` on a folder, which is released when this is dropped.
#[derive(Debug)]
pub struct FolderLock(File);

impl FolderLock {
    pub fn wait(folder: &File) -> io::Result<Self> {
        let folder = folder.try_clone()?;
        folder.lock().map(|()| Self(folder))
    }

    /// `None` if another command has the lock.
    pub(super) fn attempt(folder: File) -> Option<Self> {
        folder.try_lock().is_ok().then(|| Self(folder))
    }
}

impl Drop for FolderLock {
    /// Closing would not be enough while a forked child still has the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

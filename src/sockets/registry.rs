//! Tells a socket that a sandbox listens on from one of the host's own, without connecting to it.
//!
//! All of a user's relays have one empty file open. While a relay listens on a socket, it holds a
//! lock on the byte that stands for that socket's file. No guest can reach the lock, and it goes
//! when the relay does.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentvm_sys::record_lock::{self, Kind, Range};
use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::fs::FileStatus;
use crate::jail::caller;
use crate::jail::labels::Labels;

const NAME: &str = "agentvm-sockets.lock";

/// The list of the sockets that sandboxes listen on.
#[derive(Clone, Debug)]
pub struct Registry {
    held: Arc<File>,
    /// Opened apart, so that it sees our own locks too.
    tested: Arc<File>,
}

/// A socket's place in the [`Registry`], until this is dropped.
#[derive(Debug)]
pub struct Registration(Arc<File>, Range);

impl Registry {
    /// Each engine has a state root of its own, so the file is in none of those. `fallback` is the
    /// folder for a user who has no runtime folder.
    pub fn open(fallback: &Path, labels: &Labels) -> Result<Self> {
        let own = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        let folder = if caller::is_real_root() { Some("/run".into()) } else { own };
        let path = folder.filter(|it| it.is_dir()).as_deref().unwrap_or(fallback).join(NAME);
        let open = || {
            let mut options = File::options();
            options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
            options.open(&path).with_context(|| format!("open {}", path.display()))
        };
        let (held, tested) = (open()?, open()?);
        caller::check_private(&path, &held.metadata()?)?;
        labels.share(&path)?;
        Ok(Self { held: held.into(), tested: tested.into() })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.held.as_fd(), self.tested.as_fd()]
    }

    pub fn add(&self, socket: &FileStatus) -> io::Result<Registration> {
        let byte = byte_of(socket);
        record_lock::set(self.held.as_fd(), Kind::Shared, byte)?;
        Ok(Registration(Arc::clone(&self.held), byte))
    }

    pub fn contains(&self, socket: &FileStatus) -> io::Result<bool> {
        Ok(record_lock::conflict(self.tested.as_fd(), Kind::Exclusive, byte_of(socket))?.is_some())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = record_lock::set(self.0.as_fd(), Kind::Unlocked, self.1);
    }
}

fn byte_of(socket: &FileStatus) -> Range {
    let file = socket.identity();
    let digest = Sha256::digest([file.device, file.inode].map(u64::to_le_bytes).as_flattened());
    let offset = digest.iter().take(8).fold(0, |all, &byte| all << 8 | u64::from(byte)) >> 2;
    Range { start: offset, end: offset }
}

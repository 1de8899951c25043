//! The changes that a guest has made to a mount under review: finding, showing and settling them.
//!
//! The guest chooses every name and byte, and may still be running. So each file is reached by
//! descriptor, beneath its root and through no link.

mod binary;
mod inert;
mod patch;
mod risk;
mod settle;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::fs::FileType;

use crate::fs::{Base, Bases, Found, TreePath};
use crate::progress::Progress;

pub use inert::write_inertly;
pub use patch::{Entry, entries};

/// One mount, as the host has it and as the guest does.
pub struct Review {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub host: OwnedFd,
    pub guest: OwnedFd,
    pub bases: Bases,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub path: TreePath,
    pub host: Kind,
    pub guest: Kind,
    /// The host has changed it too.
    pub is_conflict: bool,
    /// How it could make something run on the host.
    pub risk: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Nothing,
    Directory,
    /// With its permissions.
    File(u32),
    Link,
    /// A socket, a FIFO or a device, none of which is ever copied.
    Special,
}

impl Kind {
    fn of(found: Option<&Found>) -> Self {
        match found.map(|found| (found.status.kind(), found.status.mode())) {
            None => Self::Nothing,
            Some((FileType::Directory, _)) => Self::Directory,
            Some((FileType::RegularFile, mode)) => Self::File(mode & 0o777),
            Some((FileType::Symlink, _)) => Self::Link,
            Some(_) => Self::Special,
        }
    }
}

fn base_of(found: Option<&Found>) -> Base {
    Base::of(found.map(|found| &found.status))
}

impl Review {
    /// In order of path.
    pub fn changes(&self) -> Result<Vec<Change>> {
        let bases = self.bases.read().context("read the list of changes")?;
        let (total, mut progress) = (bases.len() as u64, Progress::new("comparing"));
        let mut changes = Vec::new();
        for (done, (path, base)) in (0..).zip(bases) {
            progress.show(done, total);
            changes.extend(self.compare(&path, base).with_context(|| format!("compare {path}"))?);
        }
        Ok(changes)
    }

    pub fn is_settled(&self) -> Result<bool> {
        Ok(self.changes()?.is_empty())
    }

    fn compare(&self, path: &TreePath, base: Base) -> Result<Option<Change>> {
        let (on_host, in_guest) = (path.find(&self.host)?, path.find(&self.guest)?);
        let (host, guest) = (Kind::of(on_host.as_ref()), Kind::of(in_guest.as_ref()));
        let guest = if guest == Kind::Special { Kind::Nothing } else { guest };
        let has_host_changed = !base_of(on_host.as_ref()).is_still(base);
        // The guest has touched it, and left it as it was.
        if has_host_changed && base_of(in_guest.as_ref()).is_copy_of(base) {
            return Ok(None);
        }
        let is_same = match (&on_host, &in_guest) {
            (Some(a), Some(b)) if host == guest && host != Kind::Directory => {
                have_same_bytes(a, b)?
            }
            _ => host == guest || (host, guest) == (Kind::Special, Kind::Nothing),
        };
        // A directory cannot take a file's place in one step, or the reverse, so an `accept` that
        // was killed may have left neither.
        let is_between =
            host == Kind::Nothing && (base == Base::Directory) != (guest == Kind::Directory);
        let risk = risk::assess(path, in_guest.as_ref(), self.guest.as_fd());
        let is_conflict = has_host_changed && !is_between;
        Ok((!is_same).then(|| Change { path: path.clone(), host, guest, is_conflict, risk }))
    }
}

/// Opens a regular file that is held.
fn open(found: &Found) -> io::Result<File> {
    if found.status.kind() != FileType::RegularFile {
        return Err(io::Error::other("it is changing; try again"));
    }
    File::open(format!("/proc/self/fd/{}", found.handle.as_raw_fd()))
}

fn link_target(found: &Found) -> io::Result<Vec<u8>> {
    Ok(rustix::fs::readlinkat(&found.handle, c"", Vec::new())?.into_bytes())
}

/// Both are links, or both are regular files.
fn have_same_bytes(a: &Found, b: &Found) -> io::Result<bool> {
    if a.status.kind() == FileType::Symlink {
        return Ok(link_target(a)? == link_target(b)?);
    }
    if a.status.size() != b.status.size() {
        return Ok(false);
    }
    let (mut a, mut b) = (BufReader::new(open(a)?), BufReader::new(open(b)?));
    loop {
        let (left, right) = (a.fill_buf()?, b.fill_buf()?);
        let len = left.len().min(right.len());
        if len == 0 || left[..len] != right[..len] {
            return Ok(left.is_empty() && right.is_empty());
        }
        a.consume(len);
        b.consume(len);
    }
}

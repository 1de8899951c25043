//! Fills the [placeholders](super::copy) of a mount under review from the owner's folder.
//!
//! A placeholder is always at the path that it stands for: it is filled before it changes or moves.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use agentvm_sys::mount;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::copy::{self, FileState, PLACEHOLDER_MARK, SMALL_FILE_LEN};
use super::descriptors::path_of;
use super::hide::HidePatterns;
use super::journal::Journal;
use super::message::errno;
use super::meta::{reopen, set_modified};
use super::path::{Found, TreePath};
use super::status::FileStatus;

/// What the file server needs to serve a mount under review.
#[derive(Debug)]
pub struct ReviewedMount {
    pub destination: PathBuf,
    /// The owner's folder, mounted read-only.
    pub source: OwnedFd,
    /// Gets a [`CopyRecord`] for each file that is copied.
    pub journal: Journal,
}

/// A journal's record of one file copied into a mount under review: its path and its original's
/// state.
pub type CopyRecord = (TreePath, FileState);

/// The owner's folder from which the placeholders of one [`ReviewedMount`] are filled, and where
/// that mount is in the view.
pub struct ReviewSource {
    pub mount_id: u64,
    /// Its path in the view, with no link in it.
    pub path: TreePath,
    mount: ReviewedMount,
}

pub fn is_marked(file: impl AsFd) -> bool {
    rustix::fs::getxattr(path_of(file), PLACEHOLDER_MARK, &mut [0u8; 0]).is_ok()
}

/// The way from `root` to a file, with no link in it.
pub fn real_path(root: BorrowedFd<'_>, file: BorrowedFd<'_>) -> Result<TreePath> {
    let whole = |file: BorrowedFd<'_>| {
        let path = rustix::fs::readlinkat(CWD, path_of(file), Vec::new())?;
        TreePath::try_from(path.as_bytes().get(1..).unwrap_or_default().to_vec())
    };
    whole(file)?.below(&whole(root)?).ok_or(Errno::XDEV)
}

/// Each `path` is from the mount's root.
impl ReviewSource {
    pub fn locate(root: BorrowedFd<'_>, mount: ReviewedMount) -> Result<Self> {
        let found = mount::Tree::new(root).find(&mount.destination)?;
        let path = real_path(root, found.as_fd())?;
        Ok(Self { mount_id: FileStatus::of(found)?.identity().mount, path, mount })
    }

    /// Gives a placeholder its entries or its bytes.
    pub fn fill(
        &self,
        placeholder: BorrowedFd<'_>,
        path: &TreePath,
        hidden: &HidePatterns,
    ) -> Result<()> {
        let status = FileStatus::of(placeholder)?;
        if status.kind() == FileType::Directory {
            self.fill_directory(placeholder, path, hidden).map_err(|error| errno(&error))?;
            set_modified(placeholder, status.modified())?;
        } else {
            let (original, state) = self.original(path)?.ok_or(Errno::STALE)?;
            let file = reopen(placeholder, OFlags::WRONLY)?;
            copy::copy_bytes(&original, &file).map_err(|error| errno(&error))?;
            set_modified(placeholder, state.modified)?;
            // Otherwise a power cut could leave zeros that pass for the file's bytes.
            rustix::fs::fdatasync(&file)?;
            self.record_copies(&[(path.clone(), state)]);
        }
        rustix::fs::removexattr(path_of(placeholder), PLACEHOLDER_MARK)
    }

    /// Fills all that is at and below `path`, which `top` holds.
    pub fn fill_all(&self, top: &Found, path: &TreePath, hidden: &HidePatterns) -> Result<()> {
        let mut waiting = vec![TreePath::default()];
        while let Some(rest) = waiting.pop() {
            let below =
                if rest.as_bytes().is_empty() { None } else { Some(rest.find(&top.handle)?) };
            let Some(found) = below.as_ref().map_or(Some(top), Option::as_ref) else { continue };
            if found.status.identity().mount != self.mount_id {
                continue;
            }
            if is_marked(&found.handle) {
                self.fill(found.handle.as_fd(), &path.join(rest.as_bytes())?, hidden)?;
            }
            for name in found.children()? {
                waiting.push(rest.join(&name)?);
            }
        }
        Ok(())
    }

    fn fill_directory(
        &self,
        to: BorrowedFd<'_>,
        path: &TreePath,
        hidden: &HidePatterns,
    ) -> io::Result<()> {
        let Some(original) = path.find(&self.mount.source)? else { return Ok(()) };
        let (from, mut records) = (original.handle.as_fd(), Vec::new());
        for name in original.children()? {
            let child = path.join(&name)?;
            let in_view = self.path.join(child.as_bytes())?;
            let Ok(status) = FileStatus::of_entry(from, &name) else { continue };
            let is_hidden = hidden.covers(in_view.names().rev());
            let is_withheld = is_hidden || self.has_credentials(&child);
            let Some(state) = FileState::of(&status).filter(|_| !is_withheld) else { continue };
            let copied = if state.is_directory() {
                self.leave_directory(to, &name, &status).map(|()| Some(state))
            } else {
                // A filling that was cut off may have left part of it.
                let _ = rustix::fs::unlinkat(to, name.as_slice(), AtFlags::empty());
                copy::copy_file((from, to), &name, SMALL_FILE_LEN, true).map(|it| Some(it?.state))
            };
            match copied.map_err(|error| errno(&error)) {
                // A mount point has the name, or the container could not have read the file.
                Err(Errno::EXIST | Errno::NOTDIR | Errno::ACCESS) => {}
                copied => records.extend(copied?.map(|state| (child, state))),
            }
        }
        self.record_copies(&records);
        Ok(())
    }

    /// Whether this is the configuration of a repository inside an ignored folder, such as a
    /// dependency's, and may hold a token. git can read such a repository without it.
    fn has_credentials(&self, path: &TreePath) -> bool {
        let is_config = path.as_path().ends_with("config") && path.names().any(|it| it == b".git");
        let Some(Ok(Some((file, _)))) = is_config.then(|| self.original(path)) else {
            return false;
        };
        let text =
            io::read_to_string(io::Read::take(file, SMALL_FILE_LEN)).map(|it| it.to_lowercase());
        let is_secret = |line: &str| {
            line.contains("://") && line.contains(['@', '?']) && !line.contains("ssh://git@")
                || ["credential", "extraheader", "password", "token"]
                    .iter()
                    .any(|it| line.contains(it))
        };
        text.map_or(true, |text| text.len() as u64 >= SMALL_FILE_LEN || text.lines().any(is_secret))
    }

    /// The directory is there already if it is on the way to a mount point.
    fn leave_directory(
        &self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        like: &FileStatus,
    ) -> io::Result<()> {
        match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let directory = copy::open_directory(parent, name)?;
        if FileStatus::of(&directory)?.identity().mount != self.mount_id {
            return Err(Errno::EXIST.into());
        }
        copy::mark_placeholder(&directory)?;
        copy::copy_attributes(&directory, like)
    }

    /// The owner's file, if the placeholder still has its size and time. Otherwise the placeholder
    /// is brought up to date, and `None` says that the guest's attributes for it are stale.
    pub fn read_through(
        &self,
        placeholder: BorrowedFd<'_>,
        path: &TreePath,
    ) -> Result<Option<File>> {
        let (original, state) = self.original(path)?.ok_or(Errno::NOENT)?;
        let status = FileStatus::of(placeholder)?;
        if (status.size(), status.modified()) == (state.size, state.modified) {
            return Ok(Some(original));
        }
        rustix::fs::ftruncate(reopen(placeholder, OFlags::WRONLY)?, state.size)?;
        set_modified(placeholder, state.modified)?;
        self.record_copies(&[(path.clone(), state)]);
        Ok(None)
    }

    fn original(&self, path: &TreePath) -> Result<Option<(File, FileState)>> {
        let found = path.find(&self.mount.source)?;
        let Some(found) = found.filter(|it| it.status.kind() == FileType::RegularFile) else {
            return Ok(None);
        };
        let file = reopen(found.handle.as_fd(), OFlags::RDONLY)?;
        Ok(FileState::of(&found.status).map(|state| (file, state)))
    }

    /// The journal is only a cache. Without it, a copy is told by being like the owner's file.
    fn record_copies(&self, records: &[CopyRecord]) {
        let _ = self.mount.journal.append(records);
    }
}

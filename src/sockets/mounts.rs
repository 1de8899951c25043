//! Finds a path that the guest names in the view, and works out which of the host's paths it is.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use agentvm_sys::mount::{self, Tree};
use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::fs::{FileStatus, HidePatterns, TreePath};

/// The only flags with which the relay's jail lets it open anything.
pub const LOCATE: OFlags =
    OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC).union(OFlags::LARGEFILE);

/// One mount in the view.
#[derive(Clone, Debug)]
pub struct Mount {
    pub destination: PathBuf,
    /// `None` if its sockets are the guest's alone, as in a folder under review.
    pub shared: Option<Shared>,
}

/// A mount whose sockets lead to the host. Each path is the host's, with no link in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shared {
    Folder(PathBuf),
    /// The guest of an earlier release asks for it by `number`.
    Socket {
        path: PathBuf,
        number: u16,
        is_engine: bool,
    },
    /// The folder of the service manager's socket.
    Notify,
}

/// The view's mounts, by the device and inode of their roots. Unlike a destination, those stay the
/// same whatever links and renames lead there.
#[derive(Debug)]
pub struct MountTable {
    by_root: HashMap<(u64, u64), Option<Shared>>,
    hidden: HidePatterns,
}

/// A file in a shared mount.
pub struct Located<'a> {
    pub handle: OwnedFd,
    pub status: FileStatus,
    pub mount: &'a Shared,
    /// The way from the mount's root.
    pub rest: PathBuf,
}

impl MountTable {
    /// To be called before the guest runs.
    pub fn new(view: &Path, mounts: &[Mount], hidden: HidePatterns) -> Result<Self> {
        let view = mount::locate(view)?;
        let mut by_root = HashMap::new();
        for Mount { destination, shared } in mounts {
            let root = Tree::new(view.as_fd()).find(destination);
            // A mount that was placed through a link may have been covered by a later one.
            let Ok(root) = root else { continue };
            let root =
                FileStatus::cached(root, None).with_context(|| format!("{destination:?}"))?;
            by_root.insert((root.identity().device, root.identity().inode), shared.clone());
        }
        Ok(Self { by_root, hidden })
    }

    pub fn hides(&self, path: &TreePath) -> bool {
        self.hidden.outermost_in(path).is_some()
    }

    /// Follows no link. Fails with `ECONNREFUSED` if the path is in no shared mount, or is hidden.
    pub fn locate(&self, path: &TreePath) -> io::Result<Located<'_>> {
        let mut handle = rustix::fs::openat(rustix::fs::CWD, c"/", LOCATE, Mode::empty())?;
        let mut status = FileStatus::of(&handle)?;
        let (mut mount, mut rest) = (None, PathBuf::new());
        for name in path.names().map(OsStr::from_bytes) {
            let outer_mount = status.identity().mount;
            handle = rustix::fs::openat(&handle, name, LOCATE, Mode::empty())?;
            status = FileStatus::of(&handle)?;
            let file = status.identity();
            match self.by_root.get(&(file.device, file.inode)) {
                Some(shared) if file.mount != outer_mount => {
                    (mount, rest) = (shared.as_ref(), PathBuf::new());
                }
                _ => rest.push(name),
            }
        }
        let is_visible = |mount: &&Shared| **mount == Shared::Notify || !self.hides(path);
        Ok(Located {
            handle,
            status,
            mount: mount.filter(is_visible).ok_or(Errno::CONNREFUSED)?,
            rest,
        })
    }
}

//! Creates files so that they belong to the guest's users.

use std::os::fd::AsFd;

use rustix::fs::AtFlags;
use rustix::io::Result;
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{capabilities, set_capabilities};

/// The user and group that own a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// An id that [`Owner::take`] leaves as it is.
    pub const UNCHANGED: u32 = u32::MAX;

    pub fn of_process() -> Self {
        Self { uid: Uid::as_raw(geteuid()), gid: Gid::as_raw(getegid()) }
    }

    /// Becomes the owner of a file that is held, which may be a link.
    pub fn take(self, file: impl AsFd) -> Result<()> {
        let given = |id: u32| Some(id).filter(|&id| id != Self::UNCHANGED);
        let (uid, gid) = (given(self.uid).map(Uid::from_raw), given(self.gid).map(Gid::from_raw));
        rustix::fs::chownat(file, c"", uid, gid, AtFlags::EMPTY_PATH)
    }

    /// Runs `create` with this thread's file-system ids set to ours, then back to `server`'s.
    ///
    /// The host's kernel thus gives the file its owner, and applies setgid directories and quotas,
    /// in the step that makes it. An id that the user namespace does not map has no effect, and
    /// leaves the file to the server's own user.
    pub fn create<T>(self, server: Self, create: impl FnOnce() -> Result<T>) -> Result<T> {
        if self == server {
            return create();
        }
        let held = capabilities(None)?;
        self.set_fs_ids();
        // Leaving uid 0 drops the capabilities that concern files. They are needed: the guest has
        // judged access already, by groups and capabilities that the host does not know.
        let result = set_capabilities(None, held).and_then(|()| create());
        server.set_fs_ids();
        result
    }

    fn set_fs_ids(self) {
        nix::unistd::setfsgid(self.gid.into());
        nix::unistd::setfsuid(self.uid.into());
    }
}

//! Makes and attaches mounts by descriptor, so that no path is checked and then used again.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use crate::check;

/// The most missing names and dangling links on the way to one mount point. Each takes a frame of
/// the stack, and an image's links can name tens of thousands.
const MAX_MISSING: u32 = 256;

/// Changes to a mount's flags, propagation or id mapping, as mount_setattr(2) takes them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes<'a> {
    pub set: u64,
    pub clear: u64,
    /// One of `MS_SHARED` and its kin, or 0 to leave it.
    pub propagation: u64,
    /// A user namespace whose mappings the mount takes.
    pub id_mapping: Option<BorrowedFd<'a>>,
    pub recursive: bool,
}

impl Attributes<'_> {
    pub fn read_only() -> Self {
        Self { set: libc::MOUNT_ATTR_RDONLY, ..Self::default() }
    }

    pub fn apply(&self, mount: impl AsFd) -> io::Result<()> {
        let attr = libc::mount_attr {
            attr_set: self.set | self.id_mapping.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
            attr_clr: self.clear,
            propagation: self.propagation,
            userns_fd: self.id_mapping.map_or(0, |fd| fd.as_raw_fd().unsigned_abs().into()),
        };
        if attr.attr_set | attr.attr_clr | attr.propagation == 0 {
            return Ok(());
        }
        let flags = libc::AT_EMPTY_PATH | if self.recursive { libc::AT_RECURSIVE } else { 0 };
        let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&attr));
        // SAFETY: the path is a C string and `attr` has `size` bytes; both outlive the call.
        check(unsafe {
            libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const attr, size)
        })
        .map(drop)
    }
}

/// A new file system, not yet attached. Each option is `key` or `key=value`.
pub fn create(
    kind: &str,
    options: &[impl AsRef<str>],
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for option in options {
        match option.as_ref().split_once('=') {
            Some((key, value)) => rustix::mount::fsconfig_set_string(&context, key, value)?,
            None => rustix::mount::fsconfig_set_flag(&context, option.as_ref())?,
        }
    }
    rustix::mount::fsconfig_create(&context)?;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// An unattached bind mount of `path`. An empty path means `dir` itself.
pub fn clone(dir: impl AsFd, path: impl AsRef<Path>, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(rustix::mount::open_tree(dir, path.as_ref(), flags)?)
}

pub fn attach(mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(mount, "", target, "", flags)?)
}

/// Makes an attached mount the root and working directory, and lets go of the old root.
pub fn pivot(root: impl AsFd) -> io::Result<()> {
    rustix::process::fchdir(root)?;
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

/// An `O_PATH` descriptor for one of our own paths.
pub fn locate(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(rustix::fs::openat(CWD, path.as_ref(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

pub fn is_directory(fd: impl AsFd) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_dir())
}

/// Reads a path in the kernel's table of mounts, where white space and backslashes are written as
/// a backslash and three octal digits.
pub fn unescape(field: &[u8]) -> Option<PathBuf> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next()?.to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(3)?;
        bytes.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        bytes.extend(rest);
    }
    Some(OsString::from_vec(bytes).into())
}

/// Finds and makes paths inside a directory tree that is not trusted. Its symbolic links resolve as
/// if it were the root directory.
#[derive(Clone, Copy, Debug)]
pub struct Tree<'a> {
    root: BorrowedFd<'a>,
    owner: Option<(Uid, Gid)>,
}

impl<'a> Tree<'a> {
    pub fn new(root: BorrowedFd<'a>) -> Self {
        Self { root, owner: None }
    }

    /// Gives whatever [`Tree::make`] creates to this owner.
    pub fn owned_by(self, uid: u32, gid: u32) -> Self {
        Self { owner: Some((Uid::from_raw(uid), Gid::from_raw(gid))), ..self }
    }

    /// An `O_PATH` descriptor for `path`.
    pub fn find(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let (flags, resolve) =
            (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS);
        let open = || rustix::fs::openat2(self.root, path, flags, Mode::empty(), resolve);
        // A rename or mount anywhere on the host makes the kernel distrust a step through "..".
        (0..128).map(|_| open()).find(|r| !matches!(r, Err(Errno::AGAIN))).unwrap_or_else(open)
    }

    /// Like [`Tree::find`], but first makes what is missing, with the parents that it needs.
    pub fn make(&self, path: &Path, directory: bool) -> io::Result<OwnedFd> {
        let mut steps_left = MAX_MISSING;
        Ok(self.make_through_links(path, directory, &mut steps_left)?)
    }

    fn make_through_links(
        &self,
        path: &Path,
        directory: bool,
        steps_left: &mut u32,
    ) -> rustix::io::Result<OwnedFd> {
        match self.find(path) {
            Err(Errno::NOENT) => {}
            found => return found,
        }
        *steps_left = steps_left.checked_sub(1).ok_or(Errno::LOOP)?;
        let parent_path = path.parent().ok_or(Errno::NOENT)?;
        let parent = self.make_through_links(parent_path, true, steps_left)?;
        if let Some(Component::Normal(name)) = path.components().next_back() {
            let mode = Mode::from_raw_mode(0o755);
            let made = if directory {
                rustix::fs::mkdirat(&parent, name, mode)
            } else {
                rustix::fs::mknodat(&parent, name, FileType::RegularFile, mode, 0)
            };
            match (made, self.owner) {
                (Ok(()), Some((uid, gid))) => {
                    let flags = AtFlags::SYMLINK_NOFOLLOW;
                    rustix::fs::chownat(&parent, name, Some(uid), Some(gid), flags)?;
                }
                // Either a dangling link, whose target is what we must make, or a lost race.
                (Err(Errno::EXIST), _) => {
                    if let Ok(target) = rustix::fs::readlinkat(&parent, name, Vec::new()) {
                        let target = PathBuf::from(OsString::from_vec(target.into_bytes()));
                        self.make_through_links(&parent_path.join(target), directory, steps_left)?;
                    }
                }
                (made, _) => made?,
            }
        }
        self.find(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn links_in_a_tree_cannot_steer_a_mount_point_out_of_it() {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        std::fs::create_dir(&root).unwrap();
        symlink("../../escaped", root.join("up")).unwrap();
        symlink("/real/file", root.join("absolute")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        let fd = locate(&root).unwrap();
        let tree = Tree::new(fd.as_fd());

        tree.make(Path::new("/up/dir"), true).unwrap();
        tree.make(Path::new("/absolute"), false).unwrap();

        assert!(root.join("escaped/dir").is_dir());
        assert!(root.join("real/file").is_file());
        assert!(!outer.path().join("escaped").exists());
        let error = tree.make(Path::new("/loop"), true).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ELOOP));
    }

    #[test]
    fn a_chain_of_long_dangling_links_does_not_overflow_the_stack() {
        let root = tempfile::tempdir().unwrap();
        for link in 0..39 {
            let target = format!("{}{}", link + 1, "/x".repeat(2000));
            symlink(target, root.path().join(link.to_string())).unwrap();
        }
        let fd = locate(root.path()).unwrap();
        let error = Tree::new(fd.as_fd()).make(Path::new("/0"), true).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ELOOP));
    }
}

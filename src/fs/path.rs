//! Checks relative paths so that they cannot leave their tree, and finds the file at one.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::status::FileStatus;

const MAX_LEN: usize = 4095;

/// A checked relative path, which cannot leave the tree that it is resolved in.
///
/// Names with slashes between them. The tree's root is the empty path.
/// A directory sorts before all that is below it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct TreePath(Vec<u8>);

/// Lets a map of paths be searched by range.
impl std::borrow::Borrow<[u8]> for TreePath {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<Vec<u8>> for TreePath {
    type Error = Errno;

    fn try_from(bytes: Vec<u8>) -> Result<Self> {
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        if bytes.len() > MAX_LEN {
            return Err(Errno::NAMETOOLONG);
        }
        let is_sound = bytes.is_empty() || bytes.split(|&byte| byte == b'/').all(is_name);
        if is_sound { Ok(Self(bytes)) } else { Err(Errno::INVAL) }
    }
}

impl TreePath {
    /// What the path counts for against a limit on the number of paths. A long one counts as
    /// several, so that the limit bounds memory too.
    pub fn weight(&self) -> usize {
        1 + self.0.len() / 256
    }

    /// An absolute path counts from the root.
    pub fn from_path(path: &Path) -> Result<Self> {
        let names =
            path.components().filter(|it| !matches!(it, Component::RootDir | Component::CurDir));
        names.collect::<PathBuf>().into_os_string().into_encoded_bytes().try_into()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn names(&self) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    pub fn join(&self, rest: &[u8]) -> Result<Self> {
        let slash: &[u8] = if self.0.is_empty() || rest.is_empty() { b"" } else { b"/" };
        [&self.0, slash, rest].concat().try_into()
    }

    /// Its directory and its name, unless it is the root.
    pub fn split(&self) -> Option<(Self, &[u8])> {
        let name = self.names().next_back()?;
        let parent = &self.0[..(self.0.len() - name.len()).saturating_sub(1)];
        Some((Self(parent.to_vec()), name))
    }

    /// Its directory, that one's, and so on up to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        let parent = |path: &Self| path.split().map(|(parent, _)| parent);
        std::iter::successors(parent(self), parent)
    }

    /// Whether it is `ancestor` or lies below that.
    pub fn starts_with(&self, ancestor: &Self) -> bool {
        let rest = self.0.strip_prefix(ancestor.0.as_slice());
        rest.is_some_and(|rest| ancestor.0.is_empty() || matches!(rest, [] | [b'/', ..]))
    }

    pub fn as_path(&self) -> &Path {
        OsStr::from_bytes(&self.0).as_ref()
    }

    /// The way here from `ancestor`, if it is one or is this path.
    pub fn below(&self, ancestor: &Self) -> Option<Self> {
        let rest = self.0.strip_prefix(ancestor.0.as_slice())?;
        let is_whole = rest.is_empty() || ancestor.0.is_empty();
        Some(Self(if is_whole { rest } else { rest.strip_prefix(b"/")? }.to_vec()))
    }

    /// Takes hold of what is at this path below `root`, following no link.
    pub fn find(&self, root: impl AsFd) -> Result<Option<Found>> {
        let path = if self.0.is_empty() { b"." } else { self.0.as_slice() };
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        match rustix::fs::openat2(root, path, flags, Mode::empty(), resolve) {
            Ok(handle) => Ok(Some(Found { status: FileStatus::of(&handle)?, handle })),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    /// The way from here to each thing below, each directory before what it holds. Only the names
    /// in the directories on one path are in memory at a time.
    pub fn descendants(&self, root: impl AsFd) -> impl Iterator<Item = Result<Self>> {
        let (mut last, mut pending) = (Some(Self::default()), Vec::new());
        let mut next = move || {
            if let Some(path) = last.take()
                && let Some(found) = self.join(&path.0)?.find(&root)?
            {
                pending.push((path, found.children()?.into_iter()));
            }
            while let Some((directory, names)) = pending.last_mut() {
                if let Some(name) = names.next() {
                    last = Some(directory.join(&name)?);
                    break;
                }
                pending.pop();
            }
            Ok(last.clone())
        };
        std::iter::from_fn(move || next().transpose())
    }

    /// Lists the [descendants](Self::descendants). More than `limit` by [weight](Self::weight) is
    /// an error.
    pub fn walk(&self, root: impl AsFd, limit: usize) -> Result<Vec<Self>> {
        let mut weight = 0;
        let mut count = |path: Self| {
            weight += path.weight();
            if weight > limit { Err(Errno::DQUOT) } else { Ok(path) }
        };
        self.descendants(root).map(|path| count(path?)).collect()
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&agentvm_sys::errors::printable(&String::from_utf8_lossy(&self.0)))
    }
}

/// The file at a [`TreePath`]: an `O_PATH` descriptor and its status.
pub struct Found {
    pub handle: OwnedFd,
    pub status: FileStatus,
}

impl Found {
    pub fn is_directory(&self) -> bool {
        self.status.kind() == FileType::Directory
    }

    /// A path that leads to it in a process that has `/proc`, whatever its name is by now.
    pub fn proc_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.handle.as_raw_fd()).into()
    }

    /// Opens it for reading, in a process that has `/proc`. A device or a FIFO is never opened.
    pub fn open(&self) -> io::Result<File> {
        match self.status.kind() {
            FileType::RegularFile | FileType::Directory => File::open(self.proc_path()),
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// The names in it, if it is a directory.
    pub fn children(&self) -> Result<Vec<Vec<u8>>> {
        if !self.is_directory() {
            return Ok(Vec::new());
        }
        let listing = rustix::fs::openat(&self.handle, c".", OFlags::CLOEXEC, Mode::empty())?;
        let names = Dir::new(listing)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        names.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> Result<TreePath> {
        text.as_bytes().to_vec().try_into()
    }

    #[test]
    fn a_path_stays_in_its_tree() {
        for text in ["/a", "a/", "a//b", "..", "a/../b", "a/.", "a\0b"] {
            assert_eq!(path(text), Err(Errno::INVAL), "{text}");
        }
    }

    #[test]
    fn long_paths_reach_the_limit_of_a_walk_sooner() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(folder.path().join(vec!["x".repeat(255); 3].join("/"))).unwrap();
        let walk = |limit| TreePath::default().walk(File::open(&folder).unwrap(), limit);
        assert_eq!(walk(1 + 2 + 3).map(|paths| paths.len()), Ok(3));
        assert_eq!(walk(5), Err(Errno::DQUOT));
    }

    #[test]
    fn each_descendant_comes_once_after_its_directory_and_no_link_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        for directory in ["top/a/b/c", "top/a/d", "top/e", "other"] {
            std::fs::create_dir_all(folder.path().join(directory)).unwrap();
        }
        std::os::unix::fs::symlink("a", folder.path().join("top/link")).unwrap();
        let (top, mut seen) = (path("top").unwrap(), vec![String::new()]);
        for found in top.descendants(File::open(&folder).unwrap()) {
            let found = found.unwrap().to_string();
            let directory = found.rsplit_once('/').map_or("", |(directory, _)| directory);
            assert!(seen.iter().any(|it| it == directory), "{found}");
            seen.push(found);
        }
        seen.sort();
        assert_eq!(seen, ["", "a", "a/b", "a/b/c", "a/d", "e", "link"]);
    }

    #[test]
    fn ancestors_end_at_a_slash() {
        let below = |ancestor| path("ab/c").unwrap().below(&path(ancestor).unwrap());
        let expected = [path("ab/c").ok(), None, path("c").ok(), path("").ok()];
        assert_eq!(["", "a", "ab", "ab/c"].map(below), expected);
    }
}

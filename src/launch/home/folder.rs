//! Reads and writes the sandbox's home, in which a running guest can put anything at any time.

use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const DRAFT: &str = ".agentvm-draft";

/// A folder below which no link is followed, and only regular files are opened.
pub struct GuestFolder(OwnedFd);

impl GuestFolder {
    pub fn create(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        Ok(Self(fs::open(path, FOLDER, Mode::empty())?))
    }

    /// `None` if there is nothing at `path`.
    pub fn read(&self, path: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let found = self.parent(path, false).and_then(|(parent, name)| {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            Ok(fs::openat(parent, name, flags, Mode::empty())?)
        });
        match found {
            Ok(file) => read_regular(&file, limit).map(Some),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Replaces the file whole, and so never writes through a link.
    pub fn write(&self, path: &str, bytes: &[u8], is_executable: bool) -> io::Result<()> {
        let (parent, name) = self.parent(path, true)?;
        let remove_draft = || fs::unlinkat(&parent, DRAFT, AtFlags::empty()).is_ok();
        remove_draft();
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = Mode::from(if is_executable { 0o700 } else { 0o600 });
        (File::from(fs::openat(&parent, DRAFT, flags, mode)?).write_all(bytes))
            .and_then(|()| Ok(fs::renameat(&parent, DRAFT, &parent, name)?))
            .inspect_err(|_| _ = remove_draft())
    }

    pub fn make_folder(&self, path: &str) -> io::Result<()> {
        self.parent(&format!("{path}/{DRAFT}"), true).map(drop)
    }

    pub fn remove(&self, path: &str) -> io::Result<()> {
        let (parent, name) = self.parent(path, false)?;
        Ok(fs::unlinkat(parent, name, AtFlags::empty())?)
    }

    fn parent<'a>(&self, path: &'a str, create: bool) -> io::Result<(OwnedFd, &'a Path)> {
        let mut names = Path::new(path).components().map(|it| match it {
            Component::Normal(name) => Ok(Path::new(name)),
            _ => Err(Errno::INVAL),
        });
        let last = names.next_back().ok_or(Errno::INVAL)??;
        let mut parent = self.0.try_clone()?;
        for name in names {
            let name = name?;
            if create {
                match fs::mkdirat(&parent, name, Mode::RWXU) {
                    Ok(()) | Err(Errno::EXIST) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            parent = fs::openat(&parent, name, FOLDER | OFlags::NOFOLLOW, Mode::empty())?;
        }
        Ok((parent, last))
    }
}

fn read_regular(file: &OwnedFd, limit: u64) -> io::Result<Vec<u8>> {
    if FileType::from_raw_mode(fs::fstat(file)?.st_mode) != FileType::RegularFile {
        return Err(io::Error::other("the sandbox has something there that is not a file"));
    }
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
    read_bounded(path.as_ref(), limit)
}

/// Does not wait for a FIFO's writer, or for the holder of a lease.
pub fn read_bounded(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(fs::open(path, flags, Mode::empty())?);
    let mut bytes = Vec::new();
    if file.metadata()?.len() > limit
        || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
    {
        return Err(io::Error::other(format!("it is larger than {} MiB", limit >> 20)));
    }
    Ok(bytes)
}

//! Joins a directory of the container's with the files that are added to it.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use agentvm_protocol::spec::{AddedFile, AddedFileKind};
use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Stat, Uid};
use rustix::io::Errno;

use crate::paths::path_of;

/// For the files that are not really there. It only has to be other than zero.
const ADDED_INODE: u64 = 0xffff_fff0;

/// A directory and its added files. Each path is relative to it, and no link is ever followed.
pub struct Directory {
    root: OwnedFd,
    files: &'static [AddedFile],
    /// Where the files' sources are.
    sources: PathBuf,
}

/// One entry of a listing.
pub struct Entry {
    pub name: OsString,
    pub inode: u64,
    pub kind: FileType,
}

/// An open file: the real one, if there is one, and then what is added to it.
pub struct Contents {
    pub file: Option<File>,
    added: Vec<u8>,
}

impl Contents {
    pub fn added_len(&self) -> usize {
        self.added.len()
    }

    pub fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, mut filled, mut real_len) = (vec![0; len], 0, 0);
        if let Some(file) = &self.file {
            while let count @ 1.. = file.read_at(&mut bytes[filled..], offset + filled as u64)? {
                filled += count;
            }
            real_len = file.metadata()?.len();
        }
        bytes.truncate(filled);
        let skipped = usize::try_from(offset.saturating_sub(real_len)).unwrap_or(usize::MAX);
        bytes.extend(self.added.iter().skip(skipped).take(len - filled));
        Ok(bytes)
    }
}

impl Directory {
    pub fn new(root: OwnedFd, files: &'static [AddedFile], sources: &Path) -> Self {
        Self { root, files, sources: sources.to_owned() }
    }

    /// An `O_PATH` descriptor for the real file.
    pub fn find(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(rustix::fs::openat2(
            &self.root,
            Path::new(".").join(path).components().as_path(),
            flags,
            Mode::empty(),
            resolve,
        )?)
    }

    /// Like `find`, but first makes a directory real if only an added file has called for it.
    pub fn find_to_change(&self, path: &Path) -> io::Result<OwnedFd> {
        match self.find(path) {
            Err(error) if is_missing(&error) && self.provides_below(path) => {
                let (parent, name) = self.place(path)?;
                rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))?;
                self.find(path)
            }
            Err(error) if is_missing(&error) && self.provided(path).is_some() => {
                Err(Errno::PERM.into())
            }
            found => found,
        }
    }

    /// The real directory and the name under which to make or move a file.
    pub fn place<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.find_to_change(parent)?, name))
    }

    /// Makes a file with `make`, and gives it to the user who asked for it.
    pub fn create(
        &self,
        path: &Path,
        (uid, gid): (Uid, Gid),
        make: impl FnOnce(&OwnedFd, &OsStr) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let (parent, name) = self.place(path)?;
        make(&parent, name)?;
        if uid.is_root() && gid.is_root() {
            return Ok(());
        }
        let inherits_group = rustix::fs::fstat(&parent)?.st_mode & libc::S_ISGID != 0;
        let gid = Some(gid).filter(|_| !inherits_group);
        Ok(rustix::fs::chownat(parent, name, Some(uid), gid, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// What was only added stays, but `rm -r` must be able to go on.
    pub fn remove(&self, path: &Path, flags: AtFlags) -> io::Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        match self.find(parent).and_then(|parent| Ok(rustix::fs::unlinkat(parent, name, flags)?)) {
            Err(error) if is_missing(&error) && self.provides(path) => Ok(()),
            removed => removed,
        }
    }

    pub fn status(&self, path: &Path) -> io::Result<Stat> {
        let (mut status, added) = match self.find(path) {
            Ok(file) => (rustix::fs::fstat(file)?, self.appended(path)),
            Err(error) if is_missing(&error) && self.provides(path) => {
                let (mut status, file) = (rustix::fs::fstat(&self.root)?, self.provided(path));
                status.st_mode = file.map_or(libc::S_IFDIR | 0o755, |_| libc::S_IFREG | 0o444);
                (status.st_size, status.st_nlink) = (0, 1);
                status.st_ino = ADDED_INODE - path.iter().count() as u64;
                (status, file)
            }
            Err(error) => return Err(error),
        };
        if let Some(file) = added.filter(|_| FileType::from_raw_mode(status.st_mode).is_file()) {
            status.st_size += fs::metadata(self.source_of(file))?.len().cast_signed();
        }
        Ok(status)
    }

    /// Whoever may write to a file sees only the real one.
    pub fn open(&self, path: &Path, flags: OFlags) -> io::Result<Contents> {
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        let (file, added) = match self.find(path) {
            Ok(found) => (Some(reopen(&found, flags)?), self.appended(path).filter(|_| !writes)),
            Err(error) if is_missing(&error) && writes && self.provides(path) => {
                return Err(Errno::PERM.into());
            }
            Err(error) if is_missing(&error) => (None, Some(self.provided(path).ok_or(error)?)),
            Err(error) => return Err(error),
        };
        let added = added.map(|file| fs::read(self.source_of(file))).transpose()?;
        Ok(Contents { file, added: added.unwrap_or_default() })
    }

    pub fn list(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        match self.find(path) {
            Ok(found) => {
                for entry in Dir::new(reopen(&found, OFlags::DIRECTORY)?)? {
                    let entry = entry?;
                    let name = OsStr::from_bytes(entry.file_name().to_bytes()).to_owned();
                    entries.push(Entry { name, inode: entry.ino(), kind: entry.file_type() });
                }
            }
            Err(error) if is_missing(&error) && self.provides_below(path) => {}
            Err(error) => return Err(error),
        }
        let listed = self.files.iter().filter(|it| it.kind == AddedFileKind::Listed);
        let here = listed.filter(|it| it.path.parent() == Some(path));
        for name in here.filter_map(|it| it.path.file_name()) {
            if entries.iter().all(|entry| entry.name != name) {
                let (name, kind) = (name.to_owned(), FileType::RegularFile);
                entries.push(Entry { name, inode: ADDED_INODE, kind });
            }
        }
        Ok(entries)
    }

    fn appended(&self, path: &Path) -> Option<&AddedFile> {
        self.files.iter().find(|it| it.kind == AddedFileKind::Appended && it.path == path)
    }

    /// The added files that need no real one.
    fn whole_files(&self) -> impl Iterator<Item = &AddedFile> {
        self.files.iter().filter(|it| it.kind != AddedFileKind::Appended)
    }

    fn provided(&self, path: &Path) -> Option<&AddedFile> {
        self.whole_files().find(|it| it.path == path)
    }

    /// Whether `path` is such a file, or a directory above one.
    fn provides(&self, path: &Path) -> bool {
        self.whole_files().any(|it| it.path.starts_with(path))
    }

    fn provides_below(&self, path: &Path) -> bool {
        self.provides(path) && self.provided(path).is_none()
    }

    fn source_of(&self, file: &AddedFile) -> PathBuf {
        self.sources.join(file.source.strip_prefix("/").unwrap_or(&file.source))
    }
}

fn is_missing(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
}

/// Opens only regular files and directories, since the kernel opens the other kinds itself.
pub fn reopen(found: &OwnedFd, flags: OFlags) -> io::Result<File> {
    let kind = FileType::from_raw_mode(rustix::fs::fstat(found)?.st_mode);
    if !kind.is_file() && !kind.is_dir() {
        return Err(Errno::STALE.into());
    }
    Ok(rustix::fs::open(path_of(found), flags | OFlags::CLOEXEC, Mode::empty())?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A directory with a real `bundle`, and the folder that holds it.
    fn sample() -> (Directory, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("source"), "added").unwrap();
        fs::write(folder.path().join("bundle"), "real ").unwrap();
        let files = [
            ("bundle", AddedFileKind::Appended),
            ("absent", AddedFileKind::Appended),
            ("hash.0", AddedFileKind::Unlisted),
            ("a/b/policy", AddedFileKind::Listed),
        ];
        let files = files.map(|(path, kind)| AddedFile {
            path: path.into(),
            source: "/source".into(),
            kind,
        });
        let root = agentvm_sys::mount::locate(folder.path()).unwrap();
        (Directory::new(root, Vec::from(files).leak(), folder.path()), folder)
    }

    fn names(directory: &Directory, path: &str) -> Vec<OsString> {
        let entries = directory.list(path.as_ref()).unwrap().into_iter().map(|it| it.name);
        let mut names: Vec<_> = entries.filter(|it| it != "." && it != "..").collect();
        names.sort();
        names
    }

    #[test]
    fn a_reader_sees_the_added_end_from_any_offset_and_a_writer_does_not() {
        let (directory, _folder) = sample();
        let (path, whole) = (Path::new("bundle"), b"real added");
        assert_eq!(directory.status(path).unwrap().st_size, 10);
        let contents = directory.open(path, OFlags::RDONLY).unwrap();
        for (offset, len) in (0..12).flat_map(|offset| (0..12).map(move |len| (offset, len))) {
            let expected: Vec<u8> = whole.iter().copied().skip(offset).take(len).collect();
            assert_eq!(contents.read(offset as u64, len).unwrap(), expected);
        }
        assert_eq!(directory.open(path, OFlags::RDWR).unwrap().read(0, 99).unwrap(), b"real ");
        assert!(directory.status("absent".as_ref()).is_err());
    }

    #[test]
    fn added_directories_become_real_only_for_a_file_of_the_containers() {
        let (directory, folder) = sample();
        assert_eq!(names(&directory, ""), ["bundle", "source"]);
        assert_eq!(names(&directory, "a/b"), ["policy"]);
        for path in ["hash.0", "a/b/policy"].map(Path::new) {
            directory.remove(path, AtFlags::empty()).unwrap();
            assert!(directory.open(path, OFlags::WRONLY).is_err());
            assert_eq!(directory.open(path, OFlags::RDONLY).unwrap().read(0, 9).unwrap(), b"added");
        }
        assert!(!folder.path().join("a").exists());

        let owner = (rustix::process::getuid(), rustix::process::getgid());
        let make = |parent: &OwnedFd, name: &OsStr| rustix::fs::symlinkat("/", parent, name);
        directory.create("a/b/own".as_ref(), owner, make).unwrap();
        assert_eq!(names(&directory, "a/b"), ["own", "policy"]);
        assert_eq!(fs::read_dir(folder.path().join("a/b")).unwrap().count(), 1);
        assert!(directory.find("a/b/own/etc".as_ref()).is_err());
    }
}

//! Changes a file that belongs to someone else: whole or not at all, and with a backup.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use similar::{Algorithm, ChangeTag};

use super::text::Text;
use crate::atomic_file;

const BACKUP_SUFFIX: &str = ".before-agentvm";
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_LINKS: usize = 40;

/// A change to a configuration file that has been worked out, and not yet made.
pub struct Edit {
    /// Behind any symbolic links, which stay as they are.
    path: PathBuf,
    old: Option<(Vec<u8>, Metadata)>,
    /// `None` for a file that is not to exist, here and below.
    new: Option<Vec<u8>>,
    backup: Option<Vec<u8>>,
}

/// A function that takes our changes out of a file's text. It also gets the backup's.
pub trait Inverse: Fn(&str, &str) -> Result<String> {}
impl<F: Fn(&str, &str) -> Result<String>> Inverse for F {}

impl Edit {
    /// `change` gets the file's text, empty if there is no file. `None` if nothing changes.
    pub fn plan(path: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<Option<Self>> {
        Self::plan_with(path, |edit| {
            edit.backup = edit.backup.take().or_else(|| edit.new.clone());
            edit.change(change)
        })
    }

    /// Like [`Self::plan`], for a change that the owner has dictated. It makes no new backup.
    pub fn plan_without_backup(
        path: &Path,
        change: impl FnOnce(&str) -> Result<String>,
    ) -> Result<Option<Self>> {
        Self::plan_with(path, |edit| edit.change(change))
    }

    /// Like [`Self::plan`], and the backup takes in what the owner has changed since it was made.
    pub fn plan_reversible(
        path: &Path,
        change: impl FnOnce(&str) -> Result<String>,
        inverse: impl Inverse,
    ) -> Result<Option<Self>> {
        Self::plan_with(path, |edit| {
            edit.backup = edit.without_ours(inverse)?;
            edit.change(change)
        })
    }

    pub fn plan_reversal(path: &Path, inverse: impl Inverse) -> Result<Option<Self>> {
        Self::plan_with(path, |edit| {
            (edit.new, edit.backup) = (edit.without_ours(inverse)?, None);
            Ok(())
        })
    }

    /// For a file that is all ours, and so needs no backup. `None` removes it.
    pub fn plan_own(path: &Path, text: Option<String>) -> Result<Option<Self>> {
        Self::plan_with(path, |edit| {
            (edit.new, edit.backup) = (text.map(String::into_bytes), None);
            Ok(())
        })
    }

    /// `alter` starts from an edit that changes nothing.
    fn plan_with(path: &Path, alter: impl FnOnce(&mut Self) -> Result<()>) -> Result<Option<Self>> {
        let plan = || -> Result<_> {
            let path = follow_links(path)?;
            let old = read(&path)?;
            let backup = read(&with_suffix(&path, BACKUP_SUFFIX))?.map(|(bytes, _)| bytes);
            let mut edit =
                Self { new: old.as_ref().map(|(bytes, _)| bytes.clone()), path, old, backup };
            alter(&mut edit)?;
            Ok((edit.new.as_deref() != edit.old_bytes()).then_some(edit))
        };
        plan().with_context(|| path.display().to_string())
    }

    fn old_bytes(&self) -> Option<&[u8]> {
        self.old.as_ref().map(|(bytes, _)| &bytes[..])
    }

    fn change(&mut self, change: impl FnOnce(&str) -> Result<String>) -> Result<()> {
        let text = Text::decode(self.old_bytes().unwrap_or_default())?;
        let body = change(&text.body)?;
        if body != text.body {
            self.new = Some(text.encode(&body).into_bytes());
        }
        Ok(())
    }

    /// The file as it would be if we had never changed it.
    fn without_ours(&self, inverse: impl Inverse) -> Result<Option<Vec<u8>>> {
        let text = Text::decode(self.old_bytes().unwrap_or_default())?;
        let before = Text::decode(self.backup.as_deref().unwrap_or_default())?.body;
        let body = inverse(&text.body, &before)?;
        let ink = |text: &str| text.replace(char::is_whitespace, "");
        Ok(if body == text.body {
            self.old_bytes().map(<[u8]>::to_vec)
        } else if ink(&body) == ink(&before) {
            self.backup.clone()
        } else {
            Some(text.encode(&body).into_bytes())
        })
    }

    /// The lines that would go and come, each after `-` or `+`.
    pub fn preview(&self) -> Vec<String> {
        let [old, new] = [self.old_bytes(), self.new.as_deref()]
            .map(|bytes| String::from_utf8_lossy(bytes.unwrap_or_default()));
        let [old, new] = [&old, &new].map(|text| text.lines().collect::<Vec<_>>());
        let operations = similar::capture_diff_slices(Algorithm::Myers, &old, &new);
        let changes = operations.iter().flat_map(|operation| operation.iter_changes(&old, &new));
        let changes = changes.filter(|change| change.tag() != ChangeTag::Equal);
        changes.map(|change| format!("{} {}", change.tag(), change.value())).collect()
    }

    pub fn removes(&self) -> bool {
        self.new.is_none()
    }

    /// Returns where the file's text without our changes is kept, if it is.
    pub fn apply(self) -> Result<Option<PathBuf>> {
        self.write().with_context(|| format!("write {}", self.path.display()))
    }

    fn write(&self) -> io::Result<Option<PathBuf>> {
        let like = self.old.as_ref().map(|(_, metadata)| metadata);
        let backup = with_suffix(&self.path, BACKUP_SUFFIX);
        if let Some(folder) = self.path.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        }
        if let Some(bytes) = &self.backup {
            replace(&backup, bytes, like)?;
        }
        match &self.new {
            Some(new) => replace(&self.path, new, like).or_else(|error| match error.kind() {
                // A file that is a mount point can only be changed in place.
                ErrorKind::ResourceBusy => fs::write(&self.path, new),
                _ => Err(error),
            })?,
            None => fs::remove_file(&self.path)?,
        }
        if self.backup.is_none() && backup.exists() {
            fs::remove_file(&backup)?;
        }
        Ok(self.backup.as_ref().map(|_| backup))
    }
}

/// A file's text, which is empty if there is no file.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read(path).map(|file| file.map(|(bytes, _)| bytes).unwrap_or_default());
    let text = bytes.and_then(|bytes| Text::decode(&bytes));
    Ok(text.with_context(|| path.display().to_string())?.body)
}

fn read(path: &Path) -> Result<Option<(Vec<u8>, Metadata)>> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        metadata => metadata?,
    };
    ensure!(metadata.is_file(), "the path must lead to a regular file");
    ensure!(metadata.len() <= MAX_FILE_BYTES, "the file is too large to be a configuration file");
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(Some((bytes, metadata)))
}

/// Unlike `canonicalize`, this follows a link to a file that is yet to be made.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    bail!("the path is a loop of symbolic links")
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}

fn replace(path: &Path, bytes: &[u8], like: Option<&Metadata>) -> io::Result<()> {
    let next = with_suffix(path, &format!(".agentvm-{}", std::process::id()));
    atomic_file::replace(path, &next, 0o600, |file| {
        if let Some(like) = like {
            fchown(&*file, Some(like.uid()), Some(like.gid()))?;
        }
        file.set_permissions(like.map_or(PermissionsExt::from_mode(0o644), Metadata::permissions))?;
        file.write_all(bytes)?;
        file.sync_all()
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn append(path: &Path, line: &str) -> Option<PathBuf> {
        Edit::plan(path, |text| Ok(format!("{text}{line}\n"))).unwrap().unwrap().apply().unwrap()
    }

    #[test]
    fn a_file_keeps_its_style_its_mode_and_its_first_backup() {
        let folder = tempfile::tempdir().unwrap();
        let (link, file) = (folder.path().join("link"), folder.path().join("file"));
        fs::write(&file, "\u{feff}a\r\n").unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
        symlink("file", &link).unwrap();

        append(&link, "b");
        let backup = append(&link, "c").unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&file).unwrap(), "\u{feff}a\r\nb\r\nc\r\n");
        assert_eq!(fs::read_to_string(&backup).unwrap(), "\u{feff}a\r\n");
        assert_eq!([file, backup].map(|path| path.metadata().unwrap().mode() & 0o777), [0o640; 2]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
        assert!(Edit::plan(&link, |text| Ok(text.to_owned())).unwrap().is_none());
    }

    #[test]
    fn a_reversal_leaves_the_file_as_its_owner_last_had_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let inverse = |text: &str, _: &str| Ok(text.replace("\nours\n", "\n"));
        let add = || {
            let edit = Edit::plan_reversible(&file, |text| Ok(format!("{text}\nours\n")), inverse);
            edit.unwrap().unwrap().apply().unwrap();
        };
        let undo = || {
            Edit::plan_reversal(&file, inverse).unwrap().unwrap().apply().unwrap();
            assert!(Edit::plan_reversal(&file, inverse).unwrap().is_none());
            assert!(!with_suffix(&file, BACKUP_SUFFIX).exists());
            fs::read_to_string(&file).ok()
        };
        add();
        add();
        assert_eq!(undo(), None);
        for original in ["", "\u{feff}a\r\nb"] {
            fs::write(&file, original).unwrap();
            add();
            assert_eq!(undo().as_deref(), Some(original));
        }
        add();
        append(&file, "later");
        assert_eq!(undo().unwrap(), "\u{feff}a\r\nb\r\nlater\r\n");
    }

    #[test]
    fn a_dangling_link_gets_its_file_and_a_loop_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let (link, circle) = (folder.path().join("link"), folder.path().join("circle"));
        symlink("new/file", &link).unwrap();
        assert_eq!(append(&link, "a"), None);
        assert_eq!(fs::read_to_string(folder.path().join("new/file")).unwrap(), "a\n");

        symlink("circle", &circle).unwrap();
        assert!(Edit::plan(&circle, |_| Ok("a".into())).is_err());
    }
}

//! Changes a file that belongs to someone else: whole or not at all, and with a backup.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::text::Text;

const BACKUP_SUFFIX: &str = ".before-agentvm";
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_LINKS: usize = 40;

/// A change that has been worked out, and not yet made.
pub struct Edit {
    /// Behind any symbolic links, which stay as they are.
    path: PathBuf,
    old: Option<(Vec<u8>, Metadata)>,
    new: String,
}

impl Edit {
    /// `change` gets the file's text, which is empty if there is no file. `None` if it stays the same.
    pub fn plan(path: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<Option<Self>> {
        let plan = || -> Result<_> {
            let path = follow_links(path)?;
            let old = read(&path)?;
            let text = Text::decode(old.as_ref().map_or(&[], |(bytes, _)| bytes))?;
            let body = change(&text.body)?;
            Ok((body != text.body).then(|| Self { path, old, new: text.encode(&body) }))
        };
        plan().with_context(|| path.display().to_string())
    }

    /// Returns where the file's text from before our first change is kept, if it had any.
    pub fn apply(self) -> Result<Option<PathBuf>> {
        self.write().with_context(|| format!("write {}", self.path.display()))
    }

    fn write(&self) -> io::Result<Option<PathBuf>> {
        let like = self.old.as_ref().map(|(_, metadata)| metadata);
        let backup = with_suffix(&self.path, BACKUP_SUFFIX);
        match (&self.old, self.path.parent()) {
            (Some((bytes, _)), _) if !backup.exists() => replace(&backup, bytes, like)?,
            (None, Some(folder)) => DirBuilder::new().recursive(true).mode(0o755).create(folder)?,
            _ => {}
        }
        match replace(&self.path, self.new.as_bytes(), like) {
            // A file that is a mount point can only be changed in place.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                fs::write(&self.path, &self.new)?
            }
            replaced => replaced?,
        }
        Ok(like.map(|_| backup))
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
    ensure!(metadata.is_file(), "this must be a regular file");
    ensure!(metadata.len() <= MAX_FILE_BYTES, "this is too large to be a configuration file");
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
    bail!("this is a loop of symbolic links")
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}

fn replace(path: &Path, bytes: &[u8], like: Option<&Metadata>) -> io::Result<()> {
    let draft = with_suffix(path, &format!(".agentvm-{}", std::process::id()));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let mut finish = || {
        if let Some(like) = like {
            fchown(&file, Some(like.uid()), Some(like.gid()))?;
        }
        file.set_permissions(like.map_or(PermissionsExt::from_mode(0o644), Metadata::permissions))?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&draft)))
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

//! Copies what a new mount is about to hide into it.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode};

pub fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, copy, metadata) =
            (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        match FileType::from_raw_mode(metadata.mode()) {
            FileType::Directory => {
                fs::create_dir(&copy).and_then(|()| copy_tree(&source, &copy))?
            }
            FileType::RegularFile => drop(fs::copy(&source, &copy)?),
            FileType::Symlink => symlink(fs::read_link(&source)?, &copy)?,
            kind => rustix::fs::mknodat(CWD, &copy, kind, Mode::empty(), metadata.rdev())?,
        }
        lchown(&copy, Some(metadata.uid()), Some(metadata.gid()))?;
        if !metadata.is_symlink() {
            fs::set_permissions(&copy, metadata.permissions())?;
        }
    }
    Ok(())
}

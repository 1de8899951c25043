//! Opens and reads the files in a sandbox's audit folder.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// Opens a file for writing, and makes it and its folder if need be.
pub fn open(folder: &Path, name: &str) -> io::Result<File> {
    DirBuilder::new().mode(0o700).recursive(true).create(folder)?;
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600).open(folder.join(name))
}

/// Reads a whole file. One that is not there is empty.
pub fn read(folder: &Path, name: &str) -> io::Result<Vec<u8>> {
    match std::fs::read(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => read,
    }
}

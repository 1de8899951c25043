//! Opens and reads the files in a sandbox's audit folder.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

/// No file in the folder is longer, unless a guest has taken over its broker.
pub const MAX_LEN: u64 = 1 << 20;

/// Opens a file for writing, and makes it and its folder if need be.
pub fn open(folder: &Path, name: &str) -> io::Result<File> {
    DirBuilder::new().mode(0o700).recursive(true).create(folder)?;
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600).open(folder.join(name))
}

/// Reads a file, up to [`MAX_LEN`]. One that is not there is empty.
pub fn read(folder: &Path, name: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        file => _ = file?.take(MAX_LEN).read_to_end(&mut bytes)?,
    }
    Ok(bytes)
}

//! What a sandbox under a profile tried to reach, and how much it sent, in files that outlive it.
//!
//! The broker has no paths, so the command opens the files and the broker only writes them.

mod log;
mod meters;

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

pub use self::log::{Entry, Log, Outcome, Reader, TrafficKind};
pub use self::meters::{Traffic, TrafficCounter, TrafficCounters, traffic};

fn open(folder: &Path, name: &str) -> io::Result<File> {
    DirBuilder::new().mode(0o700).recursive(true).create(folder)?;
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600).open(folder.join(name))
}

/// A file that is not there is empty.
fn read(folder: &Path, name: &str) -> io::Result<Vec<u8>> {
    match std::fs::read(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => read,
    }
}

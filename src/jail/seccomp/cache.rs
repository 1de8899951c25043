//! Keeps compiled seccomp profiles, since libseccomp takes longer over one than a start does.
//!
//! A file is named by the hash of its input. It holds the hash of its program, then the program.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::jail::caller;

/// Changes with the format, and whenever a seccomp profile would compile differently.
const VERSION: u32 = 1;
const MAX_FILES: usize = 64;
const MAX_FILE_BYTES: u64 = 64 << 10;

pub fn find_or_make(
    cache_dir: &Path,
    input: &[u8],
    make: impl FnOnce() -> Result<Vec<u64>>,
) -> Result<Vec<u64>> {
    let folder = cache_dir.join("seccomp");
    let path = folder.join(format!("v{VERSION}-{:x}", Sha256::digest(input)));
    if let Some(program) = read(&path) {
        return Ok(program);
    }
    let program = make()?;
    if let Err(error) = write(&folder, &path, &program) {
        log::debug!("cannot keep {}: {error}", path.display());
    }
    Ok(program)
}

fn read(path: &Path) -> Option<Vec<u64>> {
    let bytes = caller::read_trusted(path, MAX_FILE_BYTES).ok()??;
    let (hash, program) = bytes.split_at_checked(Sha256::output_size())?;
    (*hash == *Sha256::digest(program))
        .then(|| program.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}

/// Writers of one file write the same bytes, and a reader ignores it until it is whole.
fn write(folder: &Path, path: &Path, program: &[u64]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().collect();
    files.sort_by_cached_key(|file| file.metadata().and_then(|file| file.modified()).ok());
    let stale = files.iter().rev().skip(MAX_FILES - 1).map(fs::DirEntry::path);
    for stale in stale.chain([path.to_owned()]) {
        // Another command may have been first.
        let _ = fs::remove_file(stale);
    }
    let bytes: Vec<u8> = program.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(&[&Sha256::digest(&bytes)[..], &bytes].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_is_made_once_unless_its_file_is_damaged() {
        let cache = tempfile::tempdir().unwrap();
        let get = |word| find_or_make(cache.path(), b"input", || Ok(vec![word; 2])).unwrap();
        assert_eq!(get(1), [1, 1]);
        assert_eq!(get(2), [1, 1]);

        let file = fs::read_dir(cache.path().join("seccomp")).unwrap().next().unwrap().unwrap();
        File::options().write(true).open(file.path()).unwrap().set_len(40).unwrap();
        assert_eq!(get(3), [3, 3]);
        assert_eq!(get(4), [3, 3]);
    }

    #[test]
    fn the_cache_is_bounded() {
        let cache = tempfile::tempdir().unwrap();
        for input in 0..100 {
            find_or_make(cache.path(), &[input], || Ok(vec![0])).unwrap();
        }
        assert_eq!(fs::read_dir(cache.path().join("seccomp")).unwrap().count(), MAX_FILES);
    }
}

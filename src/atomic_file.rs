//! Replaces a file whole or not at all.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Has `fill` write a new file at `draft`, which then takes the place of `path`.
pub fn replace(
    path: &Path,
    draft: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    // A writer that was killed has left its draft.
    let _ = fs::remove_file(draft);
    let mut file = File::options().write(true).create_new(true).mode(mode).open(draft)?;
    fill(&mut file)
        .and_then(|()| fs::rename(draft, path))
        .inspect_err(|_| drop(fs::remove_file(draft)))
}

/// Makes a rename to `path` outlast a power cut.
pub fn sync_name(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_failure_keeps_the_old_file_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let [path, draft] = ["file", "draft"].map(|name| folder.path().join(name));
        fs::write(&draft, "left behind").unwrap();
        replace(&path, &draft, 0o600, |file| file.write_all(b"old")).unwrap();
        replace(&path, &draft, 0o600, |_| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
        assert_eq!((fs::read_to_string(path).unwrap(), draft.exists()), ("old".into(), false));
    }
}

//! Removes a tree of any depth.
//!
//! `std::fs::remove_dir_all` takes a descriptor and a stack frame for each level, and a guest can
//! make more levels than we have of either.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, openat, renameat, unlinkat};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

/// A folder at this depth is moved to the top of the tree, and emptied there.
const MAX_DEPTH: usize = 32;

/// Removes whatever is at `path`, if anything, and follows no link there or below.
pub fn remove_all(path: &Path) -> io::Result<()> {
    if !unlink_unless_folder(CWD, path)? {
        let (top, mut moved) = (open_folder(CWD, path)?, 0);
        loop {
            let before = moved;
            empty(open_folder(&top, c".")?, 0, top.as_fd(), &mut moved)?;
            if moved == before {
                break;
            }
        }
        unlinkat(CWD, path, AtFlags::REMOVEDIR)?;
    }
    Ok(())
}

/// Returns whether the name is gone.
fn unlink_unless_folder(parent: impl AsFd, name: impl Arg) -> Result<bool> {
    match unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::ISDIR) => Ok(false),
        Err(errno) => Err(errno),
    }
}

fn open_folder(parent: impl AsFd, name: impl Arg) -> Result<OwnedFd> {
    openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// `moved` numbers the folders that go to `top`.
fn empty(folder: OwnedFd, depth: usize, top: BorrowedFd<'_>, moved: &mut u64) -> Result<()> {
    let mut listing = Dir::new(folder)?;
    while let Some(entry) = listing.next().transpose()? {
        let (folder, name) = (listing.fd()?, entry.file_name());
        if matches!(name.to_bytes(), b"." | b"..") || unlink_unless_folder(folder, name)? {
            continue;
        }
        if depth < MAX_DEPTH {
            empty(open_folder(folder, name)?, depth + 1, top, moved)?;
            unlinkat(folder, name, AtFlags::REMOVEDIR)?;
            continue;
        }
        loop {
            *moved += 1;
            match renameat(folder, name, top, moved.to_string()) {
                Err(Errno::EXIST | Errno::NOTEMPTY | Errno::NOTDIR) => {}
                renamed => break renamed?,
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_deep_tree_goes_with_a_small_stack() {
        let folder = tempfile::tempdir().unwrap();
        let tree = folder.path().join("tree");
        // The first names that a moved folder could get are taken.
        fs::create_dir_all(tree.join("1")).unwrap();
        fs::write(tree.join("2"), "").unwrap();
        let mut level = open_folder(CWD, tree.join("1")).unwrap();
        for _ in 0..5000 {
            rustix::fs::mkdirat(&level, c"a", Mode::RWXU).unwrap();
            level = open_folder(&level, c"a").unwrap();
        }
        drop(level);
        let thread = std::thread::Builder::new().stack_size(128 << 10);
        thread.spawn(move || remove_all(&tree)).unwrap().join().unwrap().unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[test]
    fn no_link_is_followed() {
        let folder = tempfile::tempdir().unwrap();
        let [kept, tree, link] = ["kept", "tree", "link"].map(|name| folder.path().join(name));
        fs::create_dir_all(kept.join("inside")).and(fs::create_dir(&tree)).unwrap();
        for place in [&link, &tree.join("link")] {
            std::os::unix::fs::symlink(&kept, place).unwrap();
        }
        for path in [&link, &tree, &tree] {
            remove_all(path).unwrap();
        }
        assert!(kept.join("inside").exists() && !tree.exists() && !link.exists());
    }
}

//! Finds out who runs this command, and opens only files that this user can trust.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use nix::unistd::{Uid, User};
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

/// The kernel fixes the inode number of the first user namespace.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

pub fn in_user_namespace() -> bool {
    fs::metadata("/proc/self/ns/user").is_ok_and(|file| file.ino() != FIRST_USER_NAMESPACE)
}

/// False under a rootless engine, which runs us as uid 0 of a user namespace.
pub fn is_real_root() -> bool {
    geteuid().is_root() && !in_user_namespace()
}

/// The ordinary user for whom sudo runs this command as root, if it does.
pub fn sudo_user() -> Option<User> {
    let uid = std::env::var("SUDO_UID").ok()?.parse().ok().filter(|&uid| uid != 0)?;
    User::from_uid(Uid::from_raw(uid)).ok()?.filter(|_| is_real_root())
}

/// The caller's uid as the parent user namespace, if there is one, knows it.
pub fn outer_uid() -> u32 {
    let uid = geteuid().as_raw();
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    translate(&map, uid).unwrap_or(uid)
}

fn translate(uid_map: &str, uid: u32) -> Option<u32> {
    uid_map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        outside.checked_add(uid.checked_sub(inside).filter(|&offset| offset < count)?)
    })
}

/// Opens a regular file that only root or the caller can change. `None` if there is no such file.
pub fn open_trusted(path: &Path) -> Result<Option<File>> {
    let name = path.display();
    // Without NONBLOCK, a FIFO would hold us in `open`.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = match rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from) {
        Ok(file) => File::from(file),
        // Engines take the usual words for these errors to be about the container's program.
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => return Ok(None),
            ErrorKind::PermissionDenied => {
                return Err(anyhow!("this user may not read {name}; change its owner or mode"));
            }
            _ => return Err(anyhow!(error).context(format!("open {name}"))),
        },
    };
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "{name} must be a regular file");
    check_private(path, &metadata).map(|()| Some(file))
}

/// Fails if anyone but root or the caller can change this file or folder.
pub fn check_private(path: &Path, metadata: &Metadata) -> Result<()> {
    let (name, owner) = (path.display(), metadata.uid());
    // A user namespace shows the host's root under another number: that of the owner of `/`.
    let is_root = || owner == 0 || fs::metadata("/").is_ok_and(|root| root.uid() == owner);
    ensure!(
        owner == geteuid().as_raw() || is_root(),
        "{name} belongs to uid {owner}, who could change it; \
         give it to root or to this user with chown"
    );
    ensure!(
        metadata.mode() & 0o022 == 0,
        "other users can write to {name}; run `chmod go-w {name}`"
    );
    Ok(())
}

/// The contents of a file that `open_trusted` accepts and that has at most `limit` bytes.
pub fn read_trusted(path: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
    let Some(file) = open_trusted(path)? else { return Ok(None) };
    let mut bytes = Vec::with_capacity(4096);
    file.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= limit,
        "{} is larger than {limit} bytes; shorten it",
        path.display()
    );
    Ok(Some(bytes))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_uid_is_translated_by_its_own_range() {
        let map = "         0       1000          1\n         1     100000      65536\n";
        assert_eq!(translate(map, 0), Some(1000));
        assert_eq!(translate(map, 5), Some(100_004));
        assert_eq!(translate(map, 65537), None);
    }

    #[test]
    fn only_small_private_regular_files_are_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let error = |path: &Path, limit| read_trusted(path, limit).unwrap_err().to_string();
        assert_eq!(read_trusted(&path, 4).unwrap(), None);

        fs::write(&path, "four").unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert_eq!(read_trusted(&path, 4).unwrap().unwrap(), b"four");
        assert!(error(&path, 3).contains("larger than 3 bytes"));

        fs::set_permissions(&path, fs::Permissions::from_mode(0o664)).unwrap();
        assert!(error(&path, 4).contains("chmod go-w"));

        let fifo = folder.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, Mode::RUSR).unwrap();
        assert!(error(&fifo, 4).contains("regular file"));
    }
}

//! Looks up the host's mounts, for the source of a bind mount.

use std::fs;
use std::path::{Path, PathBuf};

use agentvm_sys::mount::unescape;

const ST_NOSYMFOLLOW: u64 = 0x2000;
/// Each flag of statfs(2), with the same attribute for mount_setattr(2).
const FLAGS: [(u64, u64); 7] = [
    (libc::ST_RDONLY, libc::MOUNT_ATTR_RDONLY),
    (libc::ST_NOSUID, libc::MOUNT_ATTR_NOSUID),
    (libc::ST_NODEV, libc::MOUNT_ATTR_NODEV),
    (libc::ST_NOEXEC, libc::MOUNT_ATTR_NOEXEC),
    (libc::ST_NOATIME, libc::MOUNT_ATTR_NOATIME),
    (libc::ST_NODIRATIME, libc::MOUNT_ATTR_NODIRATIME),
    (ST_NOSYMFOLLOW, libc::MOUNT_ATTR_NOSYMFOLLOW),
];
/// File systems that hold ordinary files, and that never keep a lookup waiting.
const LOCAL: [&str; 7] = ["bcachefs", "btrfs", "ext4", "f2fs", "tmpfs", "xfs", "zfs"];

/// The `MOUNT_ATTR_*` bits of the mount that holds `path`, or none if it cannot be asked.
pub fn attributes(path: &Path) -> u64 {
    let Ok(flags) = rustix::fs::statvfs(path).map(|status| status.f_flag.bits()) else { return 0 };
    let is_strict = flags & (libc::ST_NOATIME | libc::ST_RELATIME) == 0;
    let atime = if is_strict { libc::MOUNT_ATTR_STRICTATIME } else { libc::MOUNT_ATTR_RELATIME };
    FLAGS.iter().filter(|(flag, _)| flags & flag != 0).fold(atime, |all, (_, bit)| all | bit)
}

/// The folders below `folder` that are mounts of a local file system, by their paths from it.
pub fn below(folder: &Path) -> Vec<PathBuf> {
    let Some(folder) = folder.canonicalize().ok().filter(|it| it.is_dir()) else {
        return Vec::new();
    };
    let table = fs::read("/proc/self/mounts").unwrap_or_default();
    let mut found = local_mounts(&table, &folder);
    found.retain(|rest| folder.join(rest).is_dir());
    found
}

/// A mount is left out if it is in a file system of another kind, such as `/sys` or `/dev`.
fn local_mounts(table: &[u8], folder: &Path) -> Vec<PathBuf> {
    let (mut local, mut others) = (Vec::new(), Vec::new());
    for line in table.split(|&byte| byte == b'\n') {
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        let Some((point, kind)) = fields.next().and_then(unescape).zip(fields.next()) else {
            continue;
        };
        if let Some(rest) = point.strip_prefix(folder).ok().filter(|it| it.file_name().is_some()) {
            let is_local = LOCAL.iter().any(|name| name.as_bytes() == kind);
            if is_local { &mut local } else { &mut others }.push(rest.to_owned());
        }
    }
    local.retain(|path| !others.iter().any(|other| path.starts_with(other)));
    local.sort();
    local.dedup();
    local
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_file_systems_below_the_folder_count() {
        let table = b"a /srv ext4 rw\nb /srv/my\\040disk xfs rw\nc /srv/dev devtmpfs rw\n\
                      d /srv/dev/shm tmpfs rw\ne /srv/net nfs rw\nf /other tmpfs rw\n";
        assert_eq!(local_mounts(table, Path::new("/srv")), [Path::new("my disk")]);
    }
}

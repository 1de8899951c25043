//! Changes the SELinux labels of this process, and of files that we own.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;

use agentvm_sys::mount;
use agentvm_sys::process::fork;
use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, XattrFlags};

use super::write_attribute;

const ATTRIBUTE: &str = "security.selinux";

/// What jailed processes have opened of their own in `/proc`. Such a file keeps the label that its
/// process had when it was last looked up, and no container may use a runtime's files.
const OPEN_IN_PROC: [&str; 3] = ["self/fd", "self/pagemap", "self/clear_refs"];

/// Until a policy is loaded, every process is called `kernel`.
pub fn is_enabled() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
        && fs::read("/proc/self/attr/current").is_ok_and(|it| !it.starts_with(b"kernel\0"))
}

/// Tries [`enter`] in a throwaway process, since there is no way back from it.
pub(super) fn check(label: &str) -> Result<()> {
    let proc = mount::locate("/proc")?;
    let trial = fork(|| Ok(i32::from(enter(&proc, label).is_err())))?;
    ensure!(
        trial.wait()? == 0,
        "SELinux's policy does not let agentvm take the label {label:?}; \
         add agentvm's SELinux module, or use --security-opt label=disable"
    );
    Ok(())
}

pub(super) fn enter(proc: &OwnedFd, label: &str) -> Result<()> {
    write_attribute(proc, "current", label)
        .with_context(|| format!("take the SELinux label {label:?}"))?;
    for name in OPEN_IN_PROC {
        // A kernel may lack the last two.
        let _ = rustix::fs::statat(proc, name, AtFlags::empty());
    }
    Ok(())
}

/// The label that `:z` gives. Private folders and forks pass from one container to another, and it
/// is the jails' roots that keep a sandbox from another's files.
pub(super) fn without_categories(label: &str) -> &str {
    label.match_indices(':').nth(3).map_or(label, |(end, _)| &label[..end])
}

/// Labels a tree, if it exists and its top lacks the label. It follows no link.
pub(super) fn relabel(top: &Path, label: &str) -> io::Result<()> {
    let mut old = [0; 256];
    match rustix::fs::lgetxattr(top, ATTRIBUTE, &mut old[..]) {
        Ok(len) if old[..len].split(|&it| it == 0).next() == Some(label.as_bytes()) => {
            return Ok(());
        }
        // Such a file system has one label for all its files, which only its mount can set.
        Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTSUP) => return Ok(()),
        _ => {}
    }
    let set = |path: &Path| match rustix::fs::lsetxattr(
        path,
        ATTRIBUTE,
        label.as_bytes(),
        XattrFlags::empty(),
    ) {
        Ok(()) | Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTSUP) => Ok(()),
        Err(errno) => Err(io::Error::from(errno)),
    };
    let mut folders = Vec::from_iter(top.symlink_metadata()?.is_dir().then(|| top.to_owned()));
    while let Some(folder) = folders.pop() {
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            set(&entry.path())?;
            folders.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    // Last, so that a run that is cut short is repeated.
    set(top)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_label_has_no_categories() {
        for (label, shared) in [
            ("u:r:file_t:s0:c1,c2", "u:r:file_t:s0"),
            ("u:r:file_t:s0", "u:r:file_t:s0"),
            ("u:r:file_t", "u:r:file_t"),
        ] {
            assert_eq!(without_categories(label), shared);
        }
    }
}

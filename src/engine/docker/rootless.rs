//! Joins the namespaces of a user's rootless Docker, to which its containers' files and mounts belong.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

use crate::jail::caller;

/// Where the caller's own daemon keeps its socket and its process id.
pub fn runtime_folder() -> PathBuf {
    if caller::is_real_root() {
        return "/run".into();
    }
    let named = std::env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty());
    named.map_or_else(|| format!("/run/user/{}", caller::outer_uid()).into(), PathBuf::from)
}

/// The process id of the caller's own daemon, if that is running.
pub fn daemon_pid() -> Option<u32> {
    let pid = fs::read_to_string(runtime_folder().join("docker.pid")).ok()?.trim().parse().ok()?;
    let process = Path::new("/proc").join(format!("{pid}"));
    let is_ours = process.metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
    (is_ours && fs::read_to_string(process.join("comm")).ok()? == "dockerd\n").then_some(pid)
}

/// Makes the caller root of the daemon's user namespace, with the daemon's mounts. It must have
/// only one thread.
pub fn join() -> Result<()> {
    let pid = daemon_pid().context(
        "this needs your rootless Docker to be running; run `systemctl --user start docker`",
    )?;
    let join = || -> Result<()> {
        let open = |name| File::open(format!("/proc/{pid}/ns/{name}"));
        let (users, mounts, current) = (open("user")?, open("mnt")?, std::env::current_dir());
        setns(users, CloneFlags::CLONE_NEWUSER)?;
        setns(mounts, CloneFlags::CLONE_NEWNS)?;
        // A folder that has gone is left, as it would have been of no use.
        Ok(current.map_or(Ok(()), std::env::set_current_dir)?)
    };
    join().context("join the namespaces of rootless Docker")
}

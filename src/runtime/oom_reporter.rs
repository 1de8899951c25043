//! Runs the OOM reporter: the process that makes the guest's kills for lack of memory known to the
//! engine, by causing one in the container's cgroup on the host.
//!
//! It is a process of its own, so that the monitor, which reads what the guest sends, has no way to
//! change that cgroup. It is outside the sandbox's PID namespace, since it must see the exec proxies.

use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use agentvm_sys::fd;
use agentvm_sys::process::CloneFlags;
use anyhow::Result;
use rustix::event::PollFlags;
use rustix::thread::CapabilitySet;

use crate::arch;
use crate::container::host_process::{OOM_REPORTER, detach, tune_process};
use crate::jail::cgroup::{Cgroup, OomKiller, Version};
use crate::jail::{Jail, LandlockPolicy, Root, Syscalls, users};

/// Each kill fills a page of the host's kernel log, so the pause after one doubles up to a limit.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Forks it into the cgroup, if that has a memory controller. It ends when `reports` does.
pub fn spawn(cgroup: &Cgroup, reports: UnixStream, oom_score_adj: Option<i32>) -> Result<()> {
    let Some(folder) = cgroup.directory("memory") else { return Ok(()) };
    cgroup.spawner().fork(CloneFlags::empty(), || {
        detach(OOM_REPORTER, &[reports.as_raw_fd()])?;
        tune_process(oom_score_adj);
        let killer = OomKiller::open()?;
        enter_jail(folder, &[reports.as_raw_fd(), killer.descriptor()])?;
        match cgroup.version() {
            Version::V2 => report_each(&reports, FIRST_PAUSE, || drop(killer.kill_below()))?,
            Version::V1 if std::io::copy(&mut &reports, &mut std::io::sink())? > 0 => {
                killer.kill_within()?
            }
            Version::V1 => {}
        }
        Ok(0)
    })?;
    Ok(())
}

fn enter_jail(cgroup: &Path, descriptors: &[i32]) -> Result<()> {
    if !users::can_make_namespaces() {
        nix::sched::unshare(CloneFlags::CLONE_NEWUSER)?;
    }
    let fork = libc::CLONE_CHILD_CLEARTID | libc::CLONE_CHILD_SETTID | libc::SIGCHLD;
    let syscalls = Syscalls::basic()
        .allow(&[libc::SYS_ppoll, libc::SYS_recvfrom, libc::SYS_clock_nanosleep, libc::SYS_flock])
        .allow(&[
            libc::SYS_openat,
            libc::SYS_pwrite64,
            arch::syscalls::MKDIR,
            arch::syscalls::RMDIR,
            libc::SYS_fcntl,
        ])
        .allow(&[libc::SYS_pidfd_open, libc::SYS_pidfd_send_signal, libc::SYS_wait4])
        .allow_when(libc::SYS_unshare, 0, &[libc::CLONE_THREAD.cast_unsigned()])
        .allow_when(libc::SYS_clone, 0, &[fork.cast_unsigned()]);
    let (root, capabilities) = (Root::Directory(cgroup), CapabilitySet::empty());
    Jail { root, descriptors, capabilities, landlock: LandlockPolicy::FileServer, syscalls }.enter()
}

/// Calls `report` when bytes arrive. All that arrive during a pause make one call, at the end of the
/// pause or of the stream.
fn report_each(
    mut reports: &UnixStream,
    mut pause: Duration,
    mut report: impl FnMut(),
) -> Result<()> {
    let mut bytes = [0; 4096];
    while reports.read(&mut bytes)? > 0 {
        report();
        if fd::ready_within(reports.as_fd(), PollFlags::RDHUP, pause)? {
            if reports.read(&mut bytes)? > 0 {
                report();
            }
            break;
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_flood_makes_one_report_at_once_and_one_at_the_end() {
        let (mut monitor, reports) = UnixStream::pair().unwrap();
        monitor.write_all(&[0]).unwrap();
        let (mut monitor, mut count) = (Some(monitor), 0);
        let report = || {
            count += 1;
            monitor.take().into_iter().for_each(|mut it| it.write_all(&[0; 50_000]).unwrap());
        };
        report_each(&reports, LONGEST_PAUSE, report).unwrap();
        assert_eq!(count, 2);
    }
}

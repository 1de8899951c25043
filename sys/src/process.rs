//! Forking, and processes held by pidfd.
//!
//! Only a process with one thread may fork: in the child, another thread's locks would stay held.
//! [`fork`] and [`fork_into`] check that, and fail otherwise.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, WaitOptions, WaitStatus};

use crate::{check, errors, fd, signal};

pub use nix::sched::CloneFlags;

/// How long a fork waits for other threads to finish exiting. Only a fork that fails waits it out.
const THREAD_EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// A process, by a handle that cannot come to mean another. It is readable once the process ends.
/// Dropping it leaves the process running.
#[derive(Debug)]
pub struct Child {
    pid: Pid,
    pidfd: OwnedFd,
}

impl Child {
    /// Takes hold of a process, which need not be ours unless it is to be waited for.
    pub fn open(pid: Pid) -> io::Result<Self> {
        Ok(Self { pid, pidfd: rustix::process::pidfd_open(pid, PidfdFlags::empty())? })
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn signal(&self, number: i32) -> io::Result<()> {
        signal::send(self.pidfd.as_fd(), number)
    }

    /// Sends SIGKILL. A process that has already gone is as good as killed.
    pub fn kill(&self) {
        let _ = self.signal(libc::SIGKILL);
    }

    pub fn ends_within(&self, limit: Duration) -> io::Result<bool> {
        fd::ready_within(self.pidfd.as_fd(), PollFlags::IN, limit)
    }

    /// Reaps the process, and returns its exit code as a shell would give it.
    pub fn wait(&self) -> io::Result<i32> {
        let reap = || rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
        let (_, status) = rustix::io::retry_on_intr(reap)?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(exit_code(status))
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

/// The process's own code, or 128 plus the signal that ended it.
pub fn exit_code(status: WaitStatus) -> i32 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(255)
}

/// Runs `body` in a child, which exits with the code returned. An error is printed and gives 1.
/// The parent drops what `body` owns.
pub fn fork(body: impl FnOnce() -> anyhow::Result<i32>) -> io::Result<Child> {
    ensure_single_threaded()?;
    // SAFETY: this is the only thread, and it starts no other here, so the child may do anything.
    let pid = check(unsafe { libc::fork() })?;
    continue_as(pid, body)
}

/// Like [`fork`], into new namespaces and perhaps a cgroup v2 directory. The child must not start
/// threads, since glibc is not told its new thread id; its own children may.
pub fn fork_into(
    namespaces: CloneFlags,
    cgroup: Option<BorrowedFd<'_>>,
    body: impl FnOnce() -> anyhow::Result<i32>,
) -> io::Result<Child> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let sharing = CloneFlags::CLONE_VM | CloneFlags::CLONE_FILES | CloneFlags::CLONE_THREAD;
    let flags = u64::from((namespaces - sharing).bits().cast_unsigned());
    let args = libc::clone_args {
        flags: flags | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        exit_signal: libc::SIGCHLD.unsigned_abs().into(),
        cgroup: cgroup.map_or(0, |fd| fd.as_raw_fd().unsigned_abs().into()),
        pidfd: 0,
        child_tid: 0,
        parent_tid: 0,
        stack: 0,
        stack_size: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
    };
    ensure_single_threaded()?;
    // SAFETY: with no stack given and nothing shared, clone3(2) is fork(2); see `fork`.
    let pid =
        check(unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args)) })?;
    continue_as(i32::try_from(pid).map_err(io::Error::other)?, body)
}

/// Fails unless the caller is its process's only thread. The kernel goes on counting a thread for a
/// moment after `join` or `thread::scope` has returned, so this waits before it gives up.
fn ensure_single_threaded() -> io::Result<()> {
    let mut waiting_since = None;
    while !is_single_threaded()? {
        if waiting_since.get_or_insert_with(Instant::now).elapsed() > THREAD_EXIT_TIMEOUT {
            return Err(io::Error::other(
                "cannot fork while another thread is running; this is a bug in agentvm",
            ));
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

/// Asks with `unshare(CLONE_THREAD)`, which changes nothing, needs neither privilege nor `/proc`,
/// and gives `EINVAL` if there are other threads.
fn is_single_threaded() -> io::Result<bool> {
    match nix::sched::unshare(CloneFlags::CLONE_THREAD) {
        Ok(()) => Ok(true),
        Err(Errno::EINVAL) => Ok(false),
        // Someone else's seccomp filter, such as Docker's default one, may allow only the fork.
        Err(refusal) => match std::fs::read_dir("/proc/self/task") {
            Ok(threads) => Ok(threads.count() == 1),
            Err(error) => Err(io::Error::other(format!(
                "count threads before a fork: unshare: {refusal}; /proc/self/task: {error}"
            ))),
        },
    }
}

fn continue_as(pid: i32, body: impl FnOnce() -> anyhow::Result<i32>) -> io::Result<Child> {
    if let Some(pid) = Pid::from_raw(pid) {
        return Child::open(pid).inspect_err(|_| {
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
        });
    }
    // Neither a return nor a panic may reach the parent's frames, whose guards undo its work.
    exit(match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(code)) => code,
        Ok(Err(error)) => {
            let _ = io::stderr().write_all((errors::one_line(&error) + "\n").as_bytes());
            1
        }
        Err(_) => 101,
    })
}

/// Removes a variable, so that no child inherits it, and returns its value.
pub fn take_variable(name: &str) -> io::Result<Option<Vec<u8>>> {
    let Some(value) = std::env::var_os(name) else { return Ok(None) };
    ensure_single_threaded()?;
    // SAFETY: no other thread can be reading the environment.
    unsafe { std::env::remove_var(name) };
    Ok(Some(value.into_encoded_bytes()))
}

/// Overwrites the environment, so that a child which is never executed does not hold its secrets.
/// The process has one thread.
pub fn wipe_environment() {
    let mut variables: Vec<_> = std::env::vars_os().collect();
    // Only the first of a name can be found.
    variables.sort_by(|a, b| a.0.cmp(&b.0));
    variables.dedup_by(|later, first| later.0 == first.0);
    for (name, value) in variables {
        let Ok(name) = std::ffi::CString::new(name.into_encoded_bytes()) else { continue };
        // SAFETY: the name is a C string, and no other thread uses the environment.
        let original = unsafe { libc::getenv(name.as_ptr()) };
        let mut copy = value.into_encoded_bytes();
        for start in [original, copy.as_mut_ptr().cast()].into_iter().filter(|it| !it.is_null()) {
            // SAFETY: both are writable, and hold the value, which has this length.
            unsafe { libc::explicit_bzero(start.cast(), copy.len()) };
        }
    }
}

/// Ends the process and all its threads, without running destructors or flushing buffers.
pub fn exit(code: i32) -> ! {
    // SAFETY: _exit(2) has no preconditions.
    unsafe { libc::_exit(code) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    #[test]
    fn a_killed_process_gives_137() {
        let pid = Command::new("sleep").arg("60").spawn().map(|child| Pid::from_child(&child));
        let child = Child::open(pid.unwrap()).unwrap();
        assert!(!child.ends_within(Duration::ZERO).unwrap());
        child.kill();
        assert_eq!(child.wait().unwrap(), 137);
    }
}

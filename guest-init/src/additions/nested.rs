//! Notices a container that starts inside ours, and mounts the additions in it.
//!
//! Whatever the engine, its runtime builds the root, enters it, and calls `pivot_root(".", ".")`.
//! A seccomp filter holds that call while we add our mounts.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use agentvm_protocol::spec::{Addition, SeccompFilter};
use agentvm_sys::arch::AUDIT_ARCH;
use agentvm_sys::{fd, mount};
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags};

use super::mounts::RootMounts;
use crate::kernel;

/// Installs the filter in the caller, and returns its listener.
pub fn trap_pivot_root() -> Result<OwnedFd> {
    let instruction = |code: u32, skip: u8, operand: u32| {
        u64::from(code) | u64::from(skip) << 24 | u64::from(operand) << 32
    };
    let load = |offset| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, offset);
    let skip_unless = |value, count| instruction(libc::BPF_JMP | libc::BPF_JEQ, count, value);
    let answer = |action| instruction(libc::BPF_RET, 0, action);
    let (number, architecture) = (0, 4);
    let program = vec![
        load(architecture),
        skip_unless(AUDIT_ARCH, 3),
        load(number),
        skip_unless(libc::SYS_pivot_root.try_into()?, 1),
        answer(libc::SECCOMP_RET_USER_NOTIF),
        answer(libc::SECCOMP_RET_ALLOW),
    ];
    // Go's runtime sends its threads signals, each of which would restart the call.
    let flags = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV.try_into()?;
    Ok(kernel::install_seccomp_listener(&SeccompFilter { program, flags })?)
}

/// Answers the filter's calls until no process has it. A call goes on whether or not we succeed.
pub fn serve(listener: &OwnedFd, additions: &'static [Addition]) -> Result<()> {
    loop {
        let mut fds = [PollFd::new(listener, PollFlags::IN)];
        fd::poll_until(&mut fds, None)?;
        if !fds[0].revents().contains(PollFlags::IN) {
            return Ok(());
        }
        // Both of these fail if the caller has been killed.
        let Ok(call) = kernel::receive_trapped_call(listener.as_fd()) else { continue };
        if let Err(error) = prepare_root(&call, additions) {
            kernel::log_error(&error.context("add the CA to a nested container"));
        }
        let _ = kernel::continue_trapped_call(listener.as_fd(), call.id);
    }
}

fn prepare_root(call: &libc::seccomp_notif, additions: &'static [Addition]) -> Result<()> {
    let thread = format!("/proc/{}", call.pid);
    // Docker's tools that pack and unpack layers name the root, and must see it as it is.
    let (memory, mut new_root) = (File::open(format!("{thread}/mem"))?, [0; 2]);
    if memory.read_exact_at(&mut new_root, call.data.args[0]).is_err() || new_root != *b".\0" {
        return Ok(());
    }
    let status = fs::read_to_string(format!("{thread}/status"))?;
    let process = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
    let process = process.and_then(Pid::from_raw).context("find the caller's process")?;
    RootMounts::start(
        mount::locate(format!("{thread}/cwd"))?,
        rustix::process::pidfd_open(process, PidfdFlags::empty())?,
        additions.iter().filter(|it| it.is_for_nested).collect(),
    )
}

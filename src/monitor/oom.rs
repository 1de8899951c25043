//! Makes the guest's kill for lack of memory known to the engine.
//!
//! Engines report `OOMKilled` only when the host's kernel kills something in the container's
//! cgroup. So, with the container over, we fill the cgroup until the kernel kills the machine.
//!
//! A cgroup above ours, such as a pod's, may fill first, and the kernel would then kill its largest
//! process, which may be a neighbour's. There the memory limiter first lowers our limit to what we
//! use. It is a process of its own, since whoever can lower the limit can also raise it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::thread::CapabilitySet;

use super::HostProcesses;
use crate::jail::{Jail, LandlockPolicy, Root, Syscalls};

const STEP: usize = 4 << 20;
/// The files with a cgroup's limit and its use, on cgroup v2 and v1.
const FILES: [(&str, &str); 2] =
    [("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")];
/// cgroup v1 shows the lack of a limit as a number above this.
const UNLIMITED: u64 = 1 << 62;
/// cgroup v1 refuses a limit that the use has passed since it was read.
const LOWERING_TRIES: usize = 10;

/// Lowers the memory limit of the container's cgroup to what it uses, from a jailed process of its
/// own.
pub struct MemoryLimiter {
    limit: File,
    usage: File,
}

impl MemoryLimiter {
    /// `None` if no cgroup above this one has a memory limit.
    pub fn open(cgroup: &Path) -> Result<Option<Self>> {
        let is_limited_above = |(limit, _): &(&str, &str)| {
            let above = cgroup.ancestors().skip(1);
            let mut limits = above.map_while(|it| fs::read_to_string(it.join(limit)).ok());
            limits.any(|text| text.trim().parse().is_ok_and(|bytes: u64| bytes < UNLIMITED))
        };
        let open = |(limit, usage)| -> io::Result<Self> {
            let limit = File::options().write(true).open(cgroup.join(limit))?;
            Ok(Self { limit, usage: File::open(cgroup.join(usage))? })
        };
        let opened = FILES.into_iter().find(is_limited_above).map(open).transpose();
        opened.with_context(|| format!("open the memory limit of {}", cgroup.display()))
    }

    /// Forks it into a jail. It takes one byte from the socket, and returns it if it has succeeded.
    fn spawn(self) -> io::Result<UnixStream> {
        let (ours, mut theirs) = UnixStream::pair()?;
        agentvm_sys::process::fork(move || {
            rustix::thread::set_name(c"agentvm-limiter")?;
            let calls = [libc::SYS_pread64, libc::SYS_recvfrom, libc::SYS_sendto];
            let jail = Jail {
                root: Root::Empty,
                descriptors: &[self.limit.as_raw_fd(), self.usage.as_raw_fd(), theirs.as_raw_fd()],
                capabilities: CapabilitySet::empty(),
                landlock: LandlockPolicy::Closed,
                syscalls: Syscalls::basic().allow(&calls),
            };
            jail.enter()?;
            if theirs.read_exact(&mut [0]).is_ok()
                && (0..LOWERING_TRIES).any(|_| self.lower().is_ok())
            {
                theirs.write_all(&[0])?;
            }
            Ok(0)
        })?;
        Ok(ours)
    }

    fn lower(&self) -> io::Result<()> {
        let mut text = [0; 32];
        let length = self.usage.read_at(&mut text, 0)?;
        (&self.limit).write_all(&text[..length])
    }
}

/// Makes the host's kernel kill the machine for lack of memory, by filling the container's cgroup,
/// so that the engine reports `OOMKilled`.
pub struct OomTrigger {
    /// The cgroup's. The guest has used most of it.
    limit: u64,
    limiter: Option<UnixStream>,
}

impl OomTrigger {
    pub fn new(limit: u64, limiter: Option<MemoryLimiter>) -> Result<Self> {
        Ok(Self {
            limit,
            limiter: limiter
                .map(MemoryLimiter::spawn)
                .transpose()
                .context("start the memory limiter")?,
        })
    }

    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.limiter.as_ref().map(UnixStream::as_fd)
    }

    /// Without the limiter that it needs, it does nothing: the flag is not worth a neighbour.
    pub(super) fn trigger(self, host_processes: &HostProcesses) {
        let lower =
            |mut limiter: UnixStream| limiter.write_all(&[0]).and(limiter.read_exact(&mut [0]));
        if let Err(error) = self.limiter.map_or(Ok(()), lower) {
            log::debug!(target: "monitor", "the memory limiter failed: {error}");
            return;
        }
        log::debug!(target: "monitor", "filling the cgroup, so that the engine reports OOMKilled");
        let mut filler = Vec::new();
        for _ in (0..self.limit).step_by(STEP).take_while(|_| host_processes.are_all_running()) {
            filler.push(std::hint::black_box(vec![1_u8; STEP]));
        }
    }
}

//! Builds and installs the seccomp allow-lists of our own processes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use libc::c_long;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// What any Rust program needs to allocate, tell the time, report an error and exit.
const BASICS: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_read,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_write,
];

/// What glibc and Rust's runtime do for a new thread.
const THREAD_SETUP: &[c_long] = &[
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
];

/// A seccomp test on one argument of a system call: its low half, masked, must have a value.
#[derive(Clone, Copy, Debug)]
struct Condition {
    argument: u8,
    mask: u32,
    value: u32,
}

/// The system calls that a process may make. Any other fails with `ENOSYS`, which is also how
/// glibc learns to fall back from calls that no filter can inspect, such as `clone3`.
#[derive(Clone, Debug)]
pub struct Syscalls {
    always: Vec<c_long>,
    sometimes: Vec<(c_long, Condition)>,
}

impl Syscalls {
    /// The basics, which cannot map executable memory.
    pub fn basic() -> Self {
        let not_executable =
            Condition { argument: 2, mask: libc::PROT_EXEC.cast_unsigned(), value: 0 };
        Self {
            always: BASICS.to_vec(),
            sometimes: vec![(libc::SYS_mmap, not_executable), (libc::SYS_mprotect, not_executable)],
        }
    }

    pub fn allow(mut self, calls: &[c_long]) -> Self {
        self.always.extend(calls);
        self
    }

    /// Allows `call` when the low 32 bits of one argument are among `values`.
    pub fn allow_when(mut self, call: c_long, argument: u8, values: &[u32]) -> Self {
        let equals = |&value| (call, Condition { argument, mask: u32::MAX, value });
        self.sometimes.extend(values.iter().map(equals));
        self
    }

    /// Allows starting and naming threads, but not processes.
    pub fn allow_threads(mut self) -> Self {
        let thread = libc::CLONE_THREAD.cast_unsigned();
        self.sometimes
            .push((libc::SYS_clone, Condition { argument: 0, mask: thread, value: thread }));
        self.allow(THREAD_SETUP).allow_when(
            libc::SYS_prctl,
            0,
            &[libc::PR_SET_NAME.cast_unsigned()],
        )
    }

    /// Sets no-new-privileges, and binds this thread and all that it starts.
    pub fn enforce(self) -> Result<()> {
        let program = self.compile().context("compile a seccomp filter")?;
        seccompiler::apply_filter(&program).context("install a seccomp filter")
    }

    fn compile(self) -> Result<BpfProgram, seccompiler::BackendError> {
        let mut rules: BTreeMap<c_long, Vec<SeccompRule>> = BTreeMap::new();
        for (call, Condition { argument, mask, value }) in self.sometimes {
            let operator = SeccompCmpOp::MaskedEq(mask.into());
            let condition =
                SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value.into())?;
            rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        }
        // With no rules, a call always matches.
        rules.extend(self.always.into_iter().map(|call| (call, Vec::new())));
        let refuse = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
        let architecture = std::env::consts::ARCH.try_into()?;
        SeccompFilter::new(rules, refuse, SeccompAction::Allow, architecture)?.try_into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::io::Errno;
    use rustix::process::{Pid, getpriority_process, getsid};

    #[test]
    fn only_listed_calls_and_arguments_pass() {
        let confined = std::thread::spawn(|| {
            Syscalls::basic().allow_when(libc::SYS_getpriority, 1, &[0]).enforce().unwrap();
            let [own, other] = [None, Some(Pid::INIT)].map(getpriority_process);
            (own.is_ok(), other.err(), getsid(None).err())
        });
        assert_eq!(confined.join().unwrap(), (true, Some(Errno::NOSYS), Some(Errno::NOSYS)));
    }
}

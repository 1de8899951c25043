//! Builds and installs the seccomp allow-lists of our own processes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;
use std::ops::Range;

use agentvm_sys::arch::AUDIT_ARCH;
use anyhow::{Context, Result};
use libc::c_long;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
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

    fn compile(self) -> Result<BpfProgram> {
        let mut rules: BTreeMap<c_long, Vec<SeccompRule>> = BTreeMap::new();
        for (call, Condition { argument, mask, value }) in self.sometimes {
            let operator = SeccompCmpOp::MaskedEq(mask.into());
            let condition =
                SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value.into())?;
            rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        }
        let refuse = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
        let architecture = std::env::consts::ARCH.try_into()?;
        let filter = SeccompFilter::new(rules, refuse, SeccompAction::Allow, architecture)?;
        Ok([allow_quickly(&self.always)?, filter.try_into()?].concat())
    }
}

/// A program that allows `calls`, and leaves any other to the program that follows it.
///
/// It searches their ranges. seccompiler would test each call in turn with five instructions, and
/// the kernel runs a new filter once for every call that it knows.
fn allow_quickly(calls: &[c_long]) -> Result<BpfProgram> {
    const LOAD: u16 = 0x20;
    const IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    let calls: BTreeSet<u32> = calls.iter().map(|&it| it.try_into()).collect::<Result<_, _>>()?;
    let after: BTreeSet<u32> = calls.iter().map(|call| call + 1).collect();
    let bounds: Vec<_> = calls.symmetric_difference(&after).copied().collect();
    let plain = |code, k| sock_filter { code, jt: 0, jf: 0, k };
    let mut program = vec![
        plain(LOAD, offset_of!(libc::seccomp_data, arch).try_into()?),
        sock_filter { jf: (bounds.len() + 2).try_into()?, ..plain(IF_EQUAL, AUDIT_ARCH) },
        plain(LOAD, offset_of!(libc::seccomp_data, nr).try_into()?),
    ];
    search(&bounds, 0..bounds.len(), 0, &mut program)?;
    program.push(plain(RETURN, libc::SECCOMP_RET_ALLOW));
    Ok(program)
}

/// Adds a test for each of the bounds `within`, which `later` tests follow. A number that has an
/// odd count of bounds at or below it goes to the instruction after those, and any other past it.
fn search(bounds: &[u32], within: Range<usize>, later: usize, out: &mut BpfProgram) -> Result<()> {
    const IF_AT_LEAST: u16 = 0x35;
    if within.is_empty() {
        return Ok(());
    }
    let middle = within.start.midpoint(within.end);
    let (below, above) = (within.start..middle, middle + 1..within.end);
    let verdict = |passed: usize| within.len() - 1 + later + usize::from(passed.is_multiple_of(2));
    let jt = if above.is_empty() { verdict(middle + 1) } else { below.len() }.try_into()?;
    let jf = if below.is_empty() { verdict(middle) } else { 0 }.try_into()?;
    out.push(sock_filter { code: IF_AT_LEAST, jt, jf, k: bounds[middle] });
    search(bounds, below, later + above.len(), out)?;
    search(bounds, above, later, out)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::jail::seccomp::bpf::{self, Instruction, Outcome};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rustix::io::Errno;
    use rustix::process::{Pid, getpriority_process, getsid};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn exactly_the_listed_calls_are_allowed(calls in prop::collection::vec(0..200_i64, 1..120)) {
            let program = Syscalls { always: calls.clone(), sometimes: Vec::new() }.compile().unwrap();
            let encode = |it: &sock_filter| {
                let ([a, b], [c, d, e, f]) = (it.code.to_le_bytes(), it.k.to_le_bytes());
                Instruction::from_bytes(&[a, b, it.jt, it.jf, c, d, e, f])
            };
            let program: Vec<_> = program.iter().map(encode).collect();
            let allows = |number, architecture| {
                bpf::run(&program, &[number, architecture]).unwrap() == Outcome::Verdict(libc::SECCOMP_RET_ALLOW)
            };
            for number in (0..210).chain([0x4000_0001, u32::MAX]) {
                prop_assert_eq!(allows(number, AUDIT_ARCH), calls.contains(&number.into()));
                prop_assert!(!allows(number, crate::arch::syscalls::COMPAT.2));
            }
        }
    }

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

//! Compiles an OCI seccomp profile for the guest, with runc's meaning.

pub(super) mod bpf;
mod cache;

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use agentvm_protocol::spec::SeccompFilter;
use agentvm_sys::arch::AUDIT_ARCH;
use anyhow::{Context, Result, bail, ensure};
use libseccomp::{
    ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall, ScmpVersion,
};
use oci_spec::runtime::{
    Arch, LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg,
    LinuxSeccompFilterFlag as Flag, LinuxSeccompOperator as Operator, LinuxSyscall,
};
use rustix::fs::{MemfdFlags, memfd_create};

use self::bpf::{Architecture, Instruction};
use crate::arch::syscalls::{ALIAS, COMPAT, NATIVE};

/// No ABI that the guest has numbers a call this high. The [`ALIAS`] begins here.
const END_OF_CALLS: u32 = 0x4000_0000;
const FLAG_LOG: u32 = 2;
const FLAG_SPEC_ALLOW: u32 = 4;
const ARGUMENTS: usize = 6;

pub fn compile(seccomp_profile: &LinuxSeccomp, cache_dir: &Path) -> Result<SeccompFilter> {
    let input = serde_json::to_vec(&(ScmpVersion::current()?.to_string(), seccomp_profile))?;
    let program = cache::find_or_make(cache_dir, &input, || {
        let program = bpf::condense(&expand(seccomp_profile)?, &architectures(seccomp_profile))?;
        Ok(program.into_iter().map(Instruction::to_word).collect())
    });
    Ok(SeccompFilter { program: program.context("linux.seccomp")?, flags: flags(seccomp_profile) })
}

fn flags(seccomp_profile: &LinuxSeccomp) -> u32 {
    let Some(flags) = seccomp_profile.flags() else { return FLAG_SPEC_ALLOW };
    flags.iter().fold(0, |bits, flag| match flag {
        Flag::SeccompFilterFlagLog => bits | FLAG_LOG,
        Flag::SeccompFilterFlagSpecAllow => bits | FLAG_SPEC_ALLOW,
        // The filter is loaded by a process with one thread, and has no listener.
        Flag::SeccompFilterFlagTsync | Flag::SeccompFilterFlagWaitKillableRecv => bits,
    })
}

fn lists(seccomp_profile: &LinuxSeccomp, architecture: Arch) -> bool {
    seccomp_profile.architectures().iter().flatten().any(|&listed| listed == architecture)
}

/// libseccomp's program for the architectures that the guest can run.
fn expand(seccomp_profile: &LinuxSeccomp) -> Result<Vec<Instruction>> {
    let default = action(seccomp_profile.default_action(), seccomp_profile.default_errno_ret())?;
    let mut filter = ScmpFilterContext::new(default)?;
    if lists(seccomp_profile, COMPAT.0) {
        filter.add_arch(COMPAT.1)?;
    }
    for rule in seccomp_profile.syscalls().iter().flatten() {
        for name in rule.names() {
            add_rule(&mut filter, default, name, rule)
                .with_context(|| format!("the rule for {name:?}"))?;
        }
    }
    let mut file = File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC)?);
    filter.export_bpf(&file)?;
    file.rewind()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes.as_chunks().0.iter().map(Instruction::from_bytes).collect())
}

fn add_rule(
    filter: &mut ScmpFilterContext,
    default: ScmpAction,
    name: &str,
    rule: &LinuxSyscall,
) -> Result<()> {
    let action = action(rule.action(), rule.errno_ret())?;
    // Seccomp profiles name calls that are newer than the host's libseccomp, which also refuses a
    // rule that repeats the default.
    let Some(call) = ScmpSyscall::from_name(name).ok().filter(|_| action != default) else {
        return Ok(());
    };
    let arguments = rule.args().as_deref().unwrap_or_default();
    let conditions = arguments.iter().map(condition).collect::<Result<Vec<_>>>()?;
    let repeated = |index| arguments.iter().filter(|a| a.index() == index).nth(1).is_some();
    if (0..ARGUMENTS).any(repeated) {
        // Then runc takes the conditions as alternatives.
        for condition in conditions {
            filter.add_rule_conditional(action, call, &[condition])?;
        }
    } else {
        filter.add_rule_conditional(action, call, &conditions)?;
    }
    Ok(())
}

fn action(action: Action, errno: Option<u32>) -> Result<ScmpAction> {
    let errno = || {
        let errno = errno.unwrap_or(libc::EPERM.unsigned_abs());
        u16::try_from(errno).ok().with_context(|| format!("{errno} is not an error number"))
    };
    Ok(match action {
        Action::ScmpActAllow => ScmpAction::Allow,
        Action::ScmpActErrno => ScmpAction::Errno(errno()?.into()),
        Action::ScmpActKill | Action::ScmpActKillThread => ScmpAction::KillThread,
        Action::ScmpActKillProcess => ScmpAction::KillProcess,
        Action::ScmpActLog => ScmpAction::Log,
        Action::ScmpActTrace => ScmpAction::Trace(errno()?),
        Action::ScmpActTrap => ScmpAction::Trap,
        Action::ScmpActNotify => bail!(
            "SCMP_ACT_NOTIFY is not supported: a listener on the host cannot serve the guest's \
             kernel; choose another action"
        ),
    })
}

fn condition(argument: &LinuxSeccompArg) -> Result<ScmpArgCompare> {
    let (index, value) = (argument.index(), argument.value());
    ensure!(index < ARGUMENTS, "a system call has no argument with index {index}");
    let (operator, operand) = match argument.op() {
        Operator::ScmpCmpNe => (ScmpCompareOp::NotEqual, value),
        Operator::ScmpCmpLt => (ScmpCompareOp::Less, value),
        Operator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, value),
        Operator::ScmpCmpEq => (ScmpCompareOp::Equal, value),
        Operator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, value),
        Operator::ScmpCmpGt => (ScmpCompareOp::Greater, value),
        Operator::ScmpCmpMaskedEq => {
            (ScmpCompareOp::MaskedEqual(value), argument.value_two().unwrap_or(0))
        }
    };
    Ok(ScmpArgCompare::new(index.try_into()?, operator, operand))
}

/// The guest's architectures, each with the calls that are to fail with `ENOSYS`.
///
/// Those are the calls newer than any that a restrictive seccomp profile names: C libraries fall
/// back on older calls after `ENOSYS`, but not after `EPERM`. They also include all calls of the
/// [`ALIAS`], which the guest kernel lacks, unless the seccomp profile kills them by leaving it out.
fn architectures(seccomp_profile: &LinuxSeccomp) -> Vec<Architecture> {
    let permissive = [Action::ScmpActAllow, Action::ScmpActLog, Action::ScmpActTrace];
    let first_unknown = |architecture| {
        let names = seccomp_profile.syscalls().iter().flatten().flat_map(LinuxSyscall::names);
        names
            .filter(|_| !permissive.contains(&seccomp_profile.default_action()))
            .filter_map(|name| ScmpSyscall::from_name_by_arch(name, architecture).ok())
            .filter_map(|call| u32::try_from(call.as_raw_syscall()).ok())
            .max()
            .map_or(END_OF_CALLS, |newest| newest + 1)
    };
    let kills_alias = ALIAS.is_some_and(|alias| !lists(seccomp_profile, alias));
    let end = if kills_alias { END_OF_CALLS } else { u32::MAX };
    let mut all = vec![Architecture { audit: AUDIT_ARCH, unknown: first_unknown(NATIVE)..end }];
    let (listed_as, compat, audit) = COMPAT;
    if lists(seccomp_profile, listed_as) {
        all.push(Architecture { audit, unknown: first_unknown(compat)..u32::MAX });
    }
    all
}

#[cfg(test)]
mod tests;

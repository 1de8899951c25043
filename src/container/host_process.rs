//! The limits and rights of a sandbox's processes on the host.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, RawFd};

use agentvm_sys::fd;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit};
use rustix::thread::CapabilitySet;

use crate::plan::HostSize;

/// The name of the process that reports out-of-memory kills to the engine.
pub const OOM_REPORTER: &CStr = c"agentvm-oom";

pub fn host_size() -> HostSize {
    let info = rustix::system::sysinfo();
    let mib = |units: u64| u32::try_from((units * u64::from(info.mem_unit)) >> 20);
    let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize);
    let online = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
    // A cgroup at its limit is not swapped then.
    let never_swaps = || std::fs::read("/proc/sys/vm/swappiness").is_ok_and(|it| it == b"0\n");
    let swap = if info.totalswap == 0 || never_swaps() { 0 } else { info.totalswap };
    HostSize {
        memory_mib: mib(info.totalram).unwrap_or(u32::MAX),
        swap_mib: mib(swap).unwrap_or(u32::MAX),
        online_cpus: online.and_then(|count| count.try_into().ok()).unwrap_or(cpus),
        cpus,
    }
}

/// The file server may make devices and set file capabilities only if the container may.
pub fn file_server_capabilities(container: CapabilitySet) -> CapabilitySet {
    crate::fs::CAPABILITIES | container & (CapabilitySet::MKNOD | CapabilitySet::SETFCAP)
}

/// Settings that the sandbox's other processes inherit. The caller may lack the right to either.
pub fn tune_process(oom_score_adj: Option<i32>) {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    raise_descriptor_limit();
    if let Some(score) = oom_score_adj {
        let _ = std::fs::write("/proc/self/oom_score_adj", score.to_string());
    }
}

/// Lets a forked process that stays outside the sandbox outlive its command, under this name.
/// Engines wait for the end of the pipes that they gave the command.
pub fn detach(name: &CStr, keep: &[RawFd]) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    (0..3).try_for_each(|number| fd::place(null.as_fd(), number))?;
    drop(null);
    fd::close_all_except(keep)?;
    rustix::process::setsid()?;
    rustix::process::chdir("/")?;
    Ok(rustix::thread::set_name(name)?)
}

pub fn raise_descriptor_limit() {
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

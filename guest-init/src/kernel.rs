//! Wraps the raw system calls that only the guest makes, and the kernel's log.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use agentvm_protocol::spec::{Rlimit, Scheduler, SeccompFilter};
use agentvm_sys::check;
use rustix::thread::CpuSet;

/// Writes an error to the kernel's log, which reaches the host even when the control channel
/// does not.
pub fn log_error(error: &anyhow::Error) {
    let line = format!("<2>guest-init: {}\n", agentvm_sys::errors::one_line(error));
    let _ = std::fs::write("/dev/kmsg", line);
}

/// Mixes `seed` into the kernel's pool, and makes its generator start again from that.
pub fn reseed(seed: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    /// Linux's `rand_pool_info`, which carries entropy to the kernel.
    #[repr(C)]
    struct PoolInfo {
        bits: i32,
        len: i32,
        bytes: [u8; 32],
    }
    let random = File::open("/dev/urandom")?;
    let info = PoolInfo { bits: 256, len: 32, bytes: seed };
    // SAFETY: `info` is a `struct rand_pool_info` that holds the `len` bytes which it announces.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDADDENTROPY, &raw const info) })?;
    // SAFETY: this request takes no argument.
    check(unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) }).map(drop)
}

/// Makes the clock run faster than its oscillator by the fraction `rate`, of at most a tenth.
#[expect(clippy::cast_possible_truncation, reason = "both numbers are small, and rounded")]
pub fn set_clock_rate(rate: f64) -> io::Result<()> {
    /// In microseconds. Each one more adds 100 parts in a million, and `freq` adds the rest.
    const TICK: i64 = 10_000;
    let ppm = rate * 1e6;
    let microseconds = (ppm / 100.0).round();
    // SAFETY: a `timex` is only integers, for which zero is valid.
    let mut setting: libc::timex = unsafe { std::mem::zeroed() };
    setting.modes = libc::ADJ_TICK | libc::ADJ_FREQUENCY;
    setting.tick = TICK + microseconds as i64;
    setting.freq = ((ppm - microseconds * 100.0) * 65_536.0).round() as i64;
    // SAFETY: `setting` outlives the call.
    check(unsafe { libc::adjtimex(&raw mut setting) }).map(drop)
}

/// Binds this process and its children to the CPUs that are `chosen`.
pub fn use_cpus(chosen: impl Fn(usize) -> bool) -> io::Result<()> {
    let mut set = CpuSet::new();
    (0..CpuSet::MAX_CPU).filter(|&cpu| chosen(cpu)).for_each(|cpu| set.set(cpu));
    Ok(rustix::thread::sched_setaffinity(None, &set)?)
}

pub fn install_seccomp(filter: &SeccompFilter) -> io::Result<()> {
    set_filter(filter, 0).map(drop)
}

/// Installs a filter, and returns the descriptor on which the calls that it traps arrive.
pub fn install_seccomp_listener(filter: &SeccompFilter) -> io::Result<OwnedFd> {
    let listener = set_filter(filter, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?;
    // SAFETY: with that flag, the call returns a new descriptor.
    unsafe { agentvm_sys::fd::adopt(listener) }
}

pub fn receive_trapped_call(listener: BorrowedFd<'_>) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
    // SAFETY: the kernel fills one `seccomp_notif`, which outlives the call.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw mut call) }).map(|_| call)
}

pub fn continue_trapped_call(listener: BorrowedFd<'_>, id: u64) -> io::Result<()> {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().map_err(io::Error::other)?;
    let answer = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
    let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
    // SAFETY: the kernel reads one `seccomp_notif_resp`, which outlives the call.
    check(unsafe { libc::ioctl(listener.as_raw_fd(), request, &raw const answer) }).map(drop)
}

fn set_filter(filter: &SeccompFilter, more_flags: u64) -> io::Result<i64> {
    let program = libc::sock_fprog {
        len: filter.program.len().try_into().map_err(io::Error::other)?,
        filter: filter.program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: `program` points to `len` instructions of 8 bytes, which the kernel only reads.
    check(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            u64::from(filter.flags) | more_flags,
            &raw const program,
        )
    })
}

pub fn attach_device_filter(cgroup: BorrowedFd<'_>, instructions: &[u64]) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: i32 = 6;
    /// Lets a nested engine add rules of its own.
    const ALLOW_MULTI: i32 = 2;
    /// The part of Linux's `bpf_attr` that loads a program.
    #[repr(C)]
    struct Load {
        kind: u32,
        len: u32,
        instructions: *const u64,
        license: *const libc::c_char,
    }
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        len: instructions.len().try_into().map_err(io::Error::other)?,
        instructions: instructions.as_ptr(),
        license: c"Apache-2.0".as_ptr(),
    };
    // SAFETY: `load` is a prefix of `union bpf_attr`, and what it points to outlives the call.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>()) };
    // SAFETY: loading a program returns a new descriptor.
    let program: OwnedFd = unsafe { agentvm_sys::fd::adopt(fd) }?;
    let attach = [cgroup.as_raw_fd(), program.as_raw_fd(), ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: `attach` is a prefix of `union bpf_attr`, and holds no pointer.
    check(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_ATTACH, attach.as_ptr(), size_of_val(&attach))
    })
    .map(drop)
}

/// Has the BPF compiler set aside its memory, for as long as the returned socket is open. It fills
/// 2 MiB when it first runs, which a clone would otherwise do at its start and then own.
pub fn prepare_bpf_compiler() -> io::Result<UnixDatagram> {
    /// `BPF_RET | BPF_K`: drop the packet.
    const RETURN: u16 = 6;
    let socket = UnixDatagram::unbound()?;
    let mut instruction = libc::sock_filter { code: RETURN, jt: 0, jf: 0, k: 0 };
    let program = libc::sock_fprog { len: 1, filter: &raw mut instruction };
    let len = size_of_val(&program).try_into().map_err(io::Error::other)?;
    let (fd, value) = (socket.as_raw_fd(), (&raw const program).cast());
    // SAFETY: `value` is a `sock_fprog` of `len` bytes. It and its instruction outlive the call.
    check(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, len) })?;
    Ok(socket)
}

pub fn swap_on(device: &str) -> io::Result<()> {
    let device = std::ffi::CString::new(device)?;
    // SAFETY: the kernel only reads the path, which outlives the call.
    check(unsafe { libc::swapon(device.as_ptr(), 0) }).map(drop)
}

pub fn set_rlimit(limit: Rlimit) -> io::Result<()> {
    let value = libc::rlimit { rlim_cur: limit.soft, rlim_max: limit.hard };
    // SAFETY: the kernel only reads `value`.
    check(unsafe { libc::setrlimit(limit.resource, &raw const value) }).map(drop)
}

pub fn set_scheduler(scheduler: Scheduler) -> io::Result<()> {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>().try_into().map_err(io::Error::other)?,
        sched_policy: scheduler.policy,
        sched_flags: scheduler.flags,
        sched_nice: scheduler.nice,
        sched_priority: scheduler.priority,
        sched_runtime: scheduler.runtime,
        sched_deadline: scheduler.deadline,
        sched_period: scheduler.period,
    };
    // SAFETY: `attributes` states its own size, and outlives the call.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) }).map(drop)
}

pub fn set_io_priority(priority: i32) -> io::Result<()> {
    const WHO_PROCESS: i32 = 1;
    // SAFETY: the arguments are integers.
    check(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, priority) }).map(drop)
}

pub fn set_personality(persona: u64) -> io::Result<()> {
    // SAFETY: the argument is an integer.
    check(unsafe { libc::personality(persona) }).map(drop)
}

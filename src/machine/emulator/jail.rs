//! Executes QEMU in a jail, where it sees its program and the libraries, read-only, and the guest's
//! RAM.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use agentvm_sys::mount::{self, Attributes, Tree};
use anyhow::{Context, Result};
use libc::c_long;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::MountAttrFlags;
use rustix::thread::CapabilitySet;

use crate::arch;
use crate::jail::{self, LandlockPolicy, Syscalls};

pub const RAM: &str = "ram";
pub const FIRMWARE: &str = "firmware";

/// Where the dynamic linker looks. Not every host has each.
const LIBRARIES: [&str; 5] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"];

/// QEMU can make no socket and no process. Its own `-sandbox` takes `execve` away once it runs.
const SYSCALLS: &[c_long] = &[
    // Starting up.
    arch::syscalls::ACCESS,
    libc::SYS_execve,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_getcwd,
    libc::SYS_getdents64,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_getgid,
    libc::SYS_getuid,
    libc::SYS_lseek,
    libc::SYS_newfstatat,
    libc::SYS_openat,
    libc::SYS_pread64,
    libc::SYS_prctl,
    arch::syscalls::READLINK,
    libc::SYS_seccomp,
    libc::SYS_set_tid_address,
    libc::SYS_statx,
    libc::SYS_sysinfo,
    libc::SYS_uname,
    // Translated code, and the guest's memory.
    libc::SYS_fallocate,
    libc::SYS_ftruncate,
    libc::SYS_membarrier,
    libc::SYS_memfd_create,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    // The main loop.
    libc::SYS_clock_nanosleep,
    libc::SYS_dup,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    arch::syscalls::EPOLL_WAIT,
    libc::SYS_eventfd2,
    libc::SYS_fcntl,
    libc::SYS_gettimeofday,
    libc::SYS_pipe2,
    arch::syscalls::POLL,
    libc::SYS_ppoll,
    libc::SYS_signalfd4,
    // The sockets that it is given.
    libc::SYS_getpeername,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_readv,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_writev,
];

/// An unattached file system for the jail's root, and the file in it that holds the guest's RAM.
pub fn make_root(ram_size: usize) -> Result<(OwnedFd, File)> {
    let size = format!("size={}", ram_size + (4 << 20));
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    let options = jail::labels::mount_options(&["mode=700", &size]);
    let root = mount::create("tmpfs", &options, attributes)?;
    let create = |name| {
        let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC;
        rustix::fs::openat(&root, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
    };
    create(FIRMWARE)?.write_all(&arch::boot::firmware())?;
    let ram = create(RAM)?;
    ram.set_len(ram_size as u64)?;
    Ok((root, ram))
}

/// Enters the jail and becomes QEMU. Returns only if that fails.
pub fn execute(program: &Path, arguments: &[String], root: OwnedFd) -> anyhow::Error {
    let mut command = Command::new(program);
    command.args(arguments).env_clear();
    let mut visible: Vec<PathBuf> = LIBRARIES.iter().map(PathBuf::from).collect();
    // A QEMU from outside the distribution brings its libraries, and has no /proc to find them by.
    if let Some(prefix) = program.ancestors().nth(2)
        && let own = prefix.join("lib")
        && !visible.contains(&own)
    {
        command.env("LD_LIBRARY_PATH", &own);
        visible.push(own);
    }
    visible.retain(|path| path.exists());
    visible.push(program.into());

    let own_process = [std::process::id()];
    let syscalls =
        (Syscalls::basic().allow_threads().allow(SYSCALLS).allow(arch::syscalls::LINKER))
            .allow_when(libc::SYS_tgkill, 0, &own_process)
            .allow_when(libc::SYS_prlimit64, 0, &[0]);
    let restrict = |()| {
        jail::restrict(CapabilitySet::empty(), LandlockPolicy::ReadOnlyBut(RAM.as_ref()), syscalls)
    };
    match enter(root, &visible).and_then(restrict) {
        Ok(()) => anyhow::Error::new(command.exec()).context(format!("run {}", program.display())),
        Err(error) => error,
    }
}

fn enter(writable: OwnedFd, visible: &[PathBuf]) -> Result<()> {
    let read_only = Attributes {
        set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
        recursive: true,
        ..Attributes::default()
    };
    jail::enter_mount_namespace()?;
    let mut mounts = Vec::new();
    for path in visible {
        let bound = mount::clone(CWD, path, true).and_then(|fd| read_only.apply(&fd).map(|()| fd));
        let bound = bound.with_context(|| format!("bind {}", path.display()))?;
        Tree::new(writable.as_fd()).make(path, mount::is_directory(&bound)?)?;
        mounts.push((path.as_path(), bound));
    }

    // The root is a read-only copy of the mount through which RAM is open. To be copied, that mount
    // must be attached somewhere.
    mount::attach(&writable, mount::locate("/dev")?)?;
    mounts.push((RAM.as_ref(), mount::clone(&writable, RAM, false)?));
    let root = mount::clone(&writable, "", false)?;
    read_only.apply(&root)?;
    jail::pivot_into(root)?;
    Ok(mounts
        .into_iter()
        .try_for_each(|(path, bound)| mount::attach(bound, mount::locate(path)?))?)
}

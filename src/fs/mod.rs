//! The file server, which answers the guest's FUSE requests over any transport.
//!
//! It serves one tree, the container's view of files. The guest is hostile, so every name is one
//! checked component, every operation goes by descriptor, and every table has a limit.
//! `docs/files.md` describes what the guest sees.

mod server;

mod job;

mod dispatch;

mod ops;
mod request_log;
mod state;

mod change_recorder;
mod locks;
mod notifications;
mod tree;

pub mod undo_log;

mod placeholder;

mod change;
pub mod copy;
mod hide;
mod journal;
mod meta;
mod sockets;

mod path;

mod pending;
mod pool;
mod retries;

mod descriptors;
mod inode_numbers;
mod message;
mod nodes;
mod owner;
mod status;
mod watch;

mod name;
mod table;
pub mod wire;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::Mode;
use rustix::thread::CapabilitySet;

use crate::arch;
use crate::jail::Syscalls;

pub use change_recorder::{ChangeRecorder, NewSegment, ShareOptions};
pub use copy::FileState;
pub use hide::HidePatterns;
pub use job::{Accepted, BacklogJob, Job, Outcome};
pub use journal::Journal;
pub use meta::timestamps;
pub use owner::Owner;
pub use path::{Found, TreePath};
pub use pending::PendingRequests;
pub use placeholder::{CopyRecord, ReviewedMount};
pub use pool::{Pool, Queue};
pub use server::Server;
pub use sockets::{NamedPath, RelayCommand, SocketOptions};
pub use state::State;
pub use status::FileStatus;

/// The directory tree that a file server exports, with the descriptors and options that it needs.
pub struct Share {
    /// The root of the view.
    pub root: OwnedFd,
    /// The serving process's `/proc/self/fd`, through which a checked descriptor is reopened.
    pub own_descriptors: OwnedFd,
    /// Carries a byte to the guest whenever notifications wait for it.
    pub service: UnixStream,
    pub share_options: ShareOptions,
}

/// Lets the server act for any of the guest's users. `MKNOD` and `SETFCAP` are the spec's to grant.
pub const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

/// The system calls that the server makes. It reads its own limits, and never another process's.
pub fn syscalls() -> Syscalls {
    Syscalls::basic().allow(SYSCALLS).allow_when(libc::SYS_prlimit64, 0, &[0])
}

const SYSCALLS: &[libc::c_long] = &[
    libc::SYS_capget,
    libc::SYS_capset,
    libc::SYS_copy_file_range,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_fallocate,
    libc::SYS_fanotify_init,
    libc::SYS_fanotify_mark,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchownat,
    libc::SYS_fcntl,
    libc::SYS_fdatasync,
    libc::SYS_flock,
    libc::SYS_fsetxattr,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_fsync,
    libc::SYS_ftruncate,
    libc::SYS_getdents64,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_getxattr,
    libc::SYS_inotify_add_watch,
    libc::SYS_inotify_init1,
    libc::SYS_inotify_rm_watch,
    libc::SYS_linkat,
    libc::SYS_listxattr,
    libc::SYS_llistxattr,
    libc::SYS_lseek,
    libc::SYS_memfd_create,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_name_to_handle_at,
    libc::SYS_openat,
    libc::SYS_openat2,
    libc::SYS_pread64,
    libc::SYS_preadv2,
    libc::SYS_pwrite64,
    libc::SYS_pwritev2,
    libc::SYS_readlinkat,
    libc::SYS_removexattr,
    arch::syscalls::RENAMEAT,
    libc::SYS_renameat2,
    libc::SYS_sendto,
    libc::SYS_setfsgid,
    libc::SYS_setfsuid,
    libc::SYS_setxattr,
    libc::SYS_statx,
    libc::SYS_symlinkat,
    libc::SYS_syncfs,
    libc::SYS_timerfd_create,
    libc::SYS_timerfd_settime,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
];

/// Sets what a server needs of its process: no umask, since the guest sends its own, and
/// `own_descriptors` as the working directory, since xattr and inotify calls take only paths.
pub fn prepare_process(own_descriptors: BorrowedFd<'_>) -> io::Result<()> {
    rustix::process::umask(Mode::empty());
    rustix::process::fchdir(own_descriptors)?;
    // Once a process has threads, each growth of its descriptor table waits for an RCU grace
    // period. Growing it now is free, and failing to is harmless.
    drop(rustix::io::fcntl_dupfd_cloexec(own_descriptors, 1000));
    Ok(())
}

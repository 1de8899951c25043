//! Forks the relay's process and puts it in its jail.

use std::io::PipeWriter;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Mutex;

use agentvm_sys::mount::{self, Tree};
use agentvm_sys::process::Child;
use anyhow::{Context, Result};
use libc::c_long;
use nix::sys::signal::SigSet;
use rustix::thread::CapabilitySet;

use super::access::Access;
use super::files::SocketFiles;
use super::mounts::{LOCATE, Mount, MountTable, Shared};
use super::registry::Registry;
use super::serve::serve;
use crate::arch;
use crate::fs::{HidePatterns, TreePath};
use crate::jail::{self, LandlockPolicy, Syscalls};

/// To stand for any of the guest's users, whose rights the guest has judged.
const CAPABILITIES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

const SYSCALLS: &[c_long] = &[
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_capget,
    libc::SYS_capset,
    libc::SYS_connect,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    arch::syscalls::EPOLL_WAIT,
    libc::SYS_eventfd2,
    libc::SYS_fchdir,
    libc::SYS_fchmod,
    libc::SYS_fcntl,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_getsockopt,
    libc::SYS_listen,
    libc::SYS_ppoll,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_setresgid,
    libc::SYS_setresuid,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_statx,
    libc::SYS_unlinkat,
];

/// The rules, files and sockets that a relay is started with.
#[derive(Debug)]
pub struct RelayConfig {
    pub mounts: Vec<Mount>,
    pub hidden: HidePatterns,
    pub access: Access,
    pub registry: Registry,
    /// Where the file server and `agentvm debug` connect.
    pub commands: UnixListener,
    /// Leads to the firewall, under a profile.
    pub audit: Option<UnixStream>,
}

/// Forks the relay into a jail in `view`, before the guest runs. The broker sends it `links`, and it
/// writes `notices` for the container's log.
pub fn spawn(
    config: RelayConfig,
    view: &Path,
    links: UnixStream,
    notices: PipeWriter,
) -> Result<Child> {
    let RelayConfig { mounts, hidden, access, registry, commands, audit } = config;
    let table = MountTable::new(view, &mounts, hidden).context("find the mounts' sockets")?;
    links.set_nonblocking(true)?;
    commands.set_nonblocking(true)?;
    rustix::io::ioctl_fionbio(&notices, true)?;
    let run = move || {
        rustix::thread::set_name(c"agentvm-sockets")?;
        // Signals are the monitor's business. A write that would raise one fails instead.
        SigSet::all().thread_block()?;
        // A server would take them for the caller's. A user namespace may forbid this.
        let _ = nix::unistd::setgroups(&[]);
        let own_descriptors = crate::machine::pivot_into_view(view)?;
        let numbered = mounts.iter().filter_map(numbered_socket).collect();

        let own = [links.as_fd(), commands.as_fd(), notices.as_fd(), own_descriptors.as_fd()];
        let all =
            own.into_iter().chain(registry.descriptors()).chain(audit.iter().map(AsFd::as_fd));
        let descriptors: Vec<_> = all.map(|fd| fd.as_raw_fd()).collect();
        let syscalls = (Syscalls::basic().allow(SYSCALLS).allow_threads())
            .allow_when(libc::SYS_openat, 2, &[LOCATE.bits()])
            .allow_when(libc::SYS_socket, 0, &[libc::AF_UNIX.cast_unsigned()])
            .allow_when(libc::SYS_unshare, 0, &[libc::CLONE_FS.cast_unsigned()]);
        jail::seal(&descriptors, CAPABILITIES, LandlockPolicy::Sockets, syscalls)?;

        let (audit, noticed) = (audit.map(Mutex::new), Mutex::default());
        let files = SocketFiles {
            mounts: table,
            access,
            registry,
            own_descriptors,
            audit,
            notices,
            noticed,
        };
        serve(files, numbered, links, commands)
    };
    let child = agentvm_sys::process::fork(|| run().context("the socket relay failed").map(|()| 0));
    child.context("start the socket relay")
}

/// The number of a socket that is mounted by name, and its path in the view with no link in it.
fn numbered_socket(mount: &Mount) -> Option<(u16, TreePath)> {
    let Some(Shared::Socket { number, .. }) = mount.shared else { return None };
    let socket = Tree::new(mount::locate("/").ok()?.as_fd()).find(&mount.destination).ok()?;
    let path = std::fs::read_link(socket.as_raw_fd().to_string()).ok()?;
    Some((number, TreePath::from_path(&path).ok()?))
}

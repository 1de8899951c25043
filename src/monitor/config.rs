//! Defines what a monitor is started with, and what its jail must let it keep.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use agentvm_protocol::StreamId;
use agentvm_protocol::spec::Container;
use agentvm_sys::signal::Signals;

use super::{HostClock, HostMemory, HostProcesses, OomReports, Streams, exec_proxy};
use crate::jail::Syscalls;

/// Says how the monitor's container comes to exist: newly made, restored from a checkpoint, or
/// brought later from a snapshot.
pub enum StartMode {
    Create {
        container: Box<Container>,
        is_booting: bool,
    },
    /// The guest comes from a checkpoint, with its container running.
    Restore,
    /// There is no machine until a command brings one from a snapshot.
    AwaitMachine,
}

/// The sockets, streams and processes that a monitor is started with.
pub struct MonitorConfig {
    pub start_mode: StartMode,
    pub control: UnixStream,
    /// The command that made the sandbox, which waits to hear that the container exists.
    pub creator: UnixStream,
    pub listener: UnixListener,
    pub signals: Signals,
    pub streams: Streams,
    /// The sockets of the file server and the broker, which lead to their agents in the guest.
    pub services: Vec<(StreamId, UnixStream)>,
    /// Takes each later guest's sockets to the broker.
    pub broker_reconnect: UnixStream,
    /// A pipe with the socket relay's lines for the container's log.
    pub notices: Option<OwnedFd>,
    pub host_processes: HostProcesses,
    pub host_memory: Option<HostMemory>,
    pub host_clock: HostClock,
    /// Present if our cgroup has a memory limit.
    pub oom_reports: Option<OomReports>,
    /// After this, the container is killed.
    pub lifetime: Option<Duration>,
}

impl MonitorConfig {
    pub fn descriptors(&self) -> Vec<RawFd> {
        let Self { control, creator, listener, signals, streams, services, host_processes, .. } =
            self;
        let own = [
            control.as_fd(),
            creator.as_fd(),
            listener.as_fd(),
            signals.as_fd(),
            self.host_clock.descriptor(),
            host_processes.log.as_fd(),
        ];
        let services = services.iter().map(|(_, socket)| socket.as_fd());
        let services = services.chain([self.broker_reconnect.as_fd()]);
        let all =
            own.into_iter().chain(streams.as_fds()).chain(services).chain(host_processes.pidfds());
        let all = all.chain(self.oom_reports.as_ref().map(OomReports::descriptor));
        let all = all.chain(self.host_memory.as_ref().map(HostMemory::descriptor));
        let all = all.chain(self.notices.as_ref().map(AsFd::as_fd));
        all.map(|fd| fd.as_raw_fd()).collect()
    }
}

/// Nothing here takes a path, so the view that the monitor is pivoted into is out of its reach.
pub fn syscalls() -> Syscalls {
    #[expect(clippy::cast_possible_truncation, reason = "a request's number has 32 bits")]
    let window_size = libc::TIOCGWINSZ as u32;
    exec_proxy::syscalls()
        .allow(&[libc::SYS_accept4, libc::SYS_fcntl, libc::SYS_fstat, libc::SYS_setsockopt])
        .allow(&[libc::SYS_pread64, libc::SYS_shutdown, libc::SYS_wait4])
        .allow(&[libc::SYS_pidfd_open, libc::SYS_pidfd_send_signal])
        .allow_when(libc::SYS_socketpair, 0, &[libc::AF_UNIX.cast_unsigned()])
        .allow_when(libc::SYS_ioctl, 1, &[window_size])
}

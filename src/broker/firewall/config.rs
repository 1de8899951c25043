//! Defines what the firewall is started with, and the jail that the broker needs to run it.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::Result;
use libc::c_long;
use rustix::process::DumpableBehavior;
use rustix::thread::CapabilitySet;
use rustls::pki_types::CertificateDer;

use crate::arch;
use crate::audit::{Log, TrafficCounters};
use crate::jail::{self, LandlockPolicy, Syscalls};
use crate::policy::{Policy, RuleChange};

const SYSCALLS: &[c_long] = &[
    libc::SYS_epoll_create1,
    arch::syscalls::EPOLL_WAIT,
    libc::SYS_eventfd2,
    libc::SYS_fcntl,
    libc::SYS_ftruncate,
    libc::SYS_ppoll,
    libc::SYS_pwrite64,
    libc::SYS_writev,
];

/// The rules, files and sockets that the firewall needs to enforce a profile. The command prepares
/// it, and it holds no secret.
#[derive(Debug)]
pub struct FirewallConfig {
    pub profile: String,
    pub policy: Policy,
    /// What the owner has changed in earlier runs of the container.
    pub changes: Vec<RuleChange>,
    /// The engine's fixed names.
    pub hosts: Vec<(String, IpAddr)>,
    /// For the servers that the inspector dials.
    pub roots: Vec<CertificateDer<'static>>,
    pub log: Log,
    pub counters: TrafficCounters,
    /// Where [`FirewallRequest`](super::control::FirewallRequest)s come.
    pub commands: UnixListener,
    /// Where [`SecretMessage`](super::control::SecretMessage)s come, if the profile intercepts
    /// anything.
    pub secret_reader: Option<UnixStream>,
    /// Where to ask for a snapshot, if the profile wants one at each turn.
    pub snapshotter: Option<UnixStream>,
    /// Brings the socket relay's entries for the audit log, if there is a relay.
    pub socket_relay: Option<UnixStream>,
}

impl FirewallConfig {
    /// [`jail::seal`], with what the firewall needs as well.
    pub(in crate::broker) fn seal(
        &self,
        mut descriptors: Vec<RawFd>,
        capabilities: CapabilitySet,
        syscalls: Syscalls,
    ) -> Result<()> {
        descriptors.extend([self.counters.descriptor(), self.commands.as_raw_fd()]);
        descriptors.extend(
            self.log.descriptors().chain(self.secret_reader.as_ref().map(AsRawFd::as_raw_fd)),
        );
        descriptors.extend(self.snapshotter.as_ref().map(AsRawFd::as_raw_fd));
        descriptors.extend(self.socket_relay.as_ref().map(AsRawFd::as_raw_fd));
        // A core dump would hold the secrets.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        #[expect(clippy::cast_possible_truncation, reason = "a request's number has 32 bits")]
        let non_blocking = libc::FIONBIO as u32;
        let unix = libc::AF_UNIX.cast_unsigned();
        let syscalls =
            syscalls.allow(SYSCALLS).allow_threads().allow_when(libc::SYS_socketpair, 0, &[unix]);
        jail::seal(
            &descriptors,
            capabilities,
            LandlockPolicy::Closed,
            syscalls.allow_when(libc::SYS_ioctl, 1, &[non_blocking]),
        )
    }
}

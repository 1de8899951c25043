//! Enforces a profile. Without one, none of this runs.
//!
//! The [`Firewall`] stands at the two places where traffic leaves the event loop, and decides what an
//! address can decide. Whatever takes a name, a request or a secret goes to the gateway, a second
//! thread that reads the guest's bytes and dials for it.

pub mod authority;
pub mod control;
mod datagrams;
mod dns;
mod examine;
mod gateway;
mod http;
mod judge;
mod pass;
mod sniff;
mod stream;
mod upstream;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use libc::c_long;
use rustix::event::EventfdFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::DumpableBehavior;
use rustix::thread::CapabilitySet;
use rustls::pki_types::CertificateDer;
use tokio::sync::Semaphore;

use self::datagrams::Standings;
use self::gateway::Job;
use self::judge::{Attempt, Judge};
pub use self::pass::Pass;
use super::packet::Flow;
use super::sockets;
use crate::audit::{Log, Outcome, TrafficCounters, TrafficKind};
use crate::jail::{self, LandlockPolicy, Syscalls};
use crate::policy::{Policy, RuleChange, WEB_PORTS, is_internal};

const DNS_PORT: u16 = 53;
/// Docker's resolver, which also listens on ports of its own choosing there.
const DOCKER_RESOLVER: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 11));
/// A blocked connection to one of these is accepted, so that an HTTP client can be told why.
const HTTP_PORTS: [u16; 6] = [80, 443, 8000, 8080, 8443, 8888];
const MAX_CONNECTIONS: usize = 1024;
const MAX_QUERIES: usize = 256;

const SYSCALLS: &[c_long] = &[
    libc::SYS_epoll_create1,
    libc::SYS_epoll_wait,
    libc::SYS_eventfd2,
    libc::SYS_fcntl,
    libc::SYS_ftruncate,
    libc::SYS_ppoll,
    libc::SYS_pwrite64,
    libc::SYS_writev,
];

/// All that the command gives the broker for a profile. It holds no secret.
#[derive(Debug)]
pub struct FirewallConfig {
    pub profile: String,
    pub policy: Policy,
    /// What the owner has changed in earlier runs of the container.
    pub changes: Vec<RuleChange>,
    /// The engine's fixed names.
    pub hosts: Vec<(String, IpAddr)>,
    /// For the servers that the gateway dials.
    pub roots: Vec<CertificateDer<'static>>,
    pub log: Log,
    pub counters: TrafficCounters,
    /// Where [`control::FirewallRequest`]s come.
    pub commands: UnixListener,
    /// Where [`control::SecretMessage`]s come, if the profile intercepts anything.
    pub secret_reader: Option<UnixStream>,
}

impl FirewallConfig {
    /// [`jail::seal`], with what the gate needs as well.
    pub(super) fn seal(
        &self,
        mut descriptors: Vec<RawFd>,
        capabilities: CapabilitySet,
        syscalls: Syscalls,
    ) -> Result<()> {
        descriptors.extend([self.counters.descriptor(), self.commands.as_raw_fd()]);
        descriptors.extend(
            self.log.descriptors().chain(self.secret_reader.as_ref().map(AsRawFd::as_raw_fd)),
        );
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

pub struct Firewall {
    judge: Arc<Judge>,
    jobs: tokio::sync::mpsc::UnboundedSender<Job>,
    /// These bound the jobs.
    connections: Arc<Semaphore>,
    queries: Arc<Semaphore>,
    answers: mpsc::Receiver<(Flow, Vec<u8>)>,
    /// Readable when there are answers.
    bell: Arc<OwnedFd>,
    standings: Standings,
}

impl Firewall {
    /// Starts the gateway's thread.
    pub fn start(config: FirewallConfig) -> Result<Self> {
        let FirewallConfig {
            profile,
            policy,
            changes,
            hosts,
            roots,
            log,
            counters,
            commands,
            secret_reader,
        } = config;
        let judge = Arc::new(Judge::new(profile, policy, log, counters));
        judge.amend(&changes);
        let (jobs, inbox) = tokio::sync::mpsc::unbounded_channel();
        let (outbox, answers) = mpsc::channel();
        let bell = Arc::new(rustix::event::eventfd(0, EventfdFlags::NONBLOCK)?);
        let answer = {
            let bell = Arc::clone(&bell);
            move |flow, message| {
                // Both fail only once the event loop has gone.
                let _ = outbox.send((flow, message));
                let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
            }
        };
        let resolver = dns::Resolver::new(Arc::clone(&judge), hosts);
        let parts = gateway::Parts {
            judge: Arc::clone(&judge),
            resolver,
            roots,
            commands,
            secret_reader,
            inbox,
        };
        gateway::spawn(parts, answer)?;
        Ok(Self {
            standings: Standings::new(&judge),
            judge,
            jobs,
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            queries: Arc::new(Semaphore::new(MAX_QUERIES)),
            answers,
            bell,
        })
    }

    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// The socket for a new connection: to its peer, with a pass, or else to the gateway.
    /// `is_own` says that the peer's address is one of the namespace's.
    pub fn dial(&self, flow: Flow, is_own: bool) -> Result<(OwnedFd, Option<Pass>), Errno> {
        let (judge, peer) = (&self.judge, flow.peer);
        if peer.port() == DNS_PORT {
            return self.hand_over(peer);
        }
        let attempt = judge.identify(TrafficKind::Tcp, peer);
        let verdict = judge.weigh_at(&attempt, is_own);
        if verdict.outcome == Outcome::Allow && !self.must_look_inside(&attempt) {
            let pass =
                judge.record(&attempt, &verdict).and_then(|()| Pass::new(judge, &attempt, false));
            let pass = pass.map_err(|_| Errno::CONNREFUSED)?;
            return Ok((sockets::dial(flow)?, Some(pass)));
        }
        // A closed port of the container's own must stay a refusal.
        if verdict.passes() || !is_own && HTTP_PORTS.contains(&peer.port()) {
            return self.hand_over(peer);
        }
        let _ = judge.record(&attempt, &verdict);
        Err(Errno::CONNREFUSED)
    }

    /// Whether the name or the requests in an allowed connection could still change its fate.
    fn must_look_inside(&self, attempt: &Attempt) -> bool {
        let (judge, peer) = (&self.judge, attempt.peer);
        if judge.intercepts(attempt) || judge.proxy_for(attempt).is_some() {
            return true;
        }
        let denies_names = judge.rules().deny.has_names();
        // No stranger shares a service's address.
        let is_service = attempt.name.as_ref().is_some_and(|name| name.is_local());
        if is_service && (is_internal(peer.ip()) || !denies_names) {
            return false;
        }
        let names_matter = match WEB_PORTS.contains(&peer.port()) {
            true => denies_names || judge.has_authority,
            false => denies_names && !is_internal(peer.ip()),
        };
        names_matter || judge.weigh(&attempt.nameless()).outcome != Outcome::Allow
    }

    fn hand_over(&self, peer: SocketAddr) -> Result<(OwnedFd, Option<Pass>), Errno> {
        let permit = Arc::clone(&self.connections).try_acquire_owned();
        let permit = permit.map_err(|_| Errno::CONNREFUSED)?;
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, sockets::FLAGS, None)?;
        let job = Job::Connection { guest: theirs.into(), peer, permit };
        self.jobs.send(job).map_err(|_| Errno::CONNREFUSED)?;
        Ok((ours, None))
    }
}

#[expect(deprecated, reason = "ring has no post-quantum key exchange, as docs/policy.md says")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

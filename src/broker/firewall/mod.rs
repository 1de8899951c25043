//! Enforces a profile's network rules. Without a profile, none of this runs.
//!
//! The [`Firewall`] stands at the two places where traffic leaves the event loop, and decides what
//! an address can decide. Whatever takes a name, a request or a secret goes to the inspector, a
//! second thread that reads the guest's bytes and dials for it.

mod allowed;
mod approvals;
mod attempt;
pub mod authority;
mod config;
pub mod control;
mod crypto;
mod datagrams;
mod dialer;
mod dns;
mod evaluator;
mod http;
mod inspector;
mod inspector_thread;
mod mask;
mod secret_store;
mod sniff;
mod stream;
mod turns;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use rustix::event::EventfdFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};
use smoltcp::wire::IpProtocol;
use tokio::sync::Semaphore;

pub use self::allowed::AllowedConnection;
use self::attempt::Attempt;
pub use self::config::FirewallConfig;
use self::datagrams::DatagramFilter;
use self::evaluator::RuleEvaluator;
use self::inspector_thread::{InspectorConfig, Job};
use super::frame::LOOPBACK;
use super::nic::Outbox;
use super::packet::{DNS_PORT, Flow, IcmpError, Packet, udp_header};
use super::sockets;
use crate::audit::{Outcome, TrafficKind};
use crate::policy::{WEB_PORTS, is_internal};

/// A blocked connection to one of these is accepted, so that an HTTP client can be told why.
const HTTP_PORTS: [u16; 6] = [80, 443, 8000, 8080, 8443, 8888];
const MAX_CONNECTIONS: usize = 1024;
const MAX_QUERIES: usize = 256;
const MAX_QUERY_LEN: usize = 1232;

/// Decides whether each connection and datagram of the guest's may leave, and passes to the
/// inspector those that an address cannot decide.
pub struct Firewall {
    evaluator: Arc<RuleEvaluator>,
    jobs: tokio::sync::mpsc::UnboundedSender<Job>,
    /// These bound the jobs.
    connections: Arc<Semaphore>,
    queries: Arc<Semaphore>,
    answers: mpsc::Receiver<(Flow, Vec<u8>)>,
    /// Readable when there are answers.
    answers_ready: Arc<OwnedFd>,
    datagrams: DatagramFilter,
    /// Whether requests to models are to be noticed.
    has_turns: bool,
}

impl Firewall {
    /// Starts the inspector's thread.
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
            snapshotter,
            socket_relay,
        } = config;
        let has_turns = snapshotter.is_some();
        let evaluator = Arc::new(RuleEvaluator::new(profile, policy, log, counters));
        evaluator.set_rule_changes(&changes);
        let (jobs, inbox) = tokio::sync::mpsc::unbounded_channel();
        let (outbox, answers) = mpsc::channel();
        let answers_ready = Arc::new(rustix::event::eventfd(0, EventfdFlags::NONBLOCK)?);
        let answer = {
            let answers_ready = Arc::clone(&answers_ready);
            move |flow, message| {
                // Both fail only once the event loop has gone.
                let _ = outbox.send((flow, message));
                let _ = rustix::io::write(&answers_ready, &1u64.to_ne_bytes());
            }
        };
        let resolver = dns::Resolver::new(Arc::clone(&evaluator), hosts);
        let config = InspectorConfig {
            evaluator: Arc::clone(&evaluator),
            resolver,
            roots,
            commands,
            secret_reader,
            snapshotter,
            socket_relay,
            inbox,
        };
        inspector_thread::spawn(config, answer)?;
        Ok(Self {
            datagrams: DatagramFilter::new(Arc::clone(&evaluator)),
            evaluator,
            jobs,
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            queries: Arc::new(Semaphore::new(MAX_QUERIES)),
            answers,
            answers_ready,
            has_turns,
        })
    }

    pub(super) fn answers_ready(&self) -> BorrowedFd<'_> {
        self.answers_ready.as_fd()
    }

    /// The socket for a new connection: straight to its peer, or else to the inspector.
    /// `is_own` says that the peer's address is one of the namespace's.
    pub fn dial(
        &self,
        flow: Flow,
        is_own: bool,
    ) -> Result<(OwnedFd, Option<AllowedConnection>), Errno> {
        let (evaluator, peer) = (&self.evaluator, flow.peer);
        if peer.port() == DNS_PORT {
            return self.send_to_inspector(peer);
        }
        let attempt = evaluator.identify(TrafficKind::Tcp, peer);
        let verdict = evaluator.evaluate_direct(&attempt, is_own);
        if verdict.outcome == Outcome::Allow && !self.needs_inspection(&attempt) {
            let allowed = evaluator
                .record(&attempt, &verdict)
                .and_then(|()| AllowedConnection::new(evaluator, &attempt, false));
            let allowed = allowed.map_err(|_| Errno::CONNREFUSED)?;
            return Ok((sockets::dial(flow)?, Some(allowed)));
        }
        // A closed port of the container's own must stay a refusal.
        let has_more_to_say =
            HTTP_PORTS.contains(&peer.port()) || evaluator.may_ask(&attempt, &verdict);
        if verdict.passes() || !is_own && has_more_to_say {
            return self.send_to_inspector(peer);
        }
        let _ = evaluator.record(&attempt, &verdict);
        Err(Errno::CONNREFUSED)
    }

    /// Whether the name or the requests in an allowed connection could still change its fate.
    fn needs_inspection(&self, attempt: &Attempt) -> bool {
        let (evaluator, peer) = (&self.evaluator, attempt.peer);
        if evaluator.intercepts(attempt)
            || evaluator.proxy_for(attempt).is_some()
            || evaluator.is_unresolved(attempt)
        {
            return true;
        }
        let denies_names = evaluator.rules().deny.has_names();
        // No stranger shares a service's address.
        let is_service = attempt.name.as_ref().is_some_and(|name| name.is_local());
        if is_service && (is_internal(peer.ip()) || !denies_names) {
            return false;
        }
        let names_matter = match WEB_PORTS.contains(&peer.port()) {
            true => denies_names || evaluator.has_authority || self.has_turns,
            false => denies_names && !is_internal(peer.ip()),
        };
        names_matter || evaluator.evaluate(&attempt.without_name()).outcome != Outcome::Allow
    }

    fn send_to_inspector(
        &self,
        peer: SocketAddr,
    ) -> Result<(OwnedFd, Option<AllowedConnection>), Errno> {
        let Ok(permit) = Arc::clone(&self.connections).try_acquire_owned() else {
            log::debug!(
                target: "network",
                "firewall {peer}: at the limit of {MAX_CONNECTIONS} inspected connections",
            );
            return Err(Errno::CONNREFUSED);
        };
        log::trace!(target: "network", "firewall {peer}: passing the connection to the inspector");
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, sockets::FLAGS, None)?;
        let job = Job::Connection { guest: theirs.into(), peer, permit };
        self.jobs.send(job).map_err(|_| Errno::CONNREFUSED)?;
        Ok((ours, None))
    }

    /// Whether a datagram may be sent. If not, it has been answered or refused.
    pub(super) fn filter_datagram(
        &mut self,
        outbox: &mut Outbox,
        packet: &Packet<'_>,
        (flow, payload): (Flow, &[u8]),
        is_own: bool,
    ) -> bool {
        let is_udp = packet.protocol == IpProtocol::Udp;
        if is_udp && flow.peer.port() == DNS_PORT {
            if let Ok(permit) = Arc::clone(&self.queries).try_acquire_owned()
                && payload.len() <= MAX_QUERY_LEN
            {
                let _ = self.jobs.send(Job::Query { flow, message: payload.to_vec(), permit });
            } else {
                log::debug!(
                    target: "network",
                    "dns: dropped a query of {} bytes: too long, or too many at once",
                    payload.len(),
                );
            }
            return false;
        }
        let passes = self.datagrams.admit(is_udp, flow, payload.len(), is_own);
        if !passes {
            // Prohibited; or on the loopback, that nothing listens there.
            let (kind, code) = match (flow.peer.is_ipv4(), flow.link == LOOPBACK) {
                (true, false) => (3, 13),
                (true, true) => (3, 3),
                (false, false) => (1, 1),
                (false, true) => (1, 4),
            };
            let icmp_error = IcmpError { from: flow.peer.ip(), kind, code, detail: 0 };
            icmp_error.send(outbox, flow.link, flow.to_peer(packet.protocol), &packet.payload[..8]);
        }
        passes
    }

    /// Notes a UDP datagram that has come for the guest. `is_bound` says that the guest listens on
    /// that port.
    pub(super) fn note_inbound(&mut self, flow: Flow, len: usize, is_bound: bool) {
        self.datagrams.note_inbound(flow, len, is_bound);
    }

    /// Withdraws the questions of a guest that has gone.
    pub(super) fn forget_guest(&self) {
        // This fails only if the inspector has ended, and then so does the broker.
        let _ = self.jobs.send(Job::ForgetGuest);
    }

    /// Passes the inspector's DNS answers to the guest.
    pub(super) fn on_dns_answers(&mut self, outbox: &mut Outbox) {
        let _ = rustix::io::read(&self.answers_ready, &mut [0; 8]);
        for (flow, message) in self.answers.try_iter() {
            if let Some(header) = udp_header(flow.peer, flow.guest, message.len()) {
                flow.to_guest(IpProtocol::Udp).send(outbox, flow.link, header, &message);
            }
        }
    }
}

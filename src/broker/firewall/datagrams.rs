//! UDP and ping at the gate. DNS is answered here, whichever server it was sent to.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smoltcp::wire::IpProtocol;
use tokio::sync::watch;

use super::gateway::Job;
use super::judge::Judge;
use super::{DNS_PORT, Firewall};
use crate::audit::{TrafficCounter, TrafficKind};
use crate::broker::frame::LOOPBACK;
use crate::broker::nic::Outbox;
use crate::broker::packet::{Complaint, Flow, Packet, udp_header};
use crate::policy::Rules;

const MAX_PEERS: usize = 4096;
/// A stream of datagrams is logged once in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
/// For how long the guest may answer a peer that has sent to a port which it has bound.
const ANSWER_TIME: Duration = Duration::from_secs(180);
const MAX_QUERY_LEN: usize = 1232;

pub struct Standings {
    rules: watch::Receiver<Rules>,
    /// When each peer was last logged, with its meter if it is allowed. A ping's port is 0.
    peers: HashMap<(bool, SocketAddr), (Instant, Option<TrafficCounter>)>,
    /// By the guest's port and the caller's address.
    callers: HashMap<(u16, SocketAddr), Instant>,
}

impl Standings {
    pub fn new(judge: &Judge) -> Self {
        Self { rules: judge.watch(), peers: HashMap::new(), callers: HashMap::new() }
    }
}

impl Firewall {
    /// Whether a datagram may be sent. If not, it has been answered or refused.
    pub fn screen(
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
            }
            return false;
        }
        let passes = self.admit(is_udp, flow, payload.len(), is_own);
        if !passes {
            // Prohibited; or on the loopback, that nothing listens there.
            let (kind, code) = match (flow.peer.is_ipv4(), flow.link == LOOPBACK) {
                (true, false) => (3, 13),
                (true, true) => (3, 3),
                (false, false) => (1, 1),
                (false, true) => (1, 4),
            };
            let complaint = Complaint { from: flow.peer.ip(), kind, code, detail: 0 };
            complaint.send(outbox, flow.link, flow.to_peer(packet.protocol), &packet.payload[..8]);
        }
        passes
    }

    fn admit(&mut self, is_udp: bool, flow: Flow, len: usize, is_own: bool) -> bool {
        let Self { judge, standings: Standings { rules, peers, callers }, .. } = self;
        if rules.has_changed().unwrap_or(true) || peers.len() >= MAX_PEERS {
            rules.mark_unchanged();
            peers.clear();
        }
        let known = peers.get(&(is_udp, flow.peer)).filter(|it| it.0.elapsed() < LOG_INTERVAL);
        if let Some((_, Some(counter))) = known {
            counter.add(len, 0);
            return true;
        }
        let attempt =
            judge.identify(if is_udp { TrafficKind::Udp } else { TrafficKind::Ping }, flow.peer);
        let verdict = judge.weigh_at(&attempt, is_own);
        let called = callers.get(&(flow.guest.port(), flow.peer)).filter(|_| is_udp);
        if called.is_some_and(|at| at.elapsed() < ANSWER_TIME) && !verdict.is_by_deny_rule() {
            return true;
        }
        if !verdict.passes() && known.is_some() {
            return false;
        }
        let is_logged = judge.record(&attempt, &verdict).is_ok();
        let counter =
            (is_logged && verdict.passes()).then(|| judge.counter(&attempt).ok()).flatten();
        let passes = counter.as_ref().inspect(|counter| counter.add(len, 0)).is_some();
        peers.insert((is_udp, flow.peer), (Instant::now(), counter));
        passes
    }

    /// A UDP datagram has come for the guest. `is_bound` says that it listens on that port.
    pub fn hear(&mut self, flow: Flow, len: usize, is_bound: bool) {
        let Standings { peers, callers, .. } = &mut self.standings;
        if let Some((_, Some(counter))) = peers.get(&(true, flow.peer)) {
            counter.add(0, len);
        } else if is_bound {
            if callers.len() >= MAX_PEERS {
                callers.clear();
            }
            callers.insert((flow.guest.port(), flow.peer), Instant::now());
        }
    }

    /// Passes the gateway's DNS answers to the guest.
    pub fn on_bell(&mut self, outbox: &mut Outbox) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        for (flow, message) in self.answers.try_iter() {
            if let Some(header) = udp_header(flow.peer, flow.guest, message.len()) {
                flow.to_guest(IpProtocol::Udp).send(outbox, flow.link, header, &message);
            }
        }
    }
}

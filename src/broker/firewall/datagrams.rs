//! Applies the rules to UDP and ping.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::evaluator::RuleEvaluator;
use crate::audit::{TrafficCounter, TrafficKind};
use crate::broker::packet::Flow;
use crate::policy::Rules;

const MAX_PEERS: usize = 4096;
/// A stream of datagrams is logged once in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
/// For how long the guest may answer a peer that has sent to a port which it has bound.
const ANSWER_TIME: Duration = Duration::from_secs(180);

/// Decides which UDP datagrams and pings may leave. It caches the verdict on each peer, and lets
/// the guest answer a peer that sent first.
pub struct DatagramFilter {
    evaluator: Arc<RuleEvaluator>,
    rules: watch::Receiver<Rules>,
    /// When each peer was last logged, with its counter if it is allowed. A ping's port is 0.
    peers: HashMap<(bool, SocketAddr), (Instant, Option<TrafficCounter>)>,
    /// By the guest's port and the caller's address.
    callers: HashMap<(u16, SocketAddr), Instant>,
}

impl DatagramFilter {
    pub fn new(evaluator: Arc<RuleEvaluator>) -> Self {
        Self { rules: evaluator.watch(), peers: HashMap::new(), callers: HashMap::new(), evaluator }
    }

    /// Whether a datagram of `len` bytes may leave. One that does is counted.
    pub fn admit(&mut self, is_udp: bool, flow: Flow, len: usize, is_own: bool) -> bool {
        let Self { evaluator, rules, peers, callers } = self;
        if rules.has_changed().unwrap_or(true) || peers.len() >= MAX_PEERS {
            rules.mark_unchanged();
            peers.clear();
        }
        let known = peers.get(&(is_udp, flow.peer)).filter(|it| it.0.elapsed() < LOG_INTERVAL);
        if let Some((_, Some(counter))) = known {
            counter.add(len, 0);
            return true;
        }
        let attempt = evaluator
            .identify(if is_udp { TrafficKind::Udp } else { TrafficKind::Ping }, flow.peer);
        let verdict = evaluator.evaluate_direct(&attempt, is_own);
        let called = callers.get(&(flow.guest.port(), flow.peer)).filter(|_| is_udp);
        if called.is_some_and(|at| at.elapsed() < ANSWER_TIME) && !verdict.is_by_deny_rule() {
            return true;
        }
        if !verdict.passes() && known.is_some() {
            return false;
        }
        let is_logged = evaluator.record(&attempt, &verdict).is_ok();
        let counter =
            (is_logged && verdict.passes()).then(|| evaluator.counter(&attempt).ok()).flatten();
        let passes = counter.as_ref().inspect(|counter| counter.add(len, 0)).is_some();
        peers.insert((is_udp, flow.peer), (Instant::now(), counter));
        passes
    }

    /// A UDP datagram has come for the guest. `is_bound` says that it listens on that port.
    pub fn note_inbound(&mut self, flow: Flow, len: usize, is_bound: bool) {
        let Self { peers, callers, .. } = self;
        if let Some((_, Some(counter))) = peers.get(&(true, flow.peer)) {
            counter.add(0, len);
        } else if is_bound {
            if callers.len() >= MAX_PEERS {
                callers.clear();
            }
            callers.insert((flow.guest.port(), flow.peer), Instant::now());
        }
    }
}

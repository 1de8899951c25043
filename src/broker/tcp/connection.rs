//! Runs the state machine of one TCP connection with the guest.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, sockopt};
use rustix::time::ClockId;

use super::downstream::{Content, Downstream};
use super::segment::{Control, DEFAULT_SEGMENT_SIZE, MAX_PAYLOAD, Segment, Seq};
use super::upstream::{self, Upstream};
use crate::broker::context::Context;
use crate::broker::limits::Budget;
use crate::broker::packet::Flow;
use crate::broker::sockets;

const WINDOW_SCALE: u8 = 4;
const FIRST_TIMEOUT: Duration = Duration::from_millis(250);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);
/// About two minutes. An open connection never times out, since the guest may be paused.
const HANDSHAKE_RETRIES: u32 = 9;
/// One opens the window, and three duplicates make the guest resend without waiting.
const ACKS_TO_RESTART_SENDER: usize = 4;

/// How far a connection has come, from its handshake to its close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The guest's SYN waits until the host's connection is made or refused.
    Connecting,
    /// We have sent a SYN-ACK.
    SynAckSent,
    /// We have sent a SYN, for a connection accepted on the host.
    SynSent,
    Open,
    Closed,
}

/// Joins one TCP connection with the guest to one stream socket on the host.
pub struct Connection {
    pub flow: Flow,
    /// Whether it is in the queue of senders.
    pub has_turn: bool,
    pub owes_ack: bool,
    socket: OwnedFd,
    is_readable: bool,
    phase: Phase,
    up: Upstream,
    down: Downstream,
    /// The guest's SYN, which says how to read and size its segments.
    syn: Option<Segment>,
    last_heard: Instant,
    /// When we began to wait for the guest, and how often we have asked again since.
    waiting_since: Instant,
    retries: u32,
}

/// Grows with time, so that a guest socket in TIME-WAIT takes the connection for a new one.
fn initial_seq() -> Seq {
    let now = rustix::time::clock_gettime(ClockId::Monotonic);
    let nanoseconds = now.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(now.tv_nsec);
    Seq(0) + usize::try_from(nanoseconds >> 6).unwrap_or_default()
}

impl Connection {
    /// For a guest's `syn`, while `socket` connects.
    pub fn outbound(cx: &Context, flow: Flow, socket: OwnedFd, syn: Segment) -> Self {
        let mut connection = Self::new(cx, flow, socket, Phase::Connecting);
        connection.synchronize(syn);
        connection
    }

    /// For a `socket` that the host has accepted.
    pub fn inbound(cx: &mut Context, flow: Flow, socket: OwnedFd) -> Self {
        let mut connection = Self::new(cx, flow, socket, Phase::SynSent);
        connection.send_syn(cx);
        connection
    }

    fn new(cx: &Context, flow: Flow, socket: OwnedFd, phase: Phase) -> Self {
        Self {
            flow,
            has_turn: false,
            owes_ack: false,
            socket,
            is_readable: false,
            phase,
            up: Upstream::default(),
            down: Downstream::new(initial_seq() + 1),
            syn: None,
            last_heard: cx.now,
            waiting_since: cx.now,
            retries: 0,
        }
    }

    fn synchronize(&mut self, syn: Segment) {
        self.up.next = syn.seq + 1;
        self.syn = Some(syn);
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Closed
            || self.up.is_finished() && self.down.has_ended() && self.down.is_settled()
    }

    /// Where the data from the guest and the data to it have got to. A FIN is not data.
    pub fn progress(&self) -> (Seq, Seq) {
        let data_end = |next: Seq, has_ended| if has_ended { next.previous() } else { next };
        (
            data_end(self.up.next, self.up.is_finished()),
            data_end(self.down.next, self.down.has_ended()),
        )
    }

    /// Whether `segment` shows that the guest has forgotten this connection and begun another.
    pub fn is_superseded_by(&self, segment: &Segment) -> bool {
        segment.opens() && self.syn.is_some_and(|syn| syn.seq != segment.seq)
    }

    /// Ends the connection, with a reset for the host's side.
    pub fn abandon(&mut self) {
        sockets::reset_on_close(&self.socket);
        self.phase = Phase::Closed;
    }

    pub fn on_segment(&mut self, cx: &mut Context, budget: &Budget, segment: Segment, data: &[u8]) {
        let acks_our_syn = segment.ack == Some(self.down.next);
        match (self.phase, segment.control) {
            (Phase::SynSent, Control::Rst) if acks_our_syn => {
                log::debug!(
                    target: "network", "tcp {}: the guest refused the connection", self.flow
                );
                self.abandon();
            }
            (Phase::SynSent, Control::Rst) => {}
            (Phase::SynSent, Control::Syn) if acks_our_syn => {
                self.synchronize(segment);
                self.down.acknowledge(self.down.next, segment.window.into(), false);
                self.open(cx);
                self.owes_ack = true;
            }
            // An earlier connection lingers in the guest, until this reset.
            (Phase::SynSent, _) => {
                segment.refuse(&mut cx.outbox, self.flow);
                self.send_syn(cx);
            }
            (_, Control::Rst) if self.is_in_window(segment.seq) => {
                log::trace!(target: "network", "tcp {}: reset by the guest", self.flow);
                self.abandon();
            }
            (Phase::SynAckSent, Control::Syn) => self.send_syn(cx),
            (Phase::Open, Control::Syn) => self.owes_ack = true,
            (Phase::Connecting | Phase::Closed, _) | (_, Control::Rst) => {}
            (Phase::SynAckSent, _) if !acks_our_syn => segment.refuse(&mut cx.outbox, self.flow),
            (Phase::SynAckSent, _) => {
                self.open(cx);
                self.exchange(cx, budget, segment, data);
            }
            (Phase::Open, _) => self.exchange(cx, budget, segment, data),
        }
        self.last_heard = cx.now;
    }

    fn is_in_window(&self, seq: Seq) -> bool {
        let distance = seq.since(self.up.next).or(self.up.next.since(seq));
        distance.is_some_and(|distance| distance <= 2 * upstream::WINDOW)
    }

    fn open(&mut self, cx: &Context) {
        log::trace!(target: "network", "tcp {}: established", self.flow);
        self.phase = Phase::Open;
        self.begin_waiting(cx);
    }

    fn exchange(&mut self, cx: &mut Context, budget: &Budget, segment: Segment, data: &[u8]) {
        let Some(ack) = segment.ack else { return };
        let is_last = segment.control == Control::Fin;
        let is_bare = data.is_empty() && !is_last;
        let window = usize::from(segment.window) << self.guest_window_scale().unwrap_or(0);
        let outcome = self.down.acknowledge(ack, window, is_bare);
        if outcome.progress {
            self.begin_waiting(cx);
        }
        if outcome.loss {
            self.resend(cx);
        }

        if is_bare {
            if segment.seq.is_before(self.up.next) {
                self.answer_probe(cx);
            }
        } else if self.up.receive(&self.socket, budget, segment.seq, data, is_last) {
            self.owes_ack = true;
            self.pass_on_failure(cx);
        } else {
            // At once, since the guest counts these to detect a loss.
            self.send_ack(cx);
        }
    }

    /// Our answer says nothing of the real peer, so the socket takes up the probing.
    fn answer_probe(&mut self, cx: &Context) {
        self.owes_ack = true;
        if self.up.window() == upstream::WINDOW {
            // A Unix socket refuses, and needs none.
            let _ = sockets::keep_alive(&self.socket, cx.now - self.last_heard);
        }
    }

    pub fn on_socket_event(&mut self, cx: &mut Context, events: EventFlags) {
        let has_failed = events.contains(EventFlags::ERR);
        let failure = has_failed.then(|| sockopt::socket_error(&self.socket).flatten().err());
        let failure = failure.flatten();
        self.is_readable |= events.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR);

        if self.phase == Phase::Connecting {
            match (failure, self.syn) {
                // A peer that accepted and then hung up may have said something first.
                (None | Some(Errno::CONNRESET | Errno::PIPE), _) | (_, None) => {
                    self.phase = Phase::SynAckSent;
                    self.begin_waiting(cx);
                    self.send_syn(cx);
                }
                (Some(errno), Some(syn)) => {
                    log::debug!(target: "network", "tcp {}: cannot connect: {errno}", self.flow);
                    syn.report_failure(&mut cx.outbox, self.flow, errno);
                    self.phase = Phase::Closed;
                }
            }
        }
        self.up.failure = self.up.failure.or(failure);
        if self.phase == Phase::Open {
            self.flush(cx);
        }
    }

    fn flush(&mut self, cx: &mut Context) {
        let was_starved = self.up.is_starved();
        self.owes_ack |= self.up.flush(&self.socket);
        if was_starved && !self.up.is_starved() {
            log::trace!(
                target: "network", "tcp {}: the buffers had run out, and have room again", self.flow
            );
            (0..ACKS_TO_RESTART_SENDER).for_each(|_| self.send_ack(cx));
        }
        self.pass_on_failure(cx);
    }

    /// The guest hears of a failed socket only after the bytes that the socket still holds.
    fn pass_on_failure(&mut self, cx: &mut Context) {
        if self.up.failure.is_some() {
            self.is_readable = true;
            if self.down.has_ended() {
                self.reset(cx);
            }
        }
    }

    fn has_more_for_guest(&self) -> bool {
        self.phase == Phase::Open && self.is_readable && !self.down.has_ended()
    }

    pub fn can_send(&self, budget: &Budget) -> bool {
        self.has_more_for_guest() && self.down.room(budget, self.segment_size()) > 0
    }

    /// Moves one packet's worth from the socket to the guest.
    pub fn take_turn(&mut self, cx: &mut Context, budget: &Budget) {
        if !self.can_send(budget) {
            return;
        }
        let mut bytes = Vec::with_capacity(self.down.room(budget, self.segment_size()));
        let space = rustix::buffer::spare_capacity(&mut bytes);
        match (rustix::net::recv(&self.socket, space, RecvFlags::empty()), self.up.failure) {
            (Err(Errno::AGAIN), None) => self.is_readable = false,
            // EPIPE says that the peer ended its stream properly before it went.
            (Ok((0, _)), None | Some(Errno::PIPE)) => {
                self.send_new(cx, None);
                self.pass_on_failure(cx);
            }
            (Ok((0, _)) | Err(_), _) => self.reset(cx),
            (Ok(_), _) => self.send_new(cx, Some(Rc::new(budget.hold(bytes)))),
        }
    }

    /// When to send something again, or to probe, if the guest stays silent.
    pub fn deadline(&self) -> Option<Instant> {
        let time_limit = match self.phase {
            Phase::Connecting | Phase::Closed => return None,
            // A guest forgets a closed socket without a word, and then only a probe finds out.
            Phase::Open if self.down.is_settled() && !self.has_more_for_guest() => {
                self.up.is_finished().then_some(LONGEST_TIMEOUT)?
            }
            _ => (FIRST_TIMEOUT * (1 << self.retries.min(8))).min(LONGEST_TIMEOUT),
        };
        Some(self.waiting_since + time_limit)
    }

    pub fn on_deadline(&mut self, cx: &mut Context) {
        self.waiting_since = cx.now;
        // The guest is not reading, so it is behind, and has lost nothing.
        if cx.outbox.is_congested() {
            return;
        }
        self.retries = self.retries.saturating_add(1);
        match self.phase {
            Phase::Open if self.down.is_settled() => {
                self.send(cx, Control::None, self.down.next.previous(), None);
            }
            Phase::Open => {
                self.down.begin_recovery();
                self.resend(cx);
            }
            _ if self.retries > HANDSHAKE_RETRIES => {
                log::debug!(
                    target: "network", "tcp {}: the guest did not finish the handshake", self.flow
                );
                self.abandon();
            }
            _ => self.send_syn(cx),
        }
    }

    fn begin_waiting(&mut self, cx: &Context) {
        self.waiting_since = cx.now;
        self.retries = 0;
    }

    fn guest_window_scale(&self) -> Option<u8> {
        self.syn?.window_scale
    }

    fn segment_size(&self) -> u16 {
        let size = self.syn.and_then(|syn| syn.max_segment_size);
        size.unwrap_or(DEFAULT_SEGMENT_SIZE).clamp(1, MAX_PAYLOAD)
    }

    fn send_syn(&mut self, cx: &mut Context) {
        let may_scale = self.syn.is_none_or(|syn| syn.window_scale.is_some());
        let syn = Segment {
            window: u16::MAX,
            window_scale: may_scale.then_some(WINDOW_SCALE),
            max_segment_size: Some(MAX_PAYLOAD),
            ..Segment::new(Control::Syn, self.down.next.previous(), self.syn.map(|_| self.up.next))
        };
        syn.send(&mut cx.outbox, self.flow, self.segment_size(), None);
    }

    pub fn send_ack(&mut self, cx: &mut Context) {
        self.send(cx, Control::None, self.down.next, None);
    }

    pub fn reset(&mut self, cx: &mut Context) {
        log::debug!(
            target: "network",
            "tcp {}: reset{}",
            self.flow,
            self.up.failure.map(|errno| format!(": {errno}")).unwrap_or_default(),
        );
        self.send(cx, Control::Rst, self.down.next, None);
        self.abandon();
    }

    fn send_new(&mut self, cx: &mut Context, content: Content) {
        if self.down.is_settled() {
            self.begin_waiting(cx);
        }
        let seq = self.down.push(content.clone());
        self.send_content(cx, seq, content);
    }

    fn resend(&mut self, cx: &mut Context) {
        if let Some((seq, content)) = self.down.oldest() {
            log::trace!(
                target: "network", "tcp {}: sending a segment to the guest again", self.flow
            );
            self.send_content(cx, seq, content);
        }
    }

    fn send_content(&mut self, cx: &mut Context, seq: Seq, content: Content) {
        let control = if content.is_some() { Control::Psh } else { Control::Fin };
        self.send(cx, control, seq, content);
    }

    fn send(&mut self, cx: &mut Context, control: Control, seq: Seq, data: Content) {
        let scale = self.guest_window_scale().map_or(0, |_| WINDOW_SCALE);
        let window = u16::try_from(self.up.window() >> scale).unwrap_or(u16::MAX);
        let segment = Segment { window, ..Segment::new(control, seq, Some(self.up.next)) };
        segment.send(&mut cx.outbox, self.flow, self.segment_size(), data);
        self.owes_ack = false;
    }
}

//! Keeps account of a connection's bytes from the host to the guest. It does no I/O.
//!
//! They stay in the socket until the guest has room, and are then kept until it acknowledges them.
//! The NIC loses nothing, so there is no congestion control; but the guest itself may drop packets.

use std::collections::VecDeque;
use std::rc::Rc;

use super::segment::{MAX_PAYLOAD, Seq};
use crate::broker::limits::{Budget, Chunk};

const MAX_IN_FLIGHT: usize = 1 << 20;
/// What a connection with nothing in flight may send even when others have spent the budget.
const ALLOWANCE: usize = 512;
const DUPLICATES_THAT_MEAN_LOSS: u8 = 3;

/// What a segment carries: some bytes, or else the end of the stream.
pub type Content = Option<Rc<Chunk>>;

/// Says whether a TCP acknowledgment showed progress, and whether it showed a lost segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AckOutcome {
    pub progress: bool,
    pub loss: bool,
}

/// The sending half of a TCP connection with the guest: its window, and the segments that are not
/// yet acknowledged.
pub struct Downstream {
    pub next: Seq,
    acknowledged: Seq,
    window: usize,
    in_flight: VecDeque<(Seq, Content)>,
    has_ended: bool,
    duplicates: u8,
    /// Where the stream stood at the last loss. Until the guest is past it, duplicates may be
    /// echoes of our own resending (RFC 6582).
    recovery_point: Option<Seq>,
}

fn len(content: &Content) -> usize {
    content.as_ref().map_or(1, |chunk| chunk.len())
}

impl Downstream {
    pub fn new(first: Seq) -> Self {
        Self {
            next: first,
            acknowledged: first,
            window: 0,
            in_flight: VecDeque::new(),
            has_ended: false,
            duplicates: 0,
            recovery_point: None,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn is_settled(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// How many bytes to send now. Rather than dribble, waits for the acknowledgment that is due.
    pub fn room(&self, budget: &Budget, segment_size: u16) -> usize {
        let in_flight = self.next.since(self.acknowledged).unwrap_or_default();
        let open = self.window.min(MAX_IN_FLIGHT).saturating_sub(in_flight).min(MAX_PAYLOAD.into());
        if self.is_settled() {
            return open.min(budget.left().max(ALLOWANCE));
        }
        let room = open.min(budget.left());
        if room < segment_size.into() { 0 } else { room }
    }

    /// Returns the sequence number to send `content` with.
    pub fn push(&mut self, content: Content) -> Seq {
        let seq = self.next;
        self.next = seq + len(&content);
        self.has_ended = content.is_none();
        self.in_flight.push_back((seq, content));
        seq
    }

    /// `is_bare` says that the segment carried nothing else.
    pub fn acknowledge(&mut self, ack: Seq, window: usize, is_bare: bool) -> AckOutcome {
        let (Some(taken), Some(_)) = (ack.since(self.acknowledged), self.next.since(ack)) else {
            return AckOutcome::default();
        };
        let is_duplicate = taken == 0 && is_bare && window == self.window && !self.is_settled();
        let progress = taken > 0 || window > self.window;
        self.acknowledged = ack;
        self.window = window;
        let arrived = |(seq, content): &mut (Seq, Content)| !ack.is_before(*seq + len(content));
        while self.in_flight.pop_front_if(arrived).is_some() {}
        self.recovery_point.take_if(|point| point.is_before(ack));

        if taken > 0 {
            self.duplicates = 0;
            return AckOutcome {
                progress,
                loss: self.recovery_point.is_some_and(|at| ack.is_before(at)),
            };
        }
        self.duplicates = self.duplicates.saturating_add(is_duplicate.into());
        let loss = is_duplicate && self.duplicates == DUPLICATES_THAT_MEAN_LOSS;
        if loss && self.recovery_point.is_none() {
            self.begin_recovery();
            return AckOutcome { progress, loss };
        }
        AckOutcome { progress, loss: false }
    }

    /// Until all that is now in flight has arrived, each acknowledgment will point at a gap.
    pub fn begin_recovery(&mut self) {
        self.recovery_point = Some(self.next);
    }

    pub fn oldest(&self) -> Option<(Seq, Content)> {
        self.in_flight.front().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn sending(chunks: usize, budget: &Budget) -> Downstream {
        let mut stream = Downstream::new(Seq(0));
        stream.acknowledge(Seq(0), 60_000, true);
        for _ in 0..chunks {
            stream.push(Some(Rc::new(budget.hold(vec![0; 1000]))));
        }
        stream
    }

    #[test]
    fn three_duplicates_mean_loss_and_each_partial_acknowledgment_means_more() {
        let mut stream = sending(5, &Budget::new(1 << 20));
        let mut loss = |ack| stream.acknowledge(Seq(ack), 60_000, true).loss;
        assert_eq!([loss(0), loss(0), loss(0), loss(0)], [false, false, true, false]);
        assert_eq!([loss(2000), loss(5000)], [true, false]);
    }

    #[test]
    fn a_spent_budget_stops_busy_connections_but_not_quiet_ones() {
        let budget = Budget::new(5000);
        let (busy, quiet) = (sending(5, &budget), sending(0, &budget));
        assert_eq!((busy.room(&budget, 1460), quiet.room(&budget, 1460)), (0, ALLOWANCE));
    }

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(64))]

        #[test]
        fn no_acknowledgment_loses_a_byte_or_unbounds_the_flight(
            start: i32,
            acks in prop::collection::vec((-9000..200_000, 0..1_usize << 30, any::<bool>()), 0..80),
        ) {
            let budget = Budget::new(4 << 20);
            let mut stream = Downstream::new(Seq(start));
            for (step, window, is_wild) in acks {
                let step = if is_wild { i32::wrapping_mul(step, 1 << 20) } else { step };
                stream.acknowledge(Seq(stream.acknowledged.0.wrapping_add(step)), window, true);
                let room = stream.room(&budget, 1460);
                if room > 0 {
                    stream.push(Some(Rc::new(budget.hold(vec![0; room]))));
                }
                prop_assert!(stream.next.since(stream.acknowledged).unwrap() <= MAX_IN_FLIGHT);
                let kept_from = stream.oldest().map_or(stream.next, |(seq, _)| seq);
                prop_assert!(!stream.acknowledged.is_before(kept_from));
            }
        }
    }
}

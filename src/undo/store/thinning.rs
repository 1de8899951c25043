//! Decides which turns to keep, with no I/O.

/// This many of the newest turns are all kept.
const DENSE: u32 = 32;
/// The most segments of the undo log that turns keep. A rewind opens them all.
pub const MAX_SEGMENTS: usize = 2000;

/// Whether a turn stays on the list. Past the dense ones, the gaps double each time that the age
/// does, so the list grows with the logarithm of the number of turns.
pub fn is_kept(number: u32, newest: u32) -> bool {
    let age = newest.saturating_sub(number);
    number.is_multiple_of((age / DENSE + 1).next_power_of_two())
}

/// How many bytes turns may take: half of the limit, and half of what the disk would have free
/// without them. So they give way as the disk fills.
pub fn allowance(limit: u64, free: u64, held: u64) -> u64 {
    limit.min(free.saturating_add(held)) / 2
}

/// The segments of the undo log that count against the turns' [`allowance`].
#[derive(Clone, Debug)]
pub struct Held {
    /// Each one's number and size, oldest first.
    pub segments: Vec<(u32, u64)>,
    /// From this number on, other snapshots need them too, so dropping turns frees nothing.
    pub pinned_from: u32,
}

impl Held {
    pub fn size(&self) -> u64 {
        self.segments.iter().map(|&(_, size)| size).sum()
    }

    /// The number before which segments must go, with the turns that need them. That leaves half of
    /// the allowance for the next turn, unless the segments from `latest` on need more themselves.
    pub fn first_kept(&self, allowance: u64, latest: u32) -> u32 {
        let mut total = 0;
        for (count, &(number, size)) in self.segments.iter().rev().enumerate() {
            total += size;
            let most = if number >= latest { allowance } else { allowance / 2 };
            if number < self.pinned_from && (total > most || count >= MAX_SEGMENTS) {
                return number + 1;
            }
        }
        0
    }

    /// Whether one more segment of this size fits beside those that cannot be freed.
    pub fn can_pin(&self, size: u64, allowance: u64) -> bool {
        let pinned = self.segments.iter().filter(|&&(number, _)| number >= self.pinned_from);
        pinned.clone().count() < MAX_SEGMENTS
            && pinned.map(|&(_, size)| size).sum::<u64>() + size <= allowance
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn held(sizes: &[u64], pinned_from: u32) -> Held {
        Held { segments: (1..).zip(sizes.iter().copied()).collect(), pinned_from }
    }

    fn after_thinning(mut held: Held, allowance: u64, latest: u32) -> Held {
        let first = held.first_kept(allowance, latest);
        held.segments.retain(|&(number, _)| number >= first);
        held
    }

    #[test]
    fn a_flood_of_turns_leaves_few_segments_and_a_short_list() {
        let left = after_thinning(held(&[1; 3 * MAX_SEGMENTS], u32::MAX), u64::MAX, 0);
        assert_eq!(left.segments.len(), MAX_SEGMENTS);
        assert!(!Held { pinned_from: 0, ..left }.can_pin(0, u64::MAX));
        assert!((0..=100_000).filter(|&number| is_kept(number, 100_000)).count() < 250);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn recent_turns_are_all_kept_and_older_ones_have_gaps_in_proportion(newest in 0..3000u32) {
            let kept: Vec<_> = (0..=newest).filter(|&number| is_kept(number, newest)).collect();
            prop_assert_eq!((kept[0], kept[kept.len() - 1]), (0, newest));
            for pair in kept.windows(2) {
                prop_assert!(pair[1] - pair[0] <= 1.max(4 * (newest - pair[0]) / DENSE));
                prop_assert!(pair[1] - pair[0] == 1 || newest - pair[0] >= DENSE);
            }
        }

        #[test]
        fn a_turn_that_has_been_dropped_is_never_wanted_again(
            number in 0..5000u32, age in 0..5000u32, more in 0..5000u32,
        ) {
            prop_assert!(is_kept(number, number + age) || !is_kept(number, number + age + more));
        }

        #[test]
        fn what_is_left_fits_the_allowance_and_no_more_goes_than_must(
            sizes in prop::collection::vec(0..100u64, 0..30),
            allowance in 0..1500u64,
            latest in 1..32u32,
        ) {
            let left = after_thinning(held(&sizes, u32::MAX), allowance, latest);
            let only_latest = left.segments.iter().all(|&(number, _)| number >= latest);
            let most = if only_latest { allowance } else { allowance / 2 };
            prop_assert!(left.size() <= most);
            if let Some(dropped) = (sizes.len() - left.segments.len()).checked_sub(1) {
                let most = if dropped + 1 >= latest as usize { allowance } else { allowance / 2 };
                prop_assert!(left.size() + sizes[dropped] > most);
            }
        }

        #[test]
        fn a_segment_that_another_snapshot_needs_never_goes(
            sizes in prop::collection::vec(0..100u64, 0..30),
            allowance in 0..300u64,
            (latest, pinned_from) in (1..32u32, 1..32u32),
        ) {
            prop_assert!(held(&sizes, pinned_from).first_kept(allowance, latest) <= pinned_from);
        }

        #[test]
        fn turns_leave_as_much_of_the_disk_free_as_they_take(
            (limit, free, held) in (0..1000u64, 0..1000u64, 0..1000u64),
        ) {
            let allowance = allowance(limit, free, held);
            prop_assert!(allowance <= limit / 2 && allowance <= free + held - allowance);
        }
    }
}

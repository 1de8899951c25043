//! Keeps a set of byte ranges, and finds the gaps in it.

use std::collections::BTreeMap;
use std::ops::Range;

/// A set of byte ranges, kept as each range's end by its start. No two touch.
#[derive(Debug, Default)]
pub struct RangeSet(BTreeMap<u64, u64>);

impl RangeSet {
    /// The parts of `range` that are not in the set.
    pub fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        if range.is_empty() {
            return Vec::new();
        }
        let before = self.0.range(..range.start).next_back();
        let (mut gaps, mut next) = (Vec::new(), range.start);
        for (&start, &end) in before.into_iter().chain(self.0.range(range.clone())) {
            gaps.push(next..start);
            next = next.max(end);
        }
        gaps.push(next..range.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    pub fn insert(&mut self, Range { mut start, mut end }: Range<u64>) {
        while let Some((&other, &other_end)) = self.0.range(..=end).next_back()
            && other_end >= start
        {
            self.0.remove(&other);
            (start, end) = (start.min(other), end.max(other_end));
        }
        self.0.insert(start, end);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn gaps_are_what_was_never_inserted(
            all in prop::collection::vec((0..40u64, 1..9u64), 0..12),
        ) {
            let (mut ranges, mut bits) = (RangeSet::default(), 0u64);
            for (start, len) in all {
                let range = start..start + len;
                let missing: Vec<_> = range.clone().filter(|bit| bits >> bit & 1 == 0).collect();
                let gaps = ranges.gaps(range.clone());
                prop_assert_eq!(gaps.into_iter().flatten().collect::<Vec<_>>(), missing);
                ranges.insert(range);
                bits |= ((1 << len) - 1) << start;
            }
        }
    }
}

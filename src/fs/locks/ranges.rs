//! Tracks the byte ranges that one holder has locked.

use agentvm_sys::record_lock::{Kind, Range};

/// The byte ranges that one holder has locked in a file, each shared or exclusive.
#[derive(Clone, Default)]
pub struct LockedRanges(Vec<(Kind, Range)>);

impl LockedRanges {
    pub fn as_slice(&self) -> &[(Kind, Range)] {
        &self.0
    }

    /// Replaces whatever is held in `range`, as `fcntl` does.
    pub fn set(&mut self, kind: Kind, mut range: Range) {
        let mut kept = Vec::with_capacity(self.0.len() + 2);
        for &(held_kind, held) in &self.0 {
            let touches = held.start <= range.end + 1 && range.start <= held.end + 1;
            if held_kind == kind && touches {
                range = Range { start: range.start.min(held.start), end: range.end.max(held.end) };
                continue;
            }
            if held.start < range.start {
                kept.push((held_kind, Range { end: held.end.min(range.start - 1), ..held }));
            }
            if held.end > range.end {
                kept.push((held_kind, Range { start: held.start.max(range.end + 1), ..held }));
            }
        }
        kept.extend((kind != Kind::Unlocked).then_some((kind, range)));
        self.0 = kept;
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
        fn agrees_with_a_lock_for_each_byte(
            steps in prop::collection::vec((0..3, 0..16usize, 0..16usize), 0..20),
        ) {
            let (mut ranges, mut bytes) = (LockedRanges::default(), [Kind::Unlocked; 16]);
            for (kind, a, b) in steps {
                let (kind, start, end) = (Kind::from_raw(kind).unwrap(), a.min(b), a.max(b));
                ranges.set(kind, Range::new(start as u64, end as u64).unwrap());
                bytes[start..=end].fill(kind);
            }
            let runs = bytes.chunk_by(|a, b| a == b).filter(|run| run[0] != Kind::Unlocked);
            prop_assert_eq!(ranges.as_slice().len(), runs.count());
            for (byte, expected) in (0..).zip(bytes) {
                let held =
                    ranges.as_slice().iter().find(|(_, it)| (it.start..=it.end).contains(&byte));
                prop_assert_eq!(held.map_or(Kind::Unlocked, |held| held.0), expected);
            }
        }
    }
}

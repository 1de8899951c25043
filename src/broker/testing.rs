//! What the broker's unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Makes a property test try the same few cases on every run.
pub fn quick_cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

//! Tests the devices behind the MMIO transport, with no VM.

mod devices;
mod driver;
mod transport;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

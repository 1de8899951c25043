//! The guest's whole network. Its frames end here, and become ordinary sockets in the container's
//! namespace, which stays as the engine made it. `docs/network.md` has the design.
//!
//! Each module uses only those listed after it, but for the `Context` that all are lent.

mod process;

mod remote;

mod event_loop;

mod tcp;

mod datagram;

pub mod firewall;

mod sockets;

mod mirror;

mod context;

mod fragments;

mod packet;

mod nic;

pub mod frame;

mod limits;

pub use event_loop::Broker;
pub use limits::Limits;
pub use packet::Flow;
pub use process::{BrokerConfig, spawn};
pub use remote::BrokerClient;

/// The same few cases on every run.
#[cfg(test)]
fn quick_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

//! Fuzz targets for our parsers. `docs/fuzzing.md` says how to run them. They need root.

mod cell;
mod firewall;
mod input;
mod runner;
mod targets;
mod view;

// The tests' guests, of which the targets use only a part.
#[expect(dead_code)]
#[path = "../../tests/broker/guest.rs"]
mod broker_guest;
#[expect(dead_code)]
#[path = "../../src/machine/virtio/tests/driver.rs"]
mod driver;
#[path = "../../tests/broker/namespace.rs"]
mod namespace;

// The driver takes these from `crate`.
use agentvm::{arch, machine};

pub use runner::Runner;
pub use targets::{TARGETS, Target};

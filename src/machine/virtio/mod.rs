//! The virtio devices, and the MMIO transport that the `kvm` backend gives them.
//!
//! All that the guest puts in registers and queues is checked. An error from any of this means that
//! the guest broke the rules, and ends the machine.

mod balloon;
mod console;
mod device;
mod events;
mod files;
mod mmio;
mod net;
mod ring;
mod stream;
#[cfg(test)]
mod tests;

pub use balloon::Balloon;
pub use console::Console;
pub use device::{COMMON_FEATURES, Device, DeviceState, Layout, Wake, Work};
pub use events::{Events, Watcher};
pub use files::Files;
pub use mmio::{Mmio, MmioState, Outcome};
pub use net::Net;
pub use ring::{Buffers, Chain, QueueConfig, Ring};

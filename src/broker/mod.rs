//! The broker is the process that provides the guest's whole network. It turns the guest's frames
//! into ordinary sockets in the container's namespace, which stays as the engine made it.
//! `docs/network.md` has the design.
//!
//! Each module uses only those listed after it.

mod process;

mod client;

mod event_loop;

mod tcp;

mod datagram;

mod mirror;

mod context;

pub mod firewall;

mod sockets;

mod topology;

mod fragments;

mod packet;

mod nic;

pub mod frame;

mod limits;

#[cfg(test)]
mod testing;

pub use client::BrokerClient;
pub use event_loop::Broker;
pub use limits::Limits;
pub(crate) use mirror::sample_batch;
pub use packet::Flow;
pub(crate) use process::{BrokerConfig, spawn};

//! Defines the control channel between the monitor and guest-init, for both of its ends.
//!
//! One byte stream carries [frames](frame): JSON messages, and numbered streams that each have
//! their own credit. A slow reader therefore stalls only its own stream, and a signal never waits
//! behind output. Both ends run a [`Relay`], and neither trusts the other.

mod endpoint;
pub mod frame;
mod message;
pub mod network;
pub mod processes;
mod relay;
pub mod sockets;
pub mod spec;
mod stream;

pub use endpoint::Endpoint;
pub use frame::StreamId;
pub use message::{
    Attach, GuestMessage, HostMessage, INIT, KERNEL_LOG, PROCESS_LIST, ResumeOptions, Ticket,
    wall_clock,
};
pub use relay::{Error, Relay};

/// Raised when an older guest-init, as a checkpoint holds one, would misread the host.
pub const VERSION: u32 = 1;

/// The tag of the virtio-fs device.
pub const FS_TAG: &str = "agentvm";

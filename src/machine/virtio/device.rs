//! The interface between a virtio device and the transport that carries it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::ring::Ring;

/// What every device offers.
pub const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// The id, features, queues and configuration that a device shows its driver. They never change.
#[derive(Clone, Debug)]
pub struct Layout {
    pub id: u32,
    /// Besides [`COMMON_FEATURES`].
    pub features: u64,
    /// The most entries in each queue.
    pub queues: &'static [u16],
    pub config: Vec<u8>,
}

/// What has woken a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// A queue may have something new.
    Guest,
    /// The [`Work`] that the device handed out is done.
    Worked,
    /// A descriptor that the device gave its [`Watcher`](super::Watcher) is ready.
    Host,
}

/// What a device leaves to the thread that notified it, to do with the device unlocked.
pub type Work = Box<dyn FnOnce() -> Result<()>>;

/// What a snapshot keeps of a device, besides its queues.
#[derive(Debug, Serialize, Deserialize)]
pub enum DeviceState {
    Fresh,
    Console(ConsolePortState),
    Files(Box<crate::fs::State>),
}

/// How far the console's handshake for its one port has come.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ConsolePortState {
    pub(super) owes_add: bool,
    pub(super) owes_open: bool,
    /// Linux drops what arrives for a port that no program has open.
    pub(super) is_open: bool,
}

/// A virtio device. It knows neither its transport nor the thread that it runs on.
pub trait Device: Send {
    fn layout(&self) -> Layout;

    /// Does what can be done now, with one ring for each queue of the layout.
    fn serve(&mut self, wake: Wake, rings: &mut [Ring]) -> Result<()>;

    /// Like serving the guest, but may leave the requests as work, so that several vCPUs can be
    /// served at once. The caller then serves the device with [`Wake::Worked`].
    fn hand_out(&mut self, rings: &mut [Ring]) -> Result<Option<Work>> {
        self.serve(Wake::Guest, rings).map(|()| None)
    }

    /// Completes each chain that it has taken, so that the rings may be saved or let go.
    fn drain(&mut self, _rings: &mut [Ring]) -> Result<()> {
        Ok(())
    }

    /// Forgets the driver.
    fn reset(&mut self) {}

    fn save(&mut self) -> Result<DeviceState> {
        Ok(DeviceState::Fresh)
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        ensure!(matches!(state, DeviceState::Fresh), "the state is another device's");
        Ok(())
    }
}

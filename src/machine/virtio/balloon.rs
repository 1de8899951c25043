//! virtio-balloon, for free page reporting alone. It never asks the guest for memory.

use anyhow::{Context, Result};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Device, Layout, Ring, Wake};

const REPORTING: u64 = 1 << 5;
/// After the queues to inflate and deflate.
const REPORTS: usize = 2;

/// The virtio-balloon device, which returns the guest's free pages to the host.
#[derive(Debug)]
pub struct Balloon;

impl Device for Balloon {
    fn layout(&self) -> Layout {
        // Linux wants room for 32 ranges in one report.
        Layout { id: VIRTIO_ID_BALLOON, features: REPORTING, queues: &[2, 2, 32], config: vec![] }
    }

    fn serve(&mut self, _wake: Wake, rings: &mut [Ring]) -> Result<()> {
        let ring = &mut rings[REPORTS];
        while let Some(chain) = ring.take()? {
            log::debug!(
                target: "devices",
                "virtio Balloon: the guest gives back {} KiB",
                chain.writable.size() >> 10
            );
            chain.writable.discard().context("give memory back")?;
            ring.complete(chain, 0)?;
        }
        Ok(())
    }
}

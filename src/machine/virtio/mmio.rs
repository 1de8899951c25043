//! The virtio-mmio transport, version 2.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;

use super::{COMMON_FEATURES, Device, DeviceState, Layout, QueueConfig, Ring, Wake, Work};
use crate::machine::Ram;

/// The values that the driver has written to a device's MMIO registers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Registers {
    status: u32,
    offered_page: u32,
    accepted_page: u32,
    features: u64,
    selected_queue: u32,
    queues: Vec<QueueRegisters>,
    interrupt_status: u32,
}

/// The values that the driver has written to one queue's registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct QueueRegisters {
    config: QueueConfig,
    is_ready: bool,
}

/// One device and its transport, as a snapshot stores them.
#[derive(Debug, Serialize, Deserialize)]
pub struct MmioState {
    registers: Registers,
    positions: Vec<u16>,
    device: DeviceState,
}

/// What the transport's owner must do after a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Outcome {
    pub interrupt: bool,
    /// The device had more work than fits one turn.
    pub serve_again: bool,
}

/// Presents one virtio device to the guest as memory-mapped registers.
pub struct Mmio {
    device: Box<dyn Device>,
    layout: Layout,
    ram: Arc<Ram>,
    registers: Registers,
    /// Made from the registers when the driver is ready, which then cannot change them.
    rings: Vec<Ring>,
}

impl Mmio {
    /// The register whose write says that a queue has something new.
    pub const NOTIFY: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;
    /// The register by which the driver resets and starts the device.
    pub const STATUS: u64 = VIRTIO_MMIO_STATUS as u64;

    pub fn new(device: Box<dyn Device>, ram: &Arc<Ram>) -> Self {
        let (layout, registers) = (device.layout(), Registers::default());
        let mut mmio = Self { device, layout, ram: ram.clone(), registers, rings: Vec::new() };
        mmio.forget_driver();
        mmio
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = self.layout.config.iter().skip(start as usize);
            data.iter_mut().zip(config).for_each(|(byte, value)| *byte = *value);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset).to_le_bytes());
        }
    }

    fn register(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue = registers.selected_queue as usize;
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.layout.id,
            VIRTIO_MMIO_DEVICE_FEATURES => half(self.offered(), registers.offered_page),
            VIRTIO_MMIO_QUEUE_NUM_MAX => self.layout.queues.get(queue).map_or(0, |&n| n.into()),
            VIRTIO_MMIO_QUEUE_READY => {
                registers.queues.get(queue).is_some_and(|q| q.is_ready).into()
            }
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt_status,
            VIRTIO_MMIO_STATUS => registers.status,
            // There are no shared memory regions.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            _ => 0,
        }
    }

    /// A write that the specification does not allow at this point is ignored.
    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<Outcome> {
        let (Ok(offset), Ok(value)) = (u32::try_from(offset), data.try_into()) else {
            return Ok(Outcome::default());
        };
        let (registers, value) = (&mut self.registers, u32::from_le_bytes(value));
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => return self.serve(Wake::Guest),
            VIRTIO_MMIO_STATUS => return self.set_status(value),
            VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupt_status &= !value,
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.offered_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.accepted_page = value,
            VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status & FEATURES_OK == 0 => {
                set_half(&mut registers.features, registers.accepted_page, value);
            }
            _ if registers.status & DRIVER_OK == 0 => {
                if let Some(queue) = registers.queues.get_mut(registers.selected_queue as usize) {
                    queue.write(offset, value);
                }
            }
            _ => {}
        }
        Ok(Outcome::default())
    }

    fn set_status(&mut self, mut status: u32) -> Result<Outcome> {
        if status == 0 {
            self.device.drain(&mut self.rings)?;
            self.device.reset();
            self.forget_driver();
            return Ok(Outcome::default());
        }
        if !self.has_valid_features() {
            status &= !FEATURES_OK;
        }
        // Only a reset takes a step back.
        let is_starting = status & !self.registers.status & DRIVER_OK != 0;
        self.registers.status |= status;
        if !is_starting {
            return Ok(Outcome::default());
        }
        self.start_rings(&vec![0; self.layout.queues.len()])?;
        self.serve(Wake::Guest)
    }

    fn offered(&self) -> u64 {
        COMMON_FEATURES | self.layout.features
    }

    fn has_valid_features(&self) -> bool {
        let features = self.registers.features;
        features & !self.offered() == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0
    }

    fn forget_driver(&mut self) {
        let queues = vec![QueueRegisters::default(); self.layout.queues.len()];
        self.rings = queues.iter().map(|_| Ring::stopped(&self.ram)).collect();
        self.registers = Registers { queues, ..Registers::default() };
    }

    fn start_rings(&mut self, positions: &[u16]) -> Result<()> {
        let Registers { status, features, queues, .. } = &self.registers;
        ensure!(status & FEATURES_OK != 0 && self.has_valid_features(), "no features were agreed");
        for (index, queue) in queues.iter().enumerate().filter(|(_, queue)| queue.is_ready) {
            let (max_size, position) = (self.layout.queues[index], positions[index]);
            self.rings[index] = Ring::start(&self.ram, queue.config, max_size, *features, position)
                .with_context(|| format!("queue {index} is unusable"))?;
        }
        Ok(())
    }

    pub fn serve(&mut self, wake: Wake) -> Result<Outcome> {
        self.device.serve(wake, &mut self.rings)?;
        self.end_turn()
    }

    /// See [`Device::hand_out`].
    pub fn hand_out(&mut self) -> Result<Option<Work>> {
        self.device.hand_out(&mut self.rings)
    }

    /// Completes what is in flight. This comes before [`Mmio::save`].
    pub fn drain(&mut self) -> Result<Outcome> {
        self.device.drain(&mut self.rings)?;
        self.end_turn()
    }

    fn end_turn(&mut self) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        for ring in &mut self.rings {
            outcome.interrupt |= ring.wants_interrupt()?;
            outcome.serve_again |= ring.end_turn();
        }
        if outcome.interrupt {
            self.registers.interrupt_status |= VIRTIO_MMIO_INT_VRING;
        }
        Ok(outcome)
    }

    pub fn save(&mut self) -> Result<MmioState> {
        let positions = self.rings.iter().map(Ring::position).collect();
        Ok(MmioState { registers: self.registers.clone(), positions, device: self.device.save()? })
    }

    /// Takes a saved state through the same checks as the driver's own writes.
    pub fn restore(&mut self, MmioState { registers, positions, device }: MmioState) -> Result<()> {
        let count = self.layout.queues.len();
        ensure!(registers.queues.len() == count && positions.len() == count, "a queue is lost");
        self.registers = registers;
        if self.registers.status & DRIVER_OK != 0 {
            self.start_rings(&positions)?;
        }
        self.device.restore(device)
    }
}

impl QueueRegisters {
    fn write(&mut self, offset: u32, value: u32) {
        let config = &mut self.config;
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => config.size = value.try_into().unwrap_or(0),
            VIRTIO_MMIO_QUEUE_READY => self.is_ready = value == 1,
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut config.descriptors, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut config.descriptors, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut config.available, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut config.available, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut config.used, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut config.used, 1, value),
            _ => {}
        }
    }
}

fn half(word: u64, page: u32) -> u32 {
    word.to_le_bytes().as_chunks().0.get(page as usize).map_or(0, |half| u32::from_le_bytes(*half))
}

fn set_half(word: &mut u64, page: u32, value: u32) {
    if page < 2 {
        let shift = 32 * page;
        *word = *word & !(u64::from(u32::MAX) << shift) | u64::from(value) << shift;
    }
}

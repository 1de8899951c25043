//! Takes requests from a virtqueue and completes them. A chain reaches a device only once each of
//! its buffers is checked.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::VolatileSlice;

use crate::machine::ram::{Extent, Ram};

/// The most buffers in a chain, and the most that one vectored system call takes.
pub const MAX_BUFFERS: usize = 1024;
/// A list of this many buffers needs no allocation.
const USUAL_BUFFERS: usize = 4;

/// Guest memory, in pieces.
pub type Slices<'a> = SmallVec<[VolatileSlice<'a>; USUAL_BUFFERS]>;

/// A virtqueue's size and the guest addresses of its three parts, as the driver gave them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueConfig {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// One virtqueue, from which a device takes checked chains of buffers.
#[derive(Debug)]
pub struct Ring {
    ram: Arc<Ram>,
    /// A ring that has not started is always empty.
    queue: Queue,
    /// The used ring, which is the one part that we write to.
    used: Extent,
    /// How many more chains this turn may take, so that a guest cannot keep a thread for ever.
    budget: u16,
    has_completed: bool,
    /// The driver has been told to notify us of the next chain.
    is_notifying: bool,
}

/// One request from a virtqueue: the buffers that the device may read, and those that it may write.
#[derive(Debug)]
pub struct Chain {
    head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

/// A list of guest buffers that is read or written as one run of bytes.
#[derive(Debug)]
pub struct Buffers {
    ram: Arc<Ram>,
    extents: SmallVec<[Extent; USUAL_BUFFERS]>,
}

impl Ring {
    pub fn stopped(ram: &Arc<Ram>) -> Self {
        Self {
            ram: ram.clone(),
            queue: Queue::default(),
            used: 0..0,
            budget: 0,
            has_completed: false,
            is_notifying: false,
        }
    }

    /// Starts a queue of at most `max_size` entries, in which all before `position` is complete.
    pub fn start(
        ram: &Arc<Ram>,
        config: QueueConfig,
        max_size: u16,
        features: u64,
        position: u16,
    ) -> Result<Self> {
        let queue = Queue::try_from(QueueState {
            max_size,
            next_avail: position,
            next_used: position,
            event_idx_enabled: features & 1 << VIRTIO_RING_F_EVENT_IDX != 0,
            size: config.size,
            ready: true,
            desc_table: config.descriptors,
            avail_ring: config.available,
            used_ring: config.used,
        })?;
        let used = ram.locate(config.used, 6 + 8 * usize::from(config.size));
        let used =
            used.filter(|_| queue.is_valid(ram.guest())).context("a queue lies outside RAM")?;
        Ok(Self {
            ram: ram.clone(),
            budget: queue.size(),
            queue,
            used,
            has_completed: false,
            is_notifying: false,
        })
    }

    pub fn position(&self) -> u16 {
        self.queue.next_avail()
    }

    /// The next chain. If there is none, the driver will notify us of the next.
    pub fn take(&mut self) -> Result<Option<Chain>> {
        if self.budget == 0 {
            return Ok(None);
        }
        let memory = self.ram.guest();
        let is_empty = self.queue.avail_idx(memory, Ordering::Acquire)?.0 == self.position();
        self.is_notifying =
            is_empty && (self.is_notifying || !self.queue.enable_notification(memory)?);
        if self.is_notifying {
            return Ok(None);
        }
        let descriptors = self.queue.iter(memory)?.next().context("a chain was taken back")?;
        self.budget -= 1;

        let buffers = || Buffers { ram: self.ram.clone(), extents: SmallVec::new() };
        let head = descriptors.head_index();
        let mut chain = Chain { head, readable: buffers(), writable: buffers() };
        let mut is_whole = false;
        for descriptor in descriptors.take(MAX_BUFFERS) {
            let extent = self.ram.locate(descriptor.addr().0, descriptor.len() as usize);
            let side =
                if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            side.extents.push(extent.context("a buffer lies outside RAM")?);
            is_whole = !descriptor.has_next();
        }
        ensure!(is_whole, "a chain is broken, circular or too long");
        Ok(Some(chain))
    }

    /// Undoes the latest [`Ring::take`], for a chain that cannot be completed yet.
    pub fn put_back(&mut self, _chain: Chain) {
        self.queue.go_to_previous_position();
        self.budget += 1;
    }

    /// Hands a chain back to the driver, with `written` bytes in its writable buffers.
    pub fn complete(&mut self, chain: Chain, written: usize) -> Result<()> {
        self.has_completed = true;
        chain.writable.note_written(written);
        Ok(self.queue.add_used(self.ram.guest(), chain.head, written.try_into()?)?)
    }

    /// Whether the driver wants an interrupt for what was completed since the last call.
    pub fn wants_interrupt(&mut self) -> Result<bool> {
        let has_completed = std::mem::take(&mut self.has_completed);
        Ok(has_completed && self.queue.needs_notification(self.ram.guest())?)
    }

    /// Ends a turn. Returns whether it was cut short, so that the device must get another.
    pub fn end_turn(&mut self) -> bool {
        self.ram.note_write(&self.used);
        self.queue.ready() && std::mem::replace(&mut self.budget, self.queue.size()) == 0
    }
}

impl Buffers {
    pub fn size(&self) -> usize {
        self.extents.iter().map(Extent::len).sum()
    }

    /// The memory that holds the bytes in `range`, as far as there are any.
    pub fn slices(&self, range: Range<usize>) -> Vec<VolatileSlice<'_>> {
        let mut start = 0;
        let part = |extent: &Extent| {
            let within =
                |offset: usize| extent.start + offset.saturating_sub(start).min(extent.len());
            let part = within(range.start)..within(range.end);
            start += extent.len();
            (!part.is_empty()).then(|| self.ram.slice(part))
        };
        self.extents.iter().filter_map(part).collect()
    }

    pub fn all(&self) -> Slices<'_> {
        let mut slices = Slices::new();
        for extent in self.extents.iter().filter(|extent| !extent.is_empty()) {
            slices.push(self.ram.slice(extent.clone()));
        }
        slices
    }

    /// Fills `bytes` from the start.
    pub fn read(&self, mut bytes: &mut [u8]) -> Result<()> {
        for slice in self.slices(0..bytes.len()) {
            let len = slice.copy_to(bytes);
            bytes = &mut bytes[len..];
        }
        ensure!(bytes.is_empty(), "a request is too short");
        Ok(())
    }

    /// Puts `bytes` at the start.
    pub fn write(&self, mut bytes: &[u8]) -> Result<()> {
        for slice in self.slices(0..bytes.len()) {
            slice.copy_from(bytes);
            bytes = &bytes[slice.len()..];
        }
        ensure!(bytes.is_empty(), "a buffer is too short");
        Ok(())
    }

    fn note_written(&self, mut len: usize) {
        for extent in &self.extents {
            let written = len.min(extent.len());
            self.ram.note_write(&(extent.start..extent.start + written));
            len -= written;
        }
    }

    /// Gives the memory back to the host.
    pub fn discard(&self) -> std::io::Result<()> {
        self.extents.iter().try_for_each(|extent| self.ram.discard(extent.clone()))
    }
}

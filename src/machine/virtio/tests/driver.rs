//! Plays the guest's side of virtio-mmio in tests.

use std::sync::Arc;

use anyhow::Result;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use crate::machine::Ram;
use crate::machine::virtio::{COMMON_FEATURES, Device, Layout, Mmio, Outcome};

pub const RAM_SIZE: usize = 16 << 20;
pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;
/// Acknowledged, driven, and with features agreed; and then running.
pub const NEGOTIATED: u32 = 1 | 2 | 8;
pub const RUNNING: u32 = NEGOTIATED | 4;

const AVAILABLE: u64 = 0x8000;
const USED: u64 = 0xc000;
const HEAP: u64 = 1 << 20;

/// One entry of a virtqueue's descriptor table.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

/// The test driver's record of what it has offered and collected on one queue.
#[derive(Clone, Default)]
struct Queue {
    offered: u16,
    collected: u16,
    /// The buffers of each chain, by its head.
    chains: Vec<Vec<Descriptor>>,
}

/// A virtio driver for tests, which works a device's registers and queues with no VM.
pub struct Driver {
    pub ram: Arc<Ram>,
    pub mmio: Mmio,
    layout: Layout,
    queues: Vec<Queue>,
    free: u64,
}

/// Where a queue's descriptors are. Its two rings follow.
fn base(queue: usize) -> u64 {
    ram_start() + 0x1_0000 * (queue as u64 + 1)
}

pub fn ram_start() -> u64 {
    crate::arch::layout::banks(0..RAM_SIZE)[0].address
}

impl Driver {
    /// Goes as far as a driver can without saying that it is ready.
    pub fn negotiate(device: impl Device + 'static) -> Self {
        let (ram, layout) = (Arc::new(Ram::private(RAM_SIZE, RAM_SIZE).unwrap()), device.layout());
        let mmio = Mmio::new(Box::new(device), &ram);
        let queue = |&size: &u16| Queue { chains: vec![vec![]; size.into()], ..Queue::default() };
        let queues = layout.queues.iter().map(queue).collect();
        let mut driver =
            Self { ram, mmio, layout: layout.clone(), queues, free: ram_start() + HEAP };

        let features = (COMMON_FEATURES | layout.features).to_le_bytes();
        for (page, half) in (0..).zip(features.as_chunks().0) {
            driver.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            driver.set(VIRTIO_MMIO_DRIVER_FEATURES, u32::from_le_bytes(*half));
        }
        driver.set(VIRTIO_MMIO_STATUS, NEGOTIATED);
        for (index, &size) in layout.queues.iter().enumerate() {
            let at = |offset| u32::try_from(base(index) + offset).unwrap();
            driver.set(VIRTIO_MMIO_QUEUE_SEL, index.try_into().unwrap());
            driver.set(VIRTIO_MMIO_QUEUE_NUM, size.into());
            driver.set(VIRTIO_MMIO_QUEUE_DESC_LOW, at(0));
            driver.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, at(AVAILABLE));
            driver.set(VIRTIO_MMIO_QUEUE_USED_LOW, at(USED));
            driver.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        driver
    }

    pub fn start(device: impl Device + 'static) -> Self {
        let mut driver = Self::negotiate(device);
        driver.set(VIRTIO_MMIO_STATUS, RUNNING);
        driver
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.mmio.read(register.into(), &mut value);
        u32::from_le_bytes(value)
    }

    pub fn try_set(&mut self, register: u32, value: u32) -> Result<Outcome> {
        self.mmio.write(register.into(), &value.to_le_bytes())
    }

    pub fn set(&mut self, register: u32, value: u32) {
        let _ = self.try_set(register, value).unwrap();
    }

    pub fn notify(&mut self) -> Result<Outcome> {
        self.try_set(VIRTIO_MMIO_QUEUE_NOTIFY, 0)
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.ram.guest().write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn peek(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.guest().read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    /// A page-aligned buffer that holds `bytes`.
    pub fn buffer(&mut self, bytes: &[u8], flags: u16) -> Descriptor {
        let address = self.free;
        self.free += bytes.len().next_multiple_of(4096) as u64;
        self.poke(address, bytes);
        Descriptor { address, len: bytes.len().try_into().unwrap(), flags, next: 0 }
    }

    /// Offers a chain of these buffers, through an indirect table.
    pub fn offer(&mut self, queue: usize, buffers: &[Descriptor]) {
        let link = |(next, buffer): (u16, &Descriptor)| {
            let more = if usize::from(next) < buffers.len() { NEXT } else { 0 };
            Descriptor { flags: buffer.flags | more, next, ..*buffer }
        };
        self.offer_as_is(queue, &(1..).zip(buffers).map(link).collect::<Vec<_>>());
    }

    pub fn offer_as_is(&mut self, queue: usize, table: &[Descriptor]) {
        let indirect = self.buffer(&table.iter().flat_map(encode).collect::<Vec<_>>(), INDIRECT);
        let head = self.queues[queue].offered % self.layout.queues[queue];
        self.queues[queue].chains[usize::from(head)] = table.to_vec();
        self.poke(base(queue) + 16 * u64::from(head), &encode(&indirect));
        self.poke(base(queue) + AVAILABLE + 4 + 2 * u64::from(head), &head.to_le_bytes());
        self.advance(queue, 1);
    }

    /// Tells the device of `count` more chains, whether or not there are any.
    pub fn advance(&mut self, queue: usize, count: u16) {
        self.queues[queue].offered += count;
        self.poke(base(queue) + AVAILABLE + 2, &self.queues[queue].offered.to_le_bytes());
    }

    pub fn send(&mut self, queue: usize, bytes: &[u8]) {
        let buffer = self.buffer(bytes, 0);
        self.offer(queue, &[buffer]);
    }

    /// Offers room for an answer, in pieces of these sizes.
    pub fn expect(&mut self, queue: usize, sizes: &[usize]) {
        let buffers: Vec<_> =
            sizes.iter().map(|&len| self.buffer(&vec![0; len], WRITABLE)).collect();
        self.offer(queue, &buffers);
    }

    /// What the device wrote into each chain that it has completed since the last call.
    pub fn collect(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let memory = self.ram.guest();
        let word =
            |offset| memory.read_obj::<u32>(GuestAddress(base(queue) + USED + offset)).unwrap();
        let mut answers = Vec::new();
        while u32::from(self.queues[queue].collected) != word(0) >> 16 {
            let entry = 4 + 8 * u64::from(self.queues[queue].collected % self.layout.queues[queue]);
            let chain = &self.queues[queue].chains[word(entry) as usize];
            let written = chain.iter().filter(|buffer| buffer.flags & WRITABLE != 0);
            let bytes = written.flat_map(|buffer| self.peek(buffer.address, buffer.len as usize));
            answers.push(bytes.take(word(entry + 4) as usize).collect());
            self.queues[queue].collected += 1;
        }
        answers
    }
}

fn encode(&Descriptor { address, len, flags, next }: &Descriptor) -> Vec<u8> {
    [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()]
        .concat()
}

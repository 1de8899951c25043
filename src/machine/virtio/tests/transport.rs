//! Tests registers and queues, as a careless or hostile driver would use them.

use anyhow::Result;
use proptest::prelude::*;
use virtio_bindings::virtio_mmio::*;

use super::driver::{Descriptor, Driver, NEGOTIATED, NEXT, RAM_SIZE, RUNNING, WRITABLE, ram_start};
use super::seeded;
use crate::machine::virtio::{Device, Layout, Mmio, MmioState, Ring, Wake};

const SIZE: u16 = 8;

/// A test device that answers each request with as much of it as fits.
struct Echo;

impl Device for Echo {
    fn layout(&self) -> Layout {
        Layout { id: 99, features: 0, queues: &[SIZE], config: b"abc".to_vec() }
    }

    fn serve(&mut self, _: Wake, rings: &mut [Ring]) -> Result<()> {
        while let Some(chain) = rings[0].take()? {
            let mut bytes = vec![0; chain.readable.size().min(chain.writable.size()).min(4096)];
            chain.readable.read(&mut bytes)?;
            chain.writable.write(&bytes)?;
            rings[0].complete(chain, bytes.len())?;
        }
        Ok(())
    }
}

fn ask(driver: &mut Driver) {
    let buffers = [(&b"pi"[..], 0), (b"ng", 0), (&[0; 3], WRITABLE), (&[0; 3], WRITABLE)];
    let buffers = buffers.map(|(bytes, flags)| driver.buffer(bytes, flags));
    driver.offer(0, &buffers);
}

fn assert_echoes(driver: &mut Driver) {
    ask(driver);
    let _ = driver.notify().unwrap();
    assert_eq!(driver.collect(0), [b"ping"]);
}

fn refusal(result: Result<impl std::fmt::Debug>) -> String {
    format!("{:#}", result.unwrap_err())
}

#[test]
fn an_interrupt_comes_only_when_the_driver_has_asked_for_one() {
    let mut driver = Driver::start(Echo);
    for is_asked_for in [true, false] {
        ask(&mut driver);
        assert_eq!(driver.notify().unwrap().interrupt, is_asked_for);
        assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), u32::from(is_asked_for));
        driver.set(VIRTIO_MMIO_INTERRUPT_ACK, 1);
    }
}

#[test]
fn a_shared_memory_region_has_neither_length_nor_base() {
    let driver = Driver::start(Echo);
    let length = [VIRTIO_MMIO_SHM_LEN_LOW, VIRTIO_MMIO_SHM_LEN_HIGH];
    for register in [length, [VIRTIO_MMIO_SHM_BASE_LOW, VIRTIO_MMIO_SHM_BASE_HIGH]].concat() {
        assert_eq!(driver.get(register), u32::MAX, "{register:#x}");
    }
}

#[test]
fn configuration_reads_as_zero_past_its_end() {
    assert_eq!(Driver::start(Echo).get(VIRTIO_MMIO_CONFIG + 1).to_le_bytes(), *b"bc\0\0");
}

#[test]
fn features_that_were_not_offered_are_not_agreed() {
    let mut driver = Driver::start(Echo);
    driver.set(VIRTIO_MMIO_STATUS, 0);
    driver.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1);
    driver.set(VIRTIO_MMIO_DRIVER_FEATURES, 0b111);
    driver.set(VIRTIO_MMIO_STATUS, NEGOTIATED);
    assert_eq!(driver.get(VIRTIO_MMIO_STATUS), 3);
    assert!(refusal(driver.try_set(VIRTIO_MMIO_STATUS, RUNNING)).contains("no features"));
}

#[test]
fn a_queue_that_is_misplaced_or_too_large_never_starts() {
    for (register, value) in [
        (VIRTIO_MMIO_QUEUE_NUM, 2 * u32::from(SIZE)),
        (VIRTIO_MMIO_QUEUE_NUM, 3),
        (VIRTIO_MMIO_QUEUE_NUM, 0x1_0000 + u32::from(SIZE)),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 1),
        (VIRTIO_MMIO_QUEUE_USED_LOW, u32::try_from(ram_start() + RAM_SIZE as u64).unwrap() - 4),
        (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, u32::MAX),
    ] {
        let mut driver = Driver::negotiate(Echo);
        driver.set(register, value);
        assert!(refusal(driver.try_set(VIRTIO_MMIO_STATUS, RUNNING)).contains("unusable"));
    }
}

#[test]
fn a_running_queue_cannot_be_moved_even_by_way_of_a_snapshot() {
    let mut driver = Driver::start(Echo);
    assert_echoes(&mut driver);
    driver.set(VIRTIO_MMIO_STATUS, NEGOTIATED);
    for register in [VIRTIO_MMIO_QUEUE_NUM, VIRTIO_MMIO_QUEUE_USED_LOW, VIRTIO_MMIO_QUEUE_READY] {
        driver.set(register, 0);
    }
    assert_echoes(&mut driver);

    let state = driver.mmio.save().unwrap();
    driver.mmio = Mmio::new(Box::new(Echo), &driver.ram);
    driver.mmio.restore(state).unwrap();
    assert_echoes(&mut driver);
}

#[test]
fn bad_chains_are_refused() {
    let good = Descriptor { address: ram_start(), len: 8, flags: 0, next: 0 };
    for (descriptor, reason) in [
        (Descriptor { address: ram_start() + RAM_SIZE as u64 - 4, ..good }, "outside RAM"),
        (Descriptor { address: u64::MAX, ..good }, "outside RAM"),
        (Descriptor { flags: NEXT, ..good }, "circular"),
        (Descriptor { flags: NEXT, next: 1, ..good }, "broken"),
    ] {
        let mut driver = Driver::start(Echo);
        driver.offer_as_is(0, &[descriptor]);
        assert!(refusal(driver.notify()).contains(reason), "{descriptor:?}");
    }
    let mut driver = Driver::start(Echo);
    driver.offer(0, &[good; 1025]);
    assert!(refusal(driver.notify()).contains("too long"));

    let mut driver = Driver::start(Echo);
    driver.advance(0, SIZE + 1);
    assert!(driver.notify().is_err());
}

#[test]
fn a_turn_ends_after_one_queue_of_work() {
    let mut driver = Driver::start(Echo);
    (0..SIZE).for_each(|_| ask(&mut driver));
    assert!(driver.notify().unwrap().serve_again);
    assert!(!driver.notify().unwrap().serve_again);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_accesses_can_do_what_a_reset_does_not_undo(
        accesses in prop::collection::vec(
            (0..0x44u64, prop_oneof![0..16u32, any::<u32>()], 0..9usize),
            0..64,
        ),
    ) {
        let mut driver = Driver::negotiate(Echo);
        for (register, value, width) in accesses {
            let _ = driver.mmio.write(4 * register, &value.to_le_bytes());
            let _ = driver.mmio.write(register, &[0xff; 8][..width]);
            driver.mmio.read(4 * register, &mut [0; 8][..width]);
        }
        driver.set(VIRTIO_MMIO_STATUS, 0);
        let fresh = Mmio::new(Box::new(Echo), &driver.ram).save().unwrap();
        prop_assert_eq!(format!("{:?}", driver.mmio.save().unwrap()), format!("{fresh:?}"));
    }

    #[test]
    fn any_chain_is_completed_or_refused(
        table in prop::collection::vec(
            (
                prop_oneof![1 << 21..1u64 << 24, any::<u64>()],
                prop_oneof![0..99u32, any::<u32>()],
                0..8u16,
                0..5u16,
            ),
            1..5,
        ),
    ) {
        let descriptor = |(address, len, flags, next)| Descriptor { address, len, flags, next };
        let mut driver = Driver::start(Echo);
        driver.offer_as_is(0, &table.into_iter().map(descriptor).collect::<Vec<_>>());
        let is_served = driver.notify().is_ok();
        prop_assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS) == 1, is_served);
    }

    #[test]
    fn a_damaged_state_is_refused_or_stays_inside_ram(
        at in any::<prop::sample::Index>(),
        byte: u8,
    ) {
        let mut driver = Driver::start(Echo);
        let mut bytes = postcard::to_extend(&driver.mmio.save().unwrap(), Vec::new()).unwrap();
        *at.get_mut(&mut bytes) = byte;
        let Ok(state) = postcard::from_bytes::<MmioState>(&bytes) else { return Ok(()) };

        driver.mmio = Mmio::new(Box::new(Echo), &driver.ram);
        if driver.mmio.restore(state).is_ok() {
            ask(&mut driver);
            let fault = driver.notify().err().map(|error| format!("{error:#}")).unwrap_or_default();
            prop_assert!(!fault.contains("guest address"), "{fault}");
        }
    }
}

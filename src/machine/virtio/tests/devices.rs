//! Tests what each device does for a driver that keeps the rules.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use proptest::prelude::*;

use super::driver::{Driver, WRITABLE, ram_start};
use super::seeded;
use crate::machine::page_map::{PageEntry, PageMap};
use crate::machine::virtio::{Balloon, Console, Device, Events, Mmio, Net, Wake, Watcher};

/// A running device, and the host's end of its socket, which holds little.
fn connect<D: Device + 'static>(
    new: fn(UnixStream, Watcher) -> std::io::Result<D>,
) -> (Driver, UnixStream) {
    let (host, socket) = UnixStream::pair().unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 4096).unwrap();
    host.set_nonblocking(true).unwrap();
    (Driver::start(new(socket, Events::new().unwrap().watcher(0)).unwrap()), host)
}

fn wake(driver: &mut Driver) {
    let _ = driver.mmio.serve(Wake::Host).unwrap();
}

/// All that the device sends when it is woken each time that there is room.
fn drain(driver: &mut Driver, host: &mut UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        wake(driver);
        let before = bytes.len();
        assert_eq!(host.read_to_end(&mut bytes).unwrap_err().kind(), ErrorKind::WouldBlock);
        if bytes.len() == before {
            return bytes;
        }
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().skip(len % 251).take(len).collect()
}

fn control(event: u8) -> [u8; 8] {
    [1, 0, 0, 0, event, 0, 1, 0]
}

#[test]
fn the_console_adds_its_port_and_holds_input_until_it_is_opened() {
    let (mut driver, mut host) = connect(Console::new);
    host.write_all(b"hello").unwrap();
    driver.expect(4, &[16]);
    for (said, answer) in [(0, 1), (3, 6)] {
        driver.expect(2, &[16]);
        driver.send(3, &control(said));
        wake(&mut driver);
        assert_eq!(driver.collect(2), [control(answer)]);
    }
    assert!(driver.collect(4).is_empty());

    driver.send(3, &control(6));
    let _ = driver.notify().unwrap();
    assert_eq!(driver.collect(4), [b"hello"]);

    // The port stays open for a new host.
    let (mut host, socket) = UnixStream::pair().unwrap();
    let state = driver.mmio.save().unwrap();
    let console = Console::new(socket, Events::new().unwrap().watcher(0)).unwrap();
    driver.mmio = Mmio::new(Box::new(console), &driver.ram);
    driver.mmio.restore(state).unwrap();
    host.write_all(b"again").unwrap();
    driver.expect(4, &[16]);
    wake(&mut driver);
    assert_eq!(driver.collect(4), [b"again"]);
}

#[test]
fn the_console_keeps_output_until_the_host_has_room() {
    let (mut driver, mut host) = connect(Console::new);
    driver.send(5, &pattern(100_000));
    let _ = driver.notify().unwrap();
    assert!(driver.collect(5).is_empty());

    assert!(drain(&mut driver, &mut host) == pattern(100_000));
    assert_eq!(driver.collect(5).len(), 1);
}

#[test]
fn frames_are_dropped_once_the_broker_has_gone() {
    let (mut driver, _) = connect(Net::new);
    driver.send(1, &[0; 100]);
    wake(&mut driver);
    assert_eq!(driver.collect(1).len(), 1);
}

#[test]
fn a_frame_of_an_impossible_length_is_refused() {
    for len in [11, 70_000] {
        let (mut driver, _host) = connect(Net::new);
        driver.send(1, &vec![0; len]);
        assert!(format!("{:#}", driver.notify().unwrap_err()).contains("impossible length"));
    }
}

#[test]
fn reported_pages_go_back_to_the_host() {
    let mut driver = Driver::start(Balloon);
    let pages = driver.buffer(&[1; 8192], WRITABLE);
    driver.offer(2, &[pages]);
    let _ = driver.notify().unwrap();

    let ram = &driver.ram;
    let touched = PageMap::open().unwrap().find(ram, ram.all(), PageEntry::is_touched).unwrap();
    let start = usize::try_from(pages.address - ram_start()).unwrap();
    assert!(touched.iter().all(|extent| extent.end <= start || start + 8192 <= extent.start));
    assert_eq!(driver.collect(2).len(), 1);
}

fn frame_lengths() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![14..100usize, 14..65_535usize], 1..6)
}

fn framed(lengths: &[usize]) -> Vec<u8> {
    let frame = |&len: &usize| [u32::try_from(len).unwrap().to_be_bytes().to_vec(), pattern(len)];
    lengths.iter().flat_map(frame).flatten().collect()
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn frames_leave_whole_through_a_narrow_socket(lengths in frame_lengths(), split in 1..26usize) {
        let (mut driver, mut host) = connect(Net::new);
        for &len in &lengths {
            let packet = [vec![0; 12], pattern(len)].concat();
            let buffers = [&packet[..split], &packet[split..]].map(|part| driver.buffer(part, 0));
            driver.offer(1, &buffers);
        }
        prop_assert!(drain(&mut driver, &mut host) == framed(&lengths));
        prop_assert_eq!(driver.collect(1).len(), lengths.len());
    }

    #[test]
    fn frames_arrive_whole_however_the_stream_is_cut(
        lengths in frame_lengths(),
        cuts in prop::collection::vec(prop_oneof![1..5usize, 1000..9000usize], 0..9),
    ) {
        let (mut driver, mut host) = connect(Net::new);
        lengths.iter().for_each(|_| driver.expect(0, &[12, 4000, 64 << 10]));
        let stream = framed(&lengths);
        let mut rest = &stream[..];
        for cut in cuts.into_iter().chain([3000]).cycle() {
            let Some(piece) = rest.split_off(..cut.min(rest.len())).filter(|p| !p.is_empty()) else {
                break;
            };
            host.write_all(piece).unwrap();
            wake(&mut driver);
        }
        let frames: Vec<_> =
            driver.collect(0).into_iter().map(|packet| packet[12..].to_vec()).collect();
        prop_assert!(frames == lengths.into_iter().map(pattern).collect::<Vec<_>>());
    }
}

//! The registers, the queues and the saved state of each of the four devices.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use agentvm::fs::ShareOptions;
use agentvm::fs::wire::{FsyncIn, ROOT, opcode};
use agentvm::machine::virtio::{Balloon, Console, Device, Events, Files, Mmio, Net, Wake};
use anyhow::Result;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;

use super::Body;
use crate::cell::Cell;
use crate::driver::{Descriptor, Driver, RUNNING, ram_start};
use crate::input::{Step, script, steps};
use crate::view::{self, View};

/// Where a step may write: the driver's first tables and rings, and its first buffers.
const RAM_IN_USE: u32 = 0x12_0000;

pub fn prepare(cell: Cell) -> Body {
    let view = View::new(cell);
    Box::new(move |input| {
        let watcher = || Events::new().unwrap().watcher(0);
        let (host, socket) = UnixStream::pair().unwrap();
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, 4096).unwrap();
        host.set_nonblocking(true).unwrap();
        let socket = || socket.try_clone().unwrap();
        match input.first().map_or(0, |kind| kind % 4) {
            0 => drive(input, &host, || Console::new(socket(), watcher()).unwrap()),
            1 => drive(input, &host, || Net::new(socket(), watcher()).unwrap()),
            2 => drive(input, &host, || Balloon),
            _ => view.with_tree(|| {
                let files =
                    || Files::new(view.server(ShareOptions::default()).0, &watcher()).unwrap();
                drive(input, &host, files)
            }),
        }
        .is_ok_and(|has_interrupted| has_interrupted)
    })
}

/// An error would end the machine. Returns whether the device has completed anything.
fn drive<D: Device + 'static>(
    input: &[u8],
    mut host: &UnixStream,
    new_device: impl Fn() -> D,
) -> Result<bool> {
    let device = new_device();
    let queues = device.layout().queues.len();
    let (mut driver, mut has_interrupted) = (Driver::negotiate(device), false);
    for mut step in steps(input).skip(1) {
        let (action, queue) = (step.byte(), step.index(queues));
        let mut outcome = None;
        match action % 12 {
            0 => outcome = Some(driver.try_set(VIRTIO_MMIO_STATUS, RUNNING)?),
            1 => outcome = Some(driver.notify()?),
            2 => outcome = Some(driver.mmio.serve(Wake::Host)?),
            3 => outcome = Some(driver.mmio.write(step.take::<u16>().into(), step.0)?),
            4 => driver.mmio.read(step.take::<u16>().into(), &mut vec![0; step.0.len()]),
            5 => driver.poke(ram_start() + u64::from(step.take::<u32>() % RAM_IN_USE), step.0),
            6 => driver.advance(queue, step.byte().into()),
            7 => {
                let room = vec![0; step.take::<u16>().into()];
                let sides = [(step.0, 0), (&room, crate::driver::WRITABLE)];
                let buffers = sides.map(|(bytes, flags)| driver.buffer(bytes, flags));
                driver.offer(queue, &buffers);
            }
            8 => driver.offer_as_is(queue, &step.0.chunks(16).map(descriptor).collect::<Vec<_>>()),
            9 => drop(host.write(step.0)),
            10 => drop(host.read_to_end(&mut Vec::new())),
            _ => {
                outcome = Some(driver.mmio.drain()?);
                let mut state = postcard::to_extend(&driver.mmio.save()?, Vec::new())?;
                step.damage(&mut state);
                driver.mmio = Mmio::new(Box::new(new_device()), &driver.ram);
                driver.mmio.restore(postcard::from_bytes(&state)?)?;
            }
        }
        has_interrupted |= outcome.is_some_and(|outcome| outcome.interrupt);
    }
    driver.mmio.drain().map(|_| has_interrupted)
}

fn descriptor(bytes: &[u8]) -> Descriptor {
    let mut step = Step(bytes);
    Descriptor { address: step.take(), len: step.take(), flags: step.take(), next: step.take() }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (start, notify, wake, restore) = (&[0], &[1], &[2], &[11]);
    let offer = |queue: u8, room: u8| [7, queue, 0, room];
    let table =
        [&(ram_start() + 0x10_0000).to_le_bytes()[..], &8192u32.to_le_bytes(), &[2, 0, 0, 0]]
            .concat();
    let sync =
        view::request(opcode::SYNCFS, ROOT, 0, zerocopy::IntoBytes::as_bytes(&FsyncIn::default()));
    vec![
        script(&[
            &[&[0]],
            &[start],
            &[&offer(2, 1)],
            &[&offer(3, 0), &[1, 0, 0, 0, 0, 0, 1, 0]],
            &[&offer(3, 0), &[1, 0, 0, 0, 6, 0, 1, 0]],
            &[&offer(4, 1)],
            &[&offer(5, 0), b"output"],
            &[&[9, 0], b"input"],
            &[wake],
        ]),
        script(&[
            &[&[1]],
            &[start],
            &[&offer(0, 1)],
            &[&offer(1, 0), &[0; 12], b"a frame"],
            &[&[9, 0], b"\0\0\0\x03abc"],
            &[restore],
            &[wake],
        ]),
        script(&[
            &[&[2]],
            &[&[3, 0, 0x38, 0], &16u32.to_le_bytes()],
            &[&[4, 0, 0x70, 0], &[0; 4]],
            &[start],
            &[&[8, 2], &table],
            &[&[5, 0], &0x3_8004u32.to_le_bytes(), &[0, 0]],
            &[notify],
            &[&[3, 0, 0x70, 0], &[0; 4]],
        ]),
        script(&[
            &[&[3]],
            &[start],
            &[&offer(1, 1), &view::init(u32::MAX)],
            &[&offer(1, 1), &view::request(opcode::LOOKUP, ROOT, 0, b"f\0")],
            &[&offer(1, 1), &sync],
            &[notify],
            &[restore],
        ]),
    ]
}

//! Routes the guest's accesses and the host's events to the devices, and interrupts back.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use agentvm_sys::lock;
use anyhow::{Context, Result, ensure};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use log::Level;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use super::serial::LineBuffer;
use crate::arch;
use crate::arch::layout::Slot;
use crate::arch::serial::Uart;
use crate::machine::Ram;
use crate::machine::virtio::{
    Balloon, Console, Device, Events, Files, Mmio, MmioState, Net, Outcome, Wake,
};

/// Routes the guest's accesses to the devices, and raises their interrupts.
///
/// A device is served by whichever thread has cause to. A vCPU that notifies it does the work
/// itself, which spares a request two thread switches. Only the network, whose senders wait for no
/// answer, is handed to the event loop, by an ioeventfd.
pub struct Bus {
    vm: VmFd,
    devices: Vec<AttachedDevice>,
    serial: Mutex<(Uart, LineBuffer)>,
}

/// One device on the bus, with its interrupt line and the eventfd that wakes it.
struct AttachedDevice {
    transport: Mutex<Mmio>,
    /// Held for a whole pulse. KVM drops an edge on a line that another thread has yet to lower.
    line: Mutex<()>,
    /// Has the event loop serve the device's queues.
    kick: EventFd,
}

fn token(slot: Slot, wake: Wake) -> u64 {
    2 * slot as u64 + u64::from(wake == Wake::Host)
}

impl Bus {
    pub fn new(
        vm: VmFd,
        ram: &Arc<Ram>,
        events: &Events,
        control: UnixStream,
        network: UnixStream,
        server: crate::fs::Server,
    ) -> Result<Self> {
        let watcher = |slot| events.watcher(token(slot, Wake::Host));
        let devices: [Box<dyn Device>; _] = [
            Box::new(Console::new(control, watcher(Slot::Console))?),
            Box::new(Files::new(server, &watcher(Slot::Files))?),
            Box::new(Net::new(network, watcher(Slot::Network))?),
            Box::new(Balloon),
        ];
        let attach = |(slot, device)| -> Result<AttachedDevice> {
            let kick = EventFd::new(EFD_CLOEXEC)?;
            // SAFETY: `kick` keeps the descriptor open past this borrow.
            let borrowed = unsafe { BorrowedFd::borrow_raw(kick.as_raw_fd()) };
            events.watcher(token(slot, Wake::Guest)).add_eventfd(borrowed)?;
            if slot == Slot::Network {
                let address = IoEventAddress::Mmio(slot.address() + Mmio::NOTIFY);
                vm.register_ioevent(&kick, &address, NoDatamatch)?;
            }
            let transport = Mutex::new(Mmio::new(device, ram));
            Ok(AttachedDevice { transport, line: Mutex::default(), kick })
        };
        let devices = Slot::ALL.into_iter().zip(devices).map(attach).collect::<Result<_>>()?;
        Ok(Self { vm, devices, serial: Mutex::default() })
    }

    pub fn vm(&self) -> &VmFd {
        &self.vm
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        match Slot::at(address) {
            Some((slot, offset)) => lock(&self.devices[slot as usize].transport).read(offset, data),
            None => lock(&self.serial).0.read(address, data),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        let Some((slot, offset)) = Slot::at(address) else {
            self.write_serial(address, data);
            return Ok(());
        };
        log::log!(
            target: "devices",
            if offset == Mmio::STATUS { Level::Debug } else { Level::Trace },
            "virtio {slot:?}: the driver writes {data:02x?} to {}",
            match offset {
                Mmio::STATUS => "the status".into(),
                Mmio::NOTIFY => "the queue notifier".into(),
                _ => format!("register {offset:#x}"),
            }
        );
        if (slot, offset) == (Slot::Files, Mmio::NOTIFY) {
            return self.serve_files();
        }
        self.drive(slot, |transport| transport.write(offset, data))
    }

    /// Answers a vCPU's requests with the device unlocked, so that the other vCPUs can have theirs
    /// answered too.
    fn serve_files(&self) -> Result<()> {
        let work = lock(&self.devices[Slot::Files as usize].transport).hand_out();
        let done = work.and_then(|work| work.map_or(Ok(()), |work| work()));
        self.drive(Slot::Files, |transport| done.and_then(|()| transport.serve(Wake::Worked)))
    }

    fn write_serial(&self, address: u64, data: &[u8]) {
        let (uart, line) = &mut *lock(&self.serial);
        if let Some(byte) = uart.write(address, data) {
            line.push(byte, &mut io::stderr());
        }
    }

    pub fn wake(&self, token: u64) -> Result<()> {
        let wake = if token % 2 == 1 { Wake::Host } else { Wake::Guest };
        self.drive(Slot::ALL[usize::try_from(token / 2)?], |transport| transport.serve(wake))
    }

    fn drive(&self, slot: Slot, step: impl FnOnce(&mut Mmio) -> Result<Outcome>) -> Result<()> {
        let device = &self.devices[slot as usize];
        let outcome = step(&mut lock(&device.transport));
        let outcome = outcome.with_context(|| format!("the guest's {slot:?} device failed"))?;
        if outcome.interrupt {
            log::trace!(target: "devices", "virtio {slot:?}: interrupting the guest");
            let _line = lock(&device.line);
            arch::kvm::interrupt(&self.vm, slot).context("interrupt the guest")?;
        }
        if outcome.serve_again {
            device.kick.write(1)?;
        }
        Ok(())
    }

    pub fn save(&self) -> Result<Vec<MmioState>> {
        let save = |slot| {
            self.drive(slot, Mmio::drain)?;
            lock(&self.devices[slot as usize].transport).save()
        };
        Slot::ALL.into_iter().map(save).collect()
    }

    pub fn restore(&self, states: Vec<MmioState>) -> Result<()> {
        ensure!(states.len() == Slot::ALL.len(), "the snapshot has other devices");
        for (slot, state) in Slot::ALL.into_iter().zip(states) {
            log::debug!(target: "devices", "virtio {slot:?}: restoring");
            // A notification may have been on its way when the guest was saved.
            self.drive(slot, |transport| {
                transport.restore(state)?;
                transport.serve(Wake::Guest)
            })?;
        }
        Ok(())
    }
}

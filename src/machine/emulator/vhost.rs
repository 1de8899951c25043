//! The vhost-user transport, through which QEMU's guest reaches our virtio-fs device.
//!
//! QEMU is trusted no more than its guest. We use our own mapping of RAM, never what QEMU sends.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Context;
use rustix::event::epoll::EventFlags;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{
    BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
};

use crate::machine::virtio::{
    COMMON_FEATURES, Device, DeviceState, Events, Files, QueueConfig, Ring, Wake, Watcher,
};
use crate::machine::{Ram, process};

const MESSAGE: u64 = 0;
const KICK: u64 = 1;
const HOST: u64 = 2;

/// A handle on the virtio-fs device that QEMU reaches by vhost-user. The device has a thread to
/// itself.
pub struct FileDevice(Arc<Mutex<Transport>>);

/// Answers QEMU's vhost-user requests, and runs the file device's queues.
struct Transport {
    device: Files,
    ram: Arc<Ram>,
    kicks: Watcher,
    features: u64,
    /// How QEMU's own addresses for the queues map to the guest's.
    regions: Vec<VhostUserMemoryRegion>,
    queues: [Queue; Files::QUEUES.len()],
    rings: [Ring; Files::QUEUES.len()],
}

/// One virtqueue as QEMU has configured it, with its eventfds.
#[derive(Default)]
struct Queue {
    config: QueueConfig,
    position: u16,
    /// Present while the queue runs.
    kick: Option<File>,
    call: Option<File>,
}

impl FileDevice {
    pub fn new(server: crate::fs::Server, ram: &Arc<Ram>, events: &Events) -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(Transport {
            device: Files::new(server, &events.watcher(HOST))?,
            ram: ram.clone(),
            kicks: events.watcher(KICK),
            features: 0,
            regions: Vec::new(),
            queues: Default::default(),
            rings: Files::QUEUES.map(|_| Ring::stopped(ram)),
        }))))
    }

    /// Starts the thread, on the event loop that [`FileDevice::new`] was given.
    pub fn serve(&self, socket: UnixStream, events: Events) -> io::Result<()> {
        events.watcher(MESSAGE).add(&socket, EventFlags::IN)?;
        let mut messages = BackendReqHandler::from_stream(socket, self.0.clone());
        let device = Self(self.0.clone());
        let handle = move |token| match token {
            MESSAGE => match messages.handle_request() {
                Err(Error::Disconnected | Error::SocketBroken(_)) => {
                    anyhow::bail!(super::qmp::ENDED)
                }
                handled => handled.context("QEMU's vhost-user request failed"),
            },
            KICK => device.lock().serve(Wake::Guest),
            _ => device.lock().serve(Wake::Host),
        };
        let thread = std::thread::Builder::new().name("files".into());
        thread.spawn(move || process::fail(&events.run(handle))).map(drop)
    }

    /// QEMU must have stopped the queues.
    pub fn save(&self) -> anyhow::Result<DeviceState> {
        self.lock().device.save()
    }

    pub fn restore(&self, state: DeviceState) -> anyhow::Result<()> {
        self.lock().device.restore(state)
    }

    fn lock(&self) -> MutexGuard<'_, Transport> {
        agentvm_sys::lock(&self.0)
    }
}

impl Transport {
    fn serve(&mut self, wake: Wake) -> anyhow::Result<()> {
        log::trace!(target: "devices", "virtio Files: woken by the {wake:?}");
        self.device.serve(wake, &mut self.rings).context("the guest's Files device failed")?;
        self.end_turn()
    }

    fn end_turn(&mut self) -> anyhow::Result<()> {
        for (queue, ring) in self.queues.iter().zip(&mut self.rings) {
            if ring.wants_interrupt()? {
                signal(queue.call.as_ref());
            }
            if ring.end_turn() {
                signal(queue.kick.as_ref());
            }
        }
        Ok(())
    }

    fn queue(&mut self, index: u32) -> Result<&mut Queue> {
        self.queues.get_mut(index as usize).ok_or(Error::InvalidParam)
    }

    fn guest_address(&self, qemu_address: u64) -> Result<u64> {
        let within = |region: &VhostUserMemoryRegion| {
            let offset = qemu_address.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| region.guest_phys_addr.checked_add(offset))?
        };
        self.regions.iter().find_map(within).ok_or(Error::InvalidParam)
    }

    fn start(&mut self, index: usize, kick: File) -> anyhow::Result<()> {
        self.stop(index)?;
        let Queue { config, position, .. } = self.queues[index];
        log::debug!(
            target: "devices",
            "virtio Files: queue {index} starts at {position}, with {} entries",
            config.size
        );
        let max_size = Files::QUEUES[index];
        self.rings[index] = Ring::start(&self.ram, config, max_size, self.features, position)?;
        self.kicks.add_eventfd(&kick)?;
        // The guest may have sent requests while the queue was stopped.
        signal(Some(&kick));
        self.queues[index].kick = Some(kick);
        Ok(())
    }

    fn stop(&mut self, index: usize) -> anyhow::Result<()> {
        let Some(kick) = self.queues[index].kick.take() else { return Ok(()) };
        log::debug!(target: "devices", "virtio Files: queue {index} stops");
        self.kicks.remove(kick)?;
        self.device.drain(&mut self.rings)?;
        self.end_turn()?;
        let ring = std::mem::replace(&mut self.rings[index], Ring::stopped(&self.ram));
        self.queues[index].position = ring.position();
        Ok(())
    }
}

fn signal(eventfd: Option<&File>) {
    if let Some(mut eventfd) = eventfd {
        // A full counter wakes its reader all the same.
        let _ = eventfd.write(&1u64.to_ne_bytes());
    }
}

fn failed(error: anyhow::Error) -> Error {
    Error::ReqHandlerError(io::Error::other(format!("{error:#}")))
}

/// Implements requests that always get the same answer.
macro_rules! answer {
    ($answer:expr; $($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        $(fn $name(&mut self, $(_: $argument),*) -> Result<$result> { $answer })*
    };
}

impl VhostUserBackendReqHandlerMut for Transport {
    // QEMU migrates a device only if it could log dirty pages and hand over its state. We save a
    // stopped guest and keep the state ourselves, so neither has anything to do.
    fn get_features(&mut self) -> Result<u64> {
        Ok(COMMON_FEATURES | VhostUserVirtioFeatures::all().bits())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::LOG_SHMFD | VhostUserProtocolFeatures::DEVICE_STATE)
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        Ok(None)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        _: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.regions = regions.to_vec();
        Ok(None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.queue(index)?.config.size = size.try_into().map_err(|_| Error::InvalidParam)?;
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let [descriptors, used, available] =
            [descriptors, used, available].map(|address| self.guest_address(address));
        let config = &mut self.queue(index)?.config;
        (config.descriptors, config.used) = (descriptors?, used?);
        config.available = available?;
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, position: u32) -> Result<()> {
        self.queue(index)?.position = position.try_into().map_err(|_| Error::InvalidParam)?;
        Ok(())
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        self.queue(index.into())?;
        self.start(index.into(), kick.ok_or(Error::InvalidParam)?).map_err(failed)
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.queue(index)?;
        self.stop(index as usize).map_err(failed)?;
        Ok(VhostUserVringState::new(index, self.queue(index)?.position.into()))
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        let queue = self.queue(index.into())?;
        queue.call = call;
        // An interrupt may have gone to the descriptor that this one replaces.
        signal(queue.kick.as_ref().and(queue.call.as_ref()));
        Ok(())
    }

    answer! {
        Ok(());
        check_device_state() -> ();
        reset_owner() -> ();
        set_log_base(&VhostUserLog, File) -> ();
        set_owner() -> ();
        set_protocol_features(u64) -> ();
        set_vring_enable(u32, bool) -> ();
        set_vring_err(u8, Option<File>) -> ();
    }

    answer! {
        Err(Error::InvalidOperation("the feature was not offered"));
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>)
            -> Option<VhostUserMemoryRegionBase>;
        get_config(u32, u32, VhostUserConfigFlags) -> Vec<u8>;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        get_max_mem_slots() -> u64;
        get_queue_num() -> u64;
        get_shared_object(VhostUserSharedMsg) -> File;
        get_shmem_config() -> VhostUserShMemConfig;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        reset_device() -> ();
        set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        set_gpu_socket(GpuBackend) -> ();
        set_inflight_fd(&VhostUserInflight, File) -> ();
    }
}

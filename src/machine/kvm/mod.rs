//! The `kvm` backend: our own VMM. One thread runs each vCPU, and the main thread the event loop.

mod bus;
mod memory;
mod serial;
mod slots;
mod teardown;
mod vcpu;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use agentvm_sys::process::Child;
use anyhow::{Context, Result, ensure};
use kvm_bindings::{kvm_dirty_log, kvm_irq_level, kvm_userspace_memory_region};
use kvm_ioctls::{Cap, Kvm, VmFd};
use rustix::ioctl::opcode::{none, write};
use serde::{Deserialize, Serialize};

use self::bus::Bus;
use self::memory::Memory;
use self::vcpu::Vcpus;
use super::Image;
use super::client::Stage;
use super::process::{self, Backend};
use super::setup::{MachineSetup, RamSource, load_kernel};
use super::virtio::{Events, MmioState};
use crate::arch::kvm::Processors;
use crate::arch::{self, KVM_IOCTL_GROUP as KVM};
use crate::jail;
use crate::plan::Shape;

/// What a machine still asks of KVM once it runs, on any architecture.
const IOCTLS: &[u32] = &[
    none(KVM, 0x80),                                 // RUN
    write::<kvm_irq_level>(KVM, 0x61),               // IRQ_LINE
    write::<kvm_userspace_memory_region>(KVM, 0x46), // SET_USER_MEMORY_REGION
    write::<kvm_dirty_log>(KVM, 0x42),               // GET_DIRTY_LOG
    vcpu::PRE_FAULT_MEMORY,
];

/// Our interrupts are edges, so the driver can spare itself two exits for each.
fn kernel_parameters() -> String {
    format!("virtio_mmio.no_ack=1 {}", arch::kvm::kernel_parameters())
}

/// The `kvm` backend's part of a snapshot: the vCPUs and the devices.
#[derive(Serialize, Deserialize)]
struct State {
    processors: arch::kvm::State,
    devices: Vec<MmioState>,
}

/// The [`Backend`] that runs a guest on KVM.
struct Vmm {
    shape: Shape,
    bus: Arc<Bus>,
    vcpus: Vcpus,
    processors: Processors,
    memory: Memory,
    /// A snapshot from which no page differs but those of [`Memory::changed_since_base`].
    base: Option<u64>,
}

pub fn open() -> Result<Kvm> {
    const ADVICE: &str = "`agentvm doctor` says how to fix this";
    ensure!(
        arch::host::has_virtualization(),
        "the kvm backend needs hardware virtualization; run `agentvm setup` to choose another"
    );
    let kvm = Kvm::new().map_err(std::io::Error::from);
    let kvm = kvm.with_context(|| format!("the kvm backend cannot open /dev/kvm; {ADVICE}"))?;
    for &capability in arch::kvm::CAPABILITIES.iter().chain(&[Cap::ImmediateExit]) {
        ensure!(kvm.check_extension(capability), "this host's KVM lacks {capability:?}; {ADVICE}");
    }
    Ok(kvm)
}

pub fn spawn(kvm: Kvm, shape: Shape, source: RamSource, setup: MachineSetup) -> Result<Child> {
    let machine = agentvm_sys::process::fork(move || {
        let keep = [setup.descriptors(), source.descriptors(), vec![kvm.as_raw_fd()]].concat();
        let MachineSetup {
            control,
            network,
            log,
            commands,
            view,
            file_service,
            share_options,
            capabilities,
        } = setup;
        process::detach(log, &keep)?;

        // RAM comes first. Once there is a VM, KVM must hear of each change to the mappings; and
        // once it has devices, adding memory waits for a grace period.
        let mut memory = Memory::new(shape, &source)?;
        let vm = create_vm(&kvm, arch::kvm::vm_type(&kvm, shape)?)?;
        memory.give_to(&vm, memory.ram.all())?;
        if let Err(error) = teardown::defer(&vm) {
            log::debug!(target: "devices", "kvm: the end will wait for the VM's: {error}");
        }
        let saved = match &source {
            RamSource::Image(image) => Some(image.state::<State>()?),
            RamSource::Kernel(kernel) => {
                load_kernel(&memory.ram, kernel, shape, kernel_parameters)?;
                None
            }
        };
        let saved_processors = saved.as_ref().map(|state| &state.processors);
        let (processors, vcpus) = Processors::create(&kvm, &vm, shape.vcpus, saved_processors)?;
        let prefault_ranges = memory.prefault_ranges(&source);
        drop((kvm, source));

        let events = Events::new()?;
        let server = process::enter_view(&view, file_service, share_options)?;
        let file_server = process::FileServerHandle::of(&server);
        let bus = Arc::new(Bus::new(vm, &memory.ram, &events, control, network, server)?);
        let syscalls = process::syscalls()
            .allow_when(libc::SYS_ioctl, 1, IOCTLS)
            .allow_when(libc::SYS_ioctl, 1, arch::kvm::IOCTLS)
            .allow_when(libc::SYS_tgkill, 0, &[std::process::id()]);
        jail::restrict(capabilities, jail::LandlockPolicy::FileServer, syscalls)?;

        if let Some(state) = saved {
            bus.restore(state.devices)?;
        }
        let vcpus = Vcpus::new(vcpus, &bus, &prefault_ranges)?;
        let mut vmm = Vmm { shape, bus, vcpus, processors, memory, base: None };
        vmm.resume()?;
        process::serve(&mut vmm, &file_server, &events, &commands)
    });
    machine.context("start the machine")
}

/// On a busy host KVM may report an interruption, even to a process that blocks every signal.
fn create_vm(kvm: &Kvm, kind: u64) -> Result<VmFd> {
    loop {
        match kvm.create_vm_with_type(kind) {
            Err(error) if error.errno() == libc::EINTR => {}
            created => return created.context("create a VM"),
        }
    }
}

impl Vmm {
    fn stop_and_describe(&mut self) -> Result<State> {
        // With the vCPUs stopped, only this thread serves devices. Their last interrupts must be
        // in the controllers before those are saved.
        let vcpus = self.vcpus.stop()?;
        let devices = self.bus.save()?;
        Ok(State { processors: self.processors.save(self.bus.vm(), vcpus)?, devices })
    }
}

impl Backend for Vmm {
    fn wake(&mut self, token: u64) -> Result<()> {
        self.bus.wake(token)
    }

    fn pause(&mut self) -> Result<()> {
        self.vcpus.stop().map(drop)
    }

    fn resume(&mut self) -> Result<()> {
        self.vcpus.start()
    }

    fn grow(&mut self, shape: Shape) -> Result<()> {
        let added = self.memory.ram.grow(arch::layout::ram_size(shape))?;
        self.memory.give_to(self.bus.vm(), added)
    }

    fn save(&mut self, file: &File) -> Result<()> {
        let (state, ram) = (self.stop_and_describe()?, &self.memory.ram);
        Image::write(file, ram, self.memory.in_use(ram.all())?, &state)
    }

    fn save_stage(&mut self, stage: Stage, file: &File) -> Result<()> {
        let ram = self.memory.ram.clone();
        match stage {
            Stage::Check => self.memory.check_trackable(),
            Stage::TrackChanges => {
                self.base = None;
                self.vcpus.while_stopped(|| self.memory.track_changes(self.bus.vm()))
            }
            Stage::Copy { part } => {
                let at = |part: usize| part.saturating_mul(Stage::PART).min(ram.size());
                let within = at(part)..at(part.saturating_add(1));
                Image::write_ahead(file, &ram, self.memory.in_use(within)?)
            }
            Stage::Complete => {
                let state = self.stop_and_describe()?;
                Image::complete(file, &ram, &self.memory.changed(self.bus.vm())?, &state)
            }
        }
    }

    fn note_base(&mut self, base: u64) {
        self.base = Some(base);
    }

    fn save_changes(&mut self, base: u64, file: &File) -> Result<()> {
        ensure!(self.base == Some(base), "the changes since that snapshot are not known");
        let state = self.stop_and_describe()?;
        let changed = self.memory.changed_since_base(self.bus.vm())?;
        Image::write_changes(file, &self.memory.ram, &changed, &state)
    }

    fn note_working_set(&mut self, image: File) -> Result<()> {
        Image::open(image, self.shape)?.add_working_set(self.memory.working_set()?)
    }
}

//! The `kvm` backend: our own VMM. One thread runs each vCPU, and the main thread the event loop.

mod bus;
mod memory;
mod teardown;
mod vcpu;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use agentvm_sys::process::Child;
use anyhow::{Context, Result, ensure};
use kvm_ioctls::{Cap, Kvm, VmFd};
use serde::{Deserialize, Serialize};

use self::bus::Bus;
use self::memory::Memory;
use self::vcpu::Vcpus;
use super::client::Stage;
use super::process::{self, Backend};
use super::setup::{MachineSetup, RamSource};
use super::virtio::{Events, MmioState};
use super::{Image, x86};
use crate::jail;
use crate::plan::Shape;

/// Our interrupts are edges, so the driver can spare itself two exits for each. And an exit for a
/// port costs half as much as one for memory, for which KVM must decode the instruction.
fn kernel_parameters() -> String {
    format!("virtio_mmio.no_ack=1 virtio_mmio.fs_port={}", x86::layout::FILES_PORT)
}

/// The `kvm` backend's part of a snapshot: the vCPUs and the devices.
#[derive(Serialize, Deserialize)]
struct State {
    processors: x86::kvm::State,
    devices: Vec<MmioState>,
}

/// The [`Backend`] that runs a guest on KVM.
struct Vmm {
    shape: Shape,
    bus: Arc<Bus>,
    vcpus: Vcpus,
    model: x86::kvm::CpuModel,
    memory: Memory,
    /// A snapshot from which no page differs but those of [`Memory::changed_since_base`].
    base: Option<u64>,
}

pub fn open() -> Result<Kvm> {
    const ADVICE: &str = "`agentvm doctor` says how to fix this";
    ensure!(
        x86::host::has_virtualization(),
        "the kvm backend needs a CPU with vmx or svm; run `agentvm setup` to choose another"
    );
    let kvm = Kvm::new().map_err(std::io::Error::from);
    let kvm = kvm.with_context(|| format!("the kvm backend cannot open /dev/kvm; {ADVICE}"))?;
    for capability in [Cap::Irqchip, Cap::TscDeadlineTimer, Cap::ImmediateExit] {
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
        let vm = create_vm(&kvm)?;
        memory.give_to(&vm, memory.ram.all())?;
        if let Err(error) = teardown::defer(&vm) {
            log::debug!(target: "devices", "kvm: the end will wait for the VM's: {error}");
        }
        let saved = match &source {
            RamSource::Image(image) => Some(image.state::<State>()?),
            RamSource::Kernel(kernel) => {
                x86::boot::load(&memory.ram, kernel, shape, kernel_parameters)?;
                None
            }
        };
        let model = match &saved {
            Some(state) => state.processors.model.clone(),
            None => x86::kvm::host_model(&kvm)?,
        };
        let vcpus = x86::kvm::create_vcpus(&vm, &model, shape.vcpus)?;
        match &saved {
            Some(state) => state.processors.restore(&vm, &vcpus).context("restore the vCPUs")?,
            None => {
                x86::kvm::pass_on_microcode_revision(&kvm, &vcpus)?;
                x86::kvm::prepare_boot(&vcpus)?;
            }
        }
        let prefault_ranges = memory.prefault_ranges(&source);
        drop((kvm, source));

        let events = Events::new()?;
        let server = process::enter_view(&view, file_service, share_options)?;
        let file_server = process::FileServerHandle::of(&server);
        let bus = Arc::new(Bus::new(vm, &memory.ram, &events, control, network, server)?);
        let syscalls = process::syscalls()
            .allow_when(libc::SYS_ioctl, 1, x86::kvm::IOCTLS)
            .allow_when(libc::SYS_ioctl, 1, &[vcpu::PRE_FAULT_MEMORY])
            .allow_when(libc::SYS_tgkill, 0, &[std::process::id()]);
        jail::restrict(capabilities, jail::LandlockPolicy::FileServer, syscalls)?;

        if let Some(state) = saved {
            bus.restore(state.devices)?;
        }
        let vcpus = Vcpus::new(vcpus, &bus, &prefault_ranges)?;
        let mut vmm = Vmm { shape, bus, vcpus, model, memory, base: None };
        vmm.resume()?;
        process::serve(&mut vmm, &file_server, &events, &commands)
    });
    machine.context("start the machine")
}

/// On a busy host KVM may report an interruption, even to a process that blocks every signal.
fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    loop {
        match kvm.create_vm() {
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
        Ok(State { processors: x86::kvm::State::save(self.bus.vm(), vcpus, &self.model)?, devices })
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
        let added = self.memory.ram.grow(x86::layout::ram_size(shape))?;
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
                self.vcpus.while_stopped(|| self.memory.track_changes())
            }
            Stage::Copy { part } => {
                let at = |part: usize| part.saturating_mul(Stage::PART).min(ram.size());
                let within = at(part)..at(part.saturating_add(1));
                Image::write_ahead(file, &ram, self.memory.in_use(within)?)
            }
            Stage::Complete => {
                let state = self.stop_and_describe()?;
                Image::complete(file, &ram, &self.memory.changed()?, &state)
            }
        }
    }

    fn note_base(&mut self, base: u64) {
        self.base = Some(base);
    }

    fn save_changes(&mut self, base: u64, file: &File) -> Result<()> {
        ensure!(self.base == Some(base), "the changes since that snapshot are not known");
        let state = self.stop_and_describe()?;
        Image::write_changes(file, &self.memory.ram, &self.memory.changed_since_base()?, &state)
    }

    fn note_working_set(&mut self, image: File) -> Result<()> {
        Image::open(image, self.shape)?.add_working_set(self.memory.working_set()?)
    }
}

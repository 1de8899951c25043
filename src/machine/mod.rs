//! The machine process: guest RAM, the file server, and the backend that runs the guest's CPUs.
//!
//! A machine starts in two steps. [`prepare`] opens what it needs with the host's files and rights,
//! and [`PreparedMachine::spawn`] forks and jails it from inside the sandbox.

mod emulator;
mod image;
mod initramfs;
mod kvm;
mod page_map;
mod process;
mod ram;
mod remote;
mod setup;
pub mod virtio;
mod x86;

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use agentvm_sys::process::Child;
use anyhow::{Context, Result};

use self::setup::Source;
use crate::jail::caller;
use crate::plan::{BackendKind, Settings, Shape};

pub use emulator::locate as locate_qemu;
pub use image::{Image, Piece};
pub use process::pivot_into_view;
pub use ram::Ram;
pub use remote::MachineClient;
pub use setup::MachineSetup;
pub use x86::host::{TscMeter, cpu_features, has_virtualization};
pub use x86::program::smallest_program;

/// Where a guest comes from.
#[derive(Debug)]
pub enum BootSource {
    /// The kernel boots, and guest-init sends `Hello`.
    Boot,
    /// A saved guest goes on. It sends nothing until the host attaches.
    Snapshot(Image),
}

/// A machine that needs nothing more from the host's files.
#[derive(Debug)]
pub struct PreparedMachine {
    shape: Shape,
    source: Source,
    engine: Engine,
}

#[derive(Debug)]
enum Engine {
    Kvm(kvm_ioctls::Kvm),
    Qemu(PathBuf),
}

pub fn prepare(settings: &Settings, shape: Shape, origin: BootSource) -> Result<PreparedMachine> {
    x86::layout::check(shape)?;
    let engine = match settings.backend {
        BackendKind::Kvm => Engine::Kvm(kvm::open()?),
        BackendKind::Emulator => Engine::Qemu(emulator::locate(&settings.qemu)?),
    };
    let source = match origin {
        BootSource::Boot => Source::Kernel(open_kernel(&settings.kernel)?),
        BootSource::Snapshot(image) => Source::Image(image),
    };
    Ok(PreparedMachine { shape, source, engine })
}

/// Whether the backend can save a guest. This may run a program, so it is not for every start.
pub fn can_save(settings: &Settings) -> Result<bool> {
    match settings.backend {
        BackendKind::Kvm => Ok(true),
        BackendKind::Emulator => emulator::can_save(&emulator::locate(&settings.qemu)?),
    }
}

impl PreparedMachine {
    /// What must stay open until [`PreparedMachine::spawn`].
    pub fn descriptors(&self) -> Vec<RawFd> {
        match &self.engine {
            Engine::Kvm(kvm) => [self.source.descriptors(), vec![kvm.as_raw_fd()]].concat(),
            Engine::Qemu(_) => self.source.descriptors(),
        }
    }

    /// Forks the machine's processes, and does not wait for the guest. The caller has one thread.
    pub fn spawn(self, wiring: MachineSetup) -> Result<Vec<Child>> {
        log::debug!(
            target: "devices",
            "machine: {} with {} MiB and {} vCPUs, on {}",
            if matches!(self.source, Source::Kernel(_)) { "booting" } else { "restoring a guest" },
            self.shape.memory_mib,
            self.shape.vcpus,
            if matches!(self.engine, Engine::Kvm(_)) { "kvm" } else { "the emulator" },
        );
        match self.engine {
            Engine::Kvm(kvm) => Ok(vec![kvm::spawn(kvm, self.shape, self.source, wiring)?]),
            Engine::Qemu(qemu) => emulator::spawn(&qemu, self.shape, self.source, wiring),
        }
    }
}

fn open_kernel(path: &Path) -> Result<File> {
    let name = path.display();
    let kernel = caller::open_trusted(path)?
        .with_context(|| format!("the guest kernel {name} is missing; run `agentvm setup`"))?;
    x86::boot::check_kernel(&kernel)
        .with_context(|| format!("{name} is not a guest kernel; run `agentvm setup`"))?;
    Ok(kernel)
}

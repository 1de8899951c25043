//! The machine process: guest RAM, the file server, and the backend that runs the guest's CPUs.
//!
//! A machine starts in two steps. [`prepare`] opens what it needs with the host's files and rights,
//! and [`PreparedMachine::spawn`] forks and jails it from inside the sandbox.

mod client;
mod emulator;
mod image;
mod initramfs;
mod kvm;
mod page_map;
mod process;
mod ram;
mod setup;
pub mod virtio;
mod write_log;

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};

use agentvm_sys::process::Child;
use anyhow::{Context, Result, ensure};

use self::setup::RamSource;
use crate::arch;
use crate::jail::caller;
use crate::plan::{BackendKind, Settings, Shape};

pub use client::MachineClient;
pub use emulator::locate as locate_qemu;
pub use image::{Image, Piece};
pub use initramfs::GUEST_INIT;
pub use process::pivot_into_view;
pub use ram::Ram;

pub use setup::MachineSetup;

/// Whether a new machine boots the kernel or restores a saved guest.
#[derive(Debug)]
pub enum BootSource {
    /// The kernel boots, and guest-init sends `Hello`.
    Boot,
    /// A saved guest goes on. It sends nothing until the host attaches.
    Snapshot(Image),
}

/// A machine that is ready to be forked, with all that it needs of the host's files open.
#[derive(Debug)]
pub struct PreparedMachine {
    shape: Shape,
    source: RamSource,
    backend: OpenBackend,
}

/// What the chosen backend needs from the host: the open `/dev/kvm`, or the path of QEMU.
#[derive(Debug)]
enum OpenBackend {
    Kvm(kvm_ioctls::Kvm),
    Qemu(PathBuf),
}

pub fn prepare(
    settings: &Settings,
    shape: Shape,
    boot_source: BootSource,
) -> Result<PreparedMachine> {
    check_page_size(rustix::param::page_size())?;
    arch::layout::check(shape)?;
    let backend = match settings.backend {
        BackendKind::Kvm => OpenBackend::Kvm(kvm::open()?),
        BackendKind::Emulator => OpenBackend::Qemu(emulator::locate(&settings.qemu)?),
    };
    let source = match boot_source {
        BootSource::Boot => RamSource::Kernel(open_kernel(&settings.kernel)?),
        BootSource::Snapshot(image) => RamSource::Image(image),
    };
    Ok(PreparedMachine { shape, source, backend })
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
        match &self.backend {
            OpenBackend::Kvm(kvm) => [self.source.descriptors(), vec![kvm.as_raw_fd()]].concat(),
            OpenBackend::Qemu(_) => self.source.descriptors(),
        }
    }

    /// Forks the machine's processes, and does not wait for the guest. The caller has one thread.
    pub fn spawn(self, setup: MachineSetup) -> Result<Vec<Child>> {
        log::debug!(
            target: "devices",
            "machine: {} with {} MiB and {} vCPUs, on {}",
            if matches!(self.source, RamSource::Kernel(_)) { "booting" } else { "restoring" },
            self.shape.memory_mib,
            self.shape.vcpus,
            if matches!(self.backend, OpenBackend::Kvm(_)) { "kvm" } else { "the emulator" },
        );
        match self.backend {
            OpenBackend::Kvm(kvm) => Ok(vec![kvm::spawn(kvm, self.shape, self.source, setup)?]),
            OpenBackend::Qemu(qemu) => emulator::spawn(&qemu, self.shape, self.source, setup),
        }
    }
}

fn open_kernel(path: &Path) -> Result<File> {
    let name = path.display();
    let kernel = caller::open_trusted(path)?
        .with_context(|| format!("the guest kernel {name} is missing; run `agentvm setup`"))?;
    ensure!(
        arch::boot::is_kernel(&kernel),
        "{name} is not a guest kernel, which is an uncompressed {}; run `agentvm setup`",
        arch::boot::KERNEL_FORMAT
    );
    Ok(kernel)
}

/// Saved guests are mapped, and memory is given back, in the guest's pages.
fn check_page_size(size: usize) -> Result<()> {
    ensure!(
        size == ram::PAGE,
        "this host's kernel has {} KiB pages, and agentvm needs 4 KiB; boot a kernel that has those",
        size >> 10
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_pages_are_refused_by_their_size() {
        check_page_size(4 << 10).unwrap();
        assert!(check_page_size(16 << 10).unwrap_err().to_string().contains("has 16 KiB pages"));
    }
}

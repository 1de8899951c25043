//! The inputs from which either backend starts a machine.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use rustix::thread::CapabilitySet;

use super::image::Image;
use super::initramfs::Initramfs;
use super::ram::Ram;
use crate::arch::{self, BootInputs};
use crate::plan::Shape;

/// The sockets, files and rights that connect a new machine to the rest of its sandbox.
#[derive(Debug)]
pub struct MachineSetup {
    /// The control channel to guest-init.
    pub control: UnixStream,
    /// Ethernet frames, each after its length in four big-endian bytes.
    pub network: UnixStream,
    /// Gets the kernel's console text, and a line from each process that says why it ended.
    pub log: OwnedFd,
    /// Where a [`MachineClient`](super::MachineClient) connects.
    pub commands: UnixListener,
    /// The tree that the file server serves.
    pub view: PathBuf,
    /// The file server's stream to its half in the guest.
    pub file_service: UnixStream,
    pub share_options: crate::fs::ShareOptions,
    /// What the file server may keep.
    pub capabilities: CapabilitySet,
}

impl MachineSetup {
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let Self { control, network, commands, file_service, .. } = self;
        let own = [control.as_raw_fd(), network.as_raw_fd(), commands.as_raw_fd()];
        [&own[..], &[file_service.as_raw_fd()], &self.share_options.descriptors()].concat()
    }
}

/// The open file from which the guest's RAM is filled: a kernel or a memory image.
#[derive(Debug)]
pub(super) enum RamSource {
    Kernel(File),
    Image(Image),
}

impl RamSource {
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        match self {
            Self::Kernel(kernel) => vec![kernel.as_raw_fd()],
            Self::Image(image) => image.descriptors(),
        }
    }
}

/// Fills RAM for a boot. `parameters` gives the backend's own part of the command line.
pub(super) fn load_kernel(
    ram: &Ram,
    kernel: &File,
    shape: Shape,
    parameters: impl FnOnce() -> String,
) -> anyhow::Result<()> {
    let archive = Initramfs::new();
    let inputs = BootInputs { ram: ram.guest(), kernel, initramfs: &archive.pieces(), shape };
    arch::boot::load(inputs, parameters)
}

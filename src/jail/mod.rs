//! Confines our host processes. Breaking out of the VM lands in one of these jails.

pub mod caller;
pub mod cgroup;
pub mod labels;
mod landlock;
pub mod namespaces;
pub mod seccomp;
mod syscalls;
pub mod users;
pub mod view;

use std::os::fd::{OwnedFd, RawFd};
use std::path::Path;

use agentvm_sys::mount::{self, Attributes};
use agentvm_sys::process::CloneFlags;
use anyhow::{Context, Result};
use rustix::mount::MountAttrFlags;
use rustix::thread::{CapabilitySet, CapabilitySets};

pub use self::landlock::LandlockPolicy;
pub use syscalls::Syscalls;

/// What a jailed process sees as `/`.
#[derive(Debug)]
pub enum Root<'a> {
    Empty,
    /// This directory, and the mounts below it.
    Directory(&'a Path),
}

/// The confinement of one process: the root, descriptors, capabilities and system calls that it
/// keeps.
#[derive(Debug)]
pub struct Jail<'a> {
    pub root: Root<'a>,
    /// Besides 0, 1 and 2.
    pub descriptors: &'a [RawFd],
    pub capabilities: CapabilitySet,
    pub landlock: LandlockPolicy<'a>,
    pub syscalls: Syscalls,
}

impl Jail<'_> {
    /// Confines this process, which must be a forked child with one thread, and its later threads.
    pub fn enter(self) -> Result<()> {
        enter_mount_namespace()?;
        let root = match self.root {
            Root::Empty => empty_directory()?,
            Root::Directory(path) => mount::clone(rustix::fs::CWD, path, true)
                .with_context(|| format!("bind {}", path.display()))?,
        };
        pivot_into(root)?;
        seal(self.descriptors, self.capabilities, self.landlock, self.syscalls)
    }
}

/// Leaves the parent's mount namespace for a copy, in which mounts do not reach the host.
pub fn enter_mount_namespace() -> Result<()> {
    nix::sched::unshare(CloneFlags::CLONE_NEWNS)
        .map_err(std::io::Error::from)
        .context("make a mount namespace")?;
    stop_propagation()
}

/// Keeps what we mount, in a mount namespace of our own, from reaching the host's.
pub fn stop_propagation() -> Result<()> {
    Attributes { propagation: libc::MS_SLAVE, recursive: true, ..Attributes::default() }
        .apply(mount::locate("/")?)
        .context("keep our mounts from the host")
}

/// Pivots into a root with nothing in it, in a mount namespace of our own.
pub fn enter_empty_root() -> Result<()> {
    enter_mount_namespace()?;
    pivot_into(empty_directory()?)
}

/// An unattached, read-only file system with nothing in it.
fn empty_directory() -> Result<OwnedFd> {
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    mount::create("tmpfs", &["mode=555"], attributes).context("make an empty root")
}

/// Makes an unattached mount the root of our own mount namespace.
pub fn pivot_into(root: OwnedFd) -> Result<()> {
    mount::attach(&root, mount::locate("/")?).context("attach the jail's root")?;
    mount::pivot(&root).context("pivot into the jail")
}

/// The last step into a jail: gives up other descriptors, capabilities and system calls for good.
pub fn seal(
    descriptors: &[RawFd],
    capabilities: CapabilitySet,
    landlock: LandlockPolicy<'_>,
    syscalls: Syscalls,
) -> Result<()> {
    close_descriptors_except(descriptors).context("close descriptors")?;
    restrict(capabilities, landlock, syscalls)
}

/// Closes what a forked child has of its parent's, but for these, the debug log's socket, and what
/// it needs to take its labels.
pub fn close_descriptors_except(keep: &[RawFd]) -> std::io::Result<()> {
    let (log, labels) = (crate::debug_log::descriptor(), labels::descriptor());
    agentvm_sys::fd::close_all_except(&[keep, log.as_slice(), labels.as_slice()].concat())
}

/// Like [`seal`], for a process that has closed its parent's descriptors already.
pub fn restrict(
    capabilities: CapabilitySet,
    landlock: LandlockPolicy<'_>,
    syscalls: Syscalls,
) -> Result<()> {
    // Podman passes on its user's variables, which may hold keys.
    agentvm_sys::process::wipe_environment();
    // A label may forbid lowering the bounding set. Once Landlock has set no-new-privileges, or the
    // capabilities are gone, AppArmor may refuse a profile.
    let keep = capabilities & rustix::thread::capabilities(None)?.permitted;
    agentvm_sys::capabilities::bound_to(keep).context("drop capabilities")?;
    labels::take()?;
    landlock.apply().context("apply Landlock")?;
    let sets =
        CapabilitySets { effective: keep, permitted: keep, inheritable: CapabilitySet::empty() };
    rustix::thread::set_capabilities(None, sets).context("drop capabilities")?;
    syscalls.enforce()
}

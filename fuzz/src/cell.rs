//! Where a target runs: an empty root, and a network that holds one peer and has no route out.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use agentvm::jail;
use agentvm_sys::mount;
use rustix::mount::{MountAttrFlags, MoveMountFlags};

use crate::namespace::{Namespaces, ip};

pub struct Cell {
    pub namespaces: Namespaces,
    /// `/proc/self/fd`, as the file server needs it.
    pub own_descriptors: OwnedFd,
}

impl Cell {
    /// Confines the calling thread, and those that it starts.
    pub fn enter() -> Self {
        let namespaces = Namespaces::joined();
        // All namespaces share the kernel's table of neighbours, which a whole subnet would fill.
        ip("route del 192.0.2.0/24
            route add 192.0.2.1 dev eth0
            route del 2001:db8::/64
            route add 2001:db8::1 dev eth0");

        jail::enter_mount_namespace().unwrap();
        let own_descriptors = mount::clone(rustix::fs::CWD, "/proc/self/fd", false).unwrap();
        let root = mount::create("tmpfs", &["size=64m"], MountAttrFlags::MOUNT_ATTR_NODEV);
        jail::pivot_into(root.unwrap()).unwrap();
        fs::create_dir_all(std::env::temp_dir()).unwrap();
        // The undo log and review read this file to tell one boot of the host from the next.
        let random = Path::new("/proc/sys/kernel/random");
        fs::create_dir_all(random).unwrap();
        fs::write(random.join("boot_id"), "00000000-0000-4000-8000-000000000000\n").unwrap();
        agentvm::fs::prepare_process(own_descriptors.as_fd()).unwrap();
        Self { namespaces, own_descriptors }
    }

    /// For code that runs in no jail, and so reopens its descriptors by their usual paths.
    pub fn mount_own_descriptors(self) {
        let (path, flags) = ("/proc/self/fd", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
        fs::create_dir_all(path).unwrap();
        rustix::mount::move_mount(&self.own_descriptors, "", rustix::fs::CWD, path, flags).unwrap();
    }
}

/// Writes a file with a mode that the product trusts.
pub fn write_private(path: &Path, bytes: &[u8]) {
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.unwrap().write_all(bytes).unwrap();
}

//! Finds the storage of the container engines in an image, where that lies inside a mount.
//!
//! overlayfs cannot keep upper layers on virtio-fs. A mount at the very path holds a disk itself,
//! which guest-init sees to.

use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;

use super::{Contents, Files, Wanted, is_read_only, is_volume, source_of};
use crate::plan::{ENGINE_FILES, Plan};

/// An engine's program, and its folder in `/var/lib` or in a home's `.local/share`.
const ENGINES: [(&str, &str); 7] = [
    ("buildah", "containers"),
    ("buildkitd", "buildkit"),
    ("containerd", "containerd"),
    ("crio", "containers"),
    ("dockerd", "docker"),
    ("k3s", "rancher/k3s"),
    ("podman", "containers"),
];
const PROGRAM_FOLDERS: [&str; 5] =
    ["/usr/bin", "/usr/local/bin", "/usr/sbin", "/usr/local/sbin", "/bin"];

impl Plan {
    pub(super) fn engine_storage(&self, files: &impl Files) -> Vec<Wanted> {
        let mut all = Vec::new();
        for parent in self.storage_parents(files) {
            for (program, name) in ENGINES {
                let destination = parent.join(name);
                let around = self.mount_around(&destination).filter(|it| !is_read_only(it));
                let Some(source) = around.and_then(source_of) else { continue };
                let is_in = |folder: &&str| {
                    self.contents(&Path::new(folder).join(program), files) == Contents::Other
                };
                if self.mount_within(&destination).is_some() || !PROGRAM_FOLDERS.iter().any(is_in) {
                    continue;
                }
                // The engine has filled the volume from the image, as it does for kind's nodes.
                let is_from_image = || {
                    is_volume(source)
                        && files.inspect(&self.view.root, &destination) == Contents::Folder
                };
                let copy_up = match self.contents(&destination, files) {
                    Contents::Missing | Contents::EmptyFolder => false,
                    Contents::Folder if is_from_image() => true,
                    _ => continue,
                };
                all.push(Wanted { destination, makes_parents: true, copy_up });
            }
        }
        all
    }

    /// The folders in which engines keep their storage, for root and for the container's users.
    fn storage_parents(&self, files: &impl Files) -> Vec<PathBuf> {
        let is_engines = |path: &Path| ENGINE_FILES.iter().any(|it| path == Path::new(it));
        let binds =
            self.view.mounts.iter().filter(|it| source_of(it).is_some() && !is_read_only(it));
        let mut homes: Vec<_> =
            binds.map(|it| it.destination.clone()).filter(|it| !is_engines(it)).collect();
        // Most containers have no such mount, and pay nothing.
        if homes.is_empty() {
            return homes;
        }
        homes.retain(|it| it.parent() == Some("/home".as_ref()));
        homes.extend((self.guest.process.uid != 0).then(|| files.home()));
        let of_root =
            self.capabilities.contains(CapabilitySet::SYS_ADMIN).then(|| "/var/lib".into());
        homes.iter().map(|home| home.join(".local/share")).chain(of_root).collect()
    }
}

//! Puts the container's root together from the host's tree and the guest's own file systems.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use agentvm_protocol::spec::{Container, Device, Mount, MountSource};
use agentvm_sys::mount::{self, Attributes, Tree};
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, Uid};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags;

use crate::files::copy::copy_tree;
use crate::files::disks;
use crate::paths::{CONTAINER_ROOT, HOST_TREE, path_of};

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// The container's root after the pivot, before its read-only and masked paths are applied.
pub struct WritableRoot<'a> {
    container: &'a Container,
    root: OwnedFd,
    /// Mounts that become read-only once the mount points and devices in them are made.
    read_only_later: Vec<OwnedFd>,
}

/// Mounts everything, makes the devices and pivots, in a mount namespace of our own.
pub fn enter(container: &Container) -> Result<WritableRoot<'_>> {
    rustix::process::umask(Mode::empty());
    let host = mount::locate(HOST_TREE)?;
    let root = mount::clone(&host, "", false)?;
    mount::attach(&root, mount::locate(CONTAINER_ROOT)?)?;
    let tree = Tree::new(root.as_fd());

    let mut read_only_later = Vec::new();
    for (index, spec) in container.mounts.iter().enumerate() {
        let mounted = add_mount(index, spec, Tree::new(host.as_fd()), tree)
            .with_context(|| format!("error mounting {:?} in the guest", spec.destination))?;
        read_only_later.extend(mounted);
    }
    disks::mount_private_folders(container, tree)?;
    let is_hosts_dev =
        |spec: &Mount| spec.source == MountSource::Host && spec.destination == Path::new("/dev");
    if !container.mounts.iter().any(is_hosts_dev) {
        for device in &container.devices {
            make_device(device, tree)
                .with_context(|| format!("create device {}", device.path.display()))?;
        }
        link_devices(tree).context("error setting up /dev symlinks")?;
    }
    let cwd = &container.process.cwd;
    tree.make(cwd, true).with_context(|| format!("mkdir {}", cwd.display()))?;
    mount::pivot(&root).context("pivot_root")?;
    Ok(WritableRoot { container, root, read_only_later })
}

impl WritableRoot<'_> {
    pub fn add_console(&self, terminal: BorrowedFd<'_>) -> Result<()> {
        let target = Tree::new(self.root.as_fd()).make(Path::new("/dev/console"), false)?;
        mount::attach(mount::clone(terminal, "", false)?, target).context("mount /dev/console")
    }

    pub fn finish(self) -> Result<()> {
        let Self { container, root, read_only_later } = self;
        let tree = Tree::new(root.as_fd());
        for path in &container.read_only_paths {
            cover(tree, path, read_only_copy)
                .with_context(|| format!("can't make {path:?} read-only"))?;
        }
        for path in &container.masked_paths {
            cover(tree, path, blank).with_context(|| format!("can't mask path {path:?}"))?;
        }
        for mounted in read_only_later.iter().chain(container.read_only_root.then_some(&root)) {
            Attributes::read_only().apply(mounted).context("make a mount read-only")?;
        }
        propagate(&root, container.root_propagation).context("set the root's propagation")
    }
}

/// Returns the mount if it has yet to be made read-only.
fn add_mount(
    index: usize,
    spec: &Mount,
    host: Tree<'_>,
    tree: Tree<'_>,
) -> Result<Option<OwnedFd>> {
    let attributes = MountAttrFlags::from_bits_retain(spec.attributes.try_into()?);
    let waits = attributes.contains(MountAttrFlags::MOUNT_ATTR_RDONLY)
        && matches!(&spec.source, MountSource::Guest { kind, .. } if kind == "tmpfs");
    let (mounted, target) = match &spec.source {
        MountSource::HostBelow if host.find(&spec.destination).is_err() => return Ok(None),
        MountSource::Alias { path } => {
            let mounted = mount::clone(tree.find(path)?, "", false)?;
            let clear = libc::MOUNT_ATTR__ATIME;
            Attributes { set: spec.attributes, clear, ..Attributes::default() }.apply(&mounted)?;
            (mounted, tree.make(&spec.destination, true)?)
        }
        MountSource::Host | MountSource::HostBelow | MountSource::HostSocket { .. } => {
            let source =
                disks::engine_storage(index).map_or_else(|| host.find(&spec.destination), Ok)?;
            let mounted = mount::clone(source, "", false)?;
            let clear = libc::MOUNT_ATTR__ATIME;
            Attributes { set: spec.attributes, clear, ..Attributes::default() }.apply(&mounted)?;
            let target = tree.make(&spec.destination, mount::is_directory(&mounted)?)?;
            (mounted, target)
        }
        MountSource::Guest { kind, options, copy_up } => {
            let hidden = tree.find(&spec.destination).ok();
            let mut options = options.clone();
            // As under runc, a tmpfs has the mode of what it hides unless it is given another.
            if let Some(hidden) = hidden.as_ref().filter(|_| kind == "tmpfs") {
                options
                    .insert(0, format!("mode={:o}", rustix::fs::fstat(hidden)?.st_mode & 0o7777));
            }
            let now =
                if waits { attributes - MountAttrFlags::MOUNT_ATTR_RDONLY } else { attributes };
            let mounted = mount::create(kind, &options, now)?;
            let target = hidden.map_or_else(|| tree.make(&spec.destination, true), Ok)?;
            if *copy_up {
                copy_tree(&path_of(&target), &path_of(&mounted)).context("tmpcopyup")?;
            }
            (mounted, target)
        }
    };
    mount::attach(&mounted, target)?;
    propagate(&mounted, spec.propagation)?;
    Ok(waits.then_some(mounted))
}

fn propagate(mounted: &OwnedFd, flags: u64) -> io::Result<()> {
    let (propagation, recursive) = (flags & !libc::MS_REC, flags & libc::MS_REC != 0);
    Attributes { propagation, recursive, ..Attributes::default() }.apply(mounted)
}

fn make_device(device: &Device, tree: Tree<'_>) -> Result<()> {
    let (parent, name) = device
        .path
        .parent()
        .zip(device.path.file_name())
        .context("the device's path has no file name")?;
    let parent = tree.make(parent, true)?;
    let (kind, mode) = (FileType::from_raw_mode(device.mode), Mode::from_raw_mode(device.mode));
    match rustix::fs::mknodat(
        &parent,
        name,
        kind,
        mode,
        rustix::fs::makedev(device.major, device.minor),
    ) {
        Err(Errno::EXIST) => return Ok(()),
        made => made?,
    }
    if (device.uid, device.gid) != (0, 0) {
        let (uid, gid) = (Uid::from_raw(device.uid), Gid::from_raw(device.gid));
        rustix::fs::chownat(&parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

fn link_devices(tree: Tree<'_>) -> Result<()> {
    let dev = tree.make(Path::new("/dev"), true)?;
    DEVICE_LINKS.iter().try_for_each(|&(name, target)| {
        match rustix::fs::symlinkat(target, &dev, name) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    })
}

/// Mounts something over `path`, if this kernel has such a path.
fn cover(tree: Tree<'_>, path: &Path, with: fn(&OwnedFd) -> io::Result<OwnedFd>) -> io::Result<()> {
    match tree.find(path).map_err(io::Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(())
        }
        target => target.and_then(|target| mount::attach(with(&target)?, &target)),
    }
}

fn read_only_copy(target: &OwnedFd) -> io::Result<OwnedFd> {
    let copy = mount::clone(target, "", true)?;
    Attributes::read_only().apply(&copy)?;
    Ok(copy)
}

fn blank(target: &OwnedFd) -> io::Result<OwnedFd> {
    if mount::is_directory(target)? {
        mount::create("tmpfs", &["source=tmpfs"], MountAttrFlags::MOUNT_ATTR_RDONLY)
    } else {
        mount::clone(CWD, "/dev/null", false)
    }
}

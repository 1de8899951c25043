//! Builds the view: the only files of the host that the guest, the machine and the monitor see.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use agentvm_sys::mount::{self, Attributes, Tree};
use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::MountAttrFlags;

use super::{labels, users};
use crate::plan::{View, ViewMount, ViewSource};

/// The user namespace of each id-mapped mount, by the mount's index.
pub struct IdMappings(BTreeMap<usize, OwnedFd>);

impl IdMappings {
    /// To be called outside the sandbox's PID namespace, where `/proc` knows our children.
    pub fn make(view: &View) -> Result<Self> {
        let mut namespaces = BTreeMap::new();
        for (index, mount) in view.mounts.iter().enumerate() {
            if let ViewSource::Bind { id_maps: Some((maps, _)), .. } = &mount.source {
                namespaces.insert(index, users::make_namespace(maps)?);
            }
        }
        Ok(Self(namespaces))
    }
}

/// Mounts the view at the rootfs's own path, in our own mount namespace, and returns its root.
/// New mount points go to `owner`.
pub fn build(view: &View, id_mappings: IdMappings, owner: Option<(u32, u32)>) -> Result<OwnedFd> {
    // Before the rootfs is covered, since a source may lie inside it.
    let sources = view.mounts.iter().enumerate().map(|(index, mount)| {
        open_source(&mount.source, id_mappings.0.get(&index)).with_context(|| describe(mount))
    });
    let sources = sources.collect::<Result<Vec<_>>>()?;

    let root = mount::clone(CWD, &view.root, true).context("bind the rootfs")?;
    // Engines mount volumes onto the rootfs while they copy files, which must not reach us.
    shared_with_guest(libc::MS_PRIVATE).apply(&root)?;
    mount::attach(&root, mount::locate(&view.root)?).context("attach the rootfs")?;
    let tree = Tree::new(root.as_fd());
    let tree = owner.map_or(tree, |(uid, gid)| tree.owned_by(uid, gid));

    let mut blanks = Vec::new();
    for (mount, source) in view.mounts.iter().zip(sources) {
        match source {
            Some(source) => place(tree, mount, &source),
            None => place_blank(tree, mount).map(|blank| blanks.extend(blank)),
        }
        .with_context(|| describe(mount))?;
    }
    let directory = &view.working_directory;
    tree.make(directory, true).with_context(|| format!("mkdir {}", directory.display()))?;
    for mounted in blanks.iter().chain(view.read_only.then_some(&root)) {
        Attributes::read_only().apply(mounted).context("make the view read-only")?;
    }
    Ok(root)
}

/// In runc's words, which engines search.
fn describe(mount: &ViewMount) -> String {
    let source = match &mount.source {
        ViewSource::Bind { path, .. } => path.to_string_lossy(),
        ViewSource::New { kind, .. } => kind.into(),
        ViewSource::Blank { .. } => "a file system of the guest".into(),
    };
    format!("error mounting {source:?} to rootfs at {:?}", mount.destination)
}

/// No device is ever opened for the guest, and nothing in the view is run on the host.
fn shared_with_guest(propagation: u64) -> Attributes<'static> {
    let set = libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID;
    Attributes { set, propagation, recursive: true, ..Attributes::default() }
}

/// A source that is read-only on the host stays so, since engines say `rw` when their user has not.
fn open_source(source: &ViewSource, id_mapping: Option<&OwnedFd>) -> Result<Option<OwnedFd>> {
    match source {
        ViewSource::Blank { .. } => Ok(None),
        ViewSource::New { kind, options, read_only } => {
            let mut attributes =
                MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
            attributes.set(MountAttrFlags::MOUNT_ATTR_RDONLY, *read_only);
            // In a user namespace, SELinux lets few other kinds have a label.
            let options = if kind == "overlay" { &labels::mount_options(options) } else { options };
            Ok(Some(mount::create(kind, options, attributes)?))
        }
        ViewSource::Bind { path, recursive, read_only, read_only_below, follows_host, id_maps } => {
            let bound = mount::clone(CWD, path, *recursive)?;
            if let Some((_, recursive)) = *id_maps {
                let id_mapping = id_mapping.map(AsFd::as_fd);
                Attributes { id_mapping, recursive, ..Attributes::default() }
                    .apply(&bound)
                    .context("map its ids")?;
            }
            shared_with_guest(if *follows_host { 0 } else { libc::MS_PRIVATE }).apply(&bound)?;
            if *read_only {
                Attributes { recursive: *read_only_below, ..Attributes::read_only() }
                    .apply(&bound)?;
            }
            Ok(Some(bound))
        }
    }
}

fn place(tree: Tree<'_>, mount: &ViewMount, source: &OwnedFd) -> Result<()> {
    let is_directory = mount::is_directory(source)?;
    let target = tree.make(&mount.destination, is_directory)?;
    if mount::is_directory(&target)? != is_directory {
        return Err(rustix::io::Errno::NOTDIR.into());
    }
    Ok(mount::attach(source, target)?)
}

/// The blank has the mode of what it hides, which a tmpfs in the guest takes over.
fn place_blank(tree: Tree<'_>, mount: &ViewMount) -> Result<Option<OwnedFd>> {
    let mode = match tree.find(&mount.destination) {
        Ok(_) if mount.source == (ViewSource::Blank { copy_up: true }) => return Ok(None),
        Ok(hidden) => rustix::fs::fstat(hidden)?.st_mode & 0o7777,
        Err(_) => 0o1777,
    };
    let options = labels::mount_options(&[format!("mode={mode:o}")]);
    let blank = mount::create("tmpfs", &options, MountAttrFlags::MOUNT_ATTR_NODEV)?;
    place(tree, mount, &blank)?;
    Ok(Some(blank))
}

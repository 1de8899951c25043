//! Divides the spec's mounts between the host and the guest.
//!
//! The host builds the *view*: the rootfs with every bind mount in place, and an empty directory
//! wherever the guest mounts something of its own. The guest can reach nothing else, so what a
//! mount hides or makes read-only stays so even if the guest's kernel is hostile.

use std::path::{Path, PathBuf};

use agentvm_protocol::spec::{Mount, MountSource};
use anyhow::{Context as _, Result, ensure};
use oci_spec::runtime as oci;

use super::mount_options::Options;
use super::mount_order::{self, Placed};
use super::{Host, IdMaps, Source, nodes, normal_part};

/// The most mounts below one bind mount that the guest sees as mounts of their own.
const MAX_BELOW: usize = 64;

/// File systems that the guest's kernel provides. Any other is mounted on the host.
const GUEST_KINDS: [&str; 10] = [
    "binfmt_misc",
    "bpf",
    "cgroup",
    "cgroup2",
    "devpts",
    "devtmpfs",
    "mqueue",
    "proc",
    "ramfs",
    "sysfs",
];
/// Engines bind these from the host where they may not mount them, but mean the container's kernel.
const KERNEL_PATHS: [(&str, &str); 4] =
    [("/dev/mqueue", "mqueue"), ("/proc", "proc"), ("/sys", "sysfs"), (CGROUPS, "cgroup2")];

const CGROUPS: &str = "/sys/fs/cgroup";
/// The hierarchy that systemd keeps for itself on a host with cgroup v1.
const SYSTEMD_CGROUPS: &str = "/sys/fs/cgroup/systemd";

/// The tree of mounts that the host builds for a container, and that the file server serves.
#[derive(Debug)]
pub struct View {
    pub root: PathBuf,
    pub read_only: bool,
    pub mounts: Vec<ViewMount>,
    /// Made if it is missing, before the root becomes read-only.
    pub working_directory: PathBuf,
}

/// One mount in the [`View`].
#[derive(Debug, PartialEq)]
pub struct ViewMount {
    pub destination: PathBuf,
    pub source: ViewSource,
}

/// What is mounted at a [`ViewMount`].
#[derive(Clone, Debug, PartialEq)]
pub enum ViewSource {
    Bind {
        path: PathBuf,
        recursive: bool,
        read_only: bool,
        read_only_below: bool,
        /// Whether later mounts on the host appear in it.
        follows_host: bool,
        /// With whether the mounts below are mapped too.
        id_maps: Option<(IdMaps, bool)>,
    },
    /// A file system such as overlay or NFS.
    New { kind: String, options: Vec<String>, read_only: bool },
    /// Stands where the guest has a mount of its own.
    Blank {
        /// The guest starts with a copy of what is there, so that must stay visible.
        copy_up: bool,
    },
}

/// What planning a mount needs to know of the container and the host.
pub struct Context<'a, H> {
    pub bundle: &'a Path,
    /// The rootfs, with its links resolved and as the spec names it.
    pub roots: [&'a Path; 2],
    pub host: &'a H,
    pub is_privileged: bool,
    pub has_profile: bool,
    /// Whether a bind mount's `ro` is taken for `rro`.
    pub is_ro_recursive: bool,
    pub id_maps: Option<&'a IdMaps>,
}

/// Whether the engine's user has no way to ask for `rro`, and so means that by `ro`, as Docker's do.
/// The option came with version 1.1 of the spec, and Podman has never had it. Podman and CRI-O are
/// known by their bundle, since an image can set annotations.
pub fn lacks_rro(version: &str, bundle: &Path) -> bool {
    ["1.0.", "1.1.0-"].iter().any(|old| version.starts_with(old)) || bundle.ends_with("userdata")
}

pub fn translate(
    mounts: &[oci::Mount],
    context: &Context<'_, impl Host>,
) -> Result<(Vec<ViewMount>, Vec<Mount>)> {
    let placed = mount_order::arrange(mounts, context.bundle, &context.roots)?;
    let (mut view, mut guest) = (Vec::<ViewMount>::new(), Vec::new());
    for (index, one) in placed.iter().enumerate() {
        let Placed { mount, destination, alias_of } = one;
        let mut options = Options::parse(mount.options().as_deref().unwrap_or_default());
        if destination == Path::new(SYSTEMD_CGROUPS) && is_bound_in_place(mount, destination) {
            // The guest has one hierarchy, so that is the one in which systemd may make groups.
            let is_cgroups = |it: &&mut Mount| it.destination == Path::new(CGROUPS);
            if let Some(cgroups) = guest.iter_mut().rfind(is_cgroups) {
                cgroups.attributes &= options.attributes | !libc::MOUNT_ATTR_RDONLY;
                continue;
            }
        }
        if binds_writable_hierarchies(mount, destination, &options, context.host) {
            options.attributes &= !libc::MOUNT_ATTR_RDONLY;
        }
        let sources = match alias_of.clone() {
            Some(path) => Some((ViewSource::Blank { copy_up: false }, MountSource::Alias { path })),
            None => sources(mount, index.try_into()?, destination, &mut options, context)
                .with_context(|| format!("mount {destination:?}"))?,
        };
        let Some((mut on_host, source)) = sources else { continue };
        let below = mounts_below(&on_host, &options, &placed[index..], context);
        if let ViewSource::Bind { read_only: true, read_only_below, .. } = &mut on_host {
            // Where the container can write nothing, nor can its kernel.
            *read_only_below = below.iter().all(|it| it.attributes & libc::MOUNT_ATTR_RDONLY != 0);
        }
        let (attributes, propagation) = (options.attributes, options.propagation);

        let parent = view.iter().rfind(|earlier| destination.starts_with(&earlier.destination));
        let is_blank_already =
            parent.is_some_and(|parent| parent.source == ViewSource::Blank { copy_up: false });
        if !(is_blank_already && matches!(on_host, ViewSource::Blank { .. })) {
            view.push(ViewMount { destination: destination.clone(), source: on_host });
        }
        guest.push(Mount { destination: destination.clone(), source, attributes, propagation });
        guest.extend(below);
    }
    Ok((view, guest))
}

fn is_bound_in_place(mount: &oci::Mount, destination: &Path) -> bool {
    mount.source().as_deref() == Some(destination)
}

/// With cgroup v1, the host's folder is a tmpfs, and `ro` does not reach the hierarchies below it.
/// Images that run systemd rely on that.
fn binds_writable_hierarchies(
    mount: &oci::Mount,
    destination: &Path,
    options: &Options,
    host: &impl Host,
) -> bool {
    destination == Path::new(CGROUPS)
        && is_bound_in_place(mount, destination)
        && options.bind == Some(true)
        && options.recursive_attributes & libc::MOUNT_ATTR_RDONLY == 0
        && matches!(host.inspect(destination), Source::Tmpfs { .. })
}

/// The guest sees a bind mount and those below it as one, unless the options treat them differently.
/// Under a profile it always does: review passes over a read-only mount, so nothing below one may
/// be writable.
/// `placed` is that bind mount, and then the later mounts.
fn mounts_below(
    source: &ViewSource,
    options: &Options,
    placed: &[Placed],
    context: &Context<'_, impl Host>,
) -> Vec<Mount> {
    let (
        ViewSource::Bind { path, recursive: true, read_only, read_only_below, .. },
        [top, later @ ..],
    ) = (source, placed)
    else {
        return Vec::new();
    };
    let differs =
        *read_only && !read_only_below || options.recursive_mask & !libc::MOUNT_ATTR_RDONLY != 0;
    if !differs || context.has_profile {
        return Vec::new();
    }
    let mount = |rest: PathBuf| Mount {
        destination: top.destination.join(&rest),
        source: MountSource::HostBelow,
        attributes: options.for_mount_below(context.host.mount_attributes(&path.join(rest))),
        propagation: 0,
    };
    let is_visible =
        |it: &Mount| !later.iter().any(|over| it.destination.starts_with(&over.destination));
    context
        .host
        .mounts_below(path)
        .into_iter()
        .take(MAX_BELOW)
        .map(mount)
        .filter(is_visible)
        .collect()
}

/// What each side mounts, or `None` for a device of the host's that `--privileged` brought along.
/// A bind mount's attributes in `options` are settled against those of its source.
fn sources(
    mount: &oci::Mount,
    number: u16,
    destination: &Path,
    options: &mut Options,
    context: &Context<'_, impl Host>,
) -> Result<Option<(ViewSource, MountSource)>> {
    let kind = mount.typ().as_deref().unwrap_or_default();
    let source = mount.source().clone().unwrap_or_default();
    let read_only = options.attributes & libc::MOUNT_ATTR_RDONLY != 0;
    let id_maps = id_maps(mount, options.id_map, context.id_maps)?;
    if options.bind.is_none() && kind != "bind" {
        ensure!(!kind.is_empty(), "the mount has neither a type nor the bind option; add one");
        ensure!(id_maps.is_none(), "only a bind mount can be id-mapped; remove its mappings");
        // An image could otherwise steer them away from the paths that are masked.
        ensure!(
            !matches!(kind, "proc" | "sysfs")
                || !context.host.is_link(&context.roots[0].join(normal_part(destination))),
            "filesystem {kind:?} must be mounted on ordinary directory; remove the image's link"
        );
        return Ok(Some(new_file_system(kind, &source, options, read_only)));
    }

    let path = context.bundle.join(source);
    if let Some((_, kind)) =
        KERNEL_PATHS.iter().find(|(known, _)| path == Path::new(known) && path == destination)
    {
        return Ok(Some(in_guest(kind, kind, Vec::new(), false)));
    }
    let found = context.host.inspect(&path);
    match found {
        // Shared memory has to be memory.
        Source::Tmpfs { bytes }
            if destination == Path::new("/dev/shm")
                && path != destination
                && path.ends_with("shm") =>
        {
            let data = vec!["mode=1777".into(), format!("size={bytes}")];
            return Ok(Some(in_guest("tmpfs", "shm", data, false)));
        }
        Source::Device(device)
            if !nodes::admit(device, &path, context.is_privileged, context.host)? =>
        {
            return Ok(None);
        }
        _ => {}
    }
    if read_only && context.is_ro_recursive {
        options.extend_read_only();
    }
    let inherited = context.host.mount_attributes(&path);
    options.attributes = options.for_bind(inherited, context.id_maps.is_some())?;
    let bind = ViewSource::Bind {
        path,
        recursive: options.bind.unwrap_or_default(),
        read_only: options.attributes & libc::MOUNT_ATTR_RDONLY != 0,
        read_only_below: options.recursive_attributes & libc::MOUNT_ATTR_RDONLY != 0,
        // The file server keeps files open, which would stop the host from unmounting them.
        follows_host: options.propagation & (libc::MS_SLAVE | libc::MS_SHARED) != 0,
        id_maps,
    };
    let is_socket = found == Source::Socket;
    Ok(Some((bind, if is_socket { MountSource::HostSocket { number } } else { MountSource::Host })))
}

fn new_file_system(
    kind: &str,
    source: &Path,
    options: &Options,
    read_only: bool,
) -> (ViewSource, MountSource) {
    let name = if source.as_os_str().is_empty() { kind.into() } else { source.to_string_lossy() };
    match kind {
        "tmpfs" => in_guest(kind, &name, options.data.clone(), options.copy_up),
        // The guest's is always version 2, whose options are not the container's to set.
        "cgroup" | "cgroup2" => in_guest("cgroup2", &name, Vec::new(), false),
        _ if GUEST_KINDS.contains(&kind) => in_guest(kind, &name, options.data.clone(), false),
        _ => {
            let options = [vec![format!("source={name}")], options.data.clone()].concat();
            (ViewSource::New { kind: kind.to_owned(), options, read_only }, MountSource::Host)
        }
    }
}

fn in_guest(kind: &str, name: &str, data: Vec<String>, copy_up: bool) -> (ViewSource, MountSource) {
    let options = [vec![format!("source={name}")], data].concat();
    (ViewSource::Blank { copy_up }, MountSource::Guest { kind: kind.to_owned(), options, copy_up })
}

fn id_maps(
    mount: &oci::Mount,
    option: Option<bool>,
    of_container: Option<&IdMaps>,
) -> Result<Option<(IdMaps, bool)>> {
    let maps = match (IdMaps::from_spec(mount.uid_mappings(), mount.gid_mappings())?, option) {
        (None, None) => return Ok(None),
        (Some(own), _) => own,
        (None, Some(_)) => of_container
            .cloned()
            .context("idmap needs mappings; give the mount or the container some")?,
    };
    Ok(Some((maps, option.unwrap_or_default())))
}

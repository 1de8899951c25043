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
use super::{Host, IdMaps, Source, nodes, normal_part};

const MAX_MOUNTS: usize = 4096;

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
    pub host: &'a H,
    pub is_privileged: bool,
    pub id_maps: Option<&'a IdMaps>,
}

pub fn translate(
    mounts: &[oci::Mount],
    context: &Context<'_, impl Host>,
) -> Result<(Vec<ViewMount>, Vec<Mount>)> {
    ensure!(
        mounts.len() <= MAX_MOUNTS,
        "config.json has over {MAX_MOUNTS} mounts; mount their parent instead"
    );
    let destinations: Vec<PathBuf> =
        mounts.iter().map(|mount| Path::new("/").join(normal_part(mount.destination()))).collect();
    let (mut view, mut guest) = (Vec::<ViewMount>::new(), Vec::new());
    for (index, (mount, destination)) in mounts.iter().zip(&destinations).enumerate() {
        ensure!(destination != Path::new("/"), "a mount's destination cannot be /; use root.path");
        if destinations[index + 1..].iter().any(|later| destination.starts_with(later)) {
            continue;
        }
        let options = Options::parse(mount.options().as_deref().unwrap_or_default());
        let (mut attributes, propagation) = (options.attributes, options.propagation);
        if destination == Path::new(SYSTEMD_CGROUPS) && is_bound_in_place(mount, destination) {
            // The guest has one hierarchy, so that is the one in which systemd may make groups.
            let is_cgroups = |it: &&mut Mount| it.destination == Path::new(CGROUPS);
            if let Some(cgroups) = guest.iter_mut().rfind(is_cgroups) {
                cgroups.attributes &= attributes | !libc::MOUNT_ATTR_RDONLY;
                continue;
            }
        }
        if binds_writable_hierarchies(mount, destination, &options, context.host) {
            attributes &= !libc::MOUNT_ATTR_RDONLY;
        }
        let sources = sources(mount, index.try_into()?, destination, options, context)
            .with_context(|| format!("mount {destination:?}"))?;
        let Some((on_host, source)) = sources else { continue };

        let parent = view.iter().rfind(|earlier| destination.starts_with(&earlier.destination));
        let is_blank_already =
            parent.is_some_and(|parent| parent.source == ViewSource::Blank { copy_up: false });
        if !(is_blank_already && matches!(on_host, ViewSource::Blank { .. })) {
            view.push(ViewMount { destination: destination.clone(), source: on_host });
        }
        guest.push(Mount { destination: destination.clone(), source, attributes, propagation });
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

/// What each side mounts, or `None` for a device of the host's that `--privileged` brought along.
fn sources(
    mount: &oci::Mount,
    number: u16,
    destination: &Path,
    options: Options,
    context: &Context<'_, impl Host>,
) -> Result<Option<(ViewSource, MountSource)>> {
    let kind = mount.typ().as_deref().unwrap_or_default();
    let source = mount.source().clone().unwrap_or_default();
    let read_only = options.attributes & libc::MOUNT_ATTR_RDONLY != 0;
    let id_maps = id_maps(mount, options.id_map, context.id_maps)?;
    if options.bind.is_none() && kind != "bind" {
        ensure!(!kind.is_empty(), "the mount has neither a type nor the bind option; add one");
        ensure!(id_maps.is_none(), "only a bind mount can be id-mapped; remove its mappings");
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
    let bind = ViewSource::Bind {
        path,
        recursive: options.bind.unwrap_or_default(),
        read_only,
        read_only_below: options.recursive_attributes & libc::MOUNT_ATTR_RDONLY != 0,
        follows_host: options.propagation & (libc::MS_PRIVATE | libc::MS_UNBINDABLE) == 0,
        id_maps,
    };
    let is_socket = found == Source::Socket;
    Ok(Some((bind, if is_socket { MountSource::HostSocket { number } } else { MountSource::Host })))
}

fn new_file_system(
    kind: &str,
    source: &Path,
    options: Options,
    read_only: bool,
) -> (ViewSource, MountSource) {
    let name = if source.as_os_str().is_empty() { kind.into() } else { source.to_string_lossy() };
    match kind {
        "tmpfs" => in_guest(kind, &name, options.data, options.copy_up),
        // The guest's is always version 2, whose options are not the container's to set.
        "cgroup" | "cgroup2" => in_guest("cgroup2", &name, Vec::new(), false),
        _ if GUEST_KINDS.contains(&kind) => in_guest(kind, &name, options.data, false),
        _ => {
            let options = [vec![format!("source={name}")], options.data].concat();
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

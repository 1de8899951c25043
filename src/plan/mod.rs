//! Turns `config.json` and the host's settings into work for the host and the guest. No I/O.
//!
//! Each field of the spec is applied, refused by name, or listed in `docs/compatibility.md` as one
//! that the VM replaces.

pub mod allocation;
pub mod binfmt;
pub mod confinement;
pub mod devices;
mod draft;
pub mod egress;
mod hooks;
mod mount_options;
mod mount_order;
mod mounts;
mod namespaces;
mod network;
mod nodes;
pub mod parse;
mod path;
pub mod private;
pub mod process;
mod profile;
pub mod resources;
mod review;
mod sample;
mod settings;
mod shape;

use std::path::{Path, PathBuf};

use agentvm_protocol::spec::{Container, Rlimit};
use anyhow::{Context, Result, bail, ensure};
use oci_spec::runtime::{Linux, LinuxPersonalityDomain, LinuxResources, Spec};
use rustix::thread::CapabilitySet;

pub use allocation::{Allocation, HostSize};
pub use draft::{Draft, HostInputs};
pub use hooks::Hooks;
pub use mount_options::names as mount_option_names;
pub use mounts::{View, ViewMount, ViewSource};
pub use namespaces::{IdMaps, Namespace, Namespaces};
pub use network::{Network, is_engine_socket};
pub use path::normal_part;
pub use profile::{Profile, SnapshotMode};
pub use review::{ENGINE_FILES, Reviewed, SourceKind};
pub use sample::sample;
pub use settings::{BackendKind, Settings};
pub use shape::Shape;

/// The newest runtime spec that we implement.
pub const OCI_VERSION: &str = "1.2.1";

/// What a plan needs to know of the host.
pub trait Host {
    fn size(&self) -> HostSize;
    /// The runtime's own, which a container inherits where its spec is silent.
    fn rlimits(&self) -> Vec<Rlimit>;
    /// What the source of a bind mount is.
    fn inspect(&self, source: &Path) -> Source;
    fn has_device(&self, device: DeviceNumber) -> bool;
    /// The folder's path with no link in it.
    fn resolve_rootfs(&self, path: PathBuf) -> Result<PathBuf> {
        Ok(path)
    }
    fn is_link(&self, _path: &Path) -> bool {
        false
    }
    /// The `MOUNT_ATTR_*` bits of the mount that holds a path.
    fn mount_attributes(&self, _path: &Path) -> u64 {
        0
    }
    /// The mounts of local file systems below a folder, by their paths from it, outermost first.
    fn mounts_below(&self, _folder: &Path) -> Vec<PathBuf> {
        Vec::new()
    }
    /// The mappings of a user namespace that exists.
    fn id_maps(&self, _namespace: &Path) -> Result<Option<IdMaps>> {
        Ok(None)
    }
}

/// The kind of file that a bind mount's source is on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Tmpfs { bytes: u64 },
    Device(DeviceNumber),
    Socket,
    Other,
}

/// A device's kind, and its major and minor numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceNumber {
    pub is_block: bool,
    pub major: u32,
    pub minor: u32,
}

/// All that the host and the guest are to do for one container. [`Draft::finish`] makes it, and
/// nothing changes it after that.
#[derive(Debug)]
pub struct Plan {
    pub shape: Shape,
    pub allocation: Allocation,
    pub view: View,
    pub namespaces: Namespaces,
    pub network: Network,
    /// For the host's cgroup.
    pub resources: LinuxResources,
    /// All that the container could ever hold, and so the most that is used on its behalf.
    pub capabilities: CapabilitySet,
    pub hooks: Hooks,
    /// What guest-init is to build. An empty host name stands for that of the UTS namespace.
    pub guest: Container,
}

pub fn plan(spec: &Spec, bundle: &Path, settings: &Settings, host: &impl Host) -> Result<Draft> {
    let linux = spec
        .linux()
        .as_ref()
        .context("config.json has no linux section; `agentvm spec` writes a sample")?;
    let root =
        spec.root().as_ref().context("config.json has no root; name the rootfs in root.path")?;
    let process = spec.process().as_ref().context("process property must not be empty")?;
    let mut process = process::translate(process)?;
    process::inherit_rlimits(&mut process, &host.rlimits());
    refuse_what_a_vm_lacks(linux)?;

    let capabilities = CapabilitySet::from_bits_retain(process.capabilities.bounding);
    let masked_paths = paths(linux.masked_paths());
    let is_privileged = is_privileged(capabilities, &masked_paths);
    let mut namespaces = namespaces::translate(linux, spec.hostname().as_deref())?;
    if let Some(path) = &namespaces.joined_user {
        namespaces.id_maps = host.id_maps(path)?;
    }
    let named_root = bundle.join(root.path());
    let rootfs = host.resolve_rootfs(named_root.clone())?;
    let context = mounts::Context {
        bundle,
        roots: [&rootfs, &named_root],
        host,
        is_privileged,
        has_profile: settings.profile.is_some(),
        is_ro_recursive: mounts::lacks_rro(spec.version(), bundle),
        id_maps: namespaces.id_maps.as_ref(),
    };
    let (view_mounts, guest_mounts) =
        mounts::translate(spec.mounts().as_deref().unwrap_or_default(), &context)?;

    let mut resources = linux.resources().clone().unwrap_or_default();
    let manager = spec.annotations().as_ref().and_then(|all| all.get(resources::MANAGER));
    resources::correct_pids_limit(&mut resources, manager);
    resources::check_scheduler(&process, &resources, host)?;
    let size = host.size();
    let allocation = Allocation::new(&resources, settings, size)?;
    let shape = allocation.grow(size.template(settings));
    let hooks = Hooks::translate(spec.hooks().as_ref())?;
    let read_only_root = root.readonly().unwrap_or_default();
    let working_directory = process.cwd.clone();
    let guest = Container {
        process,
        hostname: spec.hostname().clone().unwrap_or_default(),
        domainname: spec.domainname().clone().filter(|name| !name.is_empty()),
        read_only_root,
        root_propagation: mount_options::root_propagation(linux.rootfs_propagation().as_deref())?,
        mounts: guest_mounts,
        devices: nodes::translate(
            linux.devices().as_deref().unwrap_or_default(),
            is_privileged,
            host,
        )?,
        masked_paths,
        read_only_paths: paths(linux.readonly_paths()),
        sysctls: namespaces::sysctls(linux)?,
        limits: allocation.for_new_guest(shape),
        device_filter: devices::program(resources.devices().as_deref().unwrap_or_default())?,
        personality: personality(linux)?,
        time_offsets: namespaces::time_offsets(linux)?,
        start_hooks: hooks.start_container.clone(),
        page_cache_timeout: settings.page_cache_timeout,
        watches_firewall: is_privileged && !settings.separate_network_stacks,
        ..Container::default()
    };
    let mut plan = Plan {
        shape,
        network: network::translate(&guest, &view_mounts, &namespaces, is_privileged),
        view: View {
            root: rootfs,
            read_only: read_only_root,
            mounts: view_mounts,
            working_directory,
        },
        resources: resources::for_new_host_group(
            &resources,
            allocation.for_host(shape, settings.backend),
        ),
        allocation,
        capabilities,
        guest,
        namespaces,
        hooks,
    };
    settings.profile.iter().try_for_each(|profile| plan.restrict(profile))?;
    Ok(Draft { plan, resources, backend: settings.backend })
}

fn paths(list: &Option<Vec<String>>) -> Vec<PathBuf> {
    list.iter().flatten().map(PathBuf::from).collect()
}

/// Recognises `--privileged`, for which the spec has no word. Engines then leave out their usual
/// masks, but Podman and CRI-O still add one for systemd.
fn is_privileged(capabilities: CapabilitySet, masked_paths: &[PathBuf]) -> bool {
    let is_usual = |path: &PathBuf| path.starts_with("/proc") || path.starts_with("/sys/firmware");
    capabilities.contains(CapabilitySet::SYS_ADMIN) && !masked_paths.iter().any(is_usual)
}

fn refuse_what_a_vm_lacks(linux: &Linux) -> Result<()> {
    let (field, reason) = if linux.net_devices().as_ref().is_some_and(|devices| !devices.is_empty())
    {
        ("netDevices", "a host's network device cannot move into a VM")
    } else if linux.intel_rdt().is_some() {
        ("intelRdt", "the guest has no resctrl")
    } else if linux.memory_policy().is_some() {
        ("memoryPolicy", "the guest has no NUMA nodes; use linux.resources.cpu.mems")
    } else {
        return Ok(());
    };
    bail!("linux.{field} is not supported: {reason}; remove it from config.json")
}

fn personality(linux: &Linux) -> Result<Option<u64>> {
    const PER_LINUX32: u64 = 8;
    let Some(personality) = linux.personality() else { return Ok(None) };
    let has_flags = personality.flags().as_ref().is_some_and(|flags| !flags.is_empty());
    ensure!(
        !has_flags,
        "linux.personality.flags is not supported: the spec defines none; remove it"
    );
    Ok(Some(if personality.domain() == LinuxPersonalityDomain::PerLinux32 {
        PER_LINUX32
    } else {
        0
    }))
}

#[cfg(test)]
mod tests;

//! Reads a bundle, and plans it for this host.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use agentvm_protocol::spec::{Capabilities, Rlimit, SeccompFilter};
use anyhow::{Context, Result};
use oci_spec::runtime::Spec;
use rustix::process::Resource;
use rustix::thread::CapabilitySet;

use super::host_mounts;
use crate::container::host_process::host_size;
use crate::container::{read_json, terminal};
use crate::jail::{seccomp, users};
use crate::plan::{self, DeviceNumber, Draft, HostSize, IdMaps, Settings, Source};

/// An OCI bundle whose `config.json` has been read and checked.
pub struct Bundle {
    pub path: PathBuf,
    pub draft: Draft,
    pub seccomp: Option<SeccompFilter>,
    pub annotations: BTreeMap<String, String>,
    pub cgroups_path: Option<PathBuf>,
    pub terminal: Option<oci_spec::runtime::Box>,
}

fn absolute(bundle: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(bundle)?.components().collect())
}

/// Reads a bundle's `config.json`.
pub fn read_spec(bundle: &Path) -> Result<Spec> {
    read_json(&absolute(bundle)?.join("config.json"), "`agentvm spec` writes a sample")
}

impl Bundle {
    pub fn plan(path: &Path, spec: &Spec, settings: &Settings) -> Result<Self> {
        let path = absolute(path)?;
        let (draft, linux) = (plan::plan(spec, &path, settings, &ThisHost)?, spec.linux().as_ref());
        warn_of_ambient_capabilities(draft.guest.process.capabilities);
        let filter = linux
            .and_then(|linux| linux.seccomp().as_ref())
            .map(|it| seccomp::compile(it, &settings.cache_dir));
        Ok(Self {
            path,
            draft,
            seccomp: filter.transpose()?.filter(|filter| !filter.program.is_empty()),
            annotations: spec.annotations().clone().into_iter().flatten().collect(),
            cgroups_path: linux.and_then(|linux| linux.cgroups_path().clone()),
            terminal: spec.process().as_ref().and_then(terminal),
        })
    }
}

fn warn_of_ambient_capabilities(sets: Capabilities) {
    let lost = CapabilitySet::from_bits_retain(sets.ambient & !(sets.permitted & sets.inheritable));
    for (name, _) in lost.iter_names() {
        log::warn!(
            "can't raise ambient capability CAP_{name}: make it permitted and inheritable too"
        );
    }
}

/// Answers a plan's questions about the machine that we run on.
struct ThisHost;

impl plan::Host for ThisHost {
    fn size(&self) -> HostSize {
        host_size()
    }

    fn rlimits(&self) -> Vec<Rlimit> {
        use Resource::*;
        let all = [
            As, Core, Cpu, Data, Fsize, Locks, Memlock, Msgqueue, Nice, Nofile, Nproc, Rss, Rtprio,
            Rttime, Sigpending, Stack,
        ];
        let read = |resource| {
            let limit = rustix::process::getrlimit(resource);
            let [soft, hard] =
                [limit.current, limit.maximum].map(|value| value.unwrap_or(u64::MAX));
            Rlimit { resource: resource as u32, soft, hard }
        };
        all.map(read).to_vec()
    }

    fn inspect(&self, source: &Path) -> Source {
        let Ok(metadata) = fs::metadata(source) else { return Source::Other };
        let (kind, number) = (metadata.file_type(), metadata.rdev());
        if kind.is_block_device() || kind.is_char_device() {
            let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
            return Source::Device(DeviceNumber { is_block: kind.is_block_device(), major, minor });
        }
        if kind.is_socket() {
            return Source::Socket;
        }
        match rustix::fs::statfs(source) {
            Ok(system) if kind.is_dir() && system.f_type == libc::TMPFS_MAGIC => Source::Tmpfs {
                bytes: system.f_blocks.saturating_mul(system.f_bsize.unsigned_abs()),
            },
            _ => Source::Other,
        }
    }

    fn resolve_rootfs(&self, path: PathBuf) -> Result<PathBuf> {
        fs::canonicalize(&path).ok().filter(|root| root.is_dir()).with_context(|| {
            format!(
                "the rootfs {} is missing or no folder; correct root.path in config.json",
                path.display()
            )
        })
    }

    fn is_link(&self, path: &Path) -> bool {
        path.is_symlink()
    }

    fn mount_attributes(&self, path: &Path) -> u64 {
        host_mounts::attributes(path)
    }

    fn mounts_below(&self, folder: &Path) -> Vec<PathBuf> {
        host_mounts::below(folder)
    }

    fn id_maps(&self, namespace: &Path) -> Result<Option<IdMaps>> {
        let context = || format!("join the user namespace {}", namespace.display());
        users::read_maps(namespace).map(Some).with_context(context)
    }

    fn has_device(&self, DeviceNumber { is_block, major, minor }: DeviceNumber) -> bool {
        Path::new(&format!("/sys/dev/{}/{major}:{minor}", if is_block { "block" } else { "char" }))
            .exists()
    }
}

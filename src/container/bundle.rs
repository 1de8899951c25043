//! Reads a bundle, and plans it for this host.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use agentvm_protocol::spec::Rlimit;
use agentvm_sys::errors::host_fault;
use anyhow::{Context, Result, anyhow, ensure};
use oci_spec::runtime::{LinuxResources, Spec};
use rustix::process::Resource;
use serde::de::DeserializeOwned;

use crate::jail::seccomp;
use crate::plan::{self, DeviceNumber, Plan, Settings, Shape, Source};

const MAX_JSON_LEN: u64 = 6 << 20;

pub struct Bundle {
    pub path: PathBuf,
    pub plan: Plan,
    pub annotations: BTreeMap<String, String>,
    pub cgroups_path: Option<PathBuf>,
    pub terminal: Option<oci_spec::runtime::Box>,
    resources: LinuxResources,
}

impl Bundle {
    pub fn load(path: &Path, settings: &Settings) -> Result<Self> {
        let path = std::path::absolute(path)?.components().collect::<PathBuf>();
        let spec: Spec = read_json(&path.join("config.json"), "`agentvm spec` writes a sample")?;
        let mut plan = plan::plan(&spec, &path, settings, &ThisHost)?;
        let root = &plan.view.root;
        plan.view.root =
            (fs::canonicalize(root).ok().filter(|root| root.is_dir())).with_context(|| {
                format!(
                    "the rootfs {} is missing or no folder; correct root.path in config.json",
                    root.display()
                )
            })?;

        let linux = spec.linux().as_ref();
        let filter = linux
            .and_then(|linux| linux.seccomp().as_ref())
            .map(|profile| seccomp::compile(profile, &settings.cache_dir));
        plan.guest.seccomp = filter.transpose()?.filter(|filter| !filter.program.is_empty());
        Ok(Self {
            path,
            plan,
            annotations: spec
                .annotations()
                .iter()
                .flatten()
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
            cgroups_path: linux.and_then(|linux| linux.cgroups_path().clone()),
            terminal: spec.process().as_ref().and_then(terminal),
            resources: linux.and_then(|linux| linux.resources().clone()).unwrap_or_default(),
        })
    }

    /// Plans for a VM of another size, as a checkpoint may have.
    pub fn resize(&mut self, shape: Shape, settings: &Settings) -> Result<()> {
        self.plan.shape = shape;
        self.plan.resources =
            plan::resources::for_new_host_group(&self.resources, shape, settings.backend)?;
        Ok(())
    }
}

/// The VM of a container without limits.
pub fn default_shape(settings: &Settings) -> Result<Shape> {
    plan::resources::shape(&LinuxResources::default(), settings, &ThisHost)
}

/// The first size of the process's terminal, if it is to have one.
pub fn terminal(process: &oci_spec::runtime::Process) -> Option<oci_spec::runtime::Box> {
    process.terminal().unwrap_or_default().then(|| process.console_size().unwrap_or_default())
}

/// Reads part of a runtime spec from a file, or from standard input if `path` is `-`.
pub fn read_json<T: DeserializeOwned>(path: &Path, mend: &str) -> Result<T> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let file = if path == Path::new("-") {
        agentvm_sys::fd::inherited(0).map(File::from)
    } else {
        File::open(path)
    };
    file.and_then(|file| file.take(MAX_JSON_LEN + 1).read_to_end(&mut bytes)).map_err(|error| {
        anyhow!("{}; {mend}", host_fault(anyhow!(error).context(format!("cannot read {name}"))))
    })?;
    ensure!(
        bytes.len() as u64 <= MAX_JSON_LEN,
        "{name} is larger than {MAX_JSON_LEN} bytes; shorten it"
    );
    plan::parse::json(&bytes)
        .map_err(|error| anyhow!("{name} is not valid: {error}; correct it ({mend})"))
}

struct ThisHost;

impl plan::Host for ThisHost {
    fn memory_mib(&self) -> u32 {
        let info = rustix::system::sysinfo();
        u32::try_from((info.totalram * u64::from(info.mem_unit)) >> 20).unwrap_or(u32::MAX)
    }

    fn cpus(&self) -> usize {
        rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize)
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

    fn has_device(&self, DeviceNumber { is_block, major, minor }: DeviceNumber) -> bool {
        Path::new(&format!("/sys/dev/{}/{major}:{minor}", if is_block { "block" } else { "char" }))
            .exists()
    }
}

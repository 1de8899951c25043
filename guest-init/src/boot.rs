//! Sets up all that needs no container, so that a template pays for it only once.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::time::Duration;

use agentvm_sys::mount::{self, Tree};
use anyhow::{Context, Result};
use rustix::event::PollFlags;
use rustix::mount::MountAttrFlags;

use crate::cgroup::WorkloadCgroup;
use crate::kernel;
use crate::network::Network;
use crate::paths::{CONTAINER_ROOT, HOST_TREE};

const OWN_MOUNTS: [(&str, &str); 4] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", "/sys/fs/cgroup")];

/// The kernel sizes these for a small machine, or for one without a distribution's tuning.
const SYSCTLS: &[(&str, &str)] = &[
    // Or a mapping that the host would grant is refused for being larger than the VM.
    ("vm/overcommit_memory", "1"),
    ("kernel/pid_max", "4194304"),
    ("fs/nr_open", "1073741816"),
    ("fs/inotify/max_user_watches", "1048576"),
    ("fs/inotify/max_user_instances", "1024"),
    // Free pages that a CPU keeps to itself cannot go back to the host.
    ("vm/percpu_pagelist_high_fraction", "1024"),
    // Compacting ahead of need would wake an idle guest twice a second.
    ("vm/compaction_proactiveness", "0"),
];

/// What booting leaves for the supervisor: the control channel, the cgroup and the network
/// namespace.
pub struct Booted {
    pub channel: File,
    pub workload: WorkloadCgroup,
    pub network: Network,
}

pub fn boot() -> Result<Booted> {
    mount_own_root().context("mount the guest's file systems")?;
    // A start is one step after another. On one CPU it takes fewer interrupts, and uses the same
    // pages in every clone. Each process is freed again before it runs its program.
    kernel::use_cpus(|cpu| cpu == 0).context("keep to one CPU")?;
    for (name, value) in SYSCTLS {
        fs::write(format!("/proc/sys/{name}"), value).with_context(|| format!("set {name}"))?;
    }
    // It stays open for as long as the guest lives.
    std::mem::forget(kernel::prepare_bpf_compiler().context("prepare the BPF compiler")?);
    Ok(Booted {
        workload: WorkloadCgroup::create().context("make the workload's cgroup")?,
        network: Network::create().context("make the network namespace")?,
        channel: open_channel().context("open the control channel")?,
    })
}

/// pivot_root(2) refuses to leave the initramfs, so we first move onto a tmpfs.
fn mount_own_root() -> Result<()> {
    let new = |kind| {
        let source = format!("source={kind}");
        // A container that may write to its cgroup can then make groups, but not raise its limits.
        let options = [&source, "nsdelegate"];
        let count = if kind == "cgroup2" { 2 } else { 1 };
        mount::create(kind, &options[..count], MountAttrFlags::empty())
    };
    let root = new("tmpfs")?;
    mount::attach(&root, mount::locate("/")?)?;
    rustix::process::fchdir(&root)?;
    rustix::process::chroot(".")?;
    for (kind, path) in OWN_MOUNTS {
        mount::attach(new(kind)?, Tree::new(root.as_fd()).make(path.as_ref(), true)?)?;
    }
    Ok([HOST_TREE, CONTAINER_ROOT].iter().try_for_each(fs::create_dir)?)
}

/// The host adds the port, and then connects it, while we boot.
fn open_channel() -> Result<File> {
    loop {
        let mut ports = fs::read_dir("/sys/class/virtio-ports")?;
        if let Some(port) = ports.next() {
            let path = std::path::Path::new("/dev").join(port?.file_name());
            if let Ok(channel) = File::options().read(true).write(true).open(path) {
                wait_for_host(&channel)?;
                return Ok(channel);
            }
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A port is writable only once the host has connected it. Until then poll(2) reports a hang-up.
fn wait_for_host(channel: &File) -> Result<()> {
    while agentvm_sys::fd::ready_within(channel.as_fd(), PollFlags::empty(), Duration::ZERO)? {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

//! Runs part of a command inside a sandbox that exists: in its cgroup, namespaces and view.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::Path;

use agentvm_sys::errors::one_line;
use agentvm_sys::mount::{self, Tree};
use agentvm_sys::process::{Child, CloneFlags, fork};
use anyhow::{Context, Result, anyhow};
use rustix::mount::UnmountFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::host_process::tune_process;
use super::procfs;
use super::store::Container;
use crate::jail::{self, users};

/// The user namespace comes last, since the others may belong to its parent.
const NAMESPACES: [(&str, CloneFlags); 5] = [
    ("ipc", CloneFlags::CLONE_NEWIPC),
    ("net", CloneFlags::CLONE_NEWNET),
    ("pid", CloneFlags::CLONE_NEWPID),
    ("uts", CloneFlags::CLONE_NEWUTS),
    ("user", CloneFlags::CLONE_NEWUSER),
];

/// Runs `work` in a new process of the sandbox, whose working directory is the view. It has all
/// the rights that the sandbox's first process had, and must keep the descriptor it is given.
pub fn run_inside<T: Serialize + DeserializeOwned>(
    container: &Container,
    work: impl FnOnce(RawFd) -> Result<T>,
) -> Result<T> {
    let monitor = container.monitor_process()?.context("container not running")?;
    container.share_data()?;
    let enter = || {
        container.record.labels.apply_to_jails()?;
        enter(&monitor, &container.record.rootfs).context("enter the sandbox")
    };
    let start = |body: &mut dyn FnMut() -> Result<i32>| {
        container.record.cgroup.spawner().fork(CloneFlags::CLONE_NEWNS, body)
    };
    in_helper(start, enter, work)
}

/// The root of the view, for looking at. It cannot be mounted.
pub fn locate_view(container: &Container) -> Result<OwnedFd> {
    let monitor = container.monitor_process()?.context("container not running")?;
    among_mounts_of(&monitor, || mount::locate("/"))
}

/// An unattached copy of one mount of the view, without those below it.
pub fn clone_mount(container: &Container, destination: &Path) -> Result<OwnedFd> {
    let monitor = container.monitor_process()?.context("container not running")?;
    among_mounts_of(&monitor, || {
        mount::clone(Tree::new(mount::locate("/")?.as_fd()).find(destination)?, "", false)
    })
}

/// Has `start` fork a process, which runs `enter` and then forks another for `work`. That one must
/// keep the descriptor that it is given.
pub fn in_helper<T: Serialize + DeserializeOwned>(
    start: impl FnOnce(&mut dyn FnMut() -> Result<i32>) -> Result<Child>,
    enter: impl FnOnce() -> Result<()>,
    work: impl FnOnce(RawFd) -> Result<T>,
) -> Result<T> {
    let (answer, writer) = io::pipe()?;
    let mut steps = Some((enter, work, writer));
    let helper = start(&mut || {
        let (enter, work, writer) = steps.take().context("the helper was started twice")?;
        let report = |outcome: Result<T>| {
            let json = serde_json::to_vec(&outcome.map_err(|error| one_line(&error)))?;
            Ok((&writer).write_all(&json).map(|()| 0)?)
        };
        match enter() {
            Ok(()) => Ok(fork(|| report(work(writer.as_raw_fd())))?.wait()?),
            Err(error) => report(Err(error)),
        }
    })?;
    drop(steps);
    let outcome: Result<Result<T, String>, _> = serde_json::from_reader(io::BufReader::new(answer));
    helper.wait()?;
    outcome.ok().context("a helper process was killed")?.map_err(|reason| anyhow!(reason))
}

fn enter(monitor: &Child, rootfs: &Path) -> Result<()> {
    jail::stop_propagation()?;
    // The monitor has the very mounts that the guest knows, wherever their sources are by now.
    let view = among_mounts_of(monitor, || mount::clone(rustix::fs::CWD, "/", true))?;
    mount::attach(&view, mount::locate(rootfs)?)?;
    if let Ok(proc) = Tree::new(view.as_fd()).find("/proc".as_ref())
        && rustix::fs::fstatfs(&proc)?.f_type == libc::PROC_SUPER_MAGIC
    {
        let path = format!("/proc/self/fd/{}", proc.as_raw_fd());
        rustix::mount::unmount(path, UnmountFlags::DETACH)
            .context("unmount the monitor's /proc")?;
    }
    rustix::process::fchdir(view)?;

    let pid = monitor.pid().as_raw_pid();
    tune_process(procfs::read(pid, "oom_score_adj").trim().parse().ok());

    for (name, kind) in NAMESPACES {
        if procfs::namespace(pid, name)? != procfs::namespace("self", name)? {
            nix::sched::setns(monitor, kind)
                .with_context(|| format!("join its {name} namespace"))?;
            if kind == CloneFlags::CLONE_NEWUSER {
                users::become_root()?;
                jail::enter_mount_namespace()?;
            }
        }
    }
    agentvm_sys::process::wipe_environment();
    Ok(())
}

/// Runs `take` in the monitor's mount namespace, whose root is the view. The caller has one thread.
fn among_mounts_of<T>(monitor: &Child, take: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let (own, working) = (File::open("/proc/self/ns/mnt")?, mount::locate(".")?);
    nix::sched::setns(monitor, CloneFlags::CLONE_NEWNS).context("join its mount namespace")?;
    let taken = take();
    nix::sched::setns(own, CloneFlags::CLONE_NEWNS)?;
    rustix::process::fchdir(working)?;
    Ok(taken?)
}

//! Starts the container's first process and every exec by one path, so that their credentials,
//! capabilities and seccomp filters cannot differ.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentvm_protocol::spec::{Container, Process};
use agentvm_sys::process::{Child, CloneFlags};
use agentvm_sys::{errors, socket};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::additions::Additions;
use crate::descriptors::{self, ChildEnds, RelayEnds, Terminal};
use crate::program::{self, Program};
use crate::{credentials, files, kernel, rootfs};

const NEW_TIME: CloneFlags = CloneFlags::from_bits_retain(libc::CLONE_NEWTIME);
/// What the first process gets when it is forked. Its network namespace dates from the boot.
const FRESH: CloneFlags = CloneFlags::CLONE_NEWNS
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWPID);

/// Says whether a new process builds the container or joins it.
#[derive(Clone, Copy)]
pub enum SpawnMode<'a> {
    /// It builds the container, and waits to be released.
    First { network: BorrowedFd<'a> },
    /// It joins this process.
    Exec { init: &'a Child },
}

/// Tells guest-init whether a new process is ready to run its program. The socket that carries it
/// closes when the program is executed.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// Comes with the terminal's master, if there is one.
    Ready,
    Failed(String),
}

/// A process that has just been forked, with guest-init's ends of its report socket and its
/// streams.
pub struct Spawned {
    pub child: Child,
    pub reports: UnixStream,
    pub descriptors: RelayEnds,
}

pub fn spawn(
    container: &Container,
    additions: Option<&Additions>,
    process: &Process,
    mode: SpawnMode<'_>,
    cgroup: BorrowedFd<'_>,
) -> Result<Spawned> {
    let (child_ends, relay_ends) = descriptors::make(process)?;
    let (reports, theirs) = UnixStream::pair()?;
    let body = move || {
        // Out of the way of the numbers that the process is given.
        let above = i32::try_from(process.descriptors.len())?;
        let reports = UnixStream::from(rustix::io::fcntl_dupfd_cloexec(theirs, above)?);
        match prepare(container, additions, process, mode, child_ends, &reports) {
            Ok(program) => execute(container, process, mode, &program).map(|never| match never {}),
            Err(error) => {
                Ok(socket::send(&reports, &Report::Failed(errors::one_line(&error))).map(|()| 1)?)
            }
        }
    };
    let child = match mode {
        SpawnMode::First { .. } => agentvm_sys::process::fork_into(FRESH, Some(cgroup), body)?,
        SpawnMode::Exec { init } => in_pid_namespace_of(init, || {
            agentvm_sys::process::fork_into(CloneFlags::empty(), Some(cgroup), body)
        })?,
    };
    Ok(Spawned { child, reports, descriptors: relay_ends })
}

/// Lets the first process go on to its program.
pub fn release(mut reports: &UnixStream) -> io::Result<()> {
    reports.write_all(&[1])
}

fn in_pid_namespace_of(init: &Child, fork: impl FnOnce() -> io::Result<Child>) -> Result<Child> {
    let own = Child::open(rustix::process::getpid())?;
    setns(init.as_fd(), CloneFlags::CLONE_NEWPID).context("cannot exec in a stopped container")?;
    let child = fork();
    setns(own.as_fd(), CloneFlags::CLONE_NEWPID)?;
    child.context("fork")
}

fn setns(fd: BorrowedFd<'_>, kinds: CloneFlags) -> io::Result<()> {
    Ok(nix::sched::setns(fd, kinds)?)
}

/// Every step whose failure the caller hears of. The order is runc's.
fn prepare(
    container: &Container,
    additions: Option<&Additions>,
    process: &Process,
    mode: SpawnMode<'_>,
    descriptors: ChildEnds,
    mut reports: &UnixStream,
) -> Result<Program> {
    rustix::process::setsid()?;
    credentials::adjust_oom_score(process)?;
    let terminal = match mode {
        SpawnMode::First { network } => build(container, process, network)?,
        SpawnMode::Exec { init } => join(process, init)?,
    };
    if let Some(additions) = additions {
        if let SpawnMode::First { .. } = mode {
            additions.mount().context("add the profile's CA to the system's")?;
        }
        additions.watch_for_nested().context("watch for nested containers")?;
    }
    descriptors.install(process, terminal.as_ref())?;
    let env = program::environment(process);
    credentials::set_attributes(container, process)?;
    agentvm_sys::signal::restore_defaults()?;

    if process.no_new_privileges {
        rustix::thread::set_no_new_privs(true)?;
    } else {
        // Without no-new-privileges, this takes a capability that we are about to lose.
        install_seccomp(container)?;
    }
    rustix::process::chdir(&process.cwd)
        .with_context(|| format!("chdir to cwd ({:?}) set in config.json failed", process.cwd))?;
    credentials::assume(process)?;
    let program = Program::find(&process.args, &env)?;

    let master: Option<OwnedFd> = terminal.map(|terminal| terminal.master);
    socket::send_with(reports, &Report::Ready, master.as_ref().map(AsFd::as_fd).as_slice())?;
    drop(master);
    if let SpawnMode::First { .. } = mode {
        reports.read_exact(&mut [0])?;
        if process.no_new_privileges {
            install_seccomp(container)?;
        }
        run_start_hooks(container, &env)?;
    }
    Ok(program)
}

/// A hook with no environment of its own has the container's, as under runc.
fn run_start_hooks(container: &Container, env: &[String]) -> Result<()> {
    let mut hooks = container.start_hooks.clone();
    for hook in hooks.iter_mut().filter(|hook| hook.env.as_ref().is_none_or(Vec::is_empty)) {
        hook.env = Some(env.to_vec());
    }
    agentvm_sys::hook::run_all("startContainer", &hooks, &container.hook_state)
}

/// A failure here goes to the process's own stderr, as under runc.
fn execute(
    container: &Container,
    process: &Process,
    mode: SpawnMode<'_>,
    program: &Program,
) -> Result<Infallible> {
    // The first process has had the filter since before its hooks.
    if process.no_new_privileges && matches!(mode, SpawnMode::Exec { .. }) {
        install_seccomp(container)?;
    }
    Err(program.execute())
}

fn install_seccomp(container: &Container) -> Result<()> {
    container
        .seccomp
        .as_ref()
        .map_or(Ok(()), kernel::install_seccomp)
        .context("unable to init seccomp")
}

fn build(
    container: &Container,
    process: &Process,
    network: BorrowedFd<'_>,
) -> Result<Option<Terminal>> {
    setns(network, CloneFlags::CLONE_NEWNET)?;
    nix::sched::unshare(CloneFlags::CLONE_NEWCGROUP)?;
    if let Some(offsets) = &container.time_offsets {
        nix::sched::unshare(NEW_TIME)?;
        std::fs::write("/proc/self/timens_offsets", offsets).context("set the time offsets")?;
    }
    rustix::system::sethostname(container.hostname.as_bytes()).context("sethostname")?;
    if let Some(name) = &container.domainname {
        rustix::system::setdomainname(name.as_bytes()).context("setdomainname")?;
    }
    for (name, value) in &container.sysctls {
        let path = format!("/proc/sys/{name}");
        std::fs::write(&path, value).with_context(|| format!("write {path}"))?;
    }
    let root = rootfs::enter(container)?;
    let terminal = Terminal::open(process)?;
    if let Some(terminal) = &terminal {
        root.add_console(terminal.slave.as_fd())?;
    }
    root.finish()?;
    Ok(terminal)
}

fn join(process: &Process, init: &Child) -> Result<Option<Terminal>> {
    let kinds = (FRESH - CloneFlags::CLONE_NEWPID)
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWCGROUP
        | NEW_TIME;
    files::settle()?;
    setns(init.as_fd(), kinds).context("cannot exec in a stopped container")?;
    Terminal::open(process)
}

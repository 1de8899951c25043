//! Runs a guest for the length of one call, with no network and none of the host's files, to test a
//! backend or to build a template.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use agentvm_protocol::{Endpoint, GuestMessage, HostMessage, INIT, Relay, StreamId, VERSION};
use agentvm_sys::errors::{one_line, printable};
use agentvm_sys::mount;
use agentvm_sys::process::{Child, CloneFlags, fork_into};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::mount::MountAttrFlags;
use rustix::process::{Gid, Signal, Uid, getegid, geteuid};
use rustix::thread::CapabilitySet;

use crate::jail;
use crate::machine::{MachineClient, MachineSetup, PreparedMachine};

/// Enough for the emulator on a crowded host.
const TIMEOUT: Duration = Duration::from_secs(120);
const ENDING_TIME: Duration = Duration::from_secs(5);
/// A folder that every host has and no machine needs, to cover with the view.
const VIEW: &str = "/dev";
/// The only file in the view. It exits at once.
pub const PROGRAM: &str = "/true";
const MAX_LOG: u64 = 64 << 10;
/// The exit code for a guest that worked, but whose machine could not write.
const NOT_WRITTEN: i32 = 2;

/// The error for a guest that did not start, because the backend, the kernel or guest-init does not
/// work.
#[derive(Debug, thiserror::Error)]
#[error("the guest did not start: {0}")]
pub struct GuestFailed(String);

/// A command that has a machine write to a file.
type Write = fn(&mut MachineClient, &File) -> Result<()>;

/// The host's end of the control channel to a temporary guest.
pub struct GuestChannel(Relay);

impl GuestChannel {
    pub fn send(&mut self, message: &HostMessage) -> Result<()> {
        Ok(self.0.send(message)?)
    }

    /// Takes the output of the container's first process, which does not end until someone has.
    pub fn discard_output(&mut self) -> Result<()> {
        for slot in [1, 2] {
            let (_, closed) = UnixStream::pair()?;
            self.0.open_sink(StreamId { owner: INIT, slot }, Endpoint::new(closed)?);
        }
        Ok(())
    }

    /// Returns the end of the guest's network service that a broker would have.
    pub fn open_network(&mut self) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        self.0.open_duplex(StreamId::NETWORK, Endpoint::new(theirs)?)?;
        Ok(ours)
    }

    pub fn await_hello(&mut self) -> Result<()> {
        self.expect(&GuestMessage::Hello { version: VERSION })
    }

    pub fn quiesce(&mut self) -> Result<()> {
        self.send(&HostMessage::Quiesce)?;
        self.expect(&GuestMessage::Quiesced)
    }

    pub fn expect(&mut self, expected: &GuestMessage) -> Result<()> {
        let message: GuestMessage = self.0.receive_within(TIMEOUT)?;
        ensure!(message == *expected, "the guest said {message:?} instead of {expected:?}");
        Ok(())
    }
}

/// Starts the machine, lets `talk` speak to its guest, and then perhaps has it write to a file.
///
/// All this happens in a child that is PID 1 of its own namespaces, and that dies with the caller.
/// So no process is left, none holds the caller's descriptors, and nothing is printed.
pub fn run(
    machine: PreparedMachine,
    output: Option<(&File, Write)>,
    talk: impl FnOnce(&mut GuestChannel) -> Result<()>,
) -> Result<()> {
    let mut namespaces =
        CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET;
    let may_mount =
        rustix::thread::capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN);
    namespaces.set(CloneFlags::CLONE_NEWUSER, !may_mount);
    let ids = (geteuid(), getegid());

    let (log, log_writer) = io::pipe()?;
    let child = fork_into(namespaces, None, move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        isolate(&machine, output.map(|(file, _)| file), &log_writer)?;
        if !may_mount {
            become_root(ids).context("map our ids in a user namespace")?;
        }
        let Started { mut guest, mut client, processes, _ends } = start(machine, log_writer)?;
        talk(&mut guest).inspect_err(|_| await_last_words(&processes))?;
        Ok(output.map_or(Ok(()), |(file, write)| write(&mut client, file)).map_or_else(
            |error| {
                eprintln!("{}", one_line(&error));
                NOT_WRITTEN
            },
            |()| 0,
        ))
    });
    let child = child.context("make namespaces for a guest")?;

    let reason = first_reason(BufReader::new(log));
    match child.wait()? {
        0 => Ok(()),
        NOT_WRITTEN => Err(anyhow!(reason)),
        _ => Err(GuestFailed(reason).into()),
    }
}

fn isolate(machine: &PreparedMachine, output: Option<&File>, log: &PipeWriter) -> Result<()> {
    rustix::stdio::dup2_stdin(io::pipe()?.0)?;
    rustix::stdio::dup2_stdout(log)?;
    rustix::stdio::dup2_stderr(log)?;
    let mut keep = machine.descriptors();
    keep.extend(output.map(File::as_raw_fd).into_iter().chain([log.as_raw_fd()]));
    Ok(agentvm_sys::fd::close_all_except(&keep)?)
}

fn become_root((uid, gid): (Uid, Gid)) -> io::Result<()> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {} 1", uid.as_raw()))?;
    fs::write("/proc/self/gid_map", format!("0 {} 1", gid.as_raw()))
}

/// A machine that runs, and our connections to it.
struct Started {
    guest: GuestChannel,
    client: MachineClient,
    processes: Vec<Child>,
    /// Our ends of the guest's other streams, which must stay open.
    _ends: [UnixStream; 2],
}

fn start(machine: PreparedMachine, log: PipeWriter) -> Result<Started> {
    jail::enter_mount_namespace()?;
    let view = mount::create("tmpfs", &["mode=755", "size=1m"], MountAttrFlags::empty())?;
    mount::attach(view, mount::locate(VIEW)?)?;
    let program = format!("{VIEW}{PROGRAM}");
    fs::write(&program, crate::arch::smallest_program())?;
    fs::set_permissions(&program, Permissions::from_mode(0o755))?;

    // Nobody else is in our network namespace to find this name.
    let address = SocketAddr::from_abstract_name("commands")?;
    let commands = UnixListener::bind_addr(&address)?;
    let client = MachineClient::new(UnixStream::connect_addr(&address)?);
    let (channel, control) = UnixStream::pair()?;
    let (frames, network) = UnixStream::pair()?;
    let (notifications, file_service) = UnixStream::pair()?;
    let (log, view, capabilities) = (log.into(), VIEW.into(), crate::fs::CAPABILITIES);
    let share_options = crate::fs::ShareOptions::default();
    let processes = machine.spawn(MachineSetup {
        control,
        network,
        log,
        commands,
        view,
        file_service,
        share_options,
        capabilities,
    })?;
    let guest = GuestChannel(Relay::new(Endpoint::new(channel)?));
    Ok(Started { guest, client, processes, _ends: [frames, notifications] })
}

/// Lets a failing machine log why. Its sockets close before it does, and our end would kill it.
fn await_last_words(processes: &[Child]) {
    let deadline = Instant::now() + ENDING_TIME;
    for process in processes {
        let _ = process.ends_within(deadline.saturating_duration_since(Instant::now()));
    }
}

/// Reads the log to its end. The first line gives the cause, and the rest its consequences.
fn first_reason(mut log: impl BufRead) -> String {
    let lines = log.by_ref().take(MAX_LOG).lines().map_while(Result::ok);
    let reason =
        lines.filter(|line| !line.contains("warning:")).find(|line| !line.trim().is_empty());
    let _ = io::copy(&mut log, &mut io::sink());
    reason.map_or_else(|| "the machine was killed".into(), |line| printable(line.trim()))
}

//! Implements what the machine process does on either backend: enter its jail, and serve commands.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use agentvm_sys::{errors, mount, socket};
use anyhow::{Context, Result, bail};
use nix::sys::signal::SigSet;
use rustix::event::epoll::EventFlags;
use rustix::fs::CWD;
use rustix::process::{Resource, Rlimit};

use super::client::{Reply, Request, Stage};
use super::virtio::Events;
use crate::debug_log::Subscription;
use crate::fs::undo_log::Scope;
use crate::fs::{ChangeRecorder, NewSegment, PendingRequests, ShareOptions};
use crate::jail::{self, Syscalls};
use crate::plan::Shape;

/// The event loop's tokens from here up are ours, and those below are the backend's.
const NEW_CLIENT: u64 = 1 << 32;
const MAX_CLIENTS: usize = 8;

/// Pauses, resumes, grows and saves a running guest. KVM and the emulator each implement it.
pub trait Backend {
    /// Handles an event that the backend asked for.
    fn wake(&mut self, token: u64) -> Result<()>;
    /// Stops the vCPUs, if they run.
    fn pause(&mut self) -> Result<()>;
    fn resume(&mut self) -> Result<()>;
    /// Gives the guest the RAM of this shape, unless it has that much.
    fn grow(&mut self, shape: Shape) -> Result<()>;
    /// Pauses, and writes an [`Image`](super::Image).
    fn save(&mut self, file: &File) -> Result<()>;

    fn save_stage(&mut self, _stage: Stage, _file: &File) -> Result<()> {
        bail!("this backend cannot tell which pages change")
    }

    fn note_base(&mut self, _base: u64) {}

    fn save_changes(&mut self, _base: u64, _file: &File) -> Result<()> {
        bail!("this backend cannot tell which pages change")
    }

    fn note_working_set(&mut self, _image: File) -> Result<()> {
        bail!("this backend copies all of a snapshot")
    }
}

/// What commands need of the file server, which itself belongs to the device.
pub struct FileServerHandle {
    recorder: ChangeRecorder,
    pending: PendingRequests,
}

impl FileServerHandle {
    pub fn of(server: &crate::fs::Server) -> Self {
        Self { recorder: server.recorder(), pending: server.pending_requests() }
    }
}

/// Lets a forked child go of its parent's standard streams, other descriptors and signals.
pub fn detach(log: OwnedFd, keep: &[RawFd]) -> Result<()> {
    // Signals are the monitor's business. A write that would raise one fails instead.
    SigSet::all().thread_block()?;
    rustix::stdio::dup2_stdout(&log)?;
    rustix::stdio::dup2_stderr(log)?;
    rustix::stdio::dup2_stdin(io::pipe()?.0)?;
    Ok(jail::close_descriptors_except(keep)?)
}

/// Pivots into the view, and returns the file server for it.
pub fn enter_view(
    view: &Path,
    service: UnixStream,
    share_options: ShareOptions,
) -> Result<crate::fs::Server> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let own_descriptors = pivot_into_view(view)?;
    let share =
        crate::fs::Share { root: mount::locate("/")?, own_descriptors, service, share_options };
    crate::fs::Server::new(share).context("start the file server")
}

/// Returns the process's `/proc/self/fd`, which is its working directory from here on.
pub fn pivot_into_view(view: &Path) -> Result<OwnedFd> {
    jail::enter_mount_namespace()?;
    let own_descriptors =
        mount::clone(CWD, "/proc/self/fd", false).context("bind /proc/self/fd")?;
    jail::pivot_into(mount::clone(CWD, view, true).context("bind the container's files")?)?;
    crate::fs::prepare_process(own_descriptors.as_fd())?;
    Ok(own_descriptors)
}

/// What the event loop, the devices, the file server and saving need.
pub fn syscalls() -> Syscalls {
    crate::fs::syscalls().allow_threads().allow(&[
        libc::SYS_accept4,
        libc::SYS_epoll_ctl,
        libc::SYS_epoll_pwait,
        libc::SYS_lseek,
        libc::SYS_pread64,
        libc::SYS_pwrite64,
        libc::SYS_recvfrom,
        libc::SYS_recvmsg,
        libc::SYS_sendmsg,
        libc::SYS_sendto,
    ])
}

/// Ends the process from any of its threads, with the reason on the log.
pub fn fail(error: &anyhow::Error) -> ! {
    log::debug!(target: "devices", "machine: ending: {}", errors::one_line(error));
    let _ = io::stderr().write_all((errors::one_line(error) + "\n").as_bytes());
    agentvm_sys::process::exit(1)
}

/// The main thread's loop. It ends only with the process.
pub fn serve(
    backend: &mut impl Backend,
    files: &FileServerHandle,
    events: &Events,
    commands: &UnixListener,
) -> ! {
    log::debug!(target: "devices", "machine: the guest is running");
    let mut clients = Clients::default();
    let mut turn = |token| match token {
        ..NEW_CLIENT => backend.wake(token),
        NEW_CLIENT => clients.accept(commands, events),
        _ => {
            clients.answer(token, backend, files);
            Ok(())
        }
    };
    if let Err(error) = events.watcher(NEW_CLIENT).add(commands, EventFlags::IN) {
        fail(&error.into());
    }
    fail(&events.run(&mut turn))
}

/// The connected [`MachineClient`](super::MachineClient)s, each with its token.
#[derive(Default)]
struct Clients {
    connected: Vec<(u64, UnixStream)>,
    accepted: u64,
}

impl Clients {
    fn accept(&mut self, commands: &UnixListener, events: &Events) -> Result<()> {
        let (client, _) = commands.accept().context("accept a command")?;
        if self.connected.len() < MAX_CLIENTS {
            self.accepted += 1;
            let token = NEW_CLIENT + self.accepted;
            events.watcher(token).add(&client, EventFlags::IN)?;
            self.connected.push((token, client));
        }
        Ok(())
    }

    fn answer(&mut self, token: u64, backend: &mut impl Backend, files: &FileServerHandle) {
        self.connected.retain(|(own, client)| {
            *own != token || handle_request(client, backend, files).is_ok()
        });
    }
}

/// Carries out one request. An error means that the client is gone.
fn handle_request(
    client: &UnixStream,
    backend: &mut impl Backend,
    files: &FileServerHandle,
) -> Result<()> {
    let (request, mut descriptors): (Request, _) =
        socket::receive_with(client)?.context("hung up")?;
    log::debug!(target: "devices", "machine: {request:?}");
    let mut file = || descriptors.pop().map(File::from).context("no file");
    // Stopping the guest waits for its file requests, so one that hangs must be found out first.
    let answered = if request.stops_guest() { files.pending.wait() } else { Ok(()) };
    let outcome = match request {
        _ if answered.is_err() => answered.map_err(Into::into),
        Request::Pause => backend.pause(),
        Request::Resume => backend.resume(),
        Request::Grow(shape) => backend.grow(shape),
        Request::Save => backend.save(&file()?),
        Request::SaveStage(stage) => backend.save_stage(stage, &file()?),
        Request::NoteBase(base) => {
            backend.note_base(base);
            Ok(())
        }
        Request::SaveChanges(base) => backend.save_changes(base, &file()?),
        Request::NoteWorkingSet => backend.note_working_set(file()?),
        Request::Record(room) => {
            let segment =
                file().ok().zip(room).map(|(file, room)| NewSegment::required(file, room));
            files.recorder.record(segment).map_err(Into::into)
        }
        Request::RecordOptional { room, mounts } => {
            let optional = Some(Scope(mounts.into_iter().collect()));
            files
                .recorder
                .record(Some(NewSegment { file: file()?, room, optional }))
                .map_err(Into::into)
        }
        Request::DebugLog(filter) => {
            Subscription::received(filter, descriptors).map(Subscription::start)
        }
    };
    let reply: Reply = outcome.map_err(|error| errors::one_line(&error));
    if let Err(reason) = &reply {
        log::debug!(target: "devices", "machine: the request failed: {reason}");
    }
    Ok(socket::send(client, &reply)?)
}

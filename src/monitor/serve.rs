//! The monitor's event loop.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use agentvm_protocol::spec::{Container, Process};
use agentvm_protocol::{
    Endpoint, GuestMessage, HostMessage, INIT, Relay, StreamId, Ticket, VERSION, wall_clock,
};
use agentvm_sys::process::Child;
use agentvm_sys::signal::Signals;
use agentvm_sys::{errors, socket};
use anyhow::{Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Pid;

use super::last_words::LastWords;
use super::link::{Link, Phase};
use super::{KILLED, Reply, Request, Streams, oom, streams};
use crate::jail::Syscalls;

const MAX_EXECS: usize = 1024;
const MAX_REASON_LEN: usize = 4096;
/// After SIGKILL, the time that the guest has to flush files and output. Podman waits 5 s.
const KILL_GRACE: Duration = Duration::from_secs(3);
/// A peer that has stopped in the middle of a message is dropped after this.
const PEER_PATIENCE: Duration = Duration::from_secs(5);
/// The exit code when the sandbox, and not the workload, has failed.
const BROKEN: u8 = 255;

/// How the conversation with the guest begins.
pub enum Opening {
    Create {
        container: Box<Container>,
        is_booting: bool,
    },
    /// The guest comes from a checkpoint, with its container running.
    Restore,
}

pub struct Parts {
    pub opening: Opening,
    pub control: UnixStream,
    /// The command that made the sandbox, which waits to hear that the container exists.
    pub creator: UnixStream,
    pub listener: UnixListener,
    pub signals: Signals,
    pub streams: Streams,
    /// The sockets of the file server and the broker, which lead to their agents in the guest.
    pub services: Vec<(StreamId, UnixStream)>,
    /// The end of any of these is the end of the sandbox.
    pub children: Vec<Child>,
    /// Which of them is the broker.
    pub broker: Pid,
    /// The pipe that they and the guest's kernel log to. Does not block. Our own stderr
    /// leads to it too, so it never ends.
    pub log: OwnedFd,
    /// The memory limit of our cgroup, if it has one.
    pub memory_limit: Option<u64>,
}

/// All that [`serve`] uses.
pub fn descriptors(parts: &Parts) -> Vec<RawFd> {
    let Parts { control, creator, listener, signals, streams, services, children, log, .. } = parts;
    let own = [control.as_fd(), creator.as_fd(), listener.as_fd(), signals.as_fd(), log.as_fd()];
    let services = services.iter().map(|(_, socket)| socket.as_fd());
    let all = own
        .into_iter()
        .chain(streams.as_fds())
        .chain(services)
        .chain(children.iter().map(AsFd::as_fd));
    all.map(|fd| fd.as_raw_fd()).collect()
}

/// Nothing here takes a path, so the view that the monitor is pivoted into is out of its reach.
pub fn syscalls() -> Syscalls {
    #[expect(clippy::cast_possible_truncation, reason = "a request's number has 32 bits")]
    let window_size = libc::TIOCGWINSZ as u32;
    super::stand_in::syscalls()
        .allow(&[libc::SYS_accept4, libc::SYS_fcntl, libc::SYS_fstat, libc::SYS_setsockopt])
        .allow(&[libc::SYS_shutdown, libc::SYS_wait4])
        .allow_when(libc::SYS_ioctl, 1, &[window_size])
}

/// Runs until the container has ended, and returns its exit code.
pub fn serve(parts: Parts) -> Result<u8> {
    let is_terminal = parts.streams.is_terminal();
    let mut monitor = Monitor {
        link: Link::new(Relay::new(Endpoint::new(parts.control)?)),
        listener: parts.listener,
        signals: parts.signals,
        children: parts.children,
        broker: parts.broker,
        log: LastWords::new(parts.log),
        peers: [(INIT, parts.creator)].into(),
        last_ticket: INIT,
        processes: [(INIT, Tracked { stage: Stage::Requested(parts.streams), is_terminal })].into(),
        awaiting_quiesce: Vec::new(),
        awaiting_oom: BTreeSet::new(),
        kill_deadline: None,
        has_set_clock: false,
        has_run_out_of_memory: false,
    };
    let code = match monitor.open(parts.opening, parts.services).and_then(|()| monitor.run()) {
        Ok(code) => code,
        Err(error) => return Ok(monitor.report_breakage(&error)),
    };
    if let Some(limit) =
        parts.memory_limit.filter(|_| code == KILLED && monitor.has_run_out_of_memory)
    {
        oom::provoke(limit, &monitor.children);
    }
    Ok(code)
}

enum Stage {
    /// The guest has yet to say that it started.
    Requested(Streams),
    Running,
    /// Its output is still being written.
    Ended(u8),
}

/// A process in the guest. An exec has the ticket of its stand-in's connection.
struct Tracked {
    stage: Stage,
    is_terminal: bool,
}

struct Monitor {
    link: Link,
    listener: UnixListener,
    signals: Signals,
    children: Vec<Child>,
    broker: Pid,
    log: LastWords,
    peers: BTreeMap<Ticket, UnixStream>,
    last_ticket: Ticket,
    processes: BTreeMap<Ticket, Tracked>,
    awaiting_quiesce: Vec<Ticket>,
    awaiting_oom: BTreeSet<Ticket>,
    kill_deadline: Option<Instant>,
    has_set_clock: bool,
    has_run_out_of_memory: bool,
}

impl Monitor {
    fn open(&mut self, opening: Opening, services: Vec<(StreamId, UnixStream)>) -> Result<()> {
        for (id, socket) in services {
            self.link.relay.open_duplex(id, Endpoint::new(socket)?)?;
        }
        match opening {
            Opening::Create { container, is_booting } => {
                self.link.send(HostMessage::Create(container))?;
                if is_booting { Ok(()) } else { self.link.attach() }
            }
            Opening::Restore => {
                self.link.attach()?;
                // Any answer shows that the restored guest runs.
                self.link.send(HostMessage::Update { ticket: INIT, limits: BTreeMap::new() })?;
                self.started(INIT)
            }
        }
    }

    fn run(&mut self) -> Result<u8> {
        loop {
            while let Some(message) = self.link.relay.receive()? {
                self.hear_guest(message)?;
            }
            if self.link.phase() == Phase::Quiesced {
                std::mem::take(&mut self.awaiting_quiesce)
                    .into_iter()
                    .for_each(|peer| self.reply(peer, &Reply::Done));
            }
            if let Some(code) = self.deliver_exits() {
                return Ok(code);
            }
            if self.kill_deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(KILLED);
            }
            self.wait()?;
        }
    }

    fn wait(&mut self) -> Result<()> {
        let own = [self.signals.as_fd(), self.listener.as_fd()];
        let fds = (own.into_iter().chain(self.children.iter().map(AsFd::as_fd)))
            .chain(self.peers.values().map(AsFd::as_fd))
            .chain([self.log.as_fd()]);
        let fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let mut ready = self.link.relay.wait(&fds, self.kill_deadline)?.into_iter();
        let mut next = || ready.next() == Some(true);

        let (is_signalled, has_caller) = (next(), next());
        ensure!(self.children.iter().filter(|_| next()).count() == 0, "one of its processes ended");
        let speakers: Vec<Ticket> = self.peers.keys().copied().filter(|_| next()).collect();
        if next() {
            self.log.listen();
        }
        while let Some(signal) = is_signalled.then(|| self.signals.take()).transpose()?.flatten() {
            if !signal.is_own {
                // Only a flood of signals to a paused container fails, and the kernel merges those too.
                let _ = self.signal(INIT, signal.number);
            }
        }
        speakers.into_iter().for_each(|peer| self.hear_peer(peer));
        if has_caller {
            self.accept();
        }
        Ok(())
    }

    /// Whatever the guest says may be a lie, but it can name only what we asked it for.
    fn hear_guest(&mut self, message: GuestMessage) -> Result<()> {
        match message {
            GuestMessage::Hello { version } if self.link.phase() == Phase::Unmet => {
                ensure!(version == VERSION, "the guest speaks version {version} of the protocol");
                self.link.attach()?;
            }
            GuestMessage::Hello { .. } => {}
            GuestMessage::Quiesced => self.link.hear_quiesced(),
            GuestMessage::Done { ticket } => {
                if ticket == INIT
                    && self.link.phase() == Phase::Attached
                    && !std::mem::replace(&mut self.has_set_clock, true)
                {
                    self.link.send(HostMessage::Clock(wall_clock()))?;
                }
                self.started(ticket)?;
                self.reply(ticket, &Reply::Done);
            }
            GuestMessage::Failed { ticket, mut reason } => {
                if self
                    .processes
                    .get(&ticket)
                    .is_some_and(|process| matches!(process.stage, Stage::Requested(_)))
                {
                    self.processes.remove(&ticket);
                }
                reason.truncate(reason.floor_char_boundary(MAX_REASON_LEN));
                self.reply(ticket, &Reply::Failed(reason));
            }
            GuestMessage::Stats { ticket, files } => self.reply(ticket, &Reply::Stats(files)),
            GuestMessage::Exited { process, code } => {
                if let Some(tracked) = self.processes.get_mut(&process) {
                    tracked.stage = Stage::Ended(code);
                    // Its input may be a terminal that others go on to read.
                    self.link.relay.end_sources(|stream| stream.owner == process);
                    self.link.relay.catch_up(process);
                }
            }
            GuestMessage::OutOfMemory => {
                self.has_run_out_of_memory = true;
                for peer in std::mem::take(&mut self.awaiting_oom) {
                    self.reply(peer, &Reply::Done);
                }
            }
            GuestMessage::Step(step) => self.reply(INIT, &Reply::Step(step, wall_clock())),
        }
        Ok(())
    }

    fn started(&mut self, ticket: Ticket) -> Result<()> {
        let Some(process) = self.processes.get_mut(&ticket) else { return Ok(()) };
        match std::mem::replace(&mut process.stage, Stage::Running) {
            Stage::Requested(streams) => {
                streams.open(ticket, &mut self.link.relay)?;
                // The engine may have resized the terminal before anyone listened.
                self.resize(ticket)?;
            }
            later => process.stage = later,
        }
        Ok(())
    }

    /// Tells each stand-in whose process has ended, and returns the container's code if it has.
    fn deliver_exits(&mut self) -> Option<u8> {
        let relay = &self.link.relay;
        let code = |(&ticket, process): (&Ticket, &Tracked)| match process.stage {
            Stage::Ended(code) if relay.has_written(ticket) => Some((ticket, code)),
            _ => None,
        };
        let ended: Vec<_> = self.processes.iter().rev().filter_map(code).collect();
        for (ticket, code) in ended {
            if ticket == INIT {
                return Some(code);
            }
            self.processes.remove(&ticket);
            self.reply(ticket, &Reply::Exited(code));
            // Or a signal that the stand-in is just passing on would go to the first process.
            self.drop_peer(ticket);
        }
        // Either the guest could not create the container, or nobody is left to start it.
        let is_orphaned = |init: &Tracked| {
            matches!(init.stage, Stage::Requested(_)) && !self.peers.contains_key(&INIT)
        };
        self.processes.get(&INIT).is_none_or(is_orphaned).then_some(BROKEN)
    }

    fn accept(&mut self) {
        let Ok((socket, _)) = self.listener.accept() else { return };
        let ticket =
            self.last_ticket.checked_add(1).filter(|&ticket| ticket != StreamId::FILES.owner);
        let is_patient = socket
            .set_read_timeout(Some(PEER_PATIENCE))
            .and(socket.set_write_timeout(Some(PEER_PATIENCE)));
        if let (Some(ticket), Ok(())) = (ticket, is_patient) {
            self.last_ticket = ticket;
            self.peers.insert(ticket, socket);
        }
    }

    fn hear_peer(&mut self, peer: Ticket) {
        let Some(socket) = self.peers.get(&peer) else { return };
        match socket::receive_with(socket) {
            Ok(Some((request, fds))) => {
                if let Err(error) = self.obey(peer, request, fds) {
                    self.reply(peer, &Reply::Failed(errors::one_line(&error)));
                }
            }
            Ok(None) | Err(_) => self.drop_peer(peer),
        }
    }

    fn obey(&mut self, peer: Ticket, request: Request, fds: Vec<OwnedFd>) -> Result<()> {
        let is_attached = self.link.phase() == Phase::Attached;
        match request {
            Request::Start => self.link.send(HostMessage::Start { ticket: peer }),
            Request::Exec(process) => self.exec(peer, process, fds),
            Request::Signal(number) => {
                self.signal(if self.processes.contains_key(&peer) { peer } else { INIT }, number)
            }
            Request::SignalAll(libc::SIGKILL) => self.signal(INIT, libc::SIGKILL),
            Request::SignalAll(number) => self.link.send(HostMessage::SignalAll { number }),
            Request::Quiesce => {
                self.awaiting_quiesce.push(peer);
                self.link.quiesce()
            }
            Request::Attach => {
                self.awaiting_quiesce.clear();
                self.link.attach().map(|()| self.reply(peer, &Reply::Done))
            }
            Request::Update(limits) => {
                self.link.send(HostMessage::Update { ticket: peer, limits })?;
                if !is_attached {
                    self.reply(peer, &Reply::Done);
                }
                Ok(())
            }
            Request::AwaitOutOfMemory => {
                self.awaiting_oom.insert(peer);
                Ok(())
            }
            Request::Stats if is_attached => self.link.send(HostMessage::Stats { ticket: peer }),
            Request::Stats => Err(anyhow!("the container is paused")),
        }
    }

    fn exec(&mut self, peer: Ticket, process: Box<Process>, fds: Vec<OwnedFd>) -> Result<()> {
        ensure!(
            self.processes.len() <= MAX_EXECS,
            "the container has {MAX_EXECS} execs already; wait for some to end"
        );
        let streams = Streams::received(&process.descriptors, fds)?;
        self.link.send(HostMessage::Spawn { ticket: peer, process })?;
        self.processes.insert(
            peer,
            Tracked { is_terminal: streams.is_terminal(), stage: Stage::Requested(streams) },
        );
        Ok(())
    }

    fn signal(&mut self, process: Ticket, number: i32) -> Result<()> {
        if number == libc::SIGWINCH && self.resize(process)? {
            return Ok(());
        }
        if (process, number) == (INIT, libc::SIGKILL) {
            self.kill_deadline.get_or_insert(Instant::now() + KILL_GRACE);
            // A quiesced guest has nothing left to flush, and may not be running.
            if let Some(init) =
                self.processes.get_mut(&INIT).filter(|_| self.link.phase() == Phase::Quiesced)
            {
                init.stage = Stage::Ended(KILLED);
                self.link.relay.catch_up(INIT);
            }
        }
        self.link.send(HostMessage::Signal { process, number })
    }

    /// Passes on the size of the process's terminal. Returns whether it has one.
    fn resize(&mut self, process: Ticket) -> Result<bool> {
        if !self.processes.get(&process).is_some_and(|process| process.is_terminal) {
            return Ok(false);
        }
        let size = self
            .link
            .relay
            .descriptors(StreamId { owner: process, slot: 0 })
            .find_map(streams::window_size);
        size.map_or(Ok(()), |size| self.link.send(HostMessage::Resize { process, size }))
            .map(|()| true)
    }

    fn reply(&mut self, peer: Ticket, reply: &Reply) {
        if self.peers.get(&peer).is_some_and(|socket| socket::send(socket, reply).is_err()) {
            self.drop_peer(peer);
        }
    }

    fn drop_peer(&mut self, peer: Ticket) {
        self.peers.remove(&peer);
        self.awaiting_oom.remove(&peer);
        self.awaiting_quiesce.retain(|&waiting| waiting != peer);
        if peer != INIT && self.processes.contains_key(&peer) {
            let _ = self.signal(peer, libc::SIGKILL);
        }
    }

    /// Says why the sandbox failed, to whoever waits and in the container's own log.
    fn report_breakage(&mut self, error: &anyhow::Error) -> u8 {
        // The channel closes a moment before its process has finished ending.
        let mut fds: Vec<_> =
            self.children.iter().map(|child| PollFd::new(child, PollFlags::IN)).collect();
        let _ = agentvm_sys::fd::poll_until(
            &mut fds,
            Some(Instant::now() + Duration::from_millis(500)),
        );
        let ended = self
            .children
            .iter()
            .filter(|child| child.ends_within(Duration::ZERO).unwrap_or_default());
        let codes: Vec<_> =
            ended.filter_map(|child| Some((child.pid(), child.wait().ok()?))).collect();
        let was_killed = codes.iter().any(|&(_, code)| code == i32::from(KILLED));

        let words = self.log.reason().filter(|_| !codes.is_empty());
        let reason = match words {
            _ if codes.contains(&(self.broker, KILLED.into())) => {
                "the network broker was killed".to_owned()
            }
            _ if was_killed => "one of its processes on the host was killed".to_owned(),
            Some(words) => errors::printable(&words),
            None => errors::one_line(error),
        };
        let line = format!("agentvm: the sandbox ended: {reason}\n");
        let stderr = (0..3)
            .rev()
            .find_map(|slot| self.link.relay.descriptors(StreamId { owner: INIT, slot }).last());
        if let Some(stderr) = stderr {
            let _ = rustix::io::write(stderr, line.as_bytes());
        }
        let reply = Reply::Broken(format!("the sandbox ended: {reason}; run `agentvm doctor`"));
        self.peers.values().for_each(|socket| drop(socket::send(socket, &reply)));
        if was_killed { KILLED } else { BROKEN }
    }
}

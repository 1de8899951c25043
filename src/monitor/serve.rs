//! The monitor's event loop.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use agentvm_protocol::spec::Process;
use agentvm_protocol::{
    Endpoint, GuestMessage, HostMessage, INIT, Relay, Revival, StreamId, Ticket, VERSION,
    wall_clock,
};
use agentvm_sys::errors;
use agentvm_sys::process::Child;
use agentvm_sys::signal::Signals;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Pid;

use super::link::{Link, Phase};
use super::peers::{Event, Peers};
use super::processes::Processes;
use super::steps::Steps;
use super::{
    BROKEN, Berth, Crew, KILLED, Opening, Parts, Reply, Request, Streams, clip_reason, streams,
};

/// After SIGKILL, the time that the guest has to flush files and output. Podman waits 5 s.
const KILL_GRACE: Duration = Duration::from_secs(3);

/// Runs until the container has ended, and returns its exit code.
pub fn serve(parts: Parts) -> Result<u8> {
    let mut relay = Relay::new(Endpoint::new(parts.control)?);
    for (id, socket) in parts.services {
        relay.open_duplex(id, Endpoint::new(socket)?)?;
    }
    let mut monitor = Monitor {
        link: Link::new(relay),
        signals: parts.signals,
        crew: parts.crew,
        peers: Peers::new(parts.listener, parts.creator),
        processes: Processes::default(),
        successors: parts.successors,
        berth: None,
        adopter: None,
        kill_deadline: None,
        has_answered: false,
        steps: Steps::default(),
        has_run_out_of_memory: false,
        expiry: parts.lifetime.map(|lifetime| Instant::now() + lifetime),
    };
    let code = match monitor.open(parts.opening, parts.streams).and_then(|()| monitor.run()) {
        Ok(code) => code,
        Err(error) => return Ok(monitor.report_breakage(&error)),
    };
    if code == KILLED
        && monitor.has_run_out_of_memory
        && let Some(ballast) = parts.ballast
    {
        ballast.provoke(&monitor.crew);
    }
    Ok(code)
}

struct Monitor {
    link: Link,
    signals: Signals,
    crew: Crew,
    peers: Peers,
    processes: Processes,
    successors: UnixStream,
    /// Present while there is no machine.
    berth: Option<Berth>,
    /// The command whose machine has yet to show that its guest runs.
    adopter: Option<Ticket>,
    kill_deadline: Option<Instant>,
    /// Whether the guest has said that the container exists.
    has_answered: bool,
    steps: Steps,
    has_run_out_of_memory: bool,
    expiry: Option<Instant>,
}

impl Monitor {
    fn open(&mut self, opening: Opening, streams: Streams) -> Result<()> {
        self.processes.request(INIT, streams)?;
        match opening {
            Opening::Create { container, is_booting } => {
                self.link.send(HostMessage::Create(container))?;
                if is_booting { Ok(()) } else { self.link.attach() }
            }
            Opening::Restore => {
                self.link.attach()?;
                // Any answer shows that the restored guest runs.
                self.link.send(HostMessage::Update { ticket: INIT, limits: BTreeMap::new() })?;
                self.processes.started(INIT, &mut self.link.relay)
            }
            Opening::Vacant => {
                self.processes.started(INIT, &mut self.link.relay)?;
                self.has_answered = true;
                self.vacate(&[])?;
                self.peers.reply(INIT, &Reply::Done);
                Ok(())
            }
        }
    }

    /// A machine from a snapshot that fails to start leaves the sandbox as it found it.
    fn run(&mut self) -> Result<u8> {
        loop {
            let outcome = self.run_machine();
            let (Err(error), Some(adopter)) = (&outcome, self.adopter) else { return outcome };
            let (reason, _) = self.crew.explain(error);
            self.vacate(&self.processes.running_execs())?;
            self.peers.reply(adopter, &Reply::Failed(reason));
        }
    }

    fn run_machine(&mut self) -> Result<u8> {
        loop {
            while let Some(message) = self.link.relay.receive()? {
                self.hear_guest(message)?;
            }
            if let Some(code) = self.settle() {
                return Ok(code);
            }
            self.wait()?;
        }
    }

    /// Tells peers what they wait for, and returns the exit code if the container is over.
    fn settle(&mut self) -> Option<u8> {
        if self.expiry.take_if(|expiry| Instant::now() >= *expiry).is_some() {
            self.say_why_it_ends("its profile's lifetime is over");
            // The deadline that this sets holds even if the guest cannot be told.
            let _ = self.signal(INIT, libc::SIGKILL);
        }
        if self.link.phase() == Phase::Quiesced {
            self.peers.announce(Event::Quiesced);
        }
        while let Some((ticket, code)) = self.processes.take_finished(&self.link.relay) {
            if ticket == INIT {
                return Some(code);
            }
            self.peers.reply(ticket, &Reply::Exited(code));
            // Or a signal that the stand-in is just passing on would go to the first process.
            self.peers.dismiss(ticket);
        }
        for ticket in self.peers.take_departed() {
            if ticket == INIT {
                // Nobody is left to start a container that its command has not seen created.
                self.processes.cancel(INIT);
            } else if self.processes.contains(ticket) {
                let _ = self.signal(ticket, libc::SIGKILL);
            }
        }
        if !self.processes.contains(INIT) {
            return Some(BROKEN);
        }
        self.kill_deadline.is_some_and(|deadline| Instant::now() >= deadline).then_some(KILLED)
    }

    fn wait(&mut self) -> Result<()> {
        let (tickets, sockets): (Vec<_>, Vec<_>) = self.peers.sockets().unzip();
        let own = [self.signals.as_fd(), self.peers.listener(), self.crew.log.as_fd()];
        let fds = own.into_iter().chain(sockets).chain(self.crew.pidfds());
        let fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let mut ready = self.link.relay.wait(&fds, self.kill_deadline.or(self.expiry))?.into_iter();

        let [is_signalled, has_caller, has_logged] = [(); 3].map(|()| ready.next() == Some(true));
        let speakers: Vec<Ticket> =
            tickets.into_iter().filter(|_| ready.next() == Some(true)).collect();
        ensure!(!ready.any(|has_ended| has_ended), "one of its processes ended");
        if is_signalled {
            self.forward_signals()?;
        }
        if has_caller && let Some(peer) = self.peers.accept() {
            self.hear_without_room(peer);
        }
        if has_logged {
            self.crew.log.listen();
            ensure!(!self.crew.log.tell_of_panic(), "the guest's kernel has panicked");
        }
        for peer in speakers {
            if let Some((request, fds)) = self.peers.hear(peer)
                && let Err(error) = self.obey(peer, request, fds)
            {
                self.peers.reply(peer, &Reply::Failed(errors::one_line(&error)));
            }
        }
        Ok(())
    }

    /// With no descriptor left, the container can still be killed or resumed.
    fn hear_without_room(&mut self, peer: Ticket) {
        let outcome = match self.peers.hear(peer) {
            Some((it @ (Request::Signal(_) | Request::SignalAll(_) | Request::Attach), fds)) => {
                self.obey(peer, it, fds)
            }
            _ => Err(anyhow!(streams::OUT_OF_DESCRIPTORS)),
        };
        if let Err(error) = outcome {
            self.peers.reply(peer, &Reply::Failed(errors::one_line(&error)));
        }
        self.peers.dismiss(peer);
    }

    fn forward_signals(&mut self) -> Result<()> {
        while let Some(signal) = self.signals.take()? {
            if !signal.is_own {
                // Only a flood to a paused container fails, and the kernel merges those too.
                let _ = self.signal(INIT, signal.number);
            }
        }
        Ok(())
    }

    fn hear_guest(&mut self, message: GuestMessage) -> Result<()> {
        match message {
            GuestMessage::Hello { version } => {
                ensure!(self.link.phase() == Phase::Unmet, "the guest has started again");
                ensure!(version == VERSION, "the guest speaks version {version} of the protocol");
                self.link.attach()?;
            }
            GuestMessage::Quiesced => self.link.hear_quiesced(),
            GuestMessage::Done { ticket } => {
                let is_first = !std::mem::replace(&mut self.has_answered, true);
                let has_arrived = self.adopter.take_if(|adopter| *adopter == ticket).is_some();
                if is_first || has_arrived {
                    self.link.send(HostMessage::Clock(wall_clock()))?;
                }
                if has_arrived {
                    let all = [vec![INIT], self.processes.running_execs()].concat();
                    all.into_iter().try_for_each(|process| self.resize(process))?;
                }
                if is_first || self.processes.is_requested(ticket) {
                    self.processes.started(ticket, &mut self.link.relay)?;
                    // The engine may have resized the terminal before anyone listened.
                    self.resize(ticket)?;
                }
                self.peers.reply(ticket, &Reply::Done);
            }
            GuestMessage::Failed { ticket, reason } => {
                self.processes.cancel(ticket);
                self.peers.reply(ticket, &Reply::Failed(clip_reason(reason)));
            }
            GuestMessage::Stats { ticket, files } => self.peers.reply(ticket, &Reply::Stats(files)),
            GuestMessage::Exited { process, code } => {
                self.processes.ended(process, code, &mut self.link.relay)
            }
            GuestMessage::OutOfMemory => {
                self.has_run_out_of_memory = true;
                self.peers.announce(Event::OutOfMemory);
            }
            GuestMessage::Step(step) => {
                if let Some(step) = self.steps.admit(&step) {
                    self.peers.reply(INIT, &Reply::Step(step, wall_clock()));
                }
            }
        }
        Ok(())
    }

    fn obey(&mut self, peer: Ticket, request: Request, fds: Vec<OwnedFd>) -> Result<()> {
        let is_attached = self.link.phase() == Phase::Attached;
        match request {
            Request::Exec(_) | Request::Quiesce | Request::Attach if self.berth.is_some() => {
                bail!("a rewind of the container has not finished; run `agentvm rewind` again")
            }
            Request::Start => self.link.send(HostMessage::Start { ticket: peer })?,
            Request::Exec(process) => self.exec(peer, process, fds)?,
            Request::Signal(number) if self.processes.contains(peer) => {
                self.signal(peer, number)?
            }
            Request::Signal(number) | Request::SignalAll(number @ libc::SIGKILL) => {
                self.signal(INIT, number)?
            }
            Request::SignalAll(number) => self.link.send(HostMessage::SignalAll { number })?,
            Request::Quiesce => {
                self.link.quiesce()?;
                self.peers.make_await(peer, Event::Quiesced);
            }
            Request::Attach => {
                self.link.attach()?;
                if is_attached {
                    // Its machine has been paused all the same.
                    self.link.send(HostMessage::Clock(wall_clock()))?;
                }
                self.peers.reply(peer, &Reply::Done);
            }
            Request::Update(limits) => {
                self.link.send(HostMessage::Update { ticket: peer, limits })?;
                if !is_attached {
                    self.peers.reply(peer, &Reply::Done);
                }
            }
            Request::AwaitOutOfMemory => self.peers.make_await(peer, Event::OutOfMemory),
            Request::Stats if is_attached => self.link.send(HostMessage::Stats { ticket: peer })?,
            Request::Stats => bail!("the container is paused"),
            Request::Execs => self.peers.reply(peer, &Reply::Execs(self.processes.running_execs())),
            Request::Vacate(kept_execs) => {
                self.vacate(&kept_execs)?;
                let berth = self.berth.as_ref().context("there is no berth")?;
                self.peers.reply_with(peer, &Reply::Done, &berth.as_fds());
            }
            Request::Adopt { pids, hostname } => self.adopt(peer, &pids, hostname)?,
        }
        Ok(())
    }

    fn vacate(&mut self, kept_execs: &[Ticket]) -> Result<()> {
        self.crew.dismiss_machine();
        self.link.part();
        for ticket in self.processes.drop_execs_but(kept_execs) {
            self.peers.reply(ticket, &Reply::Exited(KILLED));
            self.peers.dismiss(ticket);
        }
        self.link.relay.meet_new_peer(|stream| self.processes.contains(stream.owner));
        self.berth = Some(Berth::open(&mut self.link.relay, &self.successors)?);
        (self.adopter, self.has_run_out_of_memory) = (None, false);
        Ok(())
    }

    fn adopt(&mut self, peer: Ticket, pids: &[i32], hostname: Option<String>) -> Result<()> {
        ensure!(self.berth.is_some(), "the sandbox has a machine");
        let open = |&pid| Ok(Child::open(Pid::from_raw(pid).context("no such process")?)?);
        self.crew.add(Crew::MACHINE, pids.iter().map(open).collect::<Result<Vec<_>>>()?);
        (self.berth, self.adopter) = (None, Some(peer));
        self.link.revive(Revival { execs: self.processes.running_execs(), hostname })?;
        self.link.send(HostMessage::Update { ticket: peer, limits: BTreeMap::new() })
    }

    fn exec(&mut self, ticket: Ticket, process: Box<Process>, fds: Vec<OwnedFd>) -> Result<()> {
        self.processes.request(ticket, Streams::received(&process.descriptors, fds)?)?;
        self.link
            .send(HostMessage::Spawn { ticket, process })
            .inspect_err(|_| self.processes.cancel(ticket))
    }

    fn signal(&mut self, process: Ticket, number: i32) -> Result<()> {
        if number == libc::SIGWINCH && self.processes.has_terminal(process) {
            return self.resize(process);
        }
        if (process, number) == (INIT, libc::SIGKILL) {
            self.kill_deadline.get_or_insert(Instant::now() + KILL_GRACE);
            // A quiesced guest has nothing left to flush, and may not be running.
            if self.link.phase() == Phase::Quiesced || self.berth.is_some() {
                self.processes.ended(INIT, KILLED, &mut self.link.relay);
            }
        }
        self.link.send(HostMessage::Signal { process, number })
    }

    fn resize(&mut self, process: Ticket) -> Result<()> {
        let size = self.processes.window_size(process, &self.link.relay);
        size.map_or(Ok(()), |size| self.link.send(HostMessage::Resize { process, size }))
    }

    /// Says why the sandbox failed, to whoever waits and in the container's own log.
    fn report_breakage(&mut self, error: &anyhow::Error) -> u8 {
        let (reason, code) = self.crew.explain(error);
        self.say_why_it_ends(&reason);
        self.peers.reply_to_all(&Reply::Broken(format!(
            "the sandbox ended: {reason}; run `agentvm doctor`"
        )));
        code
    }

    fn say_why_it_ends(&self, reason: &str) {
        let output = |slot| self.link.relay.descriptors(StreamId { owner: INIT, slot }).last();
        if let Some(stderr) = (0..3).rev().find_map(output) {
            let _ = rustix::io::write(
                stderr,
                format!("agentvm: the sandbox ended: {reason}\n").as_bytes(),
            );
        }
    }
}

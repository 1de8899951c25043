//! Runs the monitor's event loop.

mod guest;
mod requests;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use agentvm_protocol::{Endpoint, HostMessage, INIT, Relay, StreamId, Ticket, wall_clock};
use agentvm_sys::signal::Signals;
use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags};

use super::channel::{GuestChannel, Phase};
use super::failure::{BROKEN, KILLED};
use super::firewall::Firewall;
use super::forwarding::{Forwarding, write_if_ready};
use super::guest_processes::GuestProcesses;
use super::peers::{Event, Peers};
use super::timeline::StepLimiter;
use super::{
    HostClock, HostMemory, HostProcesses, MachineSockets, MonitorConfig, OomReports, Reply,
    StartMode, Streams,
};

/// After SIGKILL, the time that the guest has to flush files and output. Podman waits 5 s.
const KILL_GRACE: Duration = Duration::from_secs(3);
const MAX_LAST_FORWARDS: usize = 64;

/// Runs until the container has ended, and returns its exit code.
pub fn serve(config: MonitorConfig) -> Result<u8> {
    let mut relay = Relay::new(Endpoint::new(config.control)?);
    for (id, socket) in config.services {
        relay.open_duplex(id, Endpoint::new(socket)?)?;
    }
    let mut monitor = Monitor {
        channel: GuestChannel::new(relay),
        signals: config.signals,
        host_processes: config.host_processes,
        host_memory: config.host_memory,
        host_clock: config.host_clock,
        peers: Peers::new(config.listener, config.creator),
        processes: GuestProcesses::default(),
        broker_reconnect: config.broker_reconnect,
        forwarding: Forwarding { notices: config.notices, notifications: None },
        firewall: Firewall::default(),
        machine_sockets: None,
        adopting_peer: None,
        kill_deadline: None,
        has_answered: false,
        steps: StepLimiter::default(),
        oom_reports: config.oom_reports,
        expiry: config.lifetime.map(|lifetime| Instant::now() + lifetime),
    };
    let code = match monitor.open(config.start_mode, config.streams).and_then(|()| monitor.run()) {
        Ok(code) => code,
        Err(error) => return Ok(monitor.report_failure(&error)),
    };
    // Its last words, such as `STOPPING=1`.
    let _ = (0..MAX_LAST_FORWARDS).all(|_| monitor.forward());
    log::debug!(target: "monitor", "the container ended with code {code}");
    // Whoever has sent SIGKILL will not wait. The reporter goes on without us.
    if let Some(reports) = monitor.oom_reports.filter(|_| monitor.kill_deadline.is_none()) {
        reports.finish(|| monitor.host_processes.kill_machine());
    }
    Ok(code)
}

/// The state of the monitor's event loop, which relays between the guest, the engine and commands
/// until the container ends.
struct Monitor {
    channel: GuestChannel,
    signals: Signals,
    host_processes: HostProcesses,
    host_memory: Option<HostMemory>,
    host_clock: HostClock,
    peers: Peers,
    processes: GuestProcesses,
    broker_reconnect: UnixStream,
    forwarding: Forwarding,
    firewall: Firewall,
    /// Present while there is no machine.
    machine_sockets: Option<MachineSockets>,
    /// The command whose machine has yet to show that its guest runs.
    adopting_peer: Option<Ticket>,
    kill_deadline: Option<Instant>,
    /// Whether the guest has said that the container exists.
    has_answered: bool,
    steps: StepLimiter,
    oom_reports: Option<OomReports>,
    expiry: Option<Instant>,
}

impl Monitor {
    fn open(&mut self, start_mode: StartMode, streams: Streams) -> Result<()> {
        self.processes.request(INIT, streams)?;
        match start_mode {
            StartMode::Create { container, is_booting } => {
                self.channel.send(HostMessage::Create(container))?;
                if is_booting { Ok(()) } else { self.channel.attach() }
            }
            StartMode::Restore => {
                self.channel.attach()?;
                // Any answer shows that the restored guest runs.
                self.channel.send(HostMessage::Update { ticket: INIT, limits: BTreeMap::new() })?;
                self.processes.started(INIT, &mut self.channel.relay)
            }
            StartMode::AwaitMachine => {
                self.processes.started(INIT, &mut self.channel.relay)?;
                self.has_answered = true;
                self.end_machine(&[])?;
                self.peers.reply(INIT, &Reply::Done);
                Ok(())
            }
        }
    }

    /// A machine from a snapshot that fails to start leaves the sandbox as it found it.
    fn run(&mut self) -> Result<u8> {
        loop {
            let outcome = self.run_machine();
            let (Err(error), Some(adopting_peer)) = (&outcome, self.adopting_peer) else {
                return outcome;
            };
            let (reason, _) = self.host_processes.explain(error);
            log::debug!(target: "monitor", "machine: the new one did not start: {reason}");
            self.end_machine(&self.processes.running_execs())?;
            self.peers.reply(adopting_peer, &Reply::Failed(reason));
        }
    }

    fn run_machine(&mut self) -> Result<u8> {
        loop {
            while let Some(message) = self.channel.relay.receive()? {
                self.on_guest_message(message)?;
            }
            if let Some(code) = self.notify_peers() {
                return Ok(code);
            }
            self.wait()?;
        }
    }

    /// Tells peers what they wait for, and returns the exit code if the container is over.
    fn notify_peers(&mut self) -> Option<u8> {
        if self.expiry.take_if(|expiry| Instant::now() >= *expiry).is_some() {
            self.write_end_reason("the profile's lifetime is over");
            // The deadline that this sets holds even if the guest cannot be told.
            let _ = self.signal(INIT, libc::SIGKILL);
        }
        if self.channel.phase() == Phase::Quiesced {
            self.peers.announce(Event::Quiesced);
        }
        while let Some((ticket, code)) = self.processes.take_finished(&self.channel.relay) {
            log::trace!(target: "monitor", "process {ticket}: all of its output is written");
            if ticket == INIT {
                return Some(code);
            }
            self.peers.reply(ticket, &Reply::Exited(code));
            // Or a signal that the exec proxy is just passing on would go to the first process.
            self.peers.disconnect(ticket);
        }
        for ticket in self.peers.take_disconnected() {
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
        let own = [self.signals.as_fd(), self.peers.listener(), self.host_processes.log.as_fd()];
        let fds = [self.host_clock.descriptor()].into_iter().chain(own).chain(sockets);
        let fds = fds.chain(self.forwarding.sources()).chain(self.host_processes.pidfds());
        let fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let deadlines = [self.kill_deadline.or(self.expiry), Some(self.host_clock.next_check())];
        let deadline = deadlines.into_iter().flatten().min();
        let mut ready = self.channel.relay.wait(&fds, deadline)?.into_iter();

        if self.host_clock.take_change(ready.next() == Some(true)) {
            log::debug!(target: "monitor", "the host's clock has jumped or changed its rate");
            self.send_time(HostMessage::Clock(wall_clock()))?;
        }
        let [is_signalled, has_caller, has_logged] = [(); 3].map(|()| ready.next() == Some(true));
        let readable: Vec<Ticket> =
            tickets.into_iter().filter(|_| ready.next() == Some(true)).collect();
        let to_forward = self.forwarding.sources().filter(|_| ready.next() == Some(true)).count();
        ensure!(!ready.any(|has_ended| has_ended), "the machine or the network broker ended");
        if to_forward > 0 {
            self.forward();
        }
        if is_signalled {
            self.forward_signals()?;
        }
        if has_caller && let Some(peer) = self.peers.accept() {
            self.on_request_without_descriptors(peer);
        }
        if has_logged {
            self.host_processes.log.read();
            ensure!(!self.host_processes.log.shows_panic(), "the guest's kernel has panicked");
        }
        for peer in readable {
            self.on_peer_request(peer);
        }
        Ok(())
    }

    /// Returns whether there was anything to pass on.
    fn forward(&mut self) -> bool {
        self.forwarding.forward(container_log(&self.channel.relay))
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

    fn end_machine(&mut self, kept_execs: &[Ticket]) -> Result<()> {
        log::debug!(
            target: "monitor",
            "machine: ending it, and keeping {} execs for the next",
            kept_execs.len(),
        );
        self.host_processes.kill_machine();
        self.channel.detach();
        for ticket in self.processes.drop_execs_but(kept_execs) {
            self.peers.reply(ticket, &Reply::Exited(KILLED));
            self.peers.disconnect(ticket);
        }
        self.channel.relay.reset_for_new_peer(|stream| self.processes.contains(stream.owner));
        self.machine_sockets =
            Some(MachineSockets::open(&mut self.channel.relay, &self.broker_reconnect)?);
        self.adopting_peer = None;
        Ok(())
    }

    fn signal(&mut self, process: Ticket, number: i32) -> Result<()> {
        log::debug!(target: "monitor", "process {process}: sending signal {number}");
        if number == libc::SIGWINCH && self.processes.has_terminal(process) {
            return self.resize(process);
        }
        if (process, number) == (INIT, libc::SIGKILL) {
            self.kill_deadline.get_or_insert(Instant::now() + KILL_GRACE);
            // A quiesced guest has nothing left to flush, and may not be running.
            if self.channel.phase() == Phase::Quiesced || self.machine_sockets.is_some() {
                self.processes.ended(INIT, KILLED, &mut self.channel.relay);
            }
        }
        self.channel.send(HostMessage::Signal { process, number })
    }

    fn resize(&mut self, process: Ticket) -> Result<()> {
        let size = self.processes.window_size(process, &self.channel.relay);
        size.map_or(Ok(()), |size| self.channel.send(HostMessage::Resize { process, size }))
    }

    /// Says why the sandbox failed, to whoever waits and in the container's own log.
    fn report_failure(&mut self, error: &anyhow::Error) -> u8 {
        let (reason, code) = self.host_processes.explain(error);
        self.write_end_reason(&reason);
        self.peers.reply_to_all(&Reply::Broken(format!(
            "the sandbox ended: {reason}; run `agentvm doctor`"
        )));
        code
    }

    fn write_end_reason(&self, reason: &str) {
        log::debug!(target: "monitor", "the sandbox ended: {reason}");
        let line = format!("agentvm: the sandbox ended: {reason}\n");
        write_if_ready(container_log(&self.channel.relay), line.as_bytes());
    }
}

/// The first process's standard error, or else what stands for it.
fn container_log(relay: &Relay) -> Option<BorrowedFd<'_>> {
    (0..3).rev().find_map(|slot| relay.descriptors(StreamId { owner: INIT, slot }).last())
}

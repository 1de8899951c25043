//! Keeps track of the container's processes, from their fork until the host knows of their end.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use agentvm_protocol::spec::{self, WindowSize};
use agentvm_protocol::{GuestMessage, INIT, Relay, StreamId, Ticket};
use agentvm_sys::process::{Child, CloneFlags};
use agentvm_sys::socket;
use anyhow::{Context, Result};
use rustix::process::Pid;

use crate::additions::Additions;
use crate::cgroup::WorkloadCgroup;
use crate::descriptors::RelayEnds;
use crate::early_signals::EarlySignals;
use crate::spawn::{self, Report, SpawnMode, Spawned};

/// These end runc's init while it waits for `start`, although it is PID 1.
const ENDS_A_WAITING_INIT: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
const KILLED_EARLY: &str =
    "the process was killed before it could start (is the memory limit too low?)";

/// How far one of the container's processes has come, from its fork to its end.
enum Phase {
    /// On its way in. The request that made it awaits an answer.
    Entering(UnixStream, RelayEnds),
    /// The first process, waiting for `start`.
    Waiting(UnixStream),
    /// The first process, running its hooks. That request awaits an answer.
    Starting(UnixStream, Ticket),
    Running,
    /// Its output is still being sent.
    Ended(u8),
}

/// The container's first process or one of its execs, and how far it has come.
struct ContainerProcess {
    child: Child,
    phase: Phase,
}

/// Starts, signals and reaps the container's first process and its execs.
pub struct Container {
    spec: spec::Container,
    additions: Option<Additions>,
    processes: BTreeMap<Ticket, ContainerProcess>,
    early_signals: EarlySignals,
}

impl Container {
    pub fn create(
        spec: spec::Container,
        network: BorrowedFd<'_>,
        workload: &WorkloadCgroup,
    ) -> Result<Self> {
        let additions = Additions::start(&spec).context("start to serve the added files")?;
        let (mode, cgroup) = (SpawnMode::First { network }, workload.directory());
        let spawned = spawn::spawn(&spec, additions.as_ref(), &spec.process, mode, cgroup)?;
        Ok(Self {
            spec,
            additions,
            processes: [(INIT, spawned.into())].into(),
            early_signals: EarlySignals::default(),
        })
    }

    pub fn start(&mut self, ticket: Ticket) -> Result<()> {
        let init =
            self.processes.get_mut(&INIT).context("cannot start a container that has stopped")?;
        let Phase::Waiting(reports) = &init.phase else {
            anyhow::bail!("cannot start an already running container")
        };
        spawn::release(reports)?;
        init.phase = Phase::Starting(reports.try_clone()?, ticket);
        Ok(())
    }

    pub fn exec(
        &mut self,
        ticket: Ticket,
        process: &spec::Process,
        workload: &WorkloadCgroup,
    ) -> Result<()> {
        let init = self.processes.get(&INIT).filter(|init| !matches!(init.phase, Phase::Ended(_)));
        let init = &init.context("cannot exec in a stopped container")?.child;
        let cgroup = workload.group_for_exec(process.cgroup.as_deref(), init.pid())?;
        let (additions, mode) = (self.additions.as_ref(), SpawnMode::Exec { init });
        let spawned = spawn::spawn(&self.spec, additions, process, mode, cgroup.as_fd())?;
        self.processes.insert(ticket, spawned.into());
        Ok(())
    }

    pub fn signal(&mut self, ticket: Ticket, number: i32) {
        let Some(ContainerProcess { child, phase }) = self.processes.get(&ticket) else { return };
        match phase {
            Phase::Waiting(_) if ENDS_A_WAITING_INIT.contains(&number) => child.kill(),
            Phase::Running if ticket == INIT => self.early_signals.send(child, number),
            // It may just have ended, which the host will hear.
            _ => drop(child.signal(number)),
        }
    }

    /// Returns when to call this again.
    pub fn retry_signals(&mut self) -> Option<Instant> {
        self.early_signals.retry(&self.processes.get(&INIT)?.child)
    }

    pub fn resize(&self, ticket: Ticket, size: WindowSize, relay: &Relay) {
        if let Some(master) = relay.descriptors(StreamId { owner: ticket, slot: 0 }).next() {
            let _ = rustix::termios::tcsetwinsize(master, size.into());
        }
    }

    /// Ends the execs, for a new host end that has no exec proxies for them.
    pub fn kill_execs(&mut self) {
        for (_, exec) in self.processes.extract_if(INIT + 1.., |_, _| true) {
            exec.child.kill();
        }
    }

    /// Lets all execs but these run on as processes that the host knows nothing of.
    pub fn forget_execs(&mut self, kept: &[Ticket]) {
        self.processes.retain(|ticket, _| *ticket == INIT || kept.contains(ticket));
    }

    pub fn set_hostname(&self, hostname: &str) -> Result<()> {
        let init = &self.processes.get(&INIT).context("the container has ended")?.child;
        let own = std::fs::File::open("/proc/self/ns/uts")?;
        nix::sched::setns(init, CloneFlags::CLONE_NEWUTS)?;
        let renamed = rustix::system::sethostname(hostname.as_bytes());
        nix::sched::setns(own, CloneFlags::CLONE_NEWUTS)?;
        Ok(renamed?)
    }

    /// The sockets on which a process has something yet to report.
    pub fn report_sockets(&self) -> impl Iterator<Item = (Ticket, &UnixStream)> {
        self.processes.iter().filter_map(|(&ticket, member)| match &member.phase {
            Phase::Entering(reports, _) | Phase::Starting(reports, _) => Some((ticket, reports)),
            _ => None,
        })
    }

    /// Reads a report that is due, and answers the request that waits for it.
    pub fn on_report(&mut self, ticket: Ticket, relay: &mut Relay) -> Result<()> {
        let Some(member) = self.processes.get_mut(&ticket) else { return Ok(()) };
        let receive = |reports| socket::receive_with(reports).unwrap_or_default();
        match std::mem::replace(&mut member.phase, Phase::Running) {
            Phase::Entering(reports, descriptors) => match receive(&reports) {
                Some((Report::Ready, mut master)) => {
                    relay.send(&GuestMessage::Done { ticket })?;
                    descriptors.open_streams(ticket, master.pop(), relay)?;
                    if ticket == INIT {
                        member.phase = Phase::Waiting(reports);
                    }
                }
                failure => {
                    self.processes.remove(&ticket);
                    let reason = match failure {
                        Some((Report::Failed(reason), _)) => reason,
                        _ => KILLED_EARLY.into(),
                    };
                    relay.send(&GuestMessage::Failed { ticket, reason })?;
                }
            },
            Phase::Starting(reports, ticket) => relay.send(&match receive(&reports) {
                Some((Report::Failed(reason), _)) => GuestMessage::Failed { ticket, reason },
                _ => {
                    self.early_signals.program_started();
                    GuestMessage::Done { ticket }
                }
            })?,
            other => member.phase = other,
        }
        Ok(())
    }

    pub fn is_init(&self, pid: Pid) -> bool {
        self.processes.get(&INIT).is_some_and(|init| init.child.pid() == pid)
    }

    /// Notes that a child was reaped, if it is one of the container's.
    pub fn reaped(&mut self, pid: Pid, code: u8, relay: &mut Relay) -> Result<()> {
        let is_it = |member: &ContainerProcess| {
            member.child.pid() == pid && !matches!(member.phase, Phase::Ended(_))
        };
        let Some((&ticket, _)) = self.processes.iter().find(|(_, member)| is_it(member)) else {
            return Ok(());
        };
        self.on_report(ticket, relay)?;
        if let Some(member) = self.processes.get_mut(&ticket) {
            member.phase = Phase::Ended(code);
            relay.catch_up(ticket);
        }
        Ok(())
    }

    /// Tells the host of each process that has ended and whose output is all sent.
    pub fn announce_exits(&mut self, relay: &mut Relay) -> Result<()> {
        // The monitor exits on the first process's end, so that comes last.
        let tickets: Vec<Ticket> = self.processes.keys().rev().copied().collect();
        for process in tickets {
            if let Phase::Ended(code) = self.processes[&process].phase
                && relay.has_sent(process)
            {
                self.processes.remove(&process);
                relay.send(&GuestMessage::Exited { process, code })?;
            }
        }
        Ok(())
    }
}

impl From<Spawned> for ContainerProcess {
    fn from(Spawned { child, reports, descriptors }: Spawned) -> Self {
        Self { child, phase: Phase::Entering(reports, descriptors) }
    }
}

//! The container's processes, from their fork until the host has heard of their end.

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

use crate::cgroup::Workload;
use crate::descriptors::Outer;
use crate::early_signals::EarlySignals;
use crate::spawn::{self, Entry, Report, Spawned};

/// These end runc's init while it waits for `start`, although it is PID 1.
const ENDS_A_WAITING_INIT: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
const KILLED_EARLY: &str =
    "the process was killed before it could start (is the memory limit too low?)";

enum Phase {
    /// On its way in. The request that made it awaits an answer.
    Entering(UnixStream, Outer),
    /// The first process, waiting for `start`.
    Waiting(UnixStream),
    /// The first process, running its hooks. That request awaits an answer.
    Starting(UnixStream, Ticket),
    Running,
    /// Its output is still being sent.
    Ended(u8),
}

struct Member {
    child: Child,
    phase: Phase,
}

pub struct Container {
    spec: spec::Container,
    members: BTreeMap<Ticket, Member>,
    early_signals: EarlySignals,
}

impl Container {
    pub fn create(
        spec: spec::Container,
        network: BorrowedFd<'_>,
        workload: &Workload,
    ) -> Result<Self> {
        let spawned =
            spawn::spawn(&spec, &spec.process, Entry::First { network }, workload.directory())?;
        Ok(Self {
            spec,
            members: [(INIT, spawned.into())].into(),
            early_signals: EarlySignals::default(),
        })
    }

    pub fn start(&mut self, ticket: Ticket) -> Result<()> {
        let init =
            self.members.get_mut(&INIT).context("cannot start a container that has stopped")?;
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
        workload: &Workload,
    ) -> Result<()> {
        let init = self.members.get(&INIT).filter(|init| !matches!(init.phase, Phase::Ended(_)));
        let init = &init.context("cannot exec in a stopped container")?.child;
        let cgroup = workload.group_for_exec(process.cgroup.as_deref(), init.pid())?;
        let spawned = spawn::spawn(&self.spec, process, Entry::Exec { init }, cgroup.as_fd())?;
        self.members.insert(ticket, spawned.into());
        Ok(())
    }

    pub fn signal(&mut self, ticket: Ticket, number: i32) {
        let Some(Member { child, phase }) = self.members.get(&ticket) else { return };
        match phase {
            Phase::Waiting(_) if ENDS_A_WAITING_INIT.contains(&number) => child.kill(),
            Phase::Running if ticket == INIT => self.early_signals.send(child, number),
            // It may just have ended, which the host will hear.
            _ => drop(child.signal(number)),
        }
    }

    /// Returns when to call this again.
    pub fn retry_signals(&mut self) -> Option<Instant> {
        self.early_signals.retry(&self.members.get(&INIT)?.child)
    }

    pub fn resize(&self, ticket: Ticket, size: WindowSize, relay: &Relay) {
        if let Some(master) = relay.descriptors(StreamId { owner: ticket, slot: 0 }).next() {
            let _ = rustix::termios::tcsetwinsize(master, size.into());
        }
    }

    /// Ends the execs, for a new host end that has no stand-ins for them.
    pub fn abandon_execs(&mut self) {
        for (_, exec) in self.members.extract_if(INIT + 1.., |_, _| true) {
            exec.child.kill();
        }
    }

    /// Lets all execs but these run on as processes that the host knows nothing of.
    pub fn disown_execs(&mut self, kept: &[Ticket]) {
        self.members.retain(|ticket, _| *ticket == INIT || kept.contains(ticket));
    }

    pub fn rename(&self, hostname: &str) -> Result<()> {
        let init = &self.members.get(&INIT).context("the container has ended")?.child;
        let own = std::fs::File::open("/proc/self/ns/uts")?;
        nix::sched::setns(init, CloneFlags::CLONE_NEWUTS)?;
        let renamed = rustix::system::sethostname(hostname.as_bytes());
        nix::sched::setns(own, CloneFlags::CLONE_NEWUTS)?;
        Ok(renamed?)
    }

    /// The sockets on which a process has something yet to report.
    pub fn reporters(&self) -> impl Iterator<Item = (Ticket, &UnixStream)> {
        self.members.iter().filter_map(|(&ticket, member)| match &member.phase {
            Phase::Entering(reports, _) | Phase::Starting(reports, _) => Some((ticket, reports)),
            _ => None,
        })
    }

    /// Reads a report that is due, and answers the request that waits for it.
    pub fn hear(&mut self, ticket: Ticket, relay: &mut Relay) -> Result<()> {
        let Some(member) = self.members.get_mut(&ticket) else { return Ok(()) };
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
                    self.members.remove(&ticket);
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
        self.members.get(&INIT).is_some_and(|init| init.child.pid() == pid)
    }

    /// Notes that a child was reaped, if it is one of the container's.
    pub fn reaped(&mut self, pid: Pid, code: u8, relay: &mut Relay) -> Result<()> {
        let is_it =
            |member: &Member| member.child.pid() == pid && !matches!(member.phase, Phase::Ended(_));
        let Some((&ticket, _)) = self.members.iter().find(|(_, member)| is_it(member)) else {
            return Ok(());
        };
        self.hear(ticket, relay)?;
        if let Some(member) = self.members.get_mut(&ticket) {
            member.phase = Phase::Ended(code);
            relay.catch_up(ticket);
        }
        Ok(())
    }

    /// Tells the host of each process that has ended and whose output is all sent.
    pub fn announce_exits(&mut self, relay: &mut Relay) -> Result<()> {
        // The monitor exits on the first process's end, so that comes last.
        let tickets: Vec<Ticket> = self.members.keys().rev().copied().collect();
        for process in tickets {
            if let Phase::Ended(code) = self.members[&process].phase
                && relay.has_sent(process)
            {
                self.members.remove(&process);
                relay.send(&GuestMessage::Exited { process, code })?;
            }
        }
        Ok(())
    }
}

impl From<Spawned> for Member {
    fn from(Spawned { child, reports, descriptors }: Spawned) -> Self {
        Self { child, phase: Phase::Entering(reports, descriptors) }
    }
}

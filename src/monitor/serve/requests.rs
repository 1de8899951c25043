//! Handles each request from a command or an exec proxy.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use agentvm_protocol::spec::Process;
use agentvm_protocol::{HostMessage, INIT, ResumeOptions, Ticket, wall_clock};
use agentvm_sys::errors;
use agentvm_sys::process::Child;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::Pid;

use super::Monitor;
use crate::debug_log::Subscription;
use crate::monitor::channel::Phase;
use crate::monitor::peers::Event;
use crate::monitor::{HostProcesses, OomReports, Reply, Request, Streams, streams};

impl Monitor {
    pub(super) fn on_peer_request(&mut self, peer: Ticket) {
        if let Some((request, fds)) = self.peers.receive(peer)
            && let Err(error) = self.handle_request(peer, request, fds)
        {
            log::debug!(target: "monitor", "request {peer}: failed: {}", errors::one_line(&error));
            self.peers.reply(peer, &Reply::Failed(errors::one_line(&error)));
        }
    }

    /// With no descriptor left, the container can still be killed or resumed.
    pub(super) fn on_request_without_descriptors(&mut self, peer: Ticket) {
        log::debug!(target: "monitor", "request {peer}: the monitor is out of descriptors");
        let outcome = match self.peers.receive(peer) {
            Some((it @ (Request::Signal(_) | Request::SignalAll(_) | Request::Attach), fds)) => {
                self.handle_request(peer, it, fds)
            }
            _ => Err(anyhow!(streams::OUT_OF_DESCRIPTORS)),
        };
        if let Err(error) = outcome {
            self.peers.reply(peer, &Reply::Failed(errors::one_line(&error)));
        }
        self.peers.disconnect(peer);
    }

    fn handle_request(&mut self, peer: Ticket, request: Request, fds: Vec<OwnedFd>) -> Result<()> {
        // `agentvm debug` itself sends this one several times a second.
        if !matches!(request, Request::KernelLog(_)) {
            log::debug!(target: "monitor", "request {peer}: {}", request.name());
        }
        let is_attached = self.channel.phase() == Phase::Attached;
        let stats = |kernel_log_from, lists_processes| HostMessage::Stats {
            ticket: peer,
            kernel_log_from,
            lists_processes,
        };
        match request {
            Request::Exec(_) | Request::Quiesce | Request::Attach
                if self.machine_sockets.is_some() =>
            {
                bail!("a rewind of the container has not finished; run `agentvm rewind` again")
            }
            Request::Start => {
                self.oom_reports.iter_mut().for_each(OomReports::release);
                self.channel.send(HostMessage::Start { ticket: peer })?;
            }
            Request::Exec(process) => self.exec(peer, process, fds)?,
            Request::Signal(number) if self.processes.contains(peer) => {
                self.signal(peer, number)?
            }
            Request::Signal(number) | Request::SignalAll(number @ libc::SIGKILL) => {
                self.signal(INIT, number)?
            }
            Request::SignalAll(number) => self.channel.send(HostMessage::SignalAll { number })?,
            Request::Quiesce => {
                self.channel.quiesce()?;
                self.peers.subscribe(peer, Event::Quiesced);
            }
            Request::Attach => {
                self.channel.attach()?;
                if is_attached {
                    // Its machine has been paused all the same.
                    self.channel.send(HostMessage::Clock(wall_clock()))?;
                }
                self.peers.reply(peer, &Reply::Done);
            }
            Request::Update(limits) => {
                self.channel.send(HostMessage::Update { ticket: peer, limits })?;
                if !is_attached {
                    self.peers.reply(peer, &Reply::Done);
                }
            }
            Request::AwaitOutOfMemory => self.peers.subscribe(peer, Event::OutOfMemory),
            Request::Stats if is_attached => self.channel.send(stats(None, false))?,
            Request::Processes if is_attached => self.channel.send(stats(None, true))?,
            Request::Stats | Request::Processes => bail!("the container is paused"),
            Request::KernelLog(first) if is_attached => {
                self.channel.send(stats(Some(first), false))?
            }
            Request::KernelLog(_) => self.peers.reply(peer, &Reply::Done),
            Request::DebugLog(filter) => {
                Subscription::received(filter, fds)?.start();
                self.peers.reply(peer, &Reply::Done);
            }
            Request::ForwardNotifications => {
                self.forwarding.notifications = fds.try_into().ok();
                self.peers.reply(peer, &Reply::Done);
            }
            Request::AddNeighbour => self.peers.reply(peer, &self.firewall.add_neighbour()),
            Request::Execs => self.peers.reply(peer, &Reply::Execs(self.processes.running_execs())),
            Request::EndMachine(kept_execs) => {
                self.end_machine(&kept_execs)?;
                let machine_sockets = self
                    .machine_sockets
                    .as_ref()
                    .context("the monitor has no sockets for a new machine")?;
                self.peers.reply_with(peer, &Reply::Done, &machine_sockets.as_fds());
            }
            Request::AdoptMachine { pids, hostname } => self.adopt(peer, &pids, hostname)?,
        }
        Ok(())
    }

    fn adopt(&mut self, peer: Ticket, pids: &[i32], hostname: Option<String>) -> Result<()> {
        ensure!(self.machine_sockets.is_some(), "the sandbox already has a machine");
        let open = |&pid| {
            Ok(Child::open(Pid::from_raw(pid).context("the new machine's PID is not valid")?)?)
        };
        self.host_processes
            .add(HostProcesses::MACHINE, pids.iter().map(open).collect::<Result<Vec<_>>>()?);
        (self.machine_sockets, self.adopting_peer) = (None, Some(peer));
        self.channel
            .attach_restored(ResumeOptions { execs: self.processes.running_execs(), hostname })?;
        self.channel.send(HostMessage::Update { ticket: peer, limits: BTreeMap::new() })
    }

    fn exec(&mut self, ticket: Ticket, process: Box<Process>, fds: Vec<OwnedFd>) -> Result<()> {
        self.processes.request(ticket, Streams::received(&process.descriptors, fds)?)?;
        self.channel
            .send(HostMessage::Spawn { ticket, process })
            .inspect_err(|_| self.processes.cancel(ticket))
    }
}

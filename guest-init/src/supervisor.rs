//! Runs guest-init's event loop, which does what the host asks and reaps processes.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use agentvm_protocol::{
    Attach, Endpoint, FS_TAG, GuestMessage, HostMessage, INIT, Relay, StreamId, Ticket, VERSION,
    spec,
};
use agentvm_sys::signal::Signals;
use agentvm_sys::{errors, mount};
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::mount::MountAttrFlags;
use rustix::process::WaitOptions;

use crate::boot::Booted;
use crate::cgroup::WorkloadCgroup;
use crate::clock::Clock;
use crate::container::Container;
use crate::files::disks::Disks;
use crate::memory::Memory;
use crate::network::Network;
use crate::page_cache::PageCache;
use crate::paths::HOST_TREE;
use crate::services::Service;
use crate::{binfmt, drain, files, kernel};

/// The state of guest-init's event loop, which carries out the host's requests and reports on the
/// container.
pub struct Supervisor {
    relay: Relay,
    signals: Signals,
    workload: WorkloadCgroup,
    memory: Memory,
    network: Network,
    page_cache: PageCache,
    clock: Clock,
    /// The root of the host's tree, once there is a container.
    host_tree: Option<File>,
    disks: Disks,
    container: Option<Container>,
    services: Vec<Service>,
    relays_sockets: bool,
    is_quiesced: bool,
    reports_timeline: bool,
}

impl Supervisor {
    pub fn new(Booted { channel, workload, network }: Booted) -> Result<Self> {
        Ok(Self {
            relay: Relay::new(Endpoint::new(channel)?),
            signals: Signals::catch_all()?,
            workload,
            memory: Memory::open()?,
            network,
            page_cache: PageCache::watch().context("watch the page cache")?,
            clock: Clock::default(),
            host_tree: None,
            disks: Disks::default(),
            container: None,
            services: Vec::new(),
            relays_sockets: false,
            is_quiesced: false,
            reports_timeline: false,
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        self.relay.send(&GuestMessage::Hello { version: VERSION })?;
        loop {
            while let Some(message) = self.relay.receive()? {
                self.handle_message(message)?;
            }
            if self.page_cache.check(&self.workload)? && !self.is_quiesced {
                self.relay.send(&GuestMessage::CacheIdle)?;
            }
            let waited = if self.is_quiesced { self.idle() } else { self.wait_for_events() };
            match waited {
                // While QEMU restores a guest, its port can be without a host for a moment.
                Err(error)
                    if matches!(error.downcast_ref(), Some(agentvm_protocol::Error::Closed)) =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                waited => waited?,
            }
        }
    }

    fn idle(&mut self) -> Result<()> {
        Ok(self.relay.wait(&[], self.page_cache.next_check()).map(drop)?)
    }

    /// Waits for the host or the container, and deals with whatever the container has done.
    fn wait_for_events(&mut self) -> Result<()> {
        self.clock.take_query().iter().try_for_each(|query| self.relay.send(query))?;
        let mut fds =
            vec![PollFd::new(&self.signals, PollFlags::IN), self.workload.memory_events()];
        let (mut report_sockets, mut deadline) = (Vec::new(), None);
        if let Some(container) = &mut self.container {
            container.announce_exits(&mut self.relay)?;
            deadline = container.retry_signals();
            for (ticket, socket) in container.report_sockets() {
                report_sockets.push(ticket);
                fds.push(PollFd::new(socket, PollFlags::IN));
            }
        }
        fds.extend(self.network.service().map(|service| PollFd::new(service, PollFlags::IN)));
        let sockets_index = fds.len();
        let socket_requests = self.network.socket_requests();
        fds.extend(socket_requests.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        let firewall_index = fds.len();
        let firewall_changes = self.network.firewall_changes();
        fds.extend(firewall_changes.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        let growth_index = fds.len();
        fds.push(self.page_cache.growth());
        let deadline = [deadline, self.page_cache.next_check(), self.clock.next_query()];
        let deadline = deadline.into_iter().flatten().min();
        let mut ready = self.relay.wait(&fds, deadline)?;
        if ready.split_off(growth_index) == [true] {
            self.page_cache.on_growth(&self.workload)?;
        }
        if ready.split_off(firewall_index) == [true] {
            self.network.on_firewall_change();
            self.report_firewall()?;
        }
        if ready.split_off(sockets_index) == [true] {
            self.network.on_socket_request();
        }
        if ready.get(2 + report_sockets.len()) == Some(&true) {
            self.network.on_broker_request()?;
        }
        let (signalled, memory_event) = (ready[0], ready[1]);

        for (ticket, _) in report_sockets.into_iter().zip(&ready[2..]).filter(|&(_, &ready)| ready)
        {
            self.report_step("a process reported")?;
            self.container
                .as_mut()
                .map_or(Ok(()), |container| container.on_report(ticket, &mut self.relay))?;
        }
        // A kill is counted before its victim ends, but the count's own event may come later.
        if (signalled || memory_event) && self.workload.take_oom_kill()? {
            self.relay.send(&GuestMessage::OutOfMemory)?;
        }
        if signalled { self.reap() } else { Ok(()) }
    }

    fn report_firewall(&mut self) -> Result<()> {
        if self.network.has_firewall() {
            self.relay.send(&GuestMessage::FirewallSet)?;
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        while self.signals.take()?.is_some() {}
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            self.report_step("a process was reaped")?;
            let code = agentvm_sys::process::exit_code(status).try_into()?;
            // Whoever kills a container does not want to wait for its peers.
            if status.exited() && self.container.as_ref().is_some_and(|it| it.is_init(pid)) {
                self.network.drain()?;
            }
            if self.container.as_ref().is_some_and(|it| it.is_init(pid)) {
                self.disks.close();
            }
            self.container
                .as_mut()
                .map_or(Ok(()), |container| container.reaped(pid, code, &mut self.relay))?;
        }
        Ok(())
    }

    fn handle_message(&mut self, message: HostMessage) -> Result<()> {
        let container = self.container.as_mut().context("there is no container");
        match message {
            HostMessage::Attach(attach) => self.attach(&attach).context("attach"),
            HostMessage::Clock(now) => self.clock.on_notice(now),
            HostMessage::ClockAnswer { asked, now } => self.clock.on_answer(asked, now),
            HostMessage::Quiesce => self.quiesce().context("quiesce"),
            HostMessage::DropCache => self.page_cache.drop_all(),
            HostMessage::Create(spec) => {
                let begun = self.create(*spec);
                self.report_failure(INIT, begun)
            }
            HostMessage::Start { ticket } => {
                let begun = container.and_then(|container| container.start(ticket));
                self.report_failure(ticket, begun)
            }
            HostMessage::Spawn { ticket, process } => {
                let begun = container
                    .and_then(|container| container.exec(ticket, &process, &self.workload));
                self.report_failure(ticket, begun)
            }
            HostMessage::Signal { process, number } => {
                container.into_iter().for_each(|container| container.signal(process, number));
                Ok(())
            }
            HostMessage::SignalAll { number } => {
                self.workload.signal_all(number);
                Ok(())
            }
            HostMessage::Resize { process, size } => {
                container.iter().for_each(|container| container.resize(process, size, &self.relay));
                Ok(())
            }
            HostMessage::Update { ticket, limits } => {
                match self.memory.apply(limits, &self.workload) {
                    Ok(()) => Ok(self.relay.send(&GuestMessage::Done { ticket })?),
                    failed => self.report_failure(ticket, failed),
                }
            }
            HostMessage::Stats { ticket, kernel_log_from, lists_processes } => {
                let files = match kernel_log_from.map(crate::kernel_log::read_from) {
                    Some(records) => [(agentvm_protocol::KERNEL_LOG.into(), records)].into(),
                    None if lists_processes => {
                        let list = serde_json::to_string(&crate::process_list::read())?;
                        [(agentvm_protocol::PROCESS_LIST.into(), list)].into()
                    }
                    None => self.workload.stats(),
                };
                Ok(self.relay.send(&GuestMessage::Stats { ticket, files })?)
            }
        }
    }

    /// A request that has begun well is answered later, when its process reports.
    fn report_failure(&mut self, ticket: Ticket, begun: Result<()>) -> Result<()> {
        let Err(error) = begun else { return Ok(()) };
        Ok(self.relay.send(&GuestMessage::Failed { ticket, reason: errors::one_line(&error) })?)
    }

    fn create(&mut self, mut spec: spec::Container) -> Result<()> {
        self.reports_timeline = spec.report_timeline;
        self.report_step("the spec arrived")?;
        self.page_cache.set_timeout(spec.page_cache_timeout);
        self.memory.apply(std::mem::take(&mut spec.limits), &self.workload)?;
        let tree =
            mount::create("virtiofs", &[format!("source={FS_TAG}")], MountAttrFlags::empty())
                .context("mount the host's tree")?;
        mount::attach(tree, mount::locate(HOST_TREE)?)?;
        let host_tree = self.host_tree.insert(File::open(HOST_TREE)?);
        self.disks = Disks::mount(&spec, mount::Tree::new(File::as_fd(host_tree)))?;
        self.report_step("the host's tree is mounted")?;

        binfmt::register(&spec.binfmt_handlers).context("register the host's binfmt handlers")?;
        if !spec.device_filter.is_empty() {
            kernel::attach_device_filter(self.workload.directory(), &spec.device_filter)
                .context("apply the device rules")?;
        }
        if spec.watches_firewall {
            self.network.watch_firewall().context("watch the container's firewall")?;
        }
        self.relays_sockets = spec.relays_sockets;
        self.container = Some(Container::create(spec, self.network.namespace(), &self.workload)?);
        self.start_services()?;
        self.report_step("the first process is forked")
    }

    fn start_services(&mut self) -> Result<()> {
        self.services.clear();
        let tree = self.host_tree.as_ref().context("there is no container")?.as_fd();
        let serve = |stream| files::serve(stream, tree);
        self.services.push(Service::start(&mut self.relay, StreamId::FILES, &[tree], serve)?);
        self.network.connect_broker(&mut self.relay)?;
        if self.relays_sockets {
            self.network.relay_unix_sockets(tree)?;
        }
        Ok(())
    }

    fn quiesce(&mut self) -> Result<()> {
        self.workload.freeze()?;
        rustix::fs::sync();
        self.relay.send(&GuestMessage::Quiesced)?;
        self.relay.hold(true);
        self.is_quiesced = true;
        Ok(())
    }

    fn attach(&mut self, attach: &Attach) -> Result<()> {
        self.clock.on_attach(attach.clock)?;
        kernel::reseed(attach.seed)?;
        self.relay.hold(false);
        self.is_quiesced = false;
        if let Some(container) = self.container.as_mut().filter(|_| attach.is_new) {
            let execs = attach.resume.as_ref().map_or(&[][..], |resume| &resume.execs);
            let is_relayed = |it: StreamId| it.owner == INIT || execs.contains(&it.owner);
            match &attach.resume {
                None => container.kill_execs(),
                Some(resume) => {
                    container.forget_execs(execs);
                    let is_dropped =
                        |it: StreamId| it.owner < StreamId::FILES.owner && !is_relayed(it);
                    drain::start(self.relay.take_sources(is_dropped))?;
                    resume.hostname.iter().try_for_each(|name| container.set_hostname(name))?;
                }
            }
            self.relay.reset_for_new_peer(is_relayed);
            files::settle()?;
            self.start_services()?;
            self.report_firewall()?;
        }
        self.workload.thaw()
    }

    fn report_step(&mut self, step: &str) -> Result<()> {
        if self.reports_timeline {
            self.relay.send(&GuestMessage::Step(step.to_owned()))?;
            self.relay.flush()?;
        }
        Ok(())
    }
}

//! The first process of a sandbox's PID namespace. It builds the view, starts the other processes,
//! gives up all that this took, and goes on as the monitor.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use agentvm_protocol::StreamId;
use agentvm_sys::errors::{ContainerFault, one_line};
use agentvm_sys::hook::{self, Hook};
use agentvm_sys::mount::{self, Tree};
use agentvm_sys::signal::Signals;
use agentvm_sys::socket;
use anyhow::{Context, Result};
use rustix::fs::OFlags;
use rustix::mount::MountAttrFlags;
use rustix::thread::CapabilitySet;

use crate::container::host_process::{file_server_capabilities, tune_process};
use crate::jail::namespaces::OpenNamespaces;
use crate::jail::{self, LandlockPolicy, view};
use crate::machine::{MachineSetup, PreparedMachine};
use crate::monitor::{
    self, HostClock, HostMemory, HostProcesses, MonitorConfig, OomReports, Reply, StartMode,
    Streams, Terminal,
};
use crate::plan::{Network, View};
use crate::{broker, fs, sockets};

/// All that the first process needs to build a sandbox.
pub struct SandboxInit<'a> {
    pub view: &'a View,
    pub id_mappings: view::IdMappings,
    /// The host's ids for the container's root, if they are not ours.
    pub owner: Option<(u32, u32)>,
    pub namespaces: OpenNamespaces,
    pub hostname: String,
    pub oom_score_adj: Option<i32>,
    pub capabilities: CapabilitySet,
    /// The `createContainer` hooks, and what they read.
    pub hooks: &'a [Hook],
    pub hook_state: String,
    /// Whether a hook of the command's or ours may mount something in the view.
    pub waits_for_hooks: bool,
    /// `None` if a snapshot is to bring one later.
    pub machine: Option<(PreparedMachine, fs::ShareOptions)>,
    pub start_mode: StartMode,
    pub streams: Streams,
    pub terminal: Option<&'a Terminal>,
    pub monitor_listener: UnixListener,
    pub machine_listener: UnixListener,
    pub broker_listener: UnixListener,
    pub network: &'a Network,
    pub firewall: Option<broker::firewall::FirewallConfig>,
    pub socket_relay: Option<sockets::RelayConfig>,
    /// Present if the container has a memory limit.
    pub oom_reports: Option<OomReports>,
}

/// Ends one of the child's waits. If it has gone, its last reply says why.
pub fn let_continue(mut child: &UnixStream) {
    let _ = child.write_all(&[1]);
}

fn wait_for(mut command: &UnixStream) -> Result<()> {
    command.read_exact(&mut [0]).context("the command has gone")
}

impl SandboxInit<'_> {
    pub fn run(self, command: UnixStream) -> Result<i32> {
        let for_errors = command.try_clone()?;
        let config =
            self.assemble(command).and_then(|(config, proc)| confine(proc).map(|()| config));
        match config {
            Ok(config) => {
                drop(for_errors);
                let (descriptors, none) = (config.descriptors(), CapabilitySet::empty());
                jail::seal(&descriptors, none, LandlockPolicy::Supervisor, monitor::syscalls())?;
                monitor::serve(config).map(i32::from)
            }
            Err(error) => {
                let reply =
                    if error.is::<ContainerFault>() { Reply::Failed } else { Reply::Broken };
                Ok(socket::send(&for_errors, &reply(one_line(&error))).map(|()| 1)?)
            }
        }
    }

    /// Also returns a `/proc` of the sandbox's own processes.
    fn assemble(mut self, command: UnixStream) -> Result<(MonitorConfig, Option<OwnedFd>)> {
        Terminal::detach_from_caller(self.terminal)?;
        let (log, log_writer) = std::io::pipe()?;
        rustix::fs::fcntl_setfl(&log, OFlags::NONBLOCK)?;
        rustix::stdio::dup2_stderr(&log_writer)?;
        tune_process(self.oom_score_adj);
        if self.namespaces.is_rootless() {
            wait_for(&command)?;
        }

        // Opened while we have the host's ids.
        let host_memory = HostMemory::open();
        jail::stop_propagation()?;
        rustix::process::fchdir(
            view::build(self.view, self.id_mappings, self.owner).map_err(ContainerFault::from)?,
        )?;
        // `podman top` reads it. It cannot be had where the host hides parts of its own.
        let flags = MountAttrFlags::MOUNT_ATTR_RDONLY | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let proc = mount::create("proc", &["source=proc"], flags).ok();
        self.namespaces.enter(&self.hostname)?;
        if let StartMode::Create { container, .. } = &mut self.start_mode
            && container.hostname.is_empty()
        {
            container.hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        }
        socket::send(&command, &Reply::Done)?;

        // The machine takes a copy of the view, so it must follow hooks that may add to it.
        // Without those, it starts while the command runs its own hooks.
        if self.waits_for_hooks {
            wait_for(&command)?;
            hook::run_all("createContainer", self.hooks, &self.hook_state)
                .map_err(ContainerFault::from)?;
        }
        let (control, machine_control) = UnixStream::pair()?;
        let (files, file_service) = UnixStream::pair()?;
        let (frames, network) = UnixStream::pair()?;
        let mut host_processes = HostProcesses::new(log.into());
        let (mut socket_relay, mut notices) = (None, None);
        if let Some(config) = self.socket_relay {
            let ((ours, links), (reader, writer)) = (UnixStream::pair()?, std::io::pipe()?);
            ours.set_nonblocking(true)?;
            let relay = sockets::spawn(config, ".".as_ref(), links, writer)?;
            host_processes.add("the socket relay", [relay]);
            (socket_relay, notices) = (Some(ours), Some(reader.into()));
        }
        if let Some((machine, share_options)) = self.machine {
            let wiring = MachineSetup {
                control: machine_control,
                network,
                log: log_writer.into(),
                commands: self.machine_listener,
                view: ".".into(),
                file_service,
                share_options,
                capabilities: file_server_capabilities(self.capabilities),
            };
            host_processes.add(HostProcesses::MACHINE, machine.spawn(wiring)?);
        }
        let (links, service) = UnixStream::pair()?;
        let (broker_reconnect, for_broker) = UnixStream::pair()?;
        let lifetime = self.firewall.as_ref().and_then(|firewall| firewall.policy.lifetime);
        let wiring = broker::BrokerConfig {
            frames,
            service,
            reconnect: for_broker,
            commands: self.broker_listener,
            capabilities: self.capabilities,
            socket_relay,
            plan: self.network,
            firewall: self.firewall,
        };
        host_processes.add("the network broker", [broker::spawn(wiring)?]);
        if !self.waits_for_hooks {
            wait_for(&command)?;
        }
        let config = MonitorConfig {
            start_mode: self.start_mode,
            control,
            creator: command,
            listener: self.monitor_listener,
            signals: Signals::catch_all()?,
            streams: self.streams,
            services: vec![(StreamId::FILES, files), (StreamId::NETWORK, links)],
            broker_reconnect,
            notices,
            host_processes,
            host_memory,
            host_clock: HostClock::watch().context("watch the host's clock")?,
            oom_reports: self.oom_reports,
            lifetime,
        };
        Ok((config, proc))
    }
}

/// Pivots into the view, which is the working directory. `podman cp` joins this namespace, and
/// would otherwise read and write the host's files.
fn confine(proc: Option<OwnedFd>) -> Result<()> {
    jail::enter_mount_namespace()?;
    jail::pivot_into(mount::clone(rustix::fs::CWD, ".", true)?)?;
    let target = Tree::new(mount::locate("/")?.as_fd()).find("/proc".as_ref()).ok();
    proc.zip(target)
        .map_or(Ok(()), |(proc, target)| mount::attach(proc, target))
        .context("mount /proc")
}

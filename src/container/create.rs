//! `create` and `restore`, as the command sees them. [`super::sandbox`] is the child's side.

use std::os::unix::net::UnixStream;
use std::path::Path;

use agentvm_protocol::spec;
use agentvm_sys::errors::host_fault;
use agentvm_sys::hook;
use agentvm_sys::process::Child;
use agentvm_sys::signal::Signals;
use anyhow::{Context, Result};

use super::bundle::Bundle;
use super::inheritance::Inheritance;
use super::record::Identity;
use super::sandbox::{self, Sandbox};
use super::store::Socket;
use super::{Attached, Container, ContainerData, Id, Io, Record, Status, Store};
use crate::fs::ShareOptions;
use crate::jail::cgroup::{Cgroup, Driver};
use crate::jail::namespaces::OpenNamespaces;
use crate::jail::{users, view};
use crate::machine::{self, BootSource, PreparedMachine};
use crate::monitor::{Client, StartMode, Streams};
use crate::plan::{IdMaps, Settings, Shape};
use crate::snapshot;

#[derive(Debug)]
pub struct Creation<'a> {
    pub id: Id,
    pub bundle: &'a Path,
    pub settings: Settings,
    pub cgroup_driver: Driver,
    /// `None` to decide by who the caller is.
    pub rootless: Option<bool>,
    /// The directory of a checkpoint to restore.
    pub checkpoint: Option<&'a Path>,
    pub io: Io,
}

/// The container is still locked.
pub struct Created {
    pub container: Container,
    pub monitor: Attached,
    /// The first connection to the monitor, on which the timeline arrives.
    pub client: Client,
}

/// On failure, nothing is left behind.
pub fn create(store: &Store, creation: &Creation<'_>) -> Result<Created> {
    // What is kept under a running container's id must not be touched.
    store.check_free(&creation.id)?;
    let kept = ContainerData::new(&creation.settings.data_dir, &creation.id);
    let (record, bundle, origin, inheritance) = plan(creation).inspect_err(|_| {
        // Another state root may have the same id.
        if kept.live_container().is_none() {
            kept.tidy();
        }
    })?;
    let mut container = store.claim(record)?;

    match launch(&mut container, bundle, origin, inheritance, creation) {
        Ok((monitor, client)) => Ok(Created { container, monitor, client }),
        Err(error) => {
            container.withdraw_guard();
            container.abandon();
            Err(error)
        }
    }
}

fn plan(creation: &Creation<'_>) -> Result<(Record, Bundle, Option<BootSource>, Inheritance)> {
    let Creation { id, settings, .. } = creation;
    let mut bundle = Bundle::load(creation.bundle, settings)?;
    log::debug!(target: "timeline", "planned");
    ContainerData::new(&settings.data_dir, id).check_copy(id, &bundle.path, settings)?;
    let inheritance = Inheritance::take(id, &mut bundle, settings).map_err(host_fault)?;
    let origin = match creation.checkpoint {
        Some(directory) => {
            let (shape, origin) = snapshot::open(directory, settings)?;
            bundle.resize(shape, settings)?;
            Some(origin)
        }
        None if inheritance.has_guest() => None,
        None => Some(snapshot::template(settings, bundle.plan.shape).map_err(host_fault)?),
    };
    let cgroup = Cgroup::locate(
        creation.cgroup_driver,
        bundle.cgroups_path.as_deref(),
        id.as_str(),
        creation.rootless,
    )?;
    let mut record = Record::new(id.clone(), &bundle, settings.clone(), cgroup);
    record.reviewed = inheritance.reviewed.clone();
    record.starts_from_snapshot = origin.is_none();
    Ok((record, bundle, origin, inheritance))
}

fn launch(
    container: &mut Container,
    bundle: Bundle,
    origin: Option<BootSource>,
    inheritance: Inheritance,
    creation: &Creation<'_>,
) -> Result<(Attached, Client)> {
    let Bundle { mut plan, terminal, .. } = bundle;
    let firewall =
        container.post_guard(&mut plan, creation.checkpoint.is_some() || origin.is_none())?;
    let record = &container.record;
    let (streams, terminal) = creation.io.open(terminal)?;
    let is_booting = matches!(origin, Some(BootSource::Boot));
    let machine = origin.map(|origin| prepare_machine(container, plan.shape, origin, &inheritance));
    let machine = machine.transpose().map_err(host_fault)?;
    let namespaces = OpenNamespaces::open(&plan.namespaces)?;
    let (kinds, is_rootless) = (namespaces.at_fork(), namespaces.is_rootless());

    let oom_score_adj = plan.guest.process.oom_score_adj;
    let hostname = plan.guest.hostname.clone();
    complete_guest(&mut plan.guest, record, &streams, creation.io.listen_fds)?;
    let (start_mode, streams) = match creation.checkpoint {
        Some(_) => (StartMode::Restore, streams.with_all_in_use()),
        None if machine.is_none() => (StartMode::AwaitMachine, streams.with_all_in_use()),
        None => (StartMode::Create { container: Box::new(plan.guest), is_booting }, streams),
    };
    let memory_limit =
        plan.resources.memory().and_then(|memory| u64::try_from(memory.limit()?).ok());
    let id_maps = plan.namespaces.id_maps.as_ref();
    let sandbox = Sandbox {
        id_mappings: view::IdMappings::make(&plan.view)?,
        view: &plan.view,
        owner: id_maps.filter(|_| !is_rootless).and_then(IdMaps::root),
        namespaces,
        hostname,
        oom_score_adj,
        capabilities: plan.capabilities,
        hooks: &plan.hooks.create_container,
        hook_state: record.hook_state(Status::Creating, Some(1))?,
        machine,
        start_mode,
        streams,
        terminal: terminal.as_ref(),
        monitor_listener: container.listen(Socket::Monitor)?,
        machine_listener: container.listen(Socket::Machine)?,
        broker_listener: container.listen(Socket::Broker)?,
        network: &plan.network,
        firewall,
        memory_limit: memory_limit.zip(record.cgroup.directory("memory")),
    };

    let signals = Signals::catch_all()?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut ours = Some(ours);
    let spawner = record.cgroup.create(&plan.resources).map_err(host_fault)?;
    let process = spawner.fork(kinds, || {
        // Or the child would never hear of this command's end.
        ours.take();
        sandbox.run(theirs)
    });
    let process = process.map_err(host_fault)?;
    log::debug!(target: "timeline", "the monitor is forked");

    let ours = ours.context("the child took the parent's socket")?;
    let client = guide(container, &process, ours, id_maps.filter(|_| is_rootless))
        .and_then(|client| publish(container, &process, creation).map(|()| client));
    if client.is_err() {
        process.kill();
        process.wait()?;
    }
    Ok((Attached { process, signals, terminal }, client?))
}

fn prepare_machine(
    container: &Container,
    shape: Shape,
    origin: BootSource,
    inheritance: &Inheritance,
) -> Result<(PreparedMachine, ShareOptions)> {
    let undo_log = inheritance.shelf.as_ref().map(|shelf| container.undo_log(shelf));
    let share_options = container.share_options(undo_log.transpose()?.flatten())?;
    Ok((machine::prepare(&container.record.settings, shape, origin)?, share_options))
}

/// Adds what a plan cannot know, since it depends on how the command was called.
fn complete_guest(
    guest: &mut spec::Container,
    record: &Record,
    streams: &Streams,
    listen_fds: u32,
) -> Result<()> {
    guest.process.descriptors = streams.descriptors();
    if listen_fds > 0 {
        guest.process.env.extend([format!("LISTEN_FDS={listen_fds}"), "LISTEN_PID=1".into()]);
    }
    guest.hook_state = record.hook_state(Status::Created, Some(1))?;
    guest.report_timeline = log::log_enabled!(log::Level::Debug);
    Ok(())
}

/// Does the command's part of each step, until the container exists in the guest.
fn guide(
    container: &mut Container,
    process: &Child,
    socket: UnixStream,
    id_maps: Option<&IdMaps>,
) -> Result<Client> {
    container.record.monitor = Some(Identity::of(process.pid())?);
    container.save()?;
    let client = Client::new(socket.try_clone()?)?;
    if let Some(maps) = id_maps {
        users::write_maps(process.pid(), maps)?;
        sandbox::let_proceed(&socket);
    }
    client.wait_until_done()?;
    log::debug!(target: "timeline", "the view and the namespaces are made");

    let record = &container.record;
    let state = record.hook_state(Status::Creating, None)?;
    hook::run_all("prestart", &record.hooks.prestart, &state)?;
    hook::run_all("createRuntime", &record.hooks.create_runtime, &state)?;
    sandbox::let_proceed(&socket);
    log::debug!(target: "timeline", "the hooks have run");

    client.wait_until_done().context("unable to start container process")?;
    log::debug!(target: "timeline", "created");
    Ok(client)
}

/// Lets other commands, and then the caller, know that the container is there.
fn publish(container: &mut Container, process: &Child, creation: &Creation<'_>) -> Result<()> {
    if creation.checkpoint.is_some() {
        container.sync_network()?;
        container.set_status(Status::Running)?;
    } else {
        container.set_status(Status::Created)?;
    }
    creation.io.announce(process, "standard")
}

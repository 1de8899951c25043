//! `create` and `restore`, as the command sees them. [`super::init`] is the child's side.

use std::os::unix::net::UnixStream;
use std::path::Path;

use agentvm_sys::errors::ContainerFault;
use agentvm_sys::hook;
use agentvm_sys::process::Child;
use agentvm_sys::signal::Signals;
use anyhow::{Context, Result};
use oci_spec::runtime::Spec;
use rustix::thread::CpuSet;

use super::binfmt;
use super::bundle::Bundle;
use super::delete::delete_after_error;
use super::init::{self, SandboxInit};
use super::socket_plan::SocketPlan;
use super::{neighbours, notify, oom_reporter};
use crate::container::{
    Attached, Container, ContainerData, Id, Io, Locked, ProcessId, Record, Socket, Status, Store,
    debug,
};
use crate::debug_log::Subscription;
use crate::jail::cgroup::{Cgroup, Driver};
use crate::jail::labels::Labels;
use crate::jail::namespaces::OpenNamespaces;
use crate::jail::{users, view};
use crate::machine::{self, BootSource};
use crate::monitor::{Client, OomReports, StartMode, Terminal};
use crate::plan::private::Disk;
use crate::plan::{HostInputs, IdMaps, Settings};
use crate::private::{self, Start};
use crate::profile::Handover;
use crate::undo::{self, Startup};
use crate::{profile, sandboxes, snapshot};

/// The arguments of `create`, `run` and `restore`.
pub struct CreateOptions<'a> {
    pub id: Id,
    pub bundle: &'a Path,
    pub spec: Spec,
    pub settings: Settings,
    /// What `agentvm launch` has sent, if that made the container.
    pub handover: Option<Handover>,
    pub cgroup_driver: Driver,
    /// `None` to decide by who the caller is.
    pub rootless: Option<bool>,
    /// The directory of a checkpoint to restore.
    pub checkpoint: Option<&'a Path>,
    pub io: Io,
}

/// A container that has just been created, with its monitor process.
pub struct Created {
    pub container: Locked<Container>,
    pub monitor: Attached,
    /// The first connection to the monitor, on which the timeline arrives.
    pub client: Client,
}

/// What is worked out before the container is stored or any process is started.
struct Prepared {
    bundle: Bundle,
    /// `None` if the guest comes from a snapshot when the container is started.
    boot: Option<BootSource>,
    startup: Startup,
    private_disks: Vec<Disk>,
    sockets: SocketPlan,
    /// Whether we have added a mount for `NOTIFY_SOCKET`.
    notifies: bool,
}

/// On failure, nothing is left behind.
pub fn create(store: &Store, options: &CreateOptions<'_>) -> Result<Created> {
    // What is kept under a running container's id must not be touched.
    store.check_free(&options.id)?;
    use_every_cpu();
    let data = ContainerData::new(&options.settings.data_dir, &options.id);
    let (record, prepared) = prepare(store, options).inspect_err(|_| undo::after_exit(&data))?;
    let mut container = store.claim(record)?;

    match launch(store, &mut container, prepared, options) {
        Ok((monitor, client)) => Ok(Created { container, monitor, client }),
        Err(error) => {
            profile::roll_back(&container);
            delete_after_error(container);
            Err(error)
        }
    }
}

/// As under runc, only the cpuset binds a container, and not the CPUs that its engine is kept to.
fn use_every_cpu() {
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    let _ = rustix::thread::sched_setaffinity(None, &all);
}

fn prepare(store: &Store, options: &CreateOptions<'_>) -> Result<(Record, Prepared)> {
    let CreateOptions { id, settings, .. } = options;
    let notify_folder = store.notify_folder(id)?;
    let with_notify = notify::add_to(&options.spec, &notify_folder);
    let spec = with_notify.as_ref().unwrap_or(&options.spec);
    let bundle = Bundle::plan(options.bundle, spec, settings)?;
    let draft = &bundle.draft;
    let labels = Labels::for_this_host(spec)?;
    log::debug!(target: "timeline", "planned");
    settings.profile.iter().try_for_each(|it| profile::check_mounts(it, &draft.view))?;
    let handover = options.handover.as_ref().filter(|handover| handover.is_attended());
    let private_disks = private::layout(draft, settings.profile.as_ref())?;
    let startup =
        Startup::prepare(id, &bundle.path, (draft, &private_disks), settings, handover.is_some())?;
    if let Some((handover, path)) = handover.zip(startup.conflicts.first()) {
        handover.tell(&format!(
            "the sandbox does not have your newer work, since its kept edits conflict with yours in {path}"
        ));
    }
    let (shape, boot) = match (options.checkpoint, startup.pending_shape) {
        (Some(directory), _) => {
            snapshot::open(directory, settings).map(|(shape, boot)| (shape, Some(boot)))?
        }
        (None, Some(shape)) => (shape, None),
        (None, None) => (draft.shape, Some(snapshot::template(settings, draft.shape)?)),
    };
    let cgroup = Cgroup::locate(
        options.cgroup_driver,
        bundle.cgroups_path.as_deref(),
        id.as_str(),
        options.rootless,
    )?
    .annotated(&bundle.annotations)?;
    let from_bundle = (bundle.path.clone(), bundle.annotations.clone());
    let mut record = Record::new(id.clone(), from_bundle, draft, settings.clone(), cgroup);
    record.labels = labels;
    record.shape = draft.allocation.grow(shape);
    record.reviewed = startup.reviewed.clone();
    record.starts_from_snapshot = boot.is_none();
    let reviewed: Vec<_> = startup.replaced_mounts.iter().map(|(index, _)| *index).collect();
    // Podman keeps its own socket in the bundle.
    let notify_folders = [notify_folder, bundle.path.join("notify")];
    let sockets = SocketPlan::new(draft, &reviewed, settings, &notify_folders);
    record.named_sockets = sockets.named.clone();
    record.has_engine_socket |= sockets.opens_engine_socket();
    Ok((
        record,
        Prepared { bundle, boot, startup, private_disks, sockets, notifies: with_notify.is_some() },
    ))
}

fn launch(
    store: &Store,
    container: &mut Locked<Container>,
    Prepared { bundle, boot, startup, private_disks, sockets, notifies }: Prepared,
    options: &CreateOptions<'_>,
) -> Result<(Attached, Client)> {
    neighbours::check(store, container, &bundle.draft)?;
    let draft = bundle.draft.with_mounts(&startup.replaced_mounts);
    let is_continued = options.checkpoint.is_some() || boot.is_none();
    let start = match options.checkpoint {
        Some(folder) => Start::Checkpoint(folder),
        None if is_continued => Start::Snapshot,
        None => Start::Afresh,
    };
    let private_disks = private::claim(
        (container, store.root()),
        (&draft, private_disks),
        start,
        undo::has_saved_guest,
    )
    .context("cannot get a disk for the private folders")?;
    let mut applied = profile::apply(container, &draft, is_continued, options.handover.as_ref())?;
    if let Some(firewall) = &mut applied.firewall {
        firewall.snapshotter = undo::spawn_snapshotter(store, container)?;
    }
    if notifies {
        container.make_notify_folder()?;
    }
    let socket_relay = sockets.prepare_relay(container, applied.firewall.as_mut())?;
    let record = &container.record;
    let (streams, terminal) = options.io.open(bundle.terminal)?;
    let plan = draft.finish(HostInputs {
        restored: is_continued.then_some(record.shape),
        seccomp: bundle.seccomp,
        trust_folder: applied.trust_folder,
        additions: applied.additions,
        private_disks,
        variables: applied.variables,
        binfmt_handlers: binfmt::host_handlers(),
        descriptors: streams.descriptors(),
        borrows_terminal: terminal.as_ref().is_some_and(Terminal::is_borrowed),
        listen_fds: options.io.listen_fds,
        hook_state: record.hook_state(Status::Created, Some(1))?,
        reports_timeline: log::log_enabled!(log::Level::Debug),
        relays_sockets: socket_relay.is_some(),
    })?;
    let is_booting = matches!(boot, Some(BootSource::Boot));
    let prepare_machine = |boot| {
        let share_options = startup.share_options(container)?;
        anyhow::Ok((machine::prepare(&record.settings, plan.shape, boot)?, share_options))
    };
    let machine = boot.map(prepare_machine).transpose()?;
    container.share_data()?;
    record.private_disks.iter().try_for_each(|disk| record.labels.share(&disk.file))?;
    let namespaces = OpenNamespaces::open(&plan.namespaces)?;
    let (kinds, is_rootless) = (namespaces.at_fork(), namespaces.is_rootless());

    let oom_score_adj = plan.guest.process.oom_score_adj;
    let hostname = plan.guest.hostname.clone();
    let (start_mode, streams) = match options.checkpoint {
        Some(_) => (StartMode::Restore, streams.with_all_in_use()),
        None if machine.is_none() => (StartMode::AwaitMachine, streams.with_all_in_use()),
        None => (StartMode::Create { container: Box::new(plan.guest), is_booting }, streams),
    };
    let has_memory_limit = plan.resources.memory().is_some_and(|it| it.limit().is_some());
    let (oom_reports, for_reporter) = has_memory_limit.then(UnixStream::pair).transpose()?.unzip();
    let is_new = matches!(start_mode, StartMode::Create { .. });
    let id_maps = plan.namespaces.id_maps.as_ref();
    let sandbox = SandboxInit {
        id_mappings: view::IdMappings::make(&plan.view)?,
        view: &plan.view,
        owner: id_maps.filter(|_| !is_rootless).and_then(IdMaps::root),
        namespaces,
        hostname,
        oom_score_adj,
        capabilities: plan.capabilities,
        hooks: &plan.hooks.create_container,
        waits_for_hooks: !plan.hooks.create_runtime.is_empty()
            || !plan.hooks.create_container.is_empty(),
        hook_state: record.hook_state(Status::Creating, Some(1))?,
        machine,
        start_mode,
        streams,
        terminal: terminal.as_ref(),
        monitor_listener: container.listen(Socket::Monitor)?,
        machine_listener: container.listen(Socket::Machine)?,
        broker_listener: container.listen(Socket::Broker)?,
        network: &plan.network,
        firewall: applied.firewall,
        socket_relay,
        oom_reports: oom_reports.map(|socket| OomReports::new(socket, is_new)),
    };

    let debug_log = debug::subscription_for_start(container);
    let signals = Signals::catch_all()?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut ours = Some(ours);
    let spawner = record.cgroup.create(&plan.resources)?;
    let process = spawner.fork(kinds, || {
        // Or the child would never hear of this command's end.
        ours.take();
        debug_log.into_iter().for_each(Subscription::start);
        record.labels.apply_to_jails()?;
        sandbox.run(theirs)
    })?;
    log::debug!(target: "timeline", "the monitor is forked");

    let ours = ours.context("the child took the parent's socket")?;
    let reporter =
        for_reporter.map(|socket| oom_reporter::spawn(&record.cgroup, socket, oom_score_adj));
    let client = reporter
        .unwrap_or(Ok(()))
        .context("start the OOM reporter")
        .and_then(|()| run_create_steps(container, &process, ours, id_maps.filter(|_| is_rootless)))
        .and_then(|client| {
            // While `startup` has the data folder locked, so that no other container can claim it.
            sandboxes::stopped::save_info(container, store.root())?;
            publish(container, &process, options).map(|()| client)
        });
    if client.is_err() {
        process.kill();
        process.wait()?;
    }
    Ok((Attached { process, signals, terminal }, client?))
}

/// Does the command's part of each step, until the container exists in the guest.
fn run_create_steps(
    container: &mut Locked<Container>,
    process: &Child,
    socket: UnixStream,
    id_maps: Option<&IdMaps>,
) -> Result<Client> {
    container.record.monitor = Some(ProcessId::of(process.pid())?);
    container.save()?;
    let client = Client::new(socket.try_clone()?)?;
    if let Some(maps) = id_maps {
        users::write_maps(process.pid(), maps)?;
        init::let_continue(&socket);
    }
    client.wait_until_done()?;
    log::debug!(target: "timeline", "the view and the namespaces are made");

    let record = &container.record;
    let state = record.hook_state(Status::Creating, None)?;
    hook::run_all("prestart", &record.hooks.prestart, &state).map_err(ContainerFault::from)?;
    hook::run_all("createRuntime", &record.hooks.create_runtime, &state)
        .map_err(ContainerFault::from)?;
    init::let_continue(&socket);
    log::debug!(target: "timeline", "the hooks have run");

    client.wait_until_done().context("unable to start container process")?;
    log::debug!(target: "timeline", "created");
    Ok(client)
}

/// Lets other commands, and then the caller, know that the container is there.
fn publish(
    container: &mut Locked<Container>,
    process: &Child,
    options: &CreateOptions<'_>,
) -> Result<()> {
    if options.checkpoint.is_some() {
        container.apply_limits(container.record.shape)?;
        profile::sync_network(container)?;
        container.set_status(Status::Running)?;
    } else {
        container.set_status(Status::Created)?;
    }
    options.io.announce(process, "standard")
}

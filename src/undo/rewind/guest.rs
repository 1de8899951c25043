//! Brings a sandbox to a snapshot: its files first, and then a new machine for the same monitor.

use std::fs::File;

use agentvm_sys::errors::one_line;
use anyhow::{Context, Result, bail, ensure};
use rustix::thread::CapabilitySet;

use super::files_only::rewind_under_guest;
use super::report::{Extent, RewindOptions, Rewound, UNFINISHED, target};
use crate::container::host_process::file_server_capabilities;
use crate::container::{Container, Locked, Record, Socket, Status, debug, enter};
use crate::debug_log::Subscription;
use crate::fs::NewSegment;
use crate::machine::{self, BootSource, Image, MachineSetup, PreparedMachine};
use crate::monitor::{MachineSockets, Request};
use crate::plan::{Allocation, Shape};
use crate::profile;
use crate::progress::Progress;
use crate::stalls;
use crate::undo::live::LiveContainer;
use crate::undo::review;
use crate::undo::snapshots::{Files, check_mounts, mounts_of, note_base, open_for_adding};
use crate::undo::store::{PendingStart, Snapshot, SnapshotStore, Unfinished};

/// The state of the guest that a rewind leaves, which decides how much of it can be saved.
enum OldGuest {
    /// It is paused, and has these [`Snapshot::needed_bytes`].
    Guest(u64),
    /// It cannot be saved, for this reason, and may still be running.
    Broken(anyhow::Error),
    /// The container had stopped.
    Nothing,
    /// A rewind that was cut off has given it up already.
    GivenUp,
}

/// Rewinds a running container's memory, processes and files.
pub fn rewind(live: LiveContainer<'_>, options: RewindOptions<'_>) -> Result<Rewound> {
    match live.status() {
        Status::Running => {}
        Status::Paused if options.is_dry => {}
        Status::Paused => bail!("the container is paused; unpause it first"),
        _ => bail!("the container is not running; start it first"),
    }
    check_mounts(&live)?;
    let mut store = SnapshotStore::open(live.data.path())?;
    store.claim(&live.record.rootfs)?;
    let (snapshot, files) = (target(&store, options.label)?, Files::all_of(live));
    if !snapshot.has_memory() {
        let store = &mut open_for_adding(live)?;
        let files = files.without_disks(Some(&mounts_of(&live)?));
        return rewind_under_guest(live, store, &snapshot, (&files, Extent::Files), options);
    }
    let guest = load_guest(live, &store, &snapshot)?;
    let is_cut_off =
        store.pending().is_some_and(|it| it.has_begun) || live.find_machine()?.is_none();
    let guard = live.resume_guard()?;
    let pause = || live.machine()?.pause();
    // A broken guest must not prevent a rewind, which ends its machine in any case.
    let old_guest = match (is_cut_off, options.is_dry || options.skips_saving) {
        (true, _) => OldGuest::GivenUp,
        (_, true) => pause().map_or_else(OldGuest::Broken, |()| OldGuest::Guest(0)),
        _ => {
            let paused = OldGuest::Guest(live.needed_bytes());
            live.quiesce_and_pause(&guard).map_or_else(OldGuest::Broken, |()| paused)
        }
    };
    // A machine that waits for the host may not end even when it is killed.
    let old_guest = match old_guest {
        OldGuest::Broken(error) if stalls::is_stall(&error) => return Err(error),
        other => other,
    };
    let plan = files.rewind(&store, &snapshot, None)?;
    let mut rewound = Rewound::new(&store, &snapshot, Extent::Everything, plan)?;
    rewound.name_private_folders(&live.record);
    if options.is_dry {
        return Ok(rewound);
    }
    rewound.refuse_conflicts(options.force)?;
    let RewindOptions { force, skips_saving, .. } = options;
    let pending = PendingStart {
        label: snapshot.label.clone(),
        force,
        skips_saving,
        ..PendingStart::default()
    };
    replace_machine(live, &mut store, (&snapshot, guest), pending, old_guest, &mut rewound)
        .context(UNFINISHED)?;
    rewound.make_room(&mut store, &live.record.settings)?;
    Ok(rewound)
}

/// Starts a container that was created without a machine, from the snapshot that awaits it.
/// Returns the shape of its VM.
pub fn start_from_snapshot(container: &Locked<Container>) -> Result<Shape> {
    let live = LiveContainer { container, data: &container.data().lock()? };
    let mut store = SnapshotStore::open(live.data.path())?;
    let pending = store
        .pending()
        .context("the snapshot to start from has been removed; start the container again")?
        .clone();
    let snapshot = store.find(&pending.label)?.clone();
    let guest = load_guest(live, &store, &snapshot)?;
    let plan = Files::all_of(live).rewind(&store, &snapshot, None)?;
    let mut rewound = Rewound::new(&store, &snapshot, Extent::Everything, plan)?;
    if let Err(conflicts) = rewound.refuse_conflicts(pending.force) {
        if !pending.has_begun {
            store.set_pending(None)?;
        }
        return Err(conflicts.context(format!("cannot rewind to {:?}", snapshot.label)));
    }
    let old_guest = if pending.has_begun { OldGuest::GivenUp } else { OldGuest::Nothing };
    let shape =
        replace_machine(live, &mut store, (&snapshot, guest), pending, old_guest, &mut rewound)?;
    rewound.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    store.sweep()?;
    live.data.remove_if_empty();
    Ok(shape)
}

/// Refuses one whose processes would be killed as soon as it had the container's memory limit.
fn load_guest(
    live: LiveContainer<'_>,
    store: &SnapshotStore,
    snapshot: &Snapshot,
) -> Result<(Shape, Image)> {
    let allowed = live.record.allocation.as_ref().and_then(Allocation::allowed_bytes);
    ensure!(
        allowed.is_none_or(|allowed| allowed >= snapshot.needed_bytes),
        "the snapshot {:?} needs a memory limit of {} MiB; raise the container's first",
        snapshot.label,
        snapshot.needed_bytes.div_ceil(1 << 20)
    );
    let (shape, image) = store.load(snapshot, &live.record.settings)?;
    // The cgroup of a sandbox that agentvm 0.1.0 started has room for just its own VM.
    ensure!(
        live.record.allocation.is_some() || shape == live.record.shape,
        "the snapshot has a VM of another size; stop the container, and rewind it then"
    );
    Ok((shape, image))
}

/// Returns the shape of the new VM.
fn replace_machine(
    live: LiveContainer<'_>,
    store: &mut SnapshotStore,
    (snapshot, (saved, image)): (&Snapshot, (Shape, Image)),
    mut pending: PendingStart,
    old_guest: OldGuest,
    rewound: &mut Rewound,
) -> Result<Shape> {
    let Record { settings, allocation, .. } = &live.record;
    let shape = allocation.as_ref().map_or(saved, |allocation| allocation.grow(saved));
    let machine = machine::prepare(settings, shape, BootSource::Snapshot(image))?;
    let may_have_changed =
        !rewound.plan.steps.is_empty() || matches!(old_guest, OldGuest::Broken(_));
    pending.has_begun |= snapshot.log.is_some();
    let log = snapshot.log.map(|_| leave(live, store, &pending, old_guest, rewound)).transpose()?;
    let monitor = live.monitor()?;
    let (sandbox, execs) = snapshot.execs.clone();
    let sockets =
        monitor.end_machine(if sandbox == live.record.created { execs } else { Vec::new() })?;
    live.container.replace_shape(shape)?;
    if may_have_changed {
        Files::all_of(live).rewind(store, snapshot, log)?;
    }

    let (log, start) = store.begin_segment()?;
    store.arrive(&snapshot.label, start)?;
    if snapshot.log.is_some() {
        store.sweep()?;
    }
    let undo_log = store.needs_log().then(|| store.for_server(log, settings));
    let hostname = pending.is_copy.then(|| live.record.hostname.clone());
    let adopt = |pids| monitor.send(&Request::AdoptMachine { pids, hostname });
    start_machine(live, machine, sockets, undo_log, adopt)
        .and_then(|()| monitor.wait_until_done())
        .and_then(|()| live.apply_limits(shape))
        .inspect_err(|_| drop(store.set_pending(Some(pending))))?;
    profile::sync_network(&live)?;
    note_base(live, store);
    if snapshot.log.is_some() {
        rewound.finish(store)?;
    }
    Ok(shape)
}

/// Saves the present state and, in the same step, gives it up. Returns the segment of the undo
/// log with which that snapshot begins, for the rewind's own changes.
fn leave(
    live: LiveContainer<'_>,
    store: &mut SnapshotStore,
    pending: &PendingStart,
    old_guest: OldGuest,
    rewound: &mut Rewound,
) -> Result<File> {
    let (log, start) = store.begin_segment()?;
    let is_cut_off = matches!(old_guest, OldGuest::GivenUp);
    let earlier = store.unfinished().filter(|it| is_cut_off && it.files_of.is_none()).cloned();
    store.set_unfinished(earlier.clone());
    // Since a rewind was cut off, only others can have changed anything.
    if pending.skips_saving || is_cut_off && rewound.plan.conflicts.is_empty() {
        return store.set_pending(Some(pending.clone())).map(|()| log);
    }
    store.set_mounts(mounts_of(&live)?);
    let saved = store.automatic_snapshot(start, &pending.label);
    match earlier {
        Some(_) => rewound.note_second_save(&saved.label),
        None => {
            store.set_unfinished(Some(Unfinished { saved: saved.label.clone(), files_of: None }))
        }
    }
    let failure = match old_guest {
        OldGuest::Guest(needed) => {
            match save_guest(live, store, (saved.clone(), needed), pending) {
                Ok(()) => return Ok(log),
                Err(error) => Some(error),
            }
        }
        OldGuest::Broken(error) => Some(error),
        OldGuest::Nothing | OldGuest::GivenUp => None,
    };
    if let Some(error) = failure {
        let warning = error.context("the memory that the rewind left is not saved");
        rewound.warnings.push(one_line(&warning));
        store.remove_unlisted_pages();
    }
    store.add_files(saved, Some(pending.clone())).map(|()| log)
}

/// The guest will not run again, so nothing is copied ahead to shorten its pause.
fn save_guest(
    live: LiveContainer<'_>,
    store: &mut SnapshotStore,
    (mut snapshot, needed_bytes): (Snapshot, u64),
    pending: &PendingStart,
) -> Result<()> {
    snapshot.needed_bytes = needed_bytes;
    snapshot.execs = (live.record.created.clone(), live.monitor()?.execs()?);
    let (pending, Record { shape, settings, .. }) = (Some(pending.clone()), &live.record);
    let (draft, mut machine) = (store.draft(&live.record.labels)?, live.machine()?);
    let save_changes = |base| machine.save_changes(&draft, base).is_ok();
    if Progress::new("saving memory").during(|| store.base().is_some_and(save_changes)) {
        return store.add_changes(snapshot, pending, (draft, *shape), settings).map(drop);
    }
    let (draft, mut machine) = (store.draft(&live.record.labels)?, live.machine()?);
    Progress::new("saving memory").during(|| machine.save(&draft))?;
    store.add(snapshot, pending, (draft, *shape), settings).map(drop)
}

fn start_machine(
    live: LiveContainer<'_>,
    machine: PreparedMachine,
    MachineSockets { control, network, file_service, log }: MachineSockets,
    undo_log: Option<NewSegment>,
    adopt: impl FnOnce(Vec<i32>) -> Result<()>,
) -> Result<()> {
    let (share_options, commands) =
        (review::share_options(&live, undo_log)?, live.listen(Socket::Machine)?);
    let granted = CapabilitySet::from_bits_retain(live.record.process.capabilities.bounding);
    let (view, capabilities) = (".".into(), file_server_capabilities(granted));
    let debug_log = debug::subscription_for_rewind(&live);
    enter::run_inside(&live, |_| {
        debug_log.into_iter().for_each(Subscription::start);
        rustix::process::setsid()?;
        let wiring = MachineSetup {
            control,
            network,
            log,
            commands,
            view,
            file_service,
            share_options,
            capabilities,
        };
        adopt(machine.spawn(wiring)?.iter().map(|it| it.pid().as_raw_pid()).collect())
    })
}

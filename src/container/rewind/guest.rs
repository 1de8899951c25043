//! Brings a sandbox to a snapshot: its files first, and then a new machine for the same monitor.

use std::fs::File;

use agentvm_sys::errors::one_line;
use anyhow::{Context, Result, bail, ensure};
use rustix::thread::CapabilitySet;

use super::{Extent, RewindOptions, Rewound, UNFINISHED, target};
use crate::container::files::Files;
use crate::container::sandbox::file_server_capabilities;
use crate::container::store::Socket;
use crate::container::{Container, Record, Status};
use crate::machine::{self, BootSource, Image, MachineSetup, PreparedMachine};
use crate::monitor::{MachineSockets, Request};
use crate::progress::Progress;
use crate::snapshot::{PendingStart, Snapshot, SnapshotStore, Unfinished};

/// The guest that a rewind leaves.
enum Leaving {
    /// It is paused.
    Guest,
    /// It cannot be saved, for this reason, and may still be running.
    Broken(anyhow::Error),
    /// The container had stopped.
    Nothing,
    /// A rewind that was cut off has given it up already.
    GivenUp,
}

impl Container {
    pub fn rewind(&self, options: RewindOptions<'_>) -> Result<Rewound> {
        match self.status() {
            Status::Running => {}
            Status::Paused if options.is_dry => {}
            Status::Paused => bail!("it is paused; unpause it first"),
            _ => bail!("it is not running; start it first"),
        }
        let mut shelf = SnapshotStore::open(self.kept().path())?;
        shelf.claim(&self.record.rootfs)?;
        let (point, files) = (target(&shelf, options.label)?, Files::all_of(self));
        if !point.has_memory() {
            let shelf = &mut self.shelf_to_add_to()?;
            return self.rewind_under_guest(shelf, &point, (&files, Extent::Files), options);
        }
        let image = self.load_guest(&shelf, &point)?;
        let is_cut_off = shelf.pending().is_some_and(|it| it.has_begun) || self.machine().is_err();
        let hold = self.hold()?;
        let pause = || self.machine()?.pause();
        // A broken guest must not prevent a rewind, which ends its machine in any case.
        let leaving = match (is_cut_off, options.is_dry || options.skips_saving) {
            (true, _) => Leaving::GivenUp,
            (_, true) => pause().map_or_else(Leaving::Broken, |()| Leaving::Guest),
            _ => self.pause_at_rest(&hold).map_or_else(Leaving::Broken, |()| Leaving::Guest),
        };
        let survey = files.rewind(&shelf, &point, None)?;
        let mut rewound = Rewound::new(&shelf, &point, Extent::Everything, survey)?;
        if options.is_dry {
            return Ok(rewound);
        }
        rewound.refuse_conflicts(options.force)?;
        let RewindOptions { force, skips_saving, .. } = options;
        let pending = PendingStart {
            label: point.label.clone(),
            force,
            skips_saving,
            ..PendingStart::default()
        };
        self.go_to(&mut shelf, (&point, image), pending, leaving, &mut rewound)
            .context(UNFINISHED)?;
        self.make_room(&mut shelf, &mut rewound)?;
        Ok(rewound)
    }

    /// Starts a container that was created without a machine, from the snapshot that awaits it.
    pub(in crate::container) fn start_from_snapshot(&self) -> Result<()> {
        let _lock = self.kept().lock()?;
        let mut shelf = SnapshotStore::open(self.kept().path())?;
        let pending =
            shelf.pending().context("its snapshot has been removed; start it again")?.clone();
        let point = shelf.find(&pending.label)?.clone();
        let image = self.load_guest(&shelf, &point)?;
        let survey = Files::all_of(self).rewind(&shelf, &point, None)?;
        let mut rewound = Rewound::new(&shelf, &point, Extent::Everything, survey)?;
        if let Err(conflicts) = rewound.refuse_conflicts(pending.force) {
            if !pending.has_begun {
                shelf.set_pending(None)?;
            }
            return Err(conflicts.context(format!("cannot rewind to {:?}", point.label)));
        }
        let leaving = if pending.has_begun { Leaving::GivenUp } else { Leaving::Nothing };
        self.go_to(&mut shelf, (&point, image), pending, leaving, &mut rewound)?;
        rewound.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        shelf.sweep()?;
        self.kept().remove_if_empty();
        Ok(())
    }

    /// Keeps automatic snapshots from taking the room that the guest's changes need.
    pub(super) fn make_room(&self, shelf: &mut SnapshotStore, rewound: &mut Rewound) -> Result<()> {
        let saved = rewound.saved.as_ref().map(|it| &*it.label);
        let newest = shelf.points().last().map(|it| it.label.clone()).unwrap_or_default();
        shelf.make_room(
            &[&rewound.label, &newest, saved.unwrap_or_default()],
            &self.record.settings,
        )?;
        if let Some(saved) = saved.filter(|_| shelf.room(&self.record.settings) == 0) {
            rewound.warnings.push(format!(
                "the snapshots have reached snapshot_limit, so the guest cannot change its files; \
                 remove {saved} or another with `agentvm snapshot --rm`"
            ));
        }
        Ok(())
    }

    fn load_guest(&self, shelf: &SnapshotStore, point: &Snapshot) -> Result<Image> {
        let (shape, image) = shelf.load(point, &self.record.settings)?;
        ensure!(
            shape == self.record.shape,
            "the snapshot has a VM of another size; stop the container, and rewind it then"
        );
        Ok(image)
    }

    fn go_to(
        &self,
        shelf: &mut SnapshotStore,
        (point, image): (&Snapshot, Image),
        mut pending: PendingStart,
        leaving: Leaving,
        rewound: &mut Rewound,
    ) -> Result<()> {
        let (settings, shape) = (&self.record.settings, self.record.shape);
        let machine = machine::prepare(settings, shape, BootSource::Snapshot(image))?;
        let may_have_changed =
            !rewound.survey.steps.is_empty() || matches!(leaving, Leaving::Broken(_));
        pending.has_begun |= point.log.is_some();
        let log = point.log.map(|_| self.leave(shelf, &pending, leaving, rewound)).transpose()?;
        let monitor = self.monitor()?;
        let (sandbox, execs) = point.execs.clone();
        let sockets =
            monitor.end_machine(if sandbox == self.record.created { execs } else { Vec::new() })?;
        if may_have_changed {
            Files::all_of(self).rewind(shelf, point, log)?;
        }

        let (log, start) = shelf.begin_segment()?;
        shelf.arrive(&point.label, start)?;
        if point.log.is_some() {
            shelf.sweep()?;
        }
        let undo_log = shelf.needs_log().then(|| (log, shelf.room(settings)));
        let hostname = pending.is_copy.then(|| self.record.hostname.clone());
        let adopt = |pids| monitor.send(&Request::AdoptMachine { pids, hostname });
        self.start_machine(machine, sockets, undo_log, adopt)
            .and_then(|()| monitor.wait_until_done())
            .inspect_err(|_| drop(shelf.set_pending(Some(pending))))?;
        self.sync_network()?;
        self.note_base(shelf);
        if point.log.is_some() { rewound.finish(shelf) } else { Ok(()) }
    }

    /// Saves the present state and, in the same step, gives it up. Returns the segment of the undo
    /// log with which that snapshot begins, for the rewind's own changes.
    fn leave(
        &self,
        shelf: &mut SnapshotStore,
        pending: &PendingStart,
        leaving: Leaving,
        rewound: &mut Rewound,
    ) -> Result<File> {
        let (log, start) = shelf.begin_segment()?;
        let is_cut_off = matches!(leaving, Leaving::GivenUp);
        let earlier = shelf.unfinished().filter(|it| is_cut_off && it.files_of.is_none()).cloned();
        shelf.set_unfinished(earlier.clone());
        // Since a rewind was cut off, only others can have changed anything.
        if pending.skips_saving || is_cut_off && rewound.survey.conflicts.is_empty() {
            return shelf.set_pending(Some(pending.clone())).map(|()| log);
        }
        shelf.set_mounts(self.mounts()?);
        let saved = shelf.automatic_point(start, &pending.label);
        match earlier {
            Some(_) => rewound.note_second_save(&saved.label),
            None => shelf
                .set_unfinished(Some(Unfinished { saved: saved.label.clone(), files_of: None })),
        }
        let failure = match leaving {
            Leaving::Guest => match self.save_guest(shelf, saved.clone(), pending) {
                Ok(()) => return Ok(log),
                Err(error) => Some(error),
            },
            Leaving::Broken(error) => Some(error),
            Leaving::Nothing | Leaving::GivenUp => None,
        };
        if let Some(error) = failure {
            let warning = error.context("the memory that the rewind left is not saved");
            rewound.warnings.push(one_line(&warning));
            shelf.remove_unsealed_pages();
        }
        shelf.add_files(saved, Some(pending.clone())).map(|()| log)
    }

    /// The guest will not run again, so nothing is copied ahead to shorten its pause.
    fn save_guest(
        &self,
        shelf: &mut SnapshotStore,
        mut point: Snapshot,
        pending: &PendingStart,
    ) -> Result<()> {
        point.execs = (self.record.created.clone(), self.monitor()?.execs()?);
        let (pending, Record { shape, settings, .. }) = (Some(pending.clone()), &self.record);
        let (draft, mut machine) = (shelf.draft()?, self.machine()?);
        let save_changes = |base| machine.save_changes(&draft, base).is_ok();
        if Progress::new("saving memory").during(|| shelf.base().is_some_and(save_changes)) {
            return shelf.add_changes(point, pending, (draft, *shape), settings).map(drop);
        }
        let (draft, mut machine) = (shelf.draft()?, self.machine()?);
        Progress::new("saving memory").during(|| machine.save(&draft))?;
        shelf.add(point, pending, (draft, *shape), settings).map(drop)
    }

    fn start_machine(
        &self,
        machine: PreparedMachine,
        MachineSockets { control, network, file_service, log }: MachineSockets,
        undo_log: Option<(File, u64)>,
        adopt: impl FnOnce(Vec<i32>) -> Result<()>,
    ) -> Result<()> {
        let (share_options, commands) =
            (self.share_options(undo_log)?, self.listen(Socket::Machine)?);
        let granted = CapabilitySet::from_bits_retain(self.record.process.capabilities.bounding);
        let (view, capabilities) = (".".into(), file_server_capabilities(granted));
        self.visit(|_| {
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
}

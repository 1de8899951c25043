//! Brings a sandbox to a snapshot: its files first, and then a new machine for the same monitor.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use agentvm_sys::mount;
use anyhow::{Context, Result, bail, ensure};
use rustix::thread::CapabilitySet;

use super::sandbox::file_server_capabilities;
use super::store::Socket;
use super::{Container, Kept, Status};
use crate::fs::undo::{Rewind, Survey};
use crate::fs::{self, Guards, TreePath};
use crate::jail::{self, Fence};
use crate::machine::{self, Image, Origin, Wiring};
use crate::monitor::{Berth, Request};
use crate::progress::Progress;
use crate::snapshot::{LogStart, Pending, Point, Shelf};

/// The paths that were changed from outside as well as by the guest.
#[derive(Debug, thiserror::Error)]
#[error(
    "nothing was changed, since {} also changed from outside the container; copy what you want \
     to keep, and add --force",
    name_some(.0)
)]
pub struct Conflicts(pub Vec<TreePath>);

fn name_some(paths: &[TreePath]) -> String {
    const NAMED: usize = 5;
    let names: Vec<_> = paths.iter().take(NAMED).map(|path| format!("/{path}")).collect();
    match paths.len() {
        1 => format!("{} was", names[0]),
        2..=NAMED => format!("{} were", names.join(", ")),
        count => format!("{} and {} more were", names.join(", "), count - NAMED),
    }
}

/// The snapshot that a rewind goes to. Without a label it is that of one cut off, or the newest.
fn target(shelf: &Shelf, label: Option<&str>) -> Result<Point> {
    let unfinished = shelf.pending().filter(|pending| pending.has_begun).map(|it| &*it.label);
    let newest = shelf.points().iter().rfind(|point| point.log.is_some()).map(|it| &*it.label);
    let label = label.or(unfinished).or(newest);
    let point =
        shelf.find(label.context("it has no snapshots; take one with `agentvm snapshot`")?)?;
    ensure!(point.log.is_some(), "that snapshot is only for the container's next start");
    Ok(point.clone())
}

/// The caller holds the container's lock, and that of its [`Kept`] folder.
impl Container {
    /// Returns the snapshot's label, and what has been undone or would be.
    pub fn rewind(
        &self,
        label: Option<&str>,
        force: bool,
        is_dry: bool,
    ) -> Result<(String, Survey)> {
        match self.status() {
            Status::Running => {}
            Status::Paused if is_dry => {}
            Status::Paused => bail!("it is paused; unpause it first"),
            _ => bail!("it is not running; start it first"),
        }
        let mut shelf = Shelf::open(self.kept().path())?;
        shelf.claim(&self.record.rootfs)?;
        let point = target(&shelf, label)?;
        let image = self.load_guest(&shelf, &point)?;
        let _hold = self.hold()?;
        // There is none after a rewind that was cut off.
        if let Ok(mut machine) = self.machine() {
            machine.pause()?;
        }
        let survey = self.rewind_files(&shelf, &point, None)?;
        if is_dry {
            return Ok((point.label, survey));
        }
        ensure!(force || survey.conflicts.is_empty(), Conflicts(survey.conflicts));
        let pending = Pending { label: point.label.clone(), force, ..Pending::default() };
        self.go_to(&mut shelf, &point, pending, image, !survey.steps.is_empty())
            .context("the rewind has not finished; mend this and run it again")?;
        Ok((point.label, survey))
    }

    /// Starts a container that was created without a machine, from the snapshot that awaits it.
    pub(super) fn start_from_snapshot(&self) -> Result<()> {
        let _lock = self.kept().lock()?;
        let mut shelf = Shelf::open(self.kept().path())?;
        let pending =
            shelf.pending().context("its snapshot has been removed; start it again")?.clone();
        let point = shelf.find(&pending.label)?.clone();
        let image = self.load_guest(&shelf, &point)?;
        let survey = self.rewind_files(&shelf, &point, None)?;
        if !(pending.force || survey.conflicts.is_empty()) {
            if !pending.has_begun {
                shelf.set_pending(None)?;
            }
            let conflicts = anyhow::Error::new(Conflicts(survey.conflicts));
            return Err(conflicts.context(format!("cannot rewind to {:?}", point.label)));
        }
        self.go_to(&mut shelf, &point, pending, image, !survey.steps.is_empty())?;
        shelf.sweep()?;
        self.kept().remove_if_empty();
        Ok(())
    }

    fn load_guest(&self, shelf: &Shelf, point: &Point) -> Result<Image> {
        let (shape, image) = shelf.load(point, &self.record.settings)?;
        ensure!(
            shape == self.record.shape,
            "the snapshot has a VM of another size; stop the container, and rewind it then"
        );
        Ok(image)
    }

    fn go_to(
        &self,
        shelf: &mut Shelf,
        point: &Point,
        mut pending: Pending,
        image: Image,
        have_files_changed: bool,
    ) -> Result<()> {
        let (settings, shape) = (&self.record.settings, self.record.shape);
        let machine = machine::prepare(settings, shape, Origin::Snapshot(image))?;
        if point.log.is_some() {
            pending.has_begun = true;
            shelf.set_pending(Some(pending.clone()))?;
        }
        let monitor = self.monitor()?;
        let (sandbox, execs) = point.execs.clone();
        let berth =
            monitor.vacate(if sandbox == self.record.created { execs } else { Vec::new() })?;
        if have_files_changed {
            self.rewind_files(shelf, point, Some(shelf.begin_segment()?.0))?;
        }

        let (log, start) = shelf.begin_segment()?;
        shelf.arrive(&point.label, start)?;
        if point.log.is_some() {
            shelf.sweep()?;
        }
        let undo_log = shelf.needs_log().then(|| (log, shelf.room(settings)));
        let hostname = pending.is_copy.then(|| self.record.hostname.clone());
        let adopt = || {
            let (guards, commands) = (self.guards(undo_log)?, self.listen(Socket::Machine)?);
            let Berth { control, network, file_service, log } = berth;
            let (view, capabilities) = (".".into(), self.file_server_capabilities());
            self.visit(|_| {
                rustix::process::setsid()?;
                let wiring = Wiring {
                    control,
                    network,
                    log,
                    commands,
                    view,
                    file_service,
                    guards,
                    capabilities,
                };
                let pids = machine.spawn(wiring)?.iter().map(|it| it.pid().as_raw_pid()).collect();
                monitor.tell(&Request::Adopt { pids, hostname })
            })?;
            monitor.confirmation()
        };
        adopt().inspect_err(|_| drop(shelf.set_pending(Some(pending))))?;
        self.sync_network()
    }

    /// Finds what differs from the snapshot, and undoes that if given an empty segment to log to.
    /// The log is as little trusted as the machine that wrote it, so this is done in the same jail.
    fn rewind_files(&self, shelf: &Shelf, point: &Point, log: Option<File>) -> Result<Survey> {
        let Some(start @ LogStart { time, .. }) = point.log else { return Ok(Survey::default()) };
        super::sandbox::raise_descriptor_limit();
        let segments = shelf.segments_from(start).context("cannot use the undo log")?;
        let keeps_bytes =
            shelf.points().iter().any(|it| it.log.is_some() && it.label != point.label);
        let guards = self.guards(log.map(|log| (log, u64::MAX)))?;
        self.visit(|answer| {
            let mut progress = Progress::new("rewinding files");
            let own = segments.iter().map(File::as_raw_fd).chain([answer]);
            let keep: Vec<_> = own.chain(guards.descriptors()).collect();
            enter_jail(keep, self.file_server_capabilities(), |root| {
                let rewind = Rewind::plan(root, &segments, time)?;
                let Guards { undo_log: Some((log, _)), .. } = guards else {
                    return Ok(rewind.survey);
                };
                rewind.apply((log, keeps_bytes), |done, total| progress.show(done, total))
            })
        })
    }

    fn file_server_capabilities(&self) -> CapabilitySet {
        let granted = CapabilitySet::from_bits_retain(self.record.process.capabilities.bounding);
        file_server_capabilities(granted)
    }
}

/// Pivots into the working directory, and runs `work` with no more rights than the file server's.
fn enter_jail<T>(
    mut keep: Vec<RawFd>,
    capabilities: CapabilitySet,
    work: impl FnOnce(BorrowedFd<'_>) -> Result<T>,
) -> Result<T> {
    let own_descriptors = machine::pivot_into_view(".".as_ref())?;
    let root = mount::locate("/")?;
    keep.extend([root.as_raw_fd(), own_descriptors.as_raw_fd()]);
    jail::seal(&keep, capabilities, Fence::FileServer, fs::syscalls())?;
    work(root.as_fd())
}

impl Kept {
    /// Has a stopped container rewind when it next starts, and returns the snapshot's label.
    /// The caller holds the folder's lock.
    pub fn rewind_at_start(&self, label: Option<&str>, force: bool) -> Result<String> {
        let mut shelf = Shelf::open(self.path())?;
        let label = target(&shelf, label)?.label;
        let has_begun = shelf.pending().is_some_and(|pending| pending.has_begun);
        let is_suspended = |it: &Pending| shelf.find(&it.label).is_ok_and(|it| it.log.is_none());
        ensure!(!shelf.pending().is_some_and(is_suspended), "it is suspended; start it first");
        shelf.set_pending(Some(Pending {
            label: label.clone(),
            force,
            has_begun,
            is_copy: false,
        }))?;
        Ok(label)
    }
}

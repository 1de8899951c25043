//! Brings a container back to a snapshot, after saving the state that it leaves.
//!
//! The caller holds the lock of the container's [`ContainerData`] folder, and the container's if it runs.

mod files_only;
mod guest;

use anyhow::{Context, Result, ensure};

use super::ContainerData;
use crate::fs::TreePath;
use crate::fs::undo_log::RewindPlan;
use crate::snapshot::{PendingStart, Snapshot, SnapshotStore};

const UNFINISHED: &str = "the rewind has not finished; correct this and run it again";

#[derive(Clone, Copy, Debug, Default)]
pub struct RewindOptions<'a> {
    /// The default is that of a rewind that was cut off, or else the newest that the user took.
    pub label: Option<&'a str>,
    /// Whether changes from outside are undone too.
    pub force: bool,
    pub is_dry: bool,
    /// Whether the state that is left is given up.
    pub skips_saving: bool,
}

/// What a rewind covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Memory, processes and files.
    Everything,
    /// The rootfs and the writable mounts, since the snapshot has no memory.
    Files,
    /// The writable mounts.
    Mounts,
    /// Everything, when the stopped container is next started.
    NextStart,
}

/// What a rewind has done, or would do.
#[derive(Debug)]
pub struct Rewound {
    pub label: String,
    pub extent: Extent,
    pub survey: RewindPlan,
    /// The snapshot that takes the rewind back.
    pub saved: Option<Saved>,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Saved {
    pub label: String,
    pub has_memory: bool,
}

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

impl Rewound {
    fn new(
        shelf: &SnapshotStore,
        point: &Snapshot,
        extent: Extent,
        survey: RewindPlan,
    ) -> Result<Self> {
        let warnings = power_cut_warning(shelf, point)?.into_iter().collect();
        Ok(Self { label: point.label.clone(), extent, survey, saved: None, warnings })
    }

    fn refuse_conflicts(&mut self, force: bool) -> Result<()> {
        let conflicts = &mut self.survey.conflicts;
        ensure!(force || conflicts.is_empty(), Conflicts(std::mem::take(conflicts)));
        Ok(())
    }

    /// Notes which snapshot has the state that was left, and ends the rewind on the shelf.
    fn finish(&mut self, shelf: &mut SnapshotStore) -> Result<()> {
        let saved = shelf.unfinished().and_then(|it| shelf.find(&it.saved).ok());
        self.saved = saved
            .filter(|point| point.label != self.label)
            .map(|point| Saved { label: point.label.clone(), has_memory: point.has_memory() });
        shelf.finish()
    }

    /// For a rewind that is run again, and that has had to save a second state.
    fn note_second_save(&mut self, label: &str) {
        self.warnings.push(format!(
            "this rewind was cut off before; the files as they were since then are saved as {label}"
        ));
    }
}

pub(super) fn power_cut_warning(shelf: &SnapshotStore, point: &Snapshot) -> Result<Option<String>> {
    let may_be_torn = point.log.map_or(Ok(false), |start| shelf.may_be_torn(start))?;
    Ok(may_be_torn.then(|| {
        format!(
            "the host has gone down since {:?} was taken, so the undo log may lack the changes \
             that the guest had not synced, and the result may be incomplete; check the files",
            point.label
        )
    }))
}

fn target(shelf: &SnapshotStore, label: Option<&str>) -> Result<Snapshot> {
    let unfinished = shelf.pending().filter(|pending| pending.has_begun).map(|it| &*it.label);
    let newest = shelf.points().iter().rfind(|it| it.log.is_some() && !it.is_automatic);
    let label = label.or(unfinished).or(newest.map(|it| &*it.label));
    let label = label.context(match shelf.points().iter().any(|it| it.is_automatic) {
        true => "the container has only automatic snapshots; name one from `agentvm snapshots`",
        false => "it has no snapshots; take one with `agentvm snapshot`",
    })?;
    let point = shelf.find(label)?;
    ensure!(point.log.is_some(), "that snapshot is only for the container's next start");
    Ok(point.clone())
}

impl ContainerData {
    /// Has a stopped container rewind when it next starts.
    pub fn rewind_at_start(&self, options: RewindOptions<'_>) -> Result<Rewound> {
        let mut shelf = SnapshotStore::open(self.path())?;
        let point = target(&shelf, options.label)?;
        ensure!(
            point.has_memory(),
            "{:?} has files and no memory; start the container first, or add --files-only to \
             restore its mounts alone",
            point.label
        );
        let has_begun = shelf.pending().is_some_and(|pending| pending.has_begun);
        let is_suspended =
            |it: &PendingStart| shelf.find(&it.label).is_ok_and(|it| it.log.is_none());
        ensure!(!shelf.pending().is_some_and(is_suspended), "it is suspended; start it first");
        let RewindOptions { force, skips_saving, .. } = options;
        let label = point.label.clone();
        shelf.set_pending(Some(PendingStart {
            label,
            force,
            has_begun,
            skips_saving,
            is_copy: false,
        }))?;
        let mut rewound = Rewound::new(&shelf, &point, Extent::NextStart, RewindPlan::default())?;
        rewound.saved = (!skips_saving && !has_begun)
            .then(|| Saved { label: shelf.next_automatic_label(), has_memory: false });
        Ok(rewound)
    }
}

//! What a rewind is asked to do, which snapshot that means, and what it reports.

use anyhow::{Context, Result, ensure};

use crate::container::Record;
use crate::fs::TreePath;
use crate::fs::undo_log::RewindPlan;
use crate::plan::Settings;
use crate::undo::snapshots::power_cut_warning;
use crate::undo::store::{Snapshot, SnapshotStore, is_private_disk};

pub(super) const UNFINISHED: &str = "the rewind has not finished; correct this and run it again";

/// The arguments of `agentvm rewind`.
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
    /// The mounts that turns cover.
    Project,
    /// Everything, when the stopped container is next started.
    NextStart,
}

/// What a rewind has done, or would do.
#[derive(Debug)]
pub struct Rewound {
    pub label: String,
    pub extent: Extent,
    pub plan: RewindPlan,
    /// The snapshot that takes the rewind back.
    pub saved: Option<Saved>,
    pub warnings: Vec<String>,
}

/// The automatic snapshot of the state that a rewind has left.
#[derive(Debug)]
pub struct Saved {
    pub label: String,
    pub has_memory: bool,
}

/// The error for paths that were changed from outside as well as by the guest.
#[derive(Debug, thiserror::Error)]
#[error(
    "nothing was changed, since {} also changed from outside the container; copy what you want \
     to keep, and add --force",
    name_some(.0)
)]
pub struct Conflicts(pub Vec<TreePath>);

pub(super) fn name_some(paths: &[TreePath]) -> String {
    const NAMED: usize = 5;
    let names: Vec<_> = paths.iter().take(NAMED).map(|path| format!("/{path}")).collect();
    match paths.len() {
        1 => format!("{} was", names[0]),
        2..=NAMED => format!("{} were", names.join(", ")),
        count => format!("{} and {} more were", names.join(", "), count - NAMED),
    }
}

impl Rewound {
    pub(super) fn new(
        store: &SnapshotStore,
        snapshot: &Snapshot,
        extent: Extent,
        plan: RewindPlan,
    ) -> Result<Self> {
        let warnings = power_cut_warning(store, snapshot)?.into_iter().collect();
        Ok(Self { label: snapshot.label.clone(), extent, plan, saved: None, warnings })
    }

    pub(super) fn refuse_conflicts(&mut self, force: bool) -> Result<()> {
        let conflicts = &mut self.plan.conflicts;
        ensure!(
            !conflicts.iter().any(is_private_disk),
            "nothing was changed, since the disk of the private folders was changed from outside \
             the container, and no longer fits the snapshot; while the container runs, \
             --files-only restores its mounts"
        );
        ensure!(force || conflicts.is_empty(), Conflicts(std::mem::take(conflicts)));
        Ok(())
    }

    /// Reports the private folders in the place of the disk that they are on.
    pub(super) fn name_private_folders(&mut self, record: &Record) {
        let steps = &mut self.plan.steps;
        for disk in &record.private_disks {
            let is_it =
                |path: &TreePath| is_private_disk(path) && path.as_path().ends_with(&disk.name);
            let Some(index) = steps.iter().position(|(path, _)| is_it(path)) else { continue };
            let (_, action) = steps.remove(index);
            steps.extend(
                disk.folders.iter().flat_map(|it| TreePath::from_path(it)).map(|it| (it, action)),
            );
            steps.sort_by(|a, b| a.0.cmp(&b.0));
        }
    }

    /// Notes which snapshot has the state that was left, and ends the rewind in the store.
    pub(super) fn finish(&mut self, store: &mut SnapshotStore) -> Result<()> {
        let saved = store.unfinished().and_then(|it| store.find(&it.saved).ok());
        self.saved = saved.filter(|snapshot| snapshot.label != self.label).map(|snapshot| Saved {
            label: snapshot.label.clone(),
            has_memory: snapshot.has_memory(),
        });
        store.finish()
    }

    /// Keeps automatic snapshots from taking the room that the guest's changes need.
    pub(super) fn make_room(
        &mut self,
        store: &mut SnapshotStore,
        settings: &Settings,
    ) -> Result<()> {
        let saved = self.saved.as_ref().map(|it| &*it.label);
        let newest = store.snapshots().last().map(|it| it.label.clone()).unwrap_or_default();
        store.make_room(&[&self.label, &newest, saved.unwrap_or_default()], settings)?;
        if let Some(saved) = saved.filter(|_| store.room(settings) == 0) {
            self.warnings.push(format!(
                "the snapshots have reached snapshot_limit, so the guest cannot change its files; \
                 remove {saved} or another with `agentvm snapshot --rm`"
            ));
        }
        Ok(())
    }

    /// For a rewind that is run again, and that has had to save a second state.
    pub(super) fn note_second_save(&mut self, label: &str) {
        self.warnings.push(format!(
            "this rewind was cut off before; the files as they were since then are saved as {label}"
        ));
    }
}

pub(super) fn target(store: &SnapshotStore, label: Option<&str>) -> Result<Snapshot> {
    let unfinished = store.pending().filter(|pending| pending.has_begun).map(|it| &*it.label);
    let newest = store.snapshots().iter().rfind(|it| it.log.is_some() && !it.is_automatic);
    let label = label.or(unfinished).or(newest.map(|it| &*it.label));
    let label = label.context(match store.snapshots().iter().any(|it| it.is_automatic) {
        true => "the container has only automatic snapshots; name one from `agentvm snapshots`",
        false => "the container has no snapshots; take one with `agentvm snapshot`",
    })?;
    let snapshot = store.find(label)?;
    ensure!(snapshot.log.is_some(), "that snapshot is only for the container's next start");
    Ok(snapshot.clone())
}

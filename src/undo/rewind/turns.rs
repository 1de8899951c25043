//! Takes the project's files back to the end of a turn, and finds the turn that `undo` means.

use anyhow::{Result, bail};

use super::files_only::{rewind_paused, rewind_stopped};
use super::report::{Extent, RewindOptions, Rewound, target};
use crate::container::{ContainerData, Locked};
use crate::fs::undo_log::is_git_bookkeeping;
use crate::undo::live::LiveContainer;
use crate::undo::snapshots::{Files, open_for_adding};
use crate::undo::store::{Snapshot, SnapshotStore};

/// Rewinds to a snapshot that [has only the project](Snapshot::is_project_only).
pub fn rewind_project(
    data: &Locked<ContainerData>,
    live: Option<LiveContainer<'_>>,
    options: RewindOptions<'_>,
) -> Result<Rewound> {
    rewind_to(data, live, options, |store, _| target(store, options.label))
}

/// Takes back the last turn that has changed something, whether or not that turn has ended.
pub fn undo(
    data: &Locked<ContainerData>,
    live: Option<LiveContainer<'_>>,
    options: RewindOptions<'_>,
) -> Result<Rewound> {
    rewind_to(data, live, options, last_different_turn)
}

fn rewind_to(
    data: &Locked<ContainerData>,
    live: Option<LiveContainer<'_>>,
    options: RewindOptions<'_>,
    choose: impl FnOnce(&SnapshotStore, &Files<'_>) -> Result<Snapshot>,
) -> Result<Rewound> {
    live.map(open_for_adding).transpose()?;
    let _guard = live.map(LiveContainer::pause_guest).transpose()?;
    // Only now, since until it is paused the guest can make its file server abandon the log.
    let mut store = SnapshotStore::open(data.path())?;
    let files = Files::of_project(data, live, &store)?;
    let (snapshot, files) = (choose(&store, &files)?, (&files, Extent::Project));
    match live {
        Some(live) => rewind_paused(live, &mut store, &snapshot, files, options),
        None => rewind_stopped(data, &mut store, &snapshot, files, options),
    }
}

fn last_different_turn(store: &SnapshotStore, files: &Files<'_>) -> Result<Snapshot> {
    let cut_off = store.unfinished().and_then(|it| it.files_of.as_ref());
    if let Some(turn) = store.past_turns().find(|it| Some(&it.label) == cut_off) {
        return Ok(turn.clone());
    }
    for turn in store.past_turns() {
        let plan = files.rewind(store, turn, None)?;
        let mut paths = plan.steps.iter().map(|(path, _)| path).chain(&plan.conflicts);
        if paths.any(|path| !is_git_bookkeeping(path)) || !plan.missing.is_empty() {
            return Ok(turn.clone());
        }
    }
    match store.past_turns().last() {
        Some(Snapshot { label, .. }) => {
            bail!("the files are as {label} has them, and no earlier turn is kept")
        }
        None => bail!(
            "no turn is kept; turns need `snapshots = \"turns\"` in the profile and a request to \
             a model, and are dropped when one needs too much of the disk"
        ),
    }
}

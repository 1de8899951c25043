//! Rewinds files, and leaves the guest, if there is one, to go on with them.

use anyhow::{Context, Result, ensure};

use super::report::{Extent, RewindOptions, Rewound, UNFINISHED, name_some, target};
use crate::container::{ContainerData, ContainerInfo, Locked};
use crate::undo::live::LiveContainer;
use crate::undo::review::{self, ReviewStore};
use crate::undo::snapshots::{Files, mounts_of, open_for_adding};
use crate::undo::store::{Snapshot, SnapshotStore, Unfinished};

/// Restores the writable mounts alone.
pub fn rewind_mounts(live: LiveContainer<'_>, options: RewindOptions<'_>) -> Result<Rewound> {
    let mut store = open_for_adding(live)?;
    let (snapshot, mounts) = (target(&store, options.label)?, mounts_of(&live)?);
    let files = Files::mounts_of(live, &mounts);
    store.set_mounts(mounts);
    rewind_under_guest(live, &mut store, &snapshot, (&files, Extent::Mounts), options)
}

pub(super) fn rewind_under_guest(
    live: LiveContainer<'_>,
    store: &mut SnapshotStore,
    snapshot: &Snapshot,
    files: (&Files<'_>, Extent),
    options: RewindOptions<'_>,
) -> Result<Rewound> {
    let _guard = live.pause_guest()?;
    rewind_paused(live, store, snapshot, files, options)
}

pub(super) fn rewind_paused(
    live: LiveContainer<'_>,
    store: &mut SnapshotStore,
    snapshot: &Snapshot,
    files: (&Files<'_>, Extent),
    options: RewindOptions<'_>,
) -> Result<Rewound> {
    let mut rewound = rewind(store, snapshot, files, options, Some(live))?;
    if !options.is_dry {
        rewound.make_room(store, &live.record.settings)?;
    }
    Ok(rewound)
}

/// Restores the writable mounts of a container that has stopped or been removed.
pub fn rewind_stopped_mounts(
    data: &Locked<ContainerData>,
    info: &ContainerInfo,
    options: RewindOptions<'_>,
) -> Result<Rewound> {
    let mut store = SnapshotStore::open(data.path())?;
    let snapshot = target(&store, options.label)?;
    let files = Files::left_by(data, info, &store)?;
    rewind_stopped(data, &mut store, &snapshot, (&files, Extent::Mounts), options)
}

pub(super) fn rewind_stopped(
    data: &Locked<ContainerData>,
    store: &mut SnapshotStore,
    snapshot: &Snapshot,
    files: (&Files<'_>, Extent),
    options: RewindOptions<'_>,
) -> Result<Rewound> {
    if !options.is_dry {
        ReviewStore(data).reopen()?;
    }
    let rewound = rewind(store, snapshot, files, options, None)?;
    if !options.is_dry {
        store.sweep()?;
        store.close_log()?;
    }
    Ok(rewound)
}

/// The guest of `running` is paused.
fn rewind(
    store: &mut SnapshotStore,
    snapshot: &Snapshot,
    (files, extent): (&Files<'_>, Extent),
    options: RewindOptions<'_>,
    running: Option<LiveContainer<'_>>,
) -> Result<Rewound> {
    let mut rewound = Rewound::new(store, snapshot, extent, files.rewind(store, snapshot, None)?)?;
    let (missing, has_steps) = (&rewound.plan.missing, !rewound.plan.steps.is_empty());
    if !missing.is_empty() {
        let cause = format!(
            "{} mounted from what has been removed or moved, or from what only the running \
             container can reach",
            name_some(missing)
        );
        ensure!(
            has_steps,
            "nothing was changed, since {cause}; put it back, or start the container"
        );
        rewound.warnings.push(format!("some files are left out, since {cause}"));
    }
    if options.is_dry {
        return Ok(rewound);
    }
    rewound.refuse_conflicts(options.force)?;

    let files_of = Some(snapshot.label.clone());
    let earlier = store.unfinished().filter(|it| it.files_of == files_of).cloned();
    store.set_unfinished(earlier.clone());
    let mut arrival = None;
    if has_steps {
        let (log, start) = store.begin_segment()?;
        // Now, so that the log stays in order even if this command is killed.
        let (next_log, next) = store.begin_segment()?;
        if let Some(container) = running {
            let segment = store.for_server(next_log, &container.record.settings);
            container.machine()?.record(Some(&segment))?;
        }
        if !options.skips_saving {
            let mut saved = store.automatic_snapshot(start, &snapshot.label);
            saved.is_project_only = snapshot.is_project_only;
            match earlier {
                Some(_) => rewound.note_second_save(&saved.label),
                None => {
                    store.set_unfinished(Some(Unfinished { saved: saved.label.clone(), files_of }))
                }
            }
            store.add_files(saved, store.pending().cloned())?;
        }
        files.rewind(store, snapshot, Some(log)).context(UNFINISHED)?;
        let is_exact = rewound.plan.conflicts.is_empty() && rewound.plan.missing.is_empty();
        arrival = is_exact.then_some(next.at(review::now()));
    }
    store.return_to(&snapshot.label, arrival);
    rewound.finish(store).map(|()| rewound)
}

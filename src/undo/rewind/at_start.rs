//! Has a stopped container rewind when it is next started.

use anyhow::{Result, ensure};

use super::report::{Extent, RewindOptions, Rewound, Saved, target};
use crate::container::{ContainerData, Locked};
use crate::fs::undo_log::RewindPlan;
use crate::undo::store::{PendingStart, SnapshotStore};

/// Has a stopped container rewind when it next starts.
pub fn rewind_at_start(
    data: &Locked<ContainerData>,
    options: RewindOptions<'_>,
) -> Result<Rewound> {
    let mut store = SnapshotStore::open(data.path())?;
    let snapshot = target(&store, options.label)?;
    ensure!(
        snapshot.has_memory(),
        "{:?} has files and no memory; start the container first, or add --files-only to \
         restore its mounts alone",
        snapshot.label
    );
    let has_begun = store.pending().is_some_and(|pending| pending.has_begun);
    let is_suspended = |it: &PendingStart| store.find(&it.label).is_ok_and(|it| it.log.is_none());
    ensure!(
        !store.pending().is_some_and(is_suspended),
        "the container is suspended; start it first"
    );
    let RewindOptions { force, skips_saving, .. } = options;
    let label = snapshot.label.clone();
    store.set_pending(Some(PendingStart {
        label,
        force,
        has_begun,
        skips_saving,
        is_copy: false,
    }))?;
    let mut rewound = Rewound::new(&store, &snapshot, Extent::NextStart, RewindPlan::default())?;
    rewound.saved = (!skips_saving && !has_begun)
        .then(|| Saved { label: store.next_automatic_label(), has_memory: false });
    Ok(rewound)
}

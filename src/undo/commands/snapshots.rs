//! Taking, listing, removing, comparing and rewinding to snapshots.

use anyhow::{Result, ensure};

use crate::fs::TreePath;
use crate::sandboxes;
use crate::undo::named::NamedContainer;
use crate::undo::rewind::{self, RewindOptions, Rewound};
use crate::undo::snapshots::{self, Comparison};
use crate::undo::store::{Snapshot, SnapshotStore};

/// A container's snapshots, and the disk space that they take.
pub struct Listing {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    /// `None` if no snapshot needs the undo log.
    pub usage: Option<DiskUsage>,
}

/// The disk space that snapshots take, in bytes.
pub struct DiskUsage {
    pub total: u64,
    pub log: u64,
    /// Known only while the container runs.
    pub limit: Option<u64>,
}

/// Returns the snapshot's label.
pub fn take(named: &NamedContainer, label: Option<&str>, may_replace: bool) -> Result<String> {
    Ok(snapshots::take(named.running()?, label, may_replace)?.label)
}

/// Removes these snapshots, or all.
pub fn remove(named: &NamedContainer, labels: Option<&[String]>) -> Result<()> {
    snapshots::remove(&named.data, named.live(), labels)
}

pub fn list(named: &NamedContainer) -> Result<Listing> {
    let store = SnapshotStore::open(named.data.path())?;
    let limit = named.container.as_ref().map(|it| it.record.settings.snapshot_limit_mib);
    let limit = limit.map(|mib| u64::from(mib) << 20);
    let usage =
        store.needs_log().then(|| DiskUsage { total: store.size(), log: store.log_size(), limit });
    Ok(Listing { snapshots: store.snapshots().to_vec(), usage })
}

/// Rewinds memory, processes and files. A stopped container does so when it is next started.
pub fn rewind(named: &NamedContainer, options: RewindOptions<'_>) -> Result<Rewound> {
    if let Some(live) = named.live() {
        return rewind::rewind(live, options);
    }
    ensure!(
        !sandboxes::stopped::is_removed(&named.info),
        "the container has been removed, and its rootfs with it; add --files-only to restore its \
         writable mounts"
    );
    ensure!(
        !options.is_dry,
        "the rootfs can be examined only while the container runs; start it, or add --files-only"
    );
    rewind::rewind_at_start(&named.data, options)
}

/// Restores the writable mounts alone, of a container that runs, has stopped or has been removed.
pub fn rewind_mounts(named: &NamedContainer, options: RewindOptions<'_>) -> Result<Rewound> {
    match named.live() {
        Some(live) => rewind::rewind_mounts(live, options),
        None => rewind::rewind_stopped_mounts(&named.data, &named.info, options),
    }
}

/// Finds the paths that the guest has changed between two snapshots, or between `from` and now,
/// and for which `is_wanted`. That runs in a jail, and can open no file.
pub(super) fn compare(
    named: &NamedContainer,
    from: &str,
    to: Option<&str>,
    is_wanted: &dyn Fn(&TreePath) -> bool,
) -> Result<Comparison> {
    snapshots::compare(&named.data, (&named.info, named.live()), (from, to), is_wanted)
}

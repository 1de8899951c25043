//! Taking, listing, removing, comparing and rewinding to snapshots.

use anyhow::{Result, ensure};

use super::Subject;
use crate::container::{Comparison, RewindOptions, Rewound};
use crate::fs::TreePath;
use crate::host::census;
use crate::snapshot::{Snapshot, SnapshotStore};

pub struct Listing {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    /// `None` if no snapshot needs the undo log.
    pub usage: Option<Usage>,
}

/// In bytes.
pub struct Usage {
    pub total: u64,
    pub log: u64,
    /// Known only while the container runs.
    pub limit: Option<u64>,
}

/// Returns the snapshot's label.
pub fn take(subject: &Subject, label: Option<&str>, may_replace: bool) -> Result<String> {
    Ok(subject.running()?.snapshot(label, may_replace)?.label)
}

/// Removes these snapshots, or all.
pub fn remove(subject: &Subject, labels: Option<&[String]>) -> Result<()> {
    subject.kept.remove_snapshots(labels)
}

pub fn list(subject: &Subject) -> Result<Listing> {
    let shelf = SnapshotStore::open(subject.kept.path())?;
    let limit = subject.container.as_ref().map(|it| it.record.settings.snapshot_limit_mib);
    let limit = limit.map(|mib| u64::from(mib) << 20);
    let usage =
        shelf.needs_log().then(|| Usage { total: shelf.size(), log: shelf.log_size(), limit });
    Ok(Listing { snapshots: shelf.points().to_vec(), usage })
}

/// Rewinds memory, processes and files. A stopped container does so when it is next started.
pub fn rewind(subject: &Subject, options: RewindOptions<'_>) -> Result<Rewound> {
    if let Some(container) = &subject.container {
        return container.rewind(options);
    }
    ensure!(
        !census::kept::is_removed(&subject.label),
        "the container has been removed, and its rootfs with it; add --files-only to restore its \
         writable mounts"
    );
    ensure!(
        !options.is_dry,
        "the rootfs can be examined only while the container runs; start it, or add --files-only"
    );
    subject.kept.rewind_at_start(options)
}

/// Restores the writable mounts alone, of a container that runs, has stopped or has been removed.
pub fn rewind_mounts(subject: &Subject, options: RewindOptions<'_>) -> Result<Rewound> {
    match &subject.container {
        Some(container) => container.rewind_mounts(options),
        None => subject.kept.rewind_mounts(&subject.label, options),
    }
}

/// Finds the paths that the guest has changed between two snapshots, or between `from` and now,
/// and for which `is_wanted`. That runs in a jail, and can open no file.
pub fn compare(
    subject: &Subject,
    from: &str,
    to: Option<&str>,
    is_wanted: &dyn Fn(&TreePath) -> bool,
) -> Result<Comparison> {
    subject.kept.compare((&subject.label, subject.container.as_ref()), (from, to), is_wanted)
}

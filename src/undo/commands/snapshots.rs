//! Taking, listing, removing, comparing and rewinding to snapshots.

use anyhow::{Result, bail, ensure};

use crate::container::Status;
use crate::fs::TreePath;
use crate::sandboxes::{self, Sandbox};
use crate::undo::named::{NamedContainer, Search};
use crate::undo::review::ReviewStore;
use crate::undo::rewind::{self, RewindOptions, Rewound};
use crate::undo::snapshots::{self, Comparison};
use crate::undo::store::{Snapshot, SnapshotStore};

/// A container's snapshots, and the disk space that they take.
pub struct Listing {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    /// `None` if no snapshot needs the undo log.
    pub usage: Option<DiskUsage>,
    pub warnings: Vec<String>,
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
    Ok(Listing { snapshots: store.snapshots().to_vec(), usage, warnings: turn_warnings(&store) })
}

/// Rewinds memory, processes and files. A stopped container does so when it is next started.
pub fn rewind(named: &NamedContainer, options: RewindOptions<'_>) -> Result<Rewound> {
    if is_project_only(named, options)? {
        return rewind::rewind_project(&named.data, named.live(), options);
    }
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
        live if is_project_only(named, options)? => {
            rewind::rewind_project(&named.data, live, options)
        }
        Some(live) => rewind::rewind_mounts(live, options),
        None => rewind::rewind_stopped_mounts(&named.data, &named.info, options),
    }
}

/// Takes the project's files back by one turn. A guest that runs goes on with them.
pub fn undo(named: &NamedContainer, options: RewindOptions<'_>) -> Result<Rewound> {
    let mut rewound = rewind::undo(&named.data, named.live(), options)?;
    let store = SnapshotStore::open(named.data.path())?;
    rewound.warnings.extend(turn_warnings(&store));
    let turn = store.find(&rewound.label).ok();
    let taken = turn.and_then(|turn| humantime::parse_rfc3339(&turn.created).ok());
    if taken.is_some() && ReviewStore(&named.data).last_accept() >= taken {
        rewound.warnings.push(format!(
            "what you have accepted since stays in your folder; `agentvm accept --undo {}` takes that back",
            named.info.name
        ));
    }
    Ok(rewound)
}

/// The name of the sandbox that `undo` means if it is given none.
pub fn only_one_with_turns(search: &Search) -> Result<String> {
    let has_turns = |it: &&Sandbox| {
        it.container.status() != Status::Stopped && it.container.record.settings.snapshots_turns()
    };
    let names: Vec<_> = search.sandboxes.iter().filter(has_turns).map(|it| &*it.name).collect();
    match names[..] {
        [name] => Ok(name.into()),
        [] => bail!("no running sandbox has turn snapshots; name one from `agentvm ls --all`"),
        _ => bail!("several sandboxes have turn snapshots; name one of {}", names.join(", ")),
    }
}

fn is_project_only(named: &NamedContainer, options: RewindOptions<'_>) -> Result<bool> {
    let store = SnapshotStore::open(named.data.path())?;
    Ok(options.label.is_some_and(|label| store.find(label).is_ok_and(|it| it.is_project_only)))
}

fn turn_warnings(store: &SnapshotStore) -> Vec<String> {
    let text = "the latest turns have no snapshots of their own, since an older snapshot keeps \
                the undo log from being freed; remove that with `agentvm snapshot --rm`";
    store.has_skipped_turns().then(|| text.into()).into_iter().collect()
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

//! `prune`, which removes what is kept of containers that are not running.

use std::path::Path;

use anyhow::Result;

use crate::container::{ContainerData, ContainerInfo};
use crate::engine::{self, Presence};
use crate::host::census;

/// What became of one kind of thing in a container's folder.
pub enum Pruned {
    Removed(Thing),
    /// Only `force` removes it.
    Kept(Thing),
    /// The engine cannot tell whether the container is gone, so nothing was touched.
    Unknown(anyhow::Error),
    /// The image of a copy that is gone, and why the engine still has it.
    ImageStays(anyhow::Error),
}

#[derive(Clone, Copy)]
pub enum Thing {
    Snapshots,
    Edits,
    /// What `accept --undo` or `discard --undo` needs.
    UndoRecord,
    AuditLog,
    Image,
}

/// Prunes the containers that had this name, or all. Without `force`, it loses no work.
/// Each step is reported as it is done, so that a later failure hides none.
pub fn prune(
    data_dir: &Path,
    name: Option<&str>,
    force: bool,
    mut report: impl FnMut(&ContainerInfo, Pruned) -> Result<()>,
) -> Result<()> {
    let all = match name {
        Some(name) => census::kept::find(data_dir, name)?,
        None => ContainerData::all(data_dir),
    };
    for (kept, label) in all {
        // Before the lock is taken, since the engine may be waiting for a start that needs it.
        let presence = engine::of(&label).map(|engine| engine.exists(&label));
        let _lock = kept.lock()?;
        if kept.live_container().is_some() {
            continue;
        }
        let mut report = |pruned| report(&label, pruned);
        let is_gone = matches!(presence, Some(Presence::Gone));
        // With no engine, a container is only its id, and a new one that takes it starts afresh.
        let can_start_again = !is_gone && (presence.is_some() || label.id.is_generated());
        if let Some(Presence::Unknown(cause)) = presence.filter(|_| !force) {
            kept.remove_if_empty();
            if kept.exists() {
                report(Pruned::Unknown(cause))?;
            }
            continue;
        }
        prune_work(&kept, is_gone, force, &mut report)?;
        if is_gone {
            prune_image(&kept, &label, &mut report)?;
        }
        // Whoever resumes it, or reviews its edits, will want to know what it did.
        if kept.audit_folder().exists() && !kept.has_work() {
            kept.remove_audit()?;
            report(Pruned::Removed(Thing::AuditLog))?;
        }
        // A container that can run again must find its `deny` rules, and a snapshot its CA.
        if !can_start_again && kept.holds_only(&kept.policy_folder()) {
            kept.remove_policy()?;
        }
        kept.remove_if_empty();
    }
    Ok(())
}

type Report<'a> = &'a mut dyn FnMut(Pruned) -> Result<()>;

fn prune_work(kept: &ContainerData, is_gone: bool, force: bool, report: Report<'_>) -> Result<()> {
    if kept.has_snapshots() && (force || is_gone) {
        kept.remove_snapshots(None)?;
        report(Pruned::Removed(Thing::Snapshots))?;
    } else if kept.has_snapshots() {
        report(Pruned::Kept(Thing::Snapshots))?;
    }
    if force && kept.has_review() {
        return kept.remove_review().and_then(|()| report(Pruned::Removed(Thing::Edits)));
    }
    kept.close_settled_reviews()?;
    if kept.has_review() {
        return report(Pruned::Kept(Thing::Edits));
    }
    // All that can be left is the means to undo the last `accept` or `discard`.
    if (force || is_gone) && kept.has_review_folder() {
        let can_undo = kept.has_undo_record();
        kept.remove_review()?;
        if can_undo {
            report(Pruned::Removed(Thing::UndoRecord))?;
        }
    }
    Ok(())
}

fn prune_image(kept: &ContainerData, label: &ContainerInfo, report: Report<'_>) -> Result<()> {
    let client = engine::of(label).and_then(|engine| engine.client());
    let Some((client, image)) = client.zip(kept.fork_image()?) else { return Ok(()) };
    match client.remove_image(&image) {
        Ok(()) => kept.forget_origin().and_then(|()| report(Pruned::Removed(Thing::Image))),
        Err(cause) => report(Pruned::ImageStays(cause)),
    }
}

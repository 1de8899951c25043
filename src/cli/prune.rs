//! `agentvm prune`: removes what stopped containers have left on the disk.

use agentvm_sys::errors::one_line;
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::output::print_value;
use super::{Globals, figures, print};
use crate::container::ContainerInfo;
use crate::private::Use;
use crate::undo::commands::prune::{DiskChoice, Leftover, Pruned, PrunedDisk, prune, prune_disks};

/// The arguments of `agentvm prune`.
#[derive(Debug, Args)]
pub struct Prune {
    /// Also remove unreviewed edits, private folders, and the snapshots of containers that could start again
    #[arg(short, long)]
    force: bool,
    /// Remove the private folders that no container is using, and nothing else
    #[arg(long, conflicts_with = "force")]
    private: bool,
    /// With --private, only list them with their sizes
    #[arg(long, requires = "private")]
    dry_run: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Only this container's
    pub name: Option<String>,
}

impl Prune {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let (data_dir, mut steps) = (globals.data_dir()?, Vec::new());
        let mut report = |line: String, json: Value| {
            if !self.json {
                return print(line);
            }
            steps.push(json);
            Ok(())
        };
        let (name, mut outcome) = (self.name.as_deref(), Ok(()));
        if !self.private {
            outcome = prune(&data_dir, name, self.force, |info, pruned| {
                report(describe(&info.name, &pruned), to_json(info, pruned))
            });
        }
        let choice = match (self.dry_run, self.private || self.force) {
            (true, _) => DiskChoice::Nothing,
            (_, true) => DiskChoice::All,
            _ => DiskChoice::Orphaned,
        };
        let outcome = outcome.and_then(|()| {
            prune_disks(&data_dir, name, choice, |it| report(describe_disk(&it), disk_to_json(&it)))
        });
        // A failure must not hide what was removed before it.
        if self.json { print_value(&steps).and(outcome) } else { outcome }
    }
}

fn to_json(info: &ContainerInfo, pruned: Pruned) -> Value {
    let (thing, is_removed, cause) = match pruned {
        Pruned::Removed(thing) => (Some(thing), true, None),
        Pruned::Kept(thing) => (Some(thing), false, None),
        Pruned::Unknown(cause) => (None, false, Some(cause)),
        Pruned::ImageStays(cause) => (Some(Leftover::Image), false, Some(cause)),
    };
    let kind = thing.map_or("everything", |thing| match thing {
        Leftover::Snapshots => "snapshots",
        Leftover::Edits => "edits",
        Leftover::UndoRecord => "undo-record",
        Leftover::AuditLog => "audit-log",
        Leftover::Image => "image",
    });
    let reason = cause.as_ref().map(one_line);
    json!({"name": info.name, "id": info.id, "kind": kind, "removed": is_removed, "reason": reason})
}

fn why_kept(pruned: &PrunedDisk<'_>) -> Option<String> {
    let user = &pruned.disk.description.user.name;
    pruned.used_by.map(|used_by| match used_by {
        Use::Running => format!("{user} is using them"),
        Use::Snapshots => format!("the snapshots of {user} need them"),
    })
}

fn disk_to_json(pruned: &PrunedDisk<'_>) -> Value {
    let user = &pruned.disk.description.user;
    json!({
        "name": user.name,
        "id": user.id,
        "kind": "private-folders",
        "removed": pruned.is_removed,
        "reason": why_kept(pruned),
        "project": pruned.disk.project(),
        "size_bytes": pruned.size,
    })
}

fn describe_disk(pruned: &PrunedDisk<'_>) -> String {
    let user = || pruned.disk.description.user.name.clone();
    let owner = pruned.disk.project().map_or_else(user, |path| path.display().to_string());
    let subject = format!("the private folders of {owner} ({})", figures::size(pruned.size));
    match why_kept(pruned) {
        _ if pruned.is_removed => format!("removed {subject}"),
        Some(reason) => format!("kept {subject}; {reason}"),
        None => format!("kept {subject}; `agentvm prune --private` removes them"),
    }
}

fn describe(name: &str, pruned: &Pruned) -> String {
    let noun = |thing: &Leftover| match thing {
        Leftover::Snapshots => "snapshots",
        Leftover::Edits => "unreviewed edits",
        Leftover::UndoRecord => "files kept for --undo",
        Leftover::AuditLog => "audit log",
        Leftover::Image => "image",
    };
    match pruned {
        Pruned::Removed(thing) => format!("removed the {} of {name}", noun(thing)),
        Pruned::Kept(thing) => format!("kept the {} of {name}; --force removes them", noun(thing)),
        Pruned::Unknown(cause) => format!(
            "kept everything of {name}, which may still exist: {}; --force prunes it anyway",
            one_line(cause)
        ),
        Pruned::ImageStays(cause) => format!("kept the image of {name}: {}", one_line(cause)),
    }
}

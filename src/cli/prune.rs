//! `agentvm prune`: removes what stopped containers have left on the disk.

use agentvm_sys::errors::one_line;
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::output::print_value;
use super::{Globals, print};
use crate::container::ContainerInfo;
use crate::undo::commands::prune::{Leftover, Pruned, prune};

/// The arguments of `agentvm prune`.
#[derive(Debug, Args)]
pub struct Prune {
    /// Also remove unreviewed edits, and the snapshots of containers that could start again
    #[arg(short, long)]
    force: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Only this container's
    pub name: Option<String>,
}

impl Prune {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let (data_dir, mut steps) = (globals.data_dir()?, Vec::new());
        let outcome = prune(&data_dir, self.name.as_deref(), self.force, |info, pruned| {
            if !self.json {
                return print(describe(&info.name, pruned));
            }
            steps.push(to_json(info, pruned));
            Ok(())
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

fn describe(name: &str, pruned: Pruned) -> String {
    let noun = |thing| match thing {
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
            one_line(&cause)
        ),
        Pruned::ImageStays(cause) => format!("kept the image of {name}: {}", one_line(&cause)),
    }
}

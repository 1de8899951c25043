//! `agentvm prune`: removes what stopped containers have left on the disk.

use agentvm_sys::errors::one_line;
use anyhow::Result;
use clap::Args;

use super::{Globals, print};
use crate::undo::commands::prune::{Leftover, Pruned, prune};

/// The arguments of `agentvm prune`.
#[derive(Debug, Args)]
pub struct Prune {
    /// Also remove unreviewed edits, and the snapshots of containers that could start again
    #[arg(short, long)]
    force: bool,
    /// Only this container's
    name: Option<String>,
}

impl Prune {
    pub fn run(self, globals: &Globals) -> Result<()> {
        prune(&globals.data_dir()?, self.name.as_deref(), self.force, |info, pruned| {
            print(describe(&info.name, pruned))
        })
    }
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

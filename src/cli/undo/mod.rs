//! The commands of `docs/undo.md` and `docs/review.md`. They are for people, and take a container's name.

mod copies;
mod decide;
mod diff;
mod review;
mod selection;
mod snapshots;

use std::io::Write;

use anyhow::{Context, Result};
use clap::Subcommand;

use super::Globals;

/// The commands for snapshots, copies and review.
#[derive(Debug, Subcommand)]
pub enum Command {
    /// Apply a container's edits under review to the host's folder
    Accept(review::Accept),
    /// Print a container's edits under review, as a patch
    Diff(diff::Diff),
    /// Drop a container's edits under review
    Discard(review::Discard),
    /// Start a copy of a running container, with its processes
    Fork(copies::Fork),
    /// Bring the host's newer work into a container's folders under review
    Refresh(review::Refresh),
    /// Show what a container changed and what was blocked, and ask what to do
    Review(decide::Review),
    /// Put a container's memory, processes and files back as a snapshot has them
    Rewind(snapshots::Rewind),
    /// Save a running container's state to rewind to, or remove snapshots
    Snapshot(snapshots::Snapshot),
    /// List a container's snapshots
    Snapshots(snapshots::List),
    /// Stop a container, so that its processes go on when it is next started
    Suspend(copies::Suspend),
}

impl Command {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let (verb, name, outcome) = match &self {
            Self::Accept(it) => ("accept the edits of", &it.selection.name, it.run(globals)),
            Self::Diff(it) => ("show the edits of", &it.selection.name, it.run(globals)),
            Self::Discard(it) => ("discard the edits of", &it.selection.name, it.run(globals)),
            Self::Fork(it) => ("fork", &it.name, it.run(globals)),
            Self::Refresh(it) => ("refresh", &it.name, it.run(globals)),
            Self::Review(it) => ("review", &it.name, it.run(globals)),
            Self::Rewind(it) => ("rewind", &it.name, it.run(globals)),
            Self::Snapshot(it) if it.rm => ("remove snapshots of", &it.name, it.remove(globals)),
            Self::Snapshot(it) => ("snapshot", &it.name, it.take(globals)),
            Self::Snapshots(it) => ("list the snapshots of", &it.name, it.run(globals)),
            Self::Suspend(it) => ("suspend", &it.name, it.run(globals)),
        };
        outcome.with_context(|| format!("cannot {verb} {name}"))
    }
}

/// Tells the user something that is no part of the command's output.
fn remark(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{}", agentvm_sys::errors::printable(&text.to_string()));
}

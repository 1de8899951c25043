//! The commands of `docs/undo.md` and `docs/review.md`. They are for people, and take a container's name.

mod copies;
mod decide;
mod diff;
mod review;
mod selection;
mod snapshots;

use anyhow::{Context, Result};
use clap::Subcommand;

use super::Globals;
use super::output::remark;
use crate::fs::TreePath;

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
    /// Take a project's files back by one of the agent's turns
    Undo(snapshots::Undo),
}

impl Command {
    /// Has `undo` with no name mean the sandbox that `launch` made here, and returns that name.
    pub fn imply_name(&mut self) -> Result<Option<String>> {
        let Self::Undo(snapshots::Undo { name: name @ None, .. }) = self else { return Ok(None) };
        *name = crate::launch::state::of_current_folder()?;
        Ok(name.clone())
    }

    /// What the command does, for its errors, and the container that it names.
    pub fn verb_and_name(&self) -> (&'static str, Option<&str>) {
        let (verb, name) = match self {
            Self::Accept(it) if it.undo => ("undo the last accept of", &it.selection.name),
            Self::Discard(it) if it.undo => ("undo the last discard of", &it.selection.name),
            Self::Accept(it) => ("accept the edits of", &it.selection.name),
            Self::Diff(it) => ("show the edits of", &it.selection.name),
            Self::Discard(it) => ("discard the edits of", &it.selection.name),
            Self::Fork(it) => ("fork", &it.name),
            Self::Refresh(it) => ("refresh", &it.name),
            Self::Review(it) => ("review", &it.name),
            Self::Rewind(it) => ("rewind", &it.name),
            Self::Snapshot(it) if it.rm => ("remove snapshots of", &it.name),
            Self::Snapshot(it) => ("snapshot", &it.name),
            Self::Snapshots(it) => ("list the snapshots of", &it.name),
            Self::Suspend(it) => ("suspend", &it.name),
            Self::Undo(it) => return ("undo a turn of", it.name.as_deref()),
        };
        (verb, Some(name))
    }

    pub fn run(self, globals: &Globals) -> Result<()> {
        let outcome = match &self {
            Self::Accept(it) => it.run(globals),
            Self::Diff(it) => it.run(globals),
            Self::Discard(it) => it.run(globals),
            Self::Fork(it) => it.run(globals),
            Self::Refresh(it) => it.run(globals),
            Self::Review(it) => it.run(globals),
            Self::Rewind(it) => it.run(globals),
            Self::Snapshot(it) if it.rm => it.remove(globals),
            Self::Snapshot(it) => it.take(globals),
            Self::Snapshots(it) => it.run(globals),
            Self::Suspend(it) => it.run(globals),
            Self::Undo(it) => it.run(globals),
        };
        let (verb, name) = self.verb_and_name();
        outcome.with_context(|| format!("cannot {verb} {}", name.unwrap_or("the sandbox")))
    }
}

/// A path as JSON has it, without the quoting that it gets on a terminal.
fn path_text(path: &TreePath) -> String {
    String::from_utf8_lossy(path.as_bytes()).into_owned()
}

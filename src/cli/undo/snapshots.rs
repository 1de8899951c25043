//! `snapshot`, `snapshots` and `rewind`.

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;

use super::remark;
use crate::cli::figures::{counted, size};
use crate::cli::{Globals, print, print_json, print_lines, table};
use crate::container::{Conflicts, Kept};
use crate::fs::undo::{Action, Survey};
use crate::host::census;
use crate::snapshot::Shelf;
use crate::undo::Subject;

#[derive(Debug, Args)]
pub struct Snapshot {
    /// Take the place of a snapshot that has this label
    #[arg(long, conflicts_with = "rm")]
    replace: bool,
    /// Remove the snapshots with these labels
    #[arg(long, aliases = ["remove", "delete"])]
    pub rm: bool,
    /// With --rm, remove all of them
    #[arg(long, requires = "rm", conflicts_with = "label")]
    all: bool,
    /// The container's name or id
    pub name: String,
    /// What to call the snapshot [default: the next number]
    label: Vec<String>,
}

impl Snapshot {
    pub fn take(&self, globals: &Globals) -> Result<()> {
        ensure!(self.label.len() < 2, "a snapshot has one label; put one with spaces in quotes");
        let subject = Subject::find(globals.search()?, &self.name, Kept::has_snapshots)?;
        let point =
            subject.running()?.snapshot(self.label.first().map(|it| &**it), self.replace)?;
        print(point.label)
    }

    pub fn remove(&self, globals: &Globals) -> Result<()> {
        ensure!(self.all || !self.label.is_empty(), "name their labels, or add --all");
        let subject = Subject::find(globals.search()?, &self.name, Kept::has_snapshots)?;
        subject.kept.remove_snapshots((!self.all).then_some(&self.label))
    }
}

#[derive(Debug, Args)]
pub struct List {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// The container's name or id
    pub name: String,
}

impl List {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let subject = Subject::find(globals.search()?, &self.name, Kept::has_snapshots)?;
        let shelf = Shelf::open(subject.kept.path())?;
        let points = shelf.points().iter();
        if self.json {
            let rows = points
                .map(|it| json!({"label": it.label, "time": it.created, "size_bytes": it.size}));
            return print_json(&serde_json::to_string_pretty(&rows.collect::<Vec<_>>())?);
        }
        let rows = points.map(|it| [it.label.clone(), it.created.clone(), size(it.size)]);
        print_lines(table::render(["LABEL", "TIME", "SIZE"], rows))?;
        if shelf.needs_log() {
            let limit = subject.container.as_ref().map(|it| it.record.settings.snapshot_limit_mib);
            let limit = limit.map(|mib| format!(" of {}", size(u64::from(mib) << 20)));
            let (all, log) = (size(shelf.size()), size(shelf.log_size()));
            remark(format_args!(
                "{all}{} in use, with {log} of undo log",
                limit.unwrap_or_default()
            ));
        }
        Ok(())
    }
}

#[derive(Debug, Args)]
pub struct Rewind {
    /// List what would be undone, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Also undo the paths that were changed from outside too, and lose those changes
    #[arg(long)]
    force: bool,
    /// The container's name or id
    pub name: String,
    /// The snapshot [default: the newest]
    label: Option<String>,
}

impl Rewind {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let subject = Subject::find(globals.search()?, &self.name, Kept::has_snapshots)?;
        let Some(container) = &subject.container else { return self.schedule(&subject) };
        let outcome = container.rewind(self.label.as_deref(), self.force, self.dry_run);
        if let Some(Conflicts(paths)) = outcome.as_ref().err().and_then(|it| it.downcast_ref()) {
            paths.iter().try_for_each(|path| print(format_args!("conflict /{path}")))?;
        }
        let (label, Survey { steps, conflicts }) = outcome?;
        let (name, paths) = (&self.name, counted(steps.len(), "path"));
        if !self.dry_run {
            return print(format_args!(
                "rewound {name} to {label}: its memory, its processes and {paths}"
            ));
        }
        for (path, action) in &steps {
            let verb = match action {
                Action::Remove => "remove",
                Action::Restore => "restore",
                Action::Revert | Action::Replace => "revert",
            };
            print(format_args!("{verb:8} /{path}"))?;
        }
        conflicts.iter().try_for_each(|path| print(format_args!("conflict /{path}")))?;
        ensure!(self.force || conflicts.is_empty(), Conflicts(conflicts));
        print(format_args!("would rewind {name} to {label}: its memory, its processes and {paths}"))
    }

    fn schedule(&self, subject: &Subject) -> Result<()> {
        ensure!(
            !census::kept::is_removed(&subject.label),
            "it has been removed, and its files with it"
        );
        ensure!(!self.dry_run, "its files can be examined only while it runs; start it first");
        let label = subject.kept.rewind_at_start(self.label.as_deref(), self.force)?;
        print(format_args!(
            "{} is stopped, and will rewind to {label} when it is started",
            self.name
        ))
    }
}

//! `snapshot`, `snapshots`, `undo` and `rewind`.

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;

use super::{path_text, remark};
use crate::cli::figures::{counted, size};
use crate::cli::output::print_value;
use crate::cli::{Globals, print, print_json, print_lines, table};
use crate::fs::TreePath;
use crate::fs::undo_log::{Action, RewindPlan, Summary};
use crate::undo::NamedContainer;
use crate::undo::commands::snapshots::{self, DiskUsage, Listing};
use crate::undo::rewind::{Conflicts, Extent, RewindOptions, Rewound, Saved};
use crate::undo::store::Turn;

/// The arguments of `agentvm snapshot`.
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
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name or id
    pub name: String,
    /// What to call the snapshot [default: the next number]
    label: Vec<String>,
}

impl Snapshot {
    pub fn take(&self, globals: &Globals) -> Result<()> {
        ensure!(self.label.len() < 2, "a snapshot has one label; put one with spaces in quotes");
        let named = NamedContainer::find_for_snapshots(globals.search()?, &self.name)?;
        let label = snapshots::take(&named, self.label.first().map(|it| &**it), self.replace)?;
        if self.json { print_value(&json!({"label": label})) } else { print(label) }
    }

    pub fn remove(&self, globals: &Globals) -> Result<()> {
        ensure!(self.all || !self.label.is_empty(), "name their labels, or add --all");
        let named = NamedContainer::find_for_snapshots(globals.search()?, &self.name)?;
        // Snapshots that are too damaged to list can still be removed.
        let labels = || -> Vec<String> {
            let listed = snapshots::list(&named).map(|it| it.snapshots).unwrap_or_default();
            listed.into_iter().map(|it| it.label).collect()
        };
        let removed = if self.all && self.json { labels() } else { self.label.clone() };
        snapshots::remove(&named, (!self.all).then_some(&self.label))?;
        if self.json { print_value(&json!({"removed": removed})) } else { Ok(()) }
    }
}

/// The arguments of `agentvm snapshots`.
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
        let named = NamedContainer::find_for_snapshots(globals.search()?, &self.name)?;
        let Listing { snapshots, usage, warnings } = snapshots::list(&named)?;
        warnings.iter().for_each(|warning| remark(format_args!("warning: {warning}")));
        if self.json {
            let rows = snapshots.iter().map(|it| {
                json!({
                    "label": it.label,
                    "time": it.created,
                    "size_bytes": it.size,
                    "automatic": it.is_automatic,
                    "memory": it.has_memory(),
                    "turn": it.turn.as_ref().map(|turn| turn.number),
                    "changes": it.turn.as_ref().and_then(|turn| turn.changes.as_ref()),
                })
            });
            return print_json(&serde_json::to_string_pretty(&rows.collect::<Vec<_>>())?);
        }
        let rows = snapshots.iter().map(|it| {
            let size = if it.has_memory() { size(it.size) } else { "files only".into() };
            let changes = it.turn.as_ref().map(describe_turn).unwrap_or_default();
            [it.label.clone(), it.created.clone(), size, changes]
        });
        let changes = if snapshots.iter().any(|it| it.turn.is_some()) { "CHANGES" } else { "" };
        print_lines(table::render(["LABEL", "TIME", "SIZE", changes], rows))?;
        if let Some(DiskUsage { total, log, limit }) = usage {
            let limit = limit.map(|bytes| format!(" of {}", size(bytes)));
            let (all, log) = (size(total), size(log));
            remark(format_args!(
                "{all}{} in use, with {log} of undo log",
                limit.unwrap_or_default()
            ));
        }
        Ok(())
    }
}

/// Such as "1 added, 12 removed: /app/notes, /app/src".
fn describe_turn(turn: &Turn) -> String {
    const NAMED: usize = 3;
    let Some(Summary { added, modified, removed, paths, .. }) = &turn.changes else {
        return "the starting point".into();
    };
    let counts = [(added, "added"), (modified, "modified"), (removed, "removed")];
    let counts = counts.iter().filter(|(count, _)| **count > 0);
    let counts: Vec<_> = counts.map(|(count, change)| format!("{count} {change}")).collect();
    let names = paths.iter().take(NAMED).map(|it| &*it.path);
    let names: Vec<_> = names.chain((paths.len() > NAMED).then_some("...")).collect();
    if names.is_empty() {
        "none counted".into()
    } else {
        [counts.join(", "), names.join(", ")].join(": ")
    }
}

/// The arguments of `agentvm undo`.
#[derive(Debug, Args)]
pub struct Undo {
    /// List what would be undone, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Also undo the paths that were changed from outside too
    #[arg(long)]
    force: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name or id [default: this project's, or else the only running one with turns]
    pub name: Option<String>,
}

impl Undo {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let search = globals.search()?;
        let name = self.name.clone().map_or_else(|| snapshots::only_one_with_turns(&search), Ok)?;
        let named = NamedContainer::find_for_snapshots(search, &name)?;
        let Self { dry_run, force, json, .. } = *self;
        let rewind = Rewind { dry_run, force, json, name, ..Rewind::default() };
        rewind.report(snapshots::undo(&named, rewind.options()))
    }
}

/// The arguments of `agentvm rewind`.
#[derive(Debug, Default, Args)]
pub struct Rewind {
    /// List what would be undone, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Also undo the paths that were changed from outside too
    #[arg(long)]
    force: bool,
    /// Restore only the writable mounts, also of a stopped or removed container
    #[arg(long)]
    files_only: bool,
    /// Do not save the present state first. This is faster, and cannot be taken back
    #[arg(long)]
    no_save: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name or id
    pub name: String,
    /// The snapshot [default: the newest that you took]
    label: Option<String>,
}

impl Rewind {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let named = NamedContainer::find_for_snapshots(globals.search()?, &self.name)?;
        let rewind = if self.files_only { snapshots::rewind_mounts } else { snapshots::rewind };
        self.report(rewind(&named, self.options()))
    }

    fn options(&self) -> RewindOptions<'_> {
        RewindOptions {
            label: self.label.as_deref(),
            force: self.force,
            is_dry: self.dry_run,
            skips_saving: self.no_save,
        }
    }

    fn report(&self, outcome: Result<Rewound>) -> Result<()> {
        if self.json {
            return self.print_as_json(outcome);
        }
        if let Some(Conflicts(paths)) = outcome.as_ref().err().and_then(|it| it.downcast_ref()) {
            paths.iter().try_for_each(|path| print(format_args!("conflict /{path}")))?;
        }
        let Rewound { label, extent, plan, saved, warnings } = outcome?;
        let (name, paths) = (&self.name, counted(plan.steps.len(), "path"));
        let what = match extent {
            Extent::Everything | Extent::NextStart => {
                format!("its memory, its processes and {paths}")
            }
            Extent::Files => format!("{paths}, since that snapshot has no memory"),
            Extent::Mounts => format!("{paths} in its mounts"),
            Extent::Project => format!("{paths} in its project"),
        };
        let printed = if self.dry_run {
            self.print_steps(plan)
                .and_then(|()| print(format_args!("would rewind {name} to {label}: {what}")))
        } else if extent == Extent::NextStart {
            print(format_args!("{name} is stopped, and will rewind to {label} when it is started"))
        } else {
            print(format_args!("rewound {name} to {label}: {what}"))
        };
        warnings.iter().for_each(|warning| remark(format_args!("warning: {warning}")));
        printed?;
        saved.map_or(Ok(()), |saved| self.print_way_back(&saved, extent))
    }

    fn print_as_json(&self, outcome: Result<Rewound>) -> Result<()> {
        let absolute = |path: &TreePath| format!("/{}", path_text(path));
        if let Some(Conflicts(paths)) = outcome.as_ref().err().and_then(|it| it.downcast_ref()) {
            print_value(&json!({"conflicts": Vec::from_iter(paths.iter().map(absolute))}))?;
        }
        let Rewound { label, extent, plan, saved, warnings } = outcome?;
        let extent = match extent {
            Extent::Everything => "everything",
            Extent::Files => "files",
            Extent::Mounts => "mounts",
            Extent::Project => "project",
            Extent::NextStart => "next-start",
        };
        let steps = plan.steps.iter();
        let steps =
            steps.map(|(path, action)| json!({"path": absolute(path), "action": verb(action)}));
        print_value(&json!({
            "label": label,
            "extent": extent,
            "paths": Vec::from_iter(steps),
            "conflicts": Vec::from_iter(plan.conflicts.iter().map(absolute)),
            "saved": saved.map(|it| it.label),
            "warnings": warnings,
        }))?;
        let would_fail = self.dry_run && !self.force && !plan.conflicts.is_empty();
        ensure!(!would_fail, Conflicts(plan.conflicts));
        Ok(())
    }

    fn print_steps(&self, RewindPlan { steps, conflicts, .. }: RewindPlan) -> Result<()> {
        for (path, action) in &steps {
            print(format_args!("{:8} /{path}", verb(action)))?;
        }
        conflicts.iter().try_for_each(|path| print(format_args!("conflict /{path}")))?;
        ensure!(self.force || conflicts.is_empty(), Conflicts(conflicts));
        Ok(())
    }

    fn print_way_back(&self, Saved { label, has_memory }: &Saved, extent: Extent) -> Result<()> {
        let purpose = match (extent, has_memory) {
            (Extent::NextStart, _) => "to get its present files back after that",
            (Extent::Everything, false) => "to get its files back",
            _ => "to take this back",
        };
        let flag = if extent == Extent::Mounts { " --files-only" } else { "" };
        print(format_args!("{purpose}, run: agentvm rewind{flag} {} {label}", self.name))
    }
}

fn verb(action: &Action) -> &'static str {
    match action {
        Action::Remove => "remove",
        Action::Restore => "restore",
        Action::Revert | Action::Replace => "revert",
    }
}

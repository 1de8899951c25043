//! `diff`, and how changes are printed.

use std::io::{self, IsTerminal, Write};

use agentvm_sys::errors::printable;
use anyhow::Result;
use clap::{Args, ValueEnum};
use serde_json::json;

use super::selection::Selection;
use super::{path_text, remark};
use crate::cli::Globals;
use crate::cli::figures::counted;
use crate::cli::output::inert_json;
use crate::cli::pager::Pager;
use crate::fs::TreePath;
use crate::undo::NamedContainer;
use crate::undo::commands::review::{self, FileSummary, LeftOut, SnapshotDiff};
use crate::undo::review::patch::{FileDiff, Style};
use crate::undo::review::{CommittedPath, NewCommits};
use crate::undo::store::SnapshotStore;

/// The arguments of `agentvm diff`.
#[derive(Debug, Args)]
pub struct Diff {
    /// List the files, with how many lines each gains and loses
    #[arg(long)]
    stat: bool,
    /// Print the files and the commits as one JSON object
    #[arg(long, conflicts_with = "stat")]
    json: bool,
    /// Also show the files that git ignores
    #[arg(long)]
    ignored: bool,
    /// Show what has changed since this snapshot, anywhere in the container
    #[arg(long, value_name = "LABEL", conflicts_with = "ignored")]
    from: Option<String>,
    /// With --from, stop at this snapshot [default: now]
    #[arg(long, value_name = "LABEL", requires = "from")]
    to: Option<String>,
    /// When to use colours
    #[arg(long, value_name = "WHEN", default_value = "auto", default_missing_value = "always", num_args = 0..=1, require_equals = true)]
    color: When,
    /// Do not use a pager
    #[arg(long)]
    no_pager: bool,
    #[command(flatten)]
    pub selection: Selection,
}

/// The values of `--color`, which say when the output is coloured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum When {
    Auto,
    Always,
    Never,
}

impl When {
    pub(super) fn style(self) -> Style {
        let is_terminal = io::stdout().is_terminal();
        let is_welcome = std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
            && std::env::var_os("TERM").is_none_or(|it| it != "dumb");
        let has_colour = self == Self::Always || self == Self::Auto && is_terminal && is_welcome;
        if has_colour || is_terminal { Style::Readable { has_colour } } else { Style::Exact }
    }
}

impl Diff {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        if let Some(from) = &self.from {
            let named = NamedContainer::find(
                globals.search()?,
                &self.selection.name,
                SnapshotStore::exists_in,
            )?;
            let diff = SnapshotDiff::open(named, from, self.to.as_deref(), &self.selection.paths)?;
            self.print(&[], 0, |visit| diff.for_each_file(visit))?;
            if diff.is_empty() && !self.selection.paths.is_empty() {
                remark("no change matches; outside the project, a PATH for --from starts at /");
            }
            diff.warnings().iter().for_each(|warning| remark(format_args!("warning: {warning}")));
            return Ok(());
        }
        let mut diff = review::Diff::open(
            self.selection.named(globals)?,
            &self.selection.paths,
            self.ignored,
        )?;
        if !diff.has_reviews() {
            remark("the container has no edits under review");
        }
        let (commits, ignored) = (diff.commits(), diff.ignored());
        if !self.print(&commits, ignored, |visit| diff.for_each_file(visit))? {
            remark(
                "the patch was not read to its end, so it does not count for `accept`; --stat does",
            );
            return Ok(());
        }
        if ignored > 0 {
            remark(format_args!(
                "not shown: {} that git ignores; add --ignored",
                counted(ignored, "file")
            ));
        }
        remark_on(&diff.left_out());
        diff.finish()
    }

    /// Returns whether all of it has reached the reader.
    fn print(
        &self,
        commits: &[(TreePath, NewCommits)],
        ignored: usize,
        for_each_file: impl FnOnce(&mut dyn FnMut(FileDiff) -> Result<bool>) -> Result<()>,
    ) -> Result<bool> {
        let (mut out, style) = (Pager::open(!self.no_pager && !self.json), self.color.style());
        let (mut summary, mut remarks) = (Vec::new(), Vec::new());
        if !self.json {
            write_commits(commits, &self.selection.name, &mut out)?;
        }
        for_each_file(&mut |file| {
            if self.stat || self.json {
                summary.push(FileSummary::of(file)?);
            } else {
                remarks.extend(write_file(&file, style, &mut out)?);
            }
            Ok(!out.has_reader_left())
        })?;
        if self.json {
            writeln!(out, "{}", inert_json(&format!("{:#}", to_json(&summary, commits, ignored))))?;
        } else {
            write_stat(&summary, &mut out)?;
        }
        let is_whole = out.finish()?;
        remarks.iter().for_each(remark);
        Ok(is_whole)
    }
}

/// Returns what the reader should also be told.
pub(super) fn write_file(
    file: &FileDiff,
    style: Style,
    out: &mut impl Write,
) -> Result<Vec<String>> {
    let path = &file.path;
    let conflict = file.is_conflict.then(|| format!("conflict: the host has changed {path} too"));
    let risk = file.risk.map(|risk| format!("flagged: {path}: {risk}"));
    let is_whole = file.write(style, out)?;
    let size = (!is_whole)
        .then(|| format!("left out: {path} is too large for a patch, or its old bytes are gone"));
    Ok([conflict, risk, size].into_iter().flatten().collect())
}

/// As comments, which `git apply` skips.
pub(super) fn write_commits(
    commits: &[(TreePath, NewCommits)],
    name: &str,
    out: &mut impl Write,
) -> Result<()> {
    for (repository, new) in commits {
        let heading = format!(
            "{} for {}{}:",
            counted(new.commits.len(), "commit"),
            new.name_for(name),
            place(repository)
        );
        writeln!(out, "# {}", printable(&heading))?;
        for commit in &new.commits {
            let line =
                format!("{} {} ({})", commit.id.to_hex_with_len(10), commit.subject, commit.author);
            writeln!(out, "#   {}", printable(&line))?;
        }
        write_committed_paths(&new.paths, out)?;
    }
    Ok(())
}

/// Names each path that could do harm, and the first few of the others.
fn write_committed_paths(paths: &[CommittedPath], out: &mut impl Write) -> Result<()> {
    const MAX_ORDINARY: usize = 50;
    let mut ordinary = 0;
    for CommittedPath { path, risk, replaces_ignored } in paths {
        if *replaces_ignored {
            writeln!(out, "#   FLAGGED: {path}: a merge would overwrite your ignored file")?;
        } else if let Some(risk) = risk {
            writeln!(out, "#   FLAGGED: {path}: {risk}")?;
        } else {
            ordinary += 1;
            if ordinary <= MAX_ORDINARY {
                writeln!(out, "#   not as in the patch: {path}")?;
            }
        }
    }
    if ordinary > MAX_ORDINARY {
        writeln!(out, "#   not as in the patch: {} more", ordinary - MAX_ORDINARY)?;
    }
    Ok(())
}

/// Names a repository, unless it is the project's own.
pub(super) fn place(repository: &TreePath) -> String {
    if repository.as_bytes().is_empty() { String::new() } else { format!(" in {repository}") }
}

pub(super) fn remark_on(left_out: &[LeftOut]) {
    for item in left_out {
        remark(match item {
            LeftOut::Repository(path) => {
                format!("left out: {path}, a repository that the container has made")
            }
            LeftOut::Folder(path) => {
                format!("left out: part of /{path}, which is too deep or cannot be read")
            }
            LeftOut::Commits(path, cause) => {
                format!("left out: the commits{}: {cause}", place(path))
            }
        });
    }
}

pub(super) fn write_stat(files: &[FileSummary], out: &mut impl Write) -> Result<()> {
    let name = |it: &FileSummary| {
        if it.old_path == it.path {
            it.path.to_string()
        } else {
            format!("{} => {}", it.old_path, it.path)
        }
    };
    let width = files.iter().map(|it| name(it).chars().count()).max().unwrap_or(0).min(60);
    files.iter().try_for_each(|file| {
        writeln!(out, " {:width$} | {}", name(file), notes(file).join(", "))
    })?;
    if !files.is_empty() {
        let lines = files.iter().filter_map(|it| it.lines);
        let (added, removed) = lines.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let (added, removed) = (counted(added, "insertion"), counted(removed, "deletion"));
        writeln!(out, " {} changed, {added}(+), {removed}(-)", counted(files.len(), "file"))?;
    }
    Ok(())
}

fn notes(file: &FileSummary) -> Vec<String> {
    let size = file.lines.map_or("binary".into(), |(more, fewer)| format!("+{more} -{fewer}"));
    let is_link = |mode| mode & libc::S_IFMT == libc::S_IFLNK;
    let kind = match file.modes {
        [None, Some(new)] if is_link(new) => Some("new link".into()),
        [None, _] => Some("new".into()),
        [_, None] => Some("removed".into()),
        [Some(old), Some(new)] if is_link(old) != is_link(new) => {
            Some(if is_link(new) { "now a link" } else { "no longer a link" }.into())
        }
        [Some(old), Some(new)] => {
            (old != new).then(|| format!("mode {:o} => {:o}", old & 0o777, new & 0o777))
        }
    };
    let conflict = file.is_conflict.then(|| "CONFLICT".into());
    let risk = file.risk.map(|risk| format!("FLAGGED: {risk}"));
    [Some(size), kind, conflict, risk].into_iter().flatten().collect()
}

pub(super) fn to_json(
    files: &[FileSummary],
    commits: &[(TreePath, NewCommits)],
    ignored: usize,
) -> serde_json::Value {
    let committed = commits.iter().flat_map(|(repository, new)| {
        new.paths.iter().map(move |it| {
            json!({
                "repository": path_text(repository),
                "branch": new.branch,
                "path": path_text(&it.path),
                "flagged": it.risk,
                "replaces_ignored": it.replaces_ignored,
            })
        })
    });
    let committed: Vec<_> = committed.collect();
    let commits = commits.iter().flat_map(|(repository, new)| {
        new.commits.iter().map(move |it| {
            json!({
                "repository": path_text(repository),
                "branch": new.branch,
                "id": it.id.to_string(),
                "author": it.author,
                "subject": it.subject,
            })
        })
    });
    let (files, commits): (Vec<_>, Vec<_>) =
        (files.iter().map(file_to_json).collect(), commits.collect());
    json!({"files": files, "commits": commits, "committed": committed, "ignored": ignored})
}

pub(super) fn file_to_json(file: &FileSummary) -> serde_json::Value {
    let is_renamed = file.old_path != file.path;
    let status = match file.modes {
        [None, _] => "added",
        [_, None] => "removed",
        _ if is_renamed => "renamed",
        _ => "modified",
    };
    json!({
        "path": path_text(&file.path),
        "old_path": is_renamed.then(|| path_text(&file.old_path)),
        "status": status,
        "added": file.lines.map(|it| it.0),
        "removed": file.lines.map(|it| it.1),
        "flagged": file.risk,
        "conflict": file.is_conflict,
    })
}

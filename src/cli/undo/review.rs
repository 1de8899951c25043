//! `accept`, `discard` and `refresh`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::diff::{When, file_to_json, place, remark_on, write_commits, write_file, write_stat};
use super::selection::{Selection, find};
use super::{path_text, remark};
use crate::cli::figures::counted;
use crate::cli::output::print_value;
use crate::cli::pager::Pager;
use crate::cli::{Globals, print};
use crate::undo::commands::review::{self, AcceptOptions, Accepted, Choice, Conflicts, LeftOut};
use crate::undo::review::{Action, HeldBack};

/// Prints each conflict on a line of its own, for scripts.
fn naming_conflicts<T>(json: bool, outcome: Result<T>) -> Result<T> {
    if let Some(Conflicts { paths, .. }) = outcome.as_ref().err().and_then(|it| it.downcast_ref()) {
        match json {
            true => print_value(&json!({"conflicts": Vec::from_iter(paths.iter().map(path_text))})),
            false => paths.iter().try_for_each(|path| print(format_args!("conflict {path}"))),
        }?;
    }
    outcome
}

fn undo(globals: &Globals, name: &str, action: Action, json: bool) -> Result<()> {
    let count = naming_conflicts(json, review::undo(&find(globals, name)?, action))?;
    if json {
        return print_value(&json!({"changes": count}));
    }
    print(format_args!("undid the last {action}, of {}", counted(count, "change")))
}

/// The arguments of `agentvm accept`.
#[derive(Debug, Default, Args)]
pub struct Accept {
    /// Leave the files alone, and add the edits to the container's branch as a last commit
    #[arg(long)]
    branch: bool,
    /// Also the paths that are flagged, since they could make something run on the host
    #[arg(long)]
    flagged: bool,
    /// Also the files that git ignores
    #[arg(long)]
    ignored: bool,
    /// Show each file, and ask
    #[arg(short, long)]
    patch: bool,
    /// Take back the last accept
    #[arg(long, conflicts_with_all = ["branch", "flagged", "ignored", "patch", "paths"])]
    pub(super) undo: bool,
    /// Print a JSON object
    #[arg(long, conflicts_with = "patch")]
    json: bool,
    #[command(flatten)]
    pub selection: Selection,
}

impl Accept {
    /// As `agentvm accept NAME`, perhaps with `--patch`.
    pub(super) fn of(name: &str, patch: bool) -> Self {
        Self { patch, selection: Selection::all_of(name), ..Self::default() }
    }

    pub fn run(&self, globals: &Globals) -> Result<()> {
        if self.undo {
            return undo(globals, &self.selection.name, Action::Accept, self.json);
        }
        self.apply(globals).map(drop)
    }

    /// Returns whether anything has arrived.
    pub(super) fn apply(&self, globals: &Globals) -> Result<bool> {
        let name = &self.selection.name;
        let choice =
            if self.patch { self.ask(globals)? } else { Choice::Words(&self.selection.paths) };
        let options =
            AcceptOptions { flagged: self.flagged, ignored: self.ignored, to_branch: self.branch };
        let accepted = naming_conflicts(
            self.json,
            review::accept(&self.selection.named(globals)?, choice, options),
        )?;
        if self.json { print_value(&to_json(&accepted)) } else { self.report(&accepted) }?;
        ensure!(
            accepted.is_whole(),
            "not all has been accepted; read `agentvm diff {}{name}`, and accept again",
            if self.ignored { "--ignored " } else { "" }
        );
        Ok(accepted.count > 0 || !accepted.branches.is_empty())
    }

    fn ask(&self, globals: &Globals) -> Result<Choice<'_>> {
        let mut diff = review::Diff::open(
            self.selection.named(globals)?,
            &self.selection.paths,
            self.ignored,
        )?;
        let (mut chosen, mut has_quit) = (Vec::new(), false);
        diff.for_each_file(|file| {
            let mut out = Pager::open(false);
            let remarks = write_file(&file, When::Auto.style(), &mut out)?;
            out.finish()?;
            remarks.iter().for_each(remark);
            match ask(&format!("Accept {}?", file.path))? {
                Some(true) => chosen.extend([file.old_path, file.path]),
                answer => has_quit = answer.is_none(),
            }
            Ok(!has_quit)
        })?;
        let commits = if has_quit { Vec::new() } else { diff.commits() };
        write_commits(&commits, &self.selection.name, &mut io::stdout())?;
        let with_commits = !commits.is_empty() && ask("Accept these commits?")? == Some(true);
        let paths = chosen.iter().map(|path| diff.in_view(path)).collect::<Result<_>>()?;
        diff.finish().map(|()| Choice::Files { paths, with_commits })
    }

    fn report(&self, accepted: &Accepted) -> Result<()> {
        let mut out = Pager::open(false);
        write_stat(&accepted.summary, &mut out)?;
        out.finish()?;
        print(format_args!("accepted {}", counted(accepted.count, "change")))?;
        for branch in &accepted.branches {
            let (commits, at) = (counted(branch.commits, "commit"), place(&branch.repository));
            print(format_args!("added {commits} to the branch {}{at}", branch.name))?;
            for (path, risk) in &branch.flagged {
                remark(format_args!("flagged: {path} on the branch {}: {risk}", branch.name));
            }
        }
        for (path, reason) in &accepted.held_back {
            let way = if matches!(reason, HeldBack::Flagged(_)) {
                "; name it, or add --flagged"
            } else {
                ""
            };
            remark(format_args!("held back: {path}: {reason}{way}"));
        }
        for branch in &accepted.unseen_commits {
            remark(format_args!("held back: the commits for {branch}: {}", HeldBack::NotShown));
        }
        for (branch, path) in &accepted.overwriting_commits {
            remark(format_args!(
                "held back: the commits for {branch}: merging them would overwrite your {path}, \
                 which git ignores; move that file away, or add --ignored"
            ));
        }
        if accepted.ignored > 0 {
            remark(format_args!(
                "not accepted: {} that git ignores; add --ignored",
                counted(accepted.ignored, "file")
            ));
        }
        remark_on(&accepted.left_out);
        Ok(())
    }
}

fn to_json(accepted: &Accepted) -> Value {
    let branches = accepted.branches.iter().map(|branch| {
        let flagged = branch.flagged.iter().map(|(path, _)| path_text(path));
        json!({
            "repository": path_text(&branch.repository),
            "branch": branch.name,
            "commits": branch.commits,
            "flagged": Vec::from_iter(flagged),
        })
    });
    let files = (accepted.held_back.iter())
        .map(|(path, reason)| json!({"path": path_text(path), "reason": reason.to_string()}));
    let unseen = accepted.unseen_commits.iter().map(|it| (it, HeldBack::NotShown.to_string()));
    let overwriting = accepted.overwriting_commits.iter().map(|(branch, path)| {
        (branch, format!("merging them would overwrite your {path}, which git ignores"))
    });
    let commits = unseen
        .chain(overwriting)
        .map(|(branch, reason)| json!({"branch": branch, "reason": reason}));
    let left_out = accepted.left_out.iter().map(|item| match item {
        LeftOut::Repository(path) => json!({"kind": "repository", "path": path_text(path)}),
        LeftOut::Folder(path) => json!({"kind": "folder", "path": format!("/{}", path_text(path))}),
        LeftOut::Commits(path, cause) => {
            json!({"kind": "commits", "path": path_text(path), "reason": cause})
        }
    });
    json!({
        "changes": accepted.count,
        "files": Vec::from_iter(accepted.summary.iter().map(file_to_json)),
        "branches": Vec::from_iter(branches),
        "held_back": Vec::from_iter(files.chain(commits)),
        "left_out": Vec::from_iter(left_out),
        "ignored": accepted.ignored,
    })
}

/// `None` to ask no more, which the end of the input means too.
fn ask(question: &str) -> Result<Option<bool>> {
    loop {
        write!(io::stderr(), "{question} [y,n,q] ")?;
        let answer = io::stdin().lines().next().transpose()?;
        match answer.as_deref().unwrap_or("q").trim().to_lowercase().as_str() {
            "y" | "yes" => return Ok(Some(true)),
            "n" | "no" => return Ok(Some(false)),
            "q" | "quit" => return Ok(None),
            _ => remark("y accepts this, n leaves it for later, and q leaves it and all the rest"),
        }
    }
}

/// The arguments of `agentvm discard`.
#[derive(Debug, Default, Args)]
pub struct Discard {
    /// Take back the last discard
    #[arg(long, conflicts_with = "paths")]
    pub(super) undo: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub selection: Selection,
}

impl Discard {
    /// As `agentvm discard NAME`.
    pub(super) fn of(name: &str) -> Self {
        Self { selection: Selection::all_of(name), ..Self::default() }
    }

    pub fn run(&self, globals: &Globals) -> Result<()> {
        if self.undo {
            return undo(globals, &self.selection.name, Action::Discard, self.json);
        }
        let count = review::discard(&self.selection.named(globals)?, &self.selection.paths)?;
        if self.json {
            return print_value(&json!({"changes": count}));
        }
        print(format_args!("discarded {}", counted(count, "change")))
    }
}

/// The arguments of `agentvm refresh`.
#[derive(Debug, Args)]
pub struct Refresh {
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// The container's name or id
    pub name: String,
}

impl Refresh {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let refreshed = naming_conflicts(self.json, review::refresh(&find(globals, &self.name)?))?;
        if self.json {
            let diverged = Vec::from_iter(refreshed.diverged.iter().map(path_text));
            return print_value(&json!({"changes": refreshed.count, "diverged": diverged}));
        }
        for repository in &refreshed.diverged {
            remark(format_args!(
                "the container has moved its branches{}, so it has the host's as host/BRANCH",
                place(repository)
            ));
        }
        print(format_args!("brought in {} from the host", counted(refreshed.count, "change")))
    }
}

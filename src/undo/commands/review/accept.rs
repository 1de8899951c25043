//! `accept`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail};

use super::diff::{FileSummary, from_top};
use super::open::{Conflicts, LeftOut, Part, Reviews, shown, while_paused};
use crate::fs::TreePath;
use crate::undo::named::NamedContainer;
use crate::undo::review::{
    self, Acceptance, Action, Branch, HeldBack, Pathspec, Shown, UndoRecord, Wanted,
};

/// Whether `accept` also takes flagged and ignored paths, and where it puts the changes.
#[derive(Clone, Copy, Debug, Default)]
pub struct AcceptOptions {
    pub flagged: bool,
    pub ignored: bool,
    /// Whether the changes go into a last commit, and not into the owner's files.
    pub to_branch: bool,
}

/// The paths that an `accept` is asked to apply.
pub enum Choice<'a> {
    /// From the command line. With none, the commits come too.
    Words(&'a [OsString]),
    /// These very files, from the container's root.
    Files { paths: Vec<TreePath>, with_commits: bool },
}

/// What an `accept` applied and held back, for the command to report. Paths are as `diff` shows
/// them.
#[derive(Debug, Default)]
pub struct Accepted {
    pub count: usize,
    /// What was applied, if no `diff` had shown it.
    pub summary: Vec<FileSummary>,
    pub branches: Vec<Branch>,
    pub held_back: Vec<(TreePath, HeldBack)>,
    /// The branches that were not written, since they have commits that no `diff` has listed.
    pub unseen_commits: Vec<String>,
    /// The branches that were not written, each with an ignored file that merging it would overwrite.
    pub overwriting_commits: Vec<(String, TreePath)>,
    /// How many ignored files were not asked for.
    pub ignored: usize,
    pub left_out: Vec<LeftOut>,
}

impl Accepted {
    /// Whether all that was asked for has arrived, other than flagged paths.
    pub fn is_whole(&self) -> bool {
        self.held_back
            .iter()
            .all(|(_, reason)| matches!(reason, HeldBack::Flagged(_) | HeldBack::InRepository))
            && self.unseen_commits.is_empty()
            && self.overwriting_commits.is_empty()
            && !self.left_out.iter().any(|it| matches!(it, LeftOut::Commits(..)))
    }
}

pub fn accept(
    named: &NamedContainer,
    choice: Choice<'_>,
    options: AcceptOptions,
) -> Result<Accepted> {
    while_paused(named, || {
        let (reviews, with_commits) = match choice {
            Choice::Words(words) => (Reviews::open(named, words)?, words.is_empty()),
            Choice::Files { paths, with_commits } => (
                Reviews { paths: Pathspec::exactly(paths), ..Reviews::open(named, &[])? },
                with_commits,
            ),
        };
        accept_in(reviews, &named.info.name, options, with_commits)
    })
}

fn accept_in(
    reviews: Reviews,
    name: &str,
    options: AcceptOptions,
    with_commits: bool,
) -> Result<Accepted> {
    let mut report = Accepted { left_out: reviews.left_out(), ..Accepted::default() };
    report.left_out.retain(|it| with_commits || !matches!(it, LeftOut::Commits(..)));
    let Reviews { mut parts, top, paths } = reviews;
    let wanted = Wanted { paths: &paths, flagged: options.flagged, ignored: options.ignored };
    let (mut plans, mut conflicts) = (Vec::new(), Vec::new());
    for Part { review, changes, .. } in &parts {
        if options.to_branch {
            plans.push(review.check_branch(changes, &wanted).map(|()| None)?);
            continue;
        }
        let (plan, acceptance) = review.plan_accept(changes, &wanted)?;
        conflicts.extend(plan.conflicts.iter().map(|path| shown(&top, &review.in_view(path))));
        plans.push(Some((plan, acceptance)));
    }
    if !conflicts.is_empty() {
        let advice = "merge by hand from `agentvm diff` and discard the conflict, accept other \
                      paths by name, or take all with --branch";
        bail!(Conflicts { paths: conflicts, cause: "changed on the host too", advice });
    }

    let (time, mut all_chosen, mut is_complete) = (review::now(), Vec::new(), true);
    for (part, plan) in parts.iter_mut().zip(plans) {
        let mut record = part.review.begin(Action::Accept, time);
        let first_branch = report.branches.len();
        let acceptance = match plan {
            Some((plan, acceptance)) => {
                report.summary.extend(summarise(part, &acceptance, &top)?);
                let applied = part.review.accept(plan, &mut record);
                applied.context("only part is done; put this right and run the command again")?;
                acceptance
            }
            None => {
                let (acceptance, branches) =
                    part.review.accept_to_branch(&part.changes, &wanted, name, &mut record)?;
                report.summary.extend(summarise(part, &acceptance, &top)?);
                report.branches.extend(branches);
                acceptance
            }
        };
        if with_commits {
            accept_commits(part, name, options, &mut record, &mut report);
        }
        record.finish(&part.review)?;

        let show = |path: &TreePath| shown(&top, &part.review.in_view(path));
        report.branches[first_branch..]
            .iter_mut()
            .for_each(|it| it.repository = show(&it.repository));
        report
            .held_back
            .extend(acceptance.held_back.iter().map(|(path, reason)| (show(path), *reason)));
        report.ignored += acceptance.ignored;
        report.count += acceptance.chosen.len();
        let mut remaining =
            part.changes.files.iter().filter(|(path, _)| !acceptance.chosen.contains(*path));
        is_complete &= remaining
            .all(|(_, it)| it.is_ignored || it.risk.is_some() || it.is_directory())
            && (with_commits
                || part.commits.iter().all(|(_, it)| it.as_ref().is_ok_and(Vec::is_empty)));
        all_chosen.push(acceptance.chosen);
    }
    // After --branch the changes are still there, and still have to be as they were shown.
    for (part, chosen) in parts.iter().zip(all_chosen).filter(|_| !options.to_branch) {
        part.review.settle_shown(&chosen, is_complete && report.is_whole())?;
    }
    Ok(report)
}

/// The files are in by now, so a repository that cannot be read is reported and stops nothing.
fn accept_commits(
    part: &mut Part,
    name: &str,
    options: AcceptOptions,
    record: &mut UndoRecord,
    report: &mut Accepted,
) {
    for (path, found) in &part.commits {
        for new in found.iter().flatten().filter(|it| !options.to_branch || it.branch.is_some()) {
            if !part.review.may_accept(new) {
                report.unseen_commits.push(new.name_for(name));
                continue;
            }
            if let Some(ignored) = new.replaced_ignored().filter(|_| !options.ignored) {
                report.overwriting_commits.push((new.name_for(name), ignored.clone()));
                continue;
            }
            match part.review.accept_commits(path, new, name, record) {
                Ok(branch) => report.branches.push(branch),
                Err(error) => report
                    .left_out
                    .push(LeftOut::Commits(path.clone(), agentvm_sys::errors::one_line(&error))),
            }
        }
    }
}

fn summarise(part: &Part, acceptance: &Acceptance, top: &TreePath) -> Result<Vec<FileSummary>> {
    let mut summary = Vec::new();
    if !part.review.shown().is_relied_on() {
        let is_chosen = |path: &TreePath, change: &review::Change| {
            !change.is_ignored && acceptance.chosen.contains(path)
        };
        part.review.for_each_diff(&part.changes, is_chosen, &mut Shown::default(), |file| {
            summary
                .push(FileSummary { is_conflict: false, ..FileSummary::of(from_top(top, file))? });
            Ok(true)
        })?;
    }
    Ok(summary)
}

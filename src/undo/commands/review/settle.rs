//! `discard`, `refresh`, and undoing the last `accept` or `discard`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};

use super::open::{Conflicts, Part, Reviews, shown, while_paused};
use crate::fs::TreePath;
use crate::undo::named::NamedContainer;
use crate::undo::review::{self, Action};

const RUN_AGAIN: &str = "only part is done; put this right and run the command again";

/// Returns how many changes have been dropped.
pub fn discard(named: &NamedContainer, words: &[OsString]) -> Result<usize> {
    while_paused(named, || {
        let (Reviews { parts, paths, .. }, time) = (Reviews::open(named, words)?, review::now());
        let discard = |Part { mut review, changes, .. }| {
            let mut record = review.begin(Action::Discard, time);
            let count = review.discard(&changes, &paths, &mut record).context(RUN_AGAIN)?;
            record.finish(&review).map(|_| count)
        };
        parts.into_iter().map(discard).sum()
    })
}

/// Takes back the last command, which must have been `action`. Returns how many changes are back.
pub fn undo(named: &NamedContainer, action: Action) -> Result<usize> {
    while_paused(named, || {
        let Reviews { mut parts, top, .. } = Reviews::open(named, &[])?;
        let mut records =
            parts.iter().map(|part| part.review.undo_record()).collect::<Result<Vec<_>>>()?;
        let last =
            records.iter().flatten().map(|it| (it.time, it.action)).max_by_key(|(time, _)| *time);
        let (time, last) = last.context("no accept or discard is left to undo")?;
        ensure!(
            last == action,
            "the last command was `{last}`; `agentvm {last} --undo` takes that back"
        );
        records.iter_mut().for_each(|record| _ = record.take_if(|it| it.time != time));

        let mut paths = Vec::new();
        for (part, record) in parts.iter().zip(&records) {
            let conflicts = record.as_ref().map(|it| part.review.undo_conflicts(it)).transpose()?;
            paths.extend(
                conflicts.iter().flatten().map(|path| shown(&top, &part.review.in_view(path))),
            );
        }
        if !paths.is_empty() {
            bail!(Conflicts {
                paths,
                cause: "changed since",
                advice: "put that back first, or take the rest back by hand"
            });
        }
        let undo = |(part, record): (&mut Part, Option<_>)| match record {
            Some(record) => part.review.undo(record).context(RUN_AGAIN),
            None => part.review.drop_undo_record().map(|()| 0),
        };
        parts.iter_mut().zip(records).map(undo).sum()
    })
}

/// What a `refresh` did, for the command to report.
#[derive(Debug, Default)]
pub struct Refreshed {
    pub count: usize,
    /// The repositories in which the guest has commits of its own, and so stays on its branch.
    pub diverged: Vec<TreePath>,
}

pub fn refresh(named: &NamedContainer) -> Result<Refreshed> {
    while_paused(named, || {
        let Reviews { parts, top, .. } = Reviews::open(named, &[])?;
        let plans =
            parts.iter().map(|part| part.review.plan_refresh()).collect::<Result<Vec<_>>>()?;
        let conflicts = parts
            .iter()
            .zip(&plans)
            .flat_map(|(part, plan)| plan.conflicts.iter().map(|it| part.review.in_view(it)));
        let paths: Vec<_> = conflicts.map(|path| shown(&top, &path)).collect();
        if !paths.is_empty() {
            bail!(Conflicts {
                paths,
                cause: "changed in the container too",
                advice: "discard the conflict first"
            });
        }
        let mut report = Refreshed::default();
        for (Part { mut review, .. }, plan) in parts.into_iter().zip(plans) {
            report.count += plan.paths().len();
            let diverged = review.refresh(plan).context(RUN_AGAIN)?;
            report.diverged.extend(diverged.iter().map(|path| shown(&top, &review.in_view(path))));
        }
        Ok(report)
    })
}

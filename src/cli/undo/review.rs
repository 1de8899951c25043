//! `diff`, `accept` and `discard`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;

use super::remark;
use crate::cli::figures::counted;
use crate::cli::{Globals, print};
use crate::container::Kept;
use crate::fs::TreePath;
use crate::review::{self, Change, Entry, Kind, Review, write_inertly};
use crate::undo::Subject;

#[derive(Debug, Args)]
pub struct Selection {
    /// The container's name or id
    pub name: String,
    /// Only these files and folders: as `diff` shows them, or in full in the container or on the
    /// host
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Diff {
    /// List the files, with how many lines each gains and loses
    #[arg(long)]
    stat: bool,
    #[command(flatten)]
    pub selection: Selection,
}

/// The chosen changes to one mount.
struct Part {
    review: Review,
    /// What its paths are shown below. Empty for the mount that holds all the others.
    prefix: TreePath,
    changes: Vec<Change>,
}

impl Part {
    fn show(&self, path: &TreePath) -> String {
        self.prefix.join(path.as_bytes()).map_or_else(|_| path.to_string(), |it| it.to_string())
    }

    /// Where in this mount a path from the command line is.
    fn locate(&self, wanted: &Path) -> Option<TreePath> {
        let prefix = Path::new(std::ffi::OsStr::from_bytes(self.prefix.as_bytes()));
        let wanted: PathBuf = wanted.components().filter(|it| *it != Component::CurDir).collect();
        [&self.review.destination, &self.review.source, prefix].into_iter().find_map(|root| {
            let is_above = root.starts_with(&wanted) && root.is_absolute() == wanted.is_absolute();
            let inside = if is_above { Path::new("") } else { wanted.strip_prefix(root).ok()? };
            inside.as_os_str().as_bytes().to_vec().try_into().ok()
        })
    }

    fn remark_on_risks(&self) {
        for Change { path, risk, .. } in &self.changes {
            risk.iter()
                .for_each(|risk| remark(format_args!("flagged: {}: {risk}", self.show(path))));
        }
    }
}

impl Selection {
    fn open(&self, globals: &Globals) -> Result<(Subject, Vec<Part>)> {
        let subject = Subject::find(globals.search()?, &self.name, Kept::has_review)?;
        for (_, other) in &subject.namesakes {
            remark(format_args!(
                "an earlier {} may have edits; name it as {:.12}, or see `agentvm prune`",
                other.name,
                other.id.as_str()
            ));
        }
        let reviews = subject.kept.reviews()?;
        ensure!(
            !reviews.is_empty() || subject.container.is_none(),
            "none of its mounts is under review; name one in `review` in its profile"
        );
        if reviews.is_empty() {
            remark("it has left no edits under review; its other mounts were written directly");
        }
        let outermost = reviews.first().map(|review| review.destination.clone());
        let top = outermost.filter(|top| reviews.iter().all(|it| it.destination.starts_with(top)));
        let (top, mut parts) = (top.unwrap_or_else(|| "/".into()), Vec::new());
        for review in reviews {
            let prefix = review.destination.strip_prefix(&top)?.as_os_str().as_bytes().to_vec();
            parts.push(Part { changes: review.changes()?, prefix: prefix.try_into()?, review });
        }
        self.narrow(&mut parts).map(|()| (subject, parts))
    }

    fn narrow(&self, parts: &mut [Part]) -> Result<()> {
        for wanted in &self.paths {
            // One that has no change left may have been dealt with by a command that was cut off.
            let is_known = |part: &Part| {
                let (Some(root), Ok(touched)) = (part.locate(wanted), part.review.bases.read())
                else {
                    return false;
                };
                touched.keys().any(|path| path.below(&root).is_some())
            };
            ensure!(
                !wanted.as_os_str().is_empty() && parts.iter().any(is_known),
                "it has not changed {wanted:?}; see `agentvm diff --stat {}`",
                self.name
            );
        }
        for part in parts.iter_mut().filter(|_| !self.paths.is_empty()) {
            let roots: Vec<_> = self.paths.iter().filter_map(|it| part.locate(it)).collect();
            part.changes
                .retain(|change| roots.iter().any(|root| change.path.below(root).is_some()));
        }
        Ok(())
    }

    pub fn accept(&self, globals: &Globals) -> Result<()> {
        let (subject, parts) = self.open(globals)?;
        let mut conflicts = Vec::new();
        for part in &parts {
            conflicts
                .extend(part.review.conflicts(&part.changes)?.into_iter().map(|it| part.show(it)));
        }
        conflicts.iter().try_for_each(|path| print(format_args!("conflict {path}")))?;
        if let [first, others @ ..] = &conflicts[..] {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(" and {} more", others.len())
            };
            bail!(
                "nothing was changed, since the host has changed {first}{more} too; merge by hand \
                 from `agentvm diff` and discard the conflict, or accept other paths by name"
            );
        }
        parts.iter().for_each(Part::remark_on_risks);
        finish(&subject, parts, "accepted", Review::accept)
    }

    pub fn discard(&self, globals: &Globals) -> Result<()> {
        let (subject, parts) = self.open(globals)?;
        finish(&subject, parts, "discarded", Review::discard)
    }
}

fn finish(
    subject: &Subject,
    parts: Vec<Part>,
    verb: &str,
    settle: fn(&Review, &[Change]) -> Result<()>,
) -> Result<()> {
    let count = parts.iter().map(|part| part.changes.len()).sum();
    parts.into_iter().try_for_each(|part| settle(&part.review, &part.changes))?;
    if subject.container.is_none() {
        subject.kept.close_settled_reviews()?;
    }
    print(format_args!("{verb} {}", counted(count, "change")))
}

impl Diff {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let (subject, parts) = self.selection.open(globals)?;
        // A pager may keep us waiting. Only a mount of our own must keep the container from starting.
        let _subject = subject.container.is_none().then_some(subject);
        let mut out = BufWriter::new(io::stdout().lock());
        let written = match self.stat {
            true => write_stat(&parts, &mut out),
            false => parts.iter().try_for_each(|part| write_patch(part, &mut out)),
        };
        let is_unread = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
        match written.and_then(|()| Ok(out.flush()?)) {
            Err(error) if error.downcast_ref().is_some_and(is_unread) => Ok(()),
            written => written,
        }
    }
}

fn write_patch(part: &Part, out: &mut impl Write) -> Result<()> {
    let mut in_git = 0;
    for entry in review::entries(&part.review, &part.changes)? {
        let (change, mut text) = (entry.change(), Vec::new());
        in_git += usize::from(change.is_in_git());
        if change.is_in_git() && change.risk.is_none() {
            continue;
        }
        if !entry.write(&part.prefix, &mut text)? {
            remark(format_args!("left out: {} is too large for a patch", part.show(&change.path)));
        }
        if change.is_in_git() {
            // It has to be read, and `git apply` skips what it takes for a comment.
            write_inertly(out, "# ", &text)?;
        } else if io::stdout().is_terminal() {
            write_inertly(out, "", &text)?;
        } else {
            out.write_all(&text)?;
        }
    }
    out.flush()?;
    if in_git > 0 {
        let files = counted(in_git, "file");
        remark(format_args!(
            "left out: {files} in .git, which `git apply` refuses and `accept` applies"
        ));
    }
    for change in part.changes.iter().filter(|change| change.is_conflict) {
        remark(format_args!("conflict: the host has changed {} too", part.show(&change.path)));
    }
    part.remark_on_risks();
    Ok(())
}

fn write_stat(parts: &[Part], out: &mut impl Write) -> Result<()> {
    let (mut rows, mut added, mut removed) = (Vec::new(), 0, 0);
    for part in parts {
        for entry in review::entries(&part.review, &part.changes)? {
            let counts = entry.line_counts()?;
            let (more, fewer) = counts.unwrap_or_default();
            (added, removed) = (added + more, removed + fewer);
            let size = counts.map_or("binary".into(), |_| format!("+{more} -{fewer}"));
            let paths = [entry.old, entry.new].into_iter().flatten().map(|it| part.show(&it.path));
            let mut paths: Vec<_> = paths.collect();
            paths.dedup();
            rows.push((paths.join(" => "), [vec![size], notes(&entry)].concat().join(", ")));
        }
    }
    let width = rows.iter().map(|(path, _)| path.chars().count()).max().unwrap_or(0).min(60);
    rows.iter().try_for_each(|(path, summary)| writeln!(out, " {path:width$} | {summary}"))?;
    if !rows.is_empty() {
        let (added, removed) = (counted(added, "insertion"), counted(removed, "deletion"));
        writeln!(out, " {} changed, {added}(+), {removed}(-)", counted(rows.len(), "file"))?;
    }
    Ok(())
}

fn notes(entry: &Entry<'_>) -> Vec<String> {
    let kind = match (entry.old.map(|it| it.host), entry.new.map(|it| it.guest)) {
        (None, Some(Kind::Link)) => Some("new link".into()),
        (None, _) => Some("new".into()),
        (_, None) => Some("removed".into()),
        (Some(Kind::File(old)), Some(Kind::File(new))) if old != new => {
            Some(format!("mode {old:o} => {new:o}"))
        }
        _ => None,
    };
    let sides = || [entry.new, entry.old].into_iter().flatten();
    let conflict = sides().any(|it| it.is_conflict).then(|| "CONFLICT".into());
    let risk = sides().find_map(|it| it.risk).map(|risk| format!("FLAGGED: {risk}"));
    [kind, conflict, risk].into_iter().flatten().collect()
}

//! Opens all of a container's reviews for one command, and decides how their paths are shown.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::fs::TreePath;
use crate::undo::named::NamedContainer;
use crate::undo::review::{Changes, NewCommits, Pathspec, Places, Review, ReviewStore};

/// The paths that keep a command from changing anything.
#[derive(Debug, thiserror::Error)]
#[error("nothing was changed, since {} {}; {advice}", name_first(paths), cause)]
pub struct Conflicts {
    pub paths: Vec<TreePath>,
    pub(super) cause: &'static str,
    pub(super) advice: &'static str,
}

fn name_first(paths: &[TreePath]) -> String {
    match paths {
        [one] => format!("{one} has"),
        [first, others @ ..] => format!("{first} and {} more have", others.len()),
        [] => String::new(),
    }
}

/// What a command has seen and cannot show or apply.
#[derive(Debug)]
pub enum LeftOut {
    /// A `.git` that the guest has made.
    Repository(TreePath),
    /// A folder that cannot be read whole.
    Folder(TreePath),
    /// The commits of the repository at this path, and why.
    Commits(TreePath, String),
}

/// One mount under review, with its changed files and new commits.
pub struct Part {
    pub(super) review: Review,
    pub(super) changes: Changes,
    pub(super) commits: Vec<(TreePath, Result<Vec<NewCommits>>)>,
}

/// All of a container's mounts under review, and the paths that a command has chosen in them.
pub struct Reviews {
    pub(super) parts: Vec<Part>,
    /// What paths are shown from.
    pub(super) top: TreePath,
    pub(super) paths: Pathspec,
}

impl Reviews {
    pub fn open(named: &NamedContainer, words: &[OsString]) -> Result<Self> {
        let reviews = ReviewStore(&named.data).open_all()?;
        ensure!(
            !reviews.is_empty() || named.container.is_none(),
            "none of the container's mounts is under review; set `review = true` in its profile"
        );
        let mut parts = Vec::new();
        for mut review in reviews {
            let changes = review.changes()?;
            parts.push(Part { commits: review.new_commits(&changes), changes, review });
        }
        let top = top_of(&parts);
        let mount = |part: &Part| {
            (part.review.description.source.clone(), part.review.description.destination.clone())
        };
        let current = std::env::current_dir().unwrap_or_default();
        let places =
            Places { mounts: parts.iter().map(mount).collect(), top: top.clone(), current };
        let paths = Pathspec::parse(words, &places)?;

        let changed = parts
            .iter()
            .filter(|_| !paths.is_empty())
            .flat_map(|part| part.changes.files.keys().map(|path| part.review.in_view(path)));
        if let Some(stray) = paths.stray(&changed.collect::<Vec<_>>(), |path| {
            parts.iter().any(|it| it.review.knows(path))
        }) {
            bail!("{stray:?} matches no file; see `agentvm diff --stat {}`", named.info.name);
        }
        Ok(Self { parts, top: TreePath::from_path(&top)?, paths })
    }

    pub fn left_out(&self) -> Vec<LeftOut> {
        let mut all = Vec::new();
        for Part { review, changes, commits } in &self.parts {
            let show = |path: &TreePath| shown(&self.top, &review.in_view(path));
            let is_chosen = |path: &&TreePath| self.paths.matches(&review.in_view(path));
            all.extend(
                changes
                    .repositories
                    .iter()
                    .filter(is_chosen)
                    .map(|it| LeftOut::Repository(show(it))),
            );
            all.extend(changes.unreadable.iter().map(|it| LeftOut::Folder(show(it))));
            for (path, error) in
                commits.iter().filter_map(|(path, it)| Some((path, it.as_ref().err()?)))
            {
                all.push(LeftOut::Commits(show(path), agentvm_sys::errors::one_line(error)));
            }
        }
        all
    }
}

/// A path from the container's root, as `diff` shows it.
pub fn shown(top: &TreePath, in_view: &TreePath) -> TreePath {
    in_view.below(top).unwrap_or_else(|| in_view.clone())
}

/// The outermost mount, or `/` if no one mount holds the rest. A mount that the profile does not
/// name, such as an image's volume, counts only once it has changes.
fn top_of(parts: &[Part]) -> PathBuf {
    let has_work = |part: &Part| {
        !part.changes.files.is_empty()
            || part.commits.iter().any(|(_, it)| it.as_ref().is_ok_and(|it| !it.is_empty()))
    };
    let has_repository = |part: &Part| !part.commits.is_empty();
    let place = |part: &'_ Part| part.review.description.destination.clone();
    let counted: Vec<_> = parts
        .iter()
        .filter(|it| it.review.description.is_named || has_work(it) || has_repository(it))
        .map(place)
        .collect();
    let holds_all = |top: &PathBuf| counted.iter().all(|it| it.starts_with(top));
    parts.iter().map(place).find(holds_all).unwrap_or_else(|| Path::new("/").into())
}

/// Runs `work`, which changes the reviews, while the guest stands still.
pub fn while_paused<T>(named: &NamedContainer, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _lock = named.data.lock_host_folders()?;
    let guard = named.live().map(|live| live.pause_guest()).transpose()?;
    ReviewStore(&named.data).reopen()?;
    let outcome = work();
    drop(guard);
    if named.container.is_none() {
        ReviewStore(&named.data).close_settled()?;
    }
    outcome
}

//! `diff`: hands out the changes, and records what has been shown.

use std::ffi::OsString;

use anyhow::Result;

use super::open::{LeftOut, Part, Reviews, shown};
use crate::container::ContainerData;
use crate::fs::TreePath;
use crate::undo::named::NamedContainer;
use crate::undo::review::patch::FileDiff;
use crate::undo::review::{self, NewCommits, Shown};

/// Hands out a container's changes under review, and records which have been shown. It holds no
/// lock, since a person may take long to read it.
pub struct Diff {
    reviews: Reviews,
    data: ContainerData,
    /// For each mount.
    shown: Vec<Shown>,
    with_ignored: bool,
}

/// What `--stat` and `--json` say of a file.
#[derive(Debug)]
pub struct FileSummary {
    pub old_path: TreePath,
    pub path: TreePath,
    /// Each side's kind and permissions, if it is there.
    pub modes: [Option<u32>; 2],
    /// How many lines it gains and loses, unless it is not text.
    pub lines: Option<(usize, usize)>,
    pub risk: Option<&'static str>,
    pub is_conflict: bool,
}

impl FileSummary {
    pub fn of(file: FileDiff) -> Result<Self> {
        let (lines, modes) = (
            file.line_counts()?,
            [&file.old, &file.new].map(|it| it.as_ref().map(|it| it.state.mode)),
        );
        let FileDiff { old_path, path, risk, is_conflict, .. } = file;
        Ok(Self { old_path, path, modes, lines, risk, is_conflict })
    }
}

/// With its paths as `diff` shows them.
pub(super) fn from_top(top: &TreePath, file: FileDiff) -> FileDiff {
    FileDiff { old_path: shown(top, &file.old_path), path: shown(top, &file.path), ..file }
}

impl Diff {
    pub fn open(named: NamedContainer, words: &[OsString], with_ignored: bool) -> Result<Self> {
        let reviews = Reviews::open(&named, words)?;
        reviews.parts.iter().try_for_each(|part| part.review.begin_showing())?;
        let shown = reviews.parts.iter().map(|_| Shown::default()).collect();
        Ok(Self { reviews, data: named.data.clone(), shown, with_ignored })
    }

    pub fn has_reviews(&self) -> bool {
        !self.reviews.parts.is_empty()
    }

    /// The new commits, by the path of their repository. A diff of some paths has none.
    pub fn commits(&mut self) -> Vec<(TreePath, NewCommits)> {
        let mut all = Vec::new();
        for (part, record) in
            self.reviews.parts.iter().zip(&mut self.shown).filter(|_| self.reviews.paths.is_empty())
        {
            for (path, found) in &part.commits {
                for new in found.iter().flatten() {
                    new.commits.iter().for_each(|commit| record.add_commit(commit.id));
                    all.push((shown(&self.reviews.top, &part.review.in_view(path)), new.clone()));
                }
            }
        }
        all
    }

    /// Hands over one file at a time, until `visit` returns false.
    pub fn for_each_file(&mut self, mut visit: impl FnMut(FileDiff) -> Result<bool>) -> Result<()> {
        let Reviews { parts, top, paths } = &self.reviews;
        for (Part { review, changes, .. }, record) in parts.iter().zip(&mut self.shown) {
            let is_chosen = |path: &TreePath, change: &_| {
                review.is_wanted(changes, paths, self.with_ignored, path, change) == Some(true)
            };
            if !review
                .for_each_diff(changes, is_chosen, record, |file| visit(from_top(top, file)))?
            {
                break;
            }
        }
        Ok(())
    }

    /// How many ignored files have changed and are not shown.
    pub fn ignored(&self) -> usize {
        let count = |Part { review, changes, .. }: &Part| {
            let files = changes.files.iter().filter(|(_, it)| it.is_ignored && !it.is_directory());
            files
                .filter(|(path, it)| {
                    review.is_wanted(changes, &self.reviews.paths, self.with_ignored, path, it)
                        == Some(false)
                })
                .count()
        };
        self.reviews.parts.iter().map(count).sum()
    }

    /// The removed files of which git has no copy.
    pub fn removed_untracked(&self) -> Vec<TreePath> {
        let of_part = |Part { review, changes, .. }: &Part| {
            let paths = review.removed_untracked(changes).into_iter();
            paths.map(|path| shown(&self.reviews.top, &review.in_view(path))).collect::<Vec<_>>()
        };
        self.reviews.parts.iter().flat_map(of_part).collect()
    }

    pub fn left_out(&self) -> Vec<LeftOut> {
        self.reviews.left_out()
    }

    /// A path as it was handed out, from the container's root.
    pub fn in_view(&self, path: &TreePath) -> Result<TreePath> {
        Ok(self.reviews.top.join(path.as_bytes())?)
    }

    /// To be called once all that was handed out has reached its reader.
    pub fn finish(self) -> Result<()> {
        if !review::exists_in(&self.data) {
            return Ok(());
        }
        let _lock = self.data.lock()?;
        self.reviews
            .parts
            .iter()
            .zip(self.shown)
            .try_for_each(|(part, shown)| part.review.finish_showing(shown))
    }
}

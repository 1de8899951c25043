//! `diff --from`: the changes between two snapshots, or since one.

use std::ffi::OsString;

use agentvm_sys::mount;
use anyhow::Result;

use crate::fs::TreePath;
use crate::git::is_dot_git;
use crate::undo::commands::snapshots;
use crate::undo::named::NamedContainer;
use crate::undo::review::patch::FileDiff;
use crate::undo::review::{self, Blob, Pathspec, Places};
use crate::undo::snapshots::Comparison;
use crate::undo::store::SnapshotStore;

/// Hands out the changes between two snapshots, or since one. Its paths are from the container's
/// root. It holds no lock.
pub struct SnapshotDiff(Comparison);

impl SnapshotDiff {
    pub fn open(
        named: NamedContainer,
        from: &str,
        to: Option<&str>,
        words: &[OsString],
    ) -> Result<Self> {
        let store = SnapshotStore::open(named.data.path())?;
        let direct = store.mounts().into_iter().flat_map(|mounts| &mounts.all).filter_map(|it| {
            Some((
                it.source.as_ref()?.path.clone(),
                std::path::Path::new("/").join(it.path.as_path()),
            ))
        });
        let reviewed = review::descriptions(&named.data)?
            .into_iter()
            .map(|(_, it)| (it.source, it.destination));
        let current = std::env::current_dir().unwrap_or_default();
        let places = Places { mounts: direct.chain(reviewed).collect(), top: "/".into(), current };
        let paths = Pathspec::parse(words, &places)?;
        let is_wanted = |path: &TreePath| paths.matches(path) && !path.names().any(is_dot_git);
        snapshots::compare(&named, from, to, &is_wanted).map(Self)
    }

    /// Hands over one file at a time, until `visit` returns false.
    pub fn for_each_file(&self, mut visit: impl FnMut(FileDiff) -> Result<bool>) -> Result<()> {
        let (old, new) = (mount::locate(&self.0.old)?, mount::locate(&self.0.new)?);
        for path in &self.0.paths {
            let sides = [Blob::read(&old, path)?, Blob::read(&new, path)?];
            if !Blob::is_same(sides[0].as_ref(), sides[1].as_ref())?
                && let Some(file) = FileDiff::new(path.clone(), sides)
                && !visit(file)?
            {
                break;
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.paths.is_empty()
    }

    /// What the comparison could not cover.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }
}

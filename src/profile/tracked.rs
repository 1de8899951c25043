//! Refuses to hide a file that git tracks. It would look deleted, and be committed as such.

use std::path::Path;

use anyhow::{Result, bail};

use crate::fs::{HidePatterns, TreePath};
use crate::git::Repository;
use crate::plan::{Profile, View, ViewSource};

/// How far below a mount's root repositories are looked for, other than submodules.
const DEPTH: usize = 1;

pub(super) fn refuse_hidden(view: &View, profile: &Profile) -> Result<()> {
    let hidden = HidePatterns::parse(&profile.hide)?;
    for mount in view.mounts.iter().filter(|_| !hidden.is_empty()) {
        let ViewSource::Bind { path: source, .. } = &mount.source else { continue };
        let mut waiting = vec![(TreePath::default(), 0)];
        while let Some((top, depth)) = waiting.pop() {
            let work_tree = source.join(top.as_path());
            let repository = if work_tree.is_symlink() && depth > 0 {
                None
            } else {
                Repository::open(&work_tree)?
            };
            let Some(repository) = repository else {
                let entries = std::fs::read_dir(work_tree)
                    .into_iter()
                    .flatten()
                    .flatten()
                    .filter(|_| depth < DEPTH);
                let folders = entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
                waiting.extend(folders.filter_map(|it| {
                    Some((top.join(it.file_name().as_encoded_bytes()).ok()?, depth + 1))
                }));
                continue;
            };
            for (path, is_submodule) in repository.tracked()? {
                let path = top.join(path.as_bytes())?;
                check(&hidden, &mount.destination, &path)?;
                waiting.extend(is_submodule.then_some((path, DEPTH)));
            }
        }
    }
    Ok(())
}

fn check(hidden: &HidePatterns, destination: &Path, path: &TreePath) -> Result<()> {
    let whole = TreePath::from_path(&destination.join(path.as_path()))?;
    let Some(covered) = hidden.outermost_in(&whole) else { return Ok(()) };
    let literal = |c: char| if " ,;|{}()$*?[]".contains(c) { format!("[{c}]") } else { c.into() };
    let exception: String = covered.to_string().chars().map(literal).collect();
    bail!(
        "the profile hides /{whole}, which git tracks, so the container would see it as deleted; \
         add \"!/{exception}\" to `hide`, or stop tracking the file"
    )
}

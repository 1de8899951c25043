//! Makes the guest's tree and the base from the owner's folder, and readies them for a later start.

use std::fs::{DirBuilder, File};
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;

use super::base::{Base, Entry, below};
use super::blob::MAX_LEN;
use super::scan::Scanned;
use super::{Description, Review, Side, remove_all, tree_in};
use crate::fs::copy::{self, SMALL_FILE_LEN};
use crate::fs::{HidePatterns, TreePath};
use crate::parallel;

/// A file that git does not track is read through from this size on, like an ignored one.
const HUGE_FILE_LEN: u64 = 256 << 20;
/// How many files one thread copies in a turn, and how many bytes it gathers for one write.
const BATCH: usize = 256;
const BUFFER_LEN: usize = 1 << 20;

impl Review {
    /// `folder` holds no review yet. On failure, nothing is left of it.
    pub fn create(folder: &Path, description: Description) -> Result<Self> {
        let create = || {
            remove_all(folder)?;
            let review = Self::copy_owner(folder, description)?;
            review.save_base()?;
            review.note_boot()?;
            review.description.write(folder).map(|()| review)
        };
        create().inspect_err(|_| drop(remove_all(folder)))
    }

    /// Saves neither the base nor the description.
    pub(super) fn copy_owner(folder: &Path, mut description: Description) -> Result<Self> {
        remove_all(&tree_in(folder))?;
        DirBuilder::new().recursive(true).mode(0o700).create(tree_in(folder))?;
        description.is_lazy &= copy::mark_placeholder(File::open(folder)?).is_ok();
        let mut review = Self::with_base(folder, description, Base::default())?;
        let scan = review.scan_owner()?;
        let (directories, files): (Vec<_>, Vec<_>) =
            scan.entries.iter().partition(|it| it.state.is_directory());
        review.check_room(&files)?;

        for Scanned { path, state, is_ignored, .. } in &directories {
            rustix::fs::mkdirat(&review.guest, path.as_bytes(), Mode::RWXU)
                .with_context(|| format!("copy {path}"))?;
            let entry = Entry { state: *state, offset: None, is_ignored: *is_ignored, changed: 0 };
            review.base.extend([(path.clone(), entry)]);
        }
        let siblings =
            files.chunk_by(|a, b| a.path.as_path().parent() == b.path.as_path().parent());
        let batches: Vec<_> = siblings.flat_map(|siblings| siblings.chunks(BATCH)).collect();
        let copied = parallel::try_map(&batches, |batch| review.copy_siblings(batch))?;
        review.base.extend(copied.into_iter().flatten());
        for (path, repository) in &scan.repositories {
            review.check_out(path, repository)?;
        }
        review.finish_directory(&TreePath::default(), false)?;
        parallel::try_map(&directories, |it| review.finish_directory(&it.path, it.is_ignored))?;
        Ok(review)
    }

    /// How many of a file's bytes are read into the base, and whether it is otherwise a placeholder.
    pub(super) fn treatment(&self, file: &Scanned) -> (u64, bool) {
        let is_huge = !file.is_tracked && file.state.size > HUGE_FILE_LEN;
        let max_kept = if file.is_ignored { SMALL_FILE_LEN } else { MAX_LEN };
        (max_kept, self.description.is_lazy && (file.is_ignored || is_huge))
    }

    fn check_room(&self, files: &[&Scanned]) -> Result<()> {
        // A larger file may be sparse, or share its blocks.
        let kept = files.iter().filter(|it| it.state.size <= self.treatment(it).0);
        let needed = kept.map(|it| 2 * it.state.size).sum::<u64>();
        let disk = rustix::fs::fstatvfs(&self.guest)?;
        ensure!(
            disk.f_blocks == 0 || needed <= disk.f_bavail.saturating_mul(disk.f_frsize),
            "the copy of the folder needs {} MiB, and data_dir has no room for that",
            needed >> 20
        );
        Ok(())
    }

    fn copy_siblings(&self, files: &[&Scanned]) -> Result<Vec<(TreePath, Entry)>> {
        let parent = files[0].path.split().unwrap_or_default().0;
        let (Some(from), Some(to)) =
            (parent.find(self.tree(Side::Owner)?)?, parent.find(&self.guest)?)
        else {
            return Ok(Vec::new());
        };
        let (mut entries, mut buffer, mut written) = (Vec::new(), Vec::new(), 0);
        for (index, file) in files.iter().enumerate() {
            let (name, (max_kept, is_lazy)) =
                (file.path.names().next_back().unwrap_or_default(), self.treatment(file));
            let copied =
                copy::copy_file((from.handle.as_fd(), to.handle.as_fd()), name, max_kept, is_lazy);
            if let Some(copied) = copied.with_context(|| format!("copy {}", file.path))? {
                let offset = copied.bytes.as_ref().map(|_| buffer.len() as u64);
                buffer.extend(copied.bytes.unwrap_or_default());
                let entry = Entry {
                    state: copied.state,
                    offset,
                    is_ignored: file.is_ignored,
                    changed: copied.changed,
                };
                entries.push((file.path.clone(), entry));
            }
            if buffer.len() >= BUFFER_LEN || index + 1 == files.len() {
                let start = self.contents.append(&buffer)?;
                entries[written..]
                    .iter_mut()
                    .filter_map(|(_, it)| it.offset.as_mut())
                    .for_each(|it| *it += start);
                written = entries.len();
                buffer.clear();
            }
        }
        Ok(entries)
    }

    fn finish_directory(&self, path: &TreePath, is_ignored: bool) -> Result<()> {
        let Some(original) = path.find(self.tree(Side::Owner)?)? else { return Ok(()) };
        let directory = path.find(&self.guest)?.context("the guest's tree has gone")?.open()?;
        if is_ignored && self.description.is_lazy {
            copy::mark_placeholder(&directory)?;
        }
        copy::copy_attributes(&directory, &original.status).with_context(|| format!("copy {path}"))
    }

    /// Takes over what the profile and the mounts are for this start. No guest has the tree yet.
    pub fn reconfigure(&mut self, wanted: Description) -> Result<()> {
        let (is_lazy, is_overlay) = (self.description.is_lazy, self.description.is_overlay);
        let wanted = Description { is_lazy, is_overlay, ..wanted };
        if wanted == self.description {
            return Ok(());
        }
        if wanted.excluded != self.description.excluded {
            // No command would show such an edit again, and it would go with the review.
            let is_covered =
                |path: &TreePath| wanted.excluded.iter().any(|it| path.starts_with(it));
            let mut edits = self.changes()?.files.into_iter();
            if let Some((path, _)) = edits.find(|(path, it)| !it.is_directory() && is_covered(path))
            {
                bail!(
                    "a mount or a private folder would cover {path}, which has an edit under \
                     review; run `agentvm accept --ignored` or `agentvm discard` first"
                );
            }
        }
        self.hidden = HidePatterns::parse(&wanted.hide)?;
        self.description = wanted;
        // What has become hidden must go, unless the guest has made it its own.
        let changes = self.changes()?;
        let is_unwanted =
            |path: &&TreePath| self.is_hidden(path) && !changes.files.contains_key(*path);
        let unwanted: Vec<_> = self.base.entries().keys().filter(is_unwanted).cloned().collect();
        for path in
            unwanted.into_iter().rev().filter(|path| below(&changes.files, path).next().is_none())
        {
            self.drop_from_guest(&path)?;
        }
        self.save_base()?;
        self.description.write(&self.folder)
    }

    /// Removes a path from the guest's tree and the base alike, with all that is below it.
    pub(super) fn drop_from_guest(&mut self, path: &TreePath) -> Result<()> {
        if let Some((parent, _)) = path.split()
            && let Some(parent) = parent.find(&self.guest)?
        {
            remove_all(&parent.proc_path().join(path.as_path().file_name().unwrap_or_default()))?;
        }
        let inside: Vec<_> =
            below(self.base.entries(), path).map(|(path, _)| path.clone()).collect();
        inside.into_iter().chain([path.clone()]).for_each(|path| self.base.set(path, None));
        Ok(())
    }
}

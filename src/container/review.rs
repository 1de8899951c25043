//! Puts a container's mounts under [review](crate::review), and opens and closes those reviews.
//!
//! Each has a numbered folder in `review/`, in the container's folder.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::data::remove_folder;
use super::{Container, ContainerData};
use crate::fs::{HidePatterns, ShareOptions, TreePath};
use crate::git;
use crate::plan::{Plan, Profile, SourceKind, ViewSource};
use crate::review::{self, Description, Review};

pub(super) const FOLDER: &str = "review";
/// Is there while the container is stopped, and its reviews hold nothing that the owner lacks.
const SETTLED: &str = "settled";
/// Is there if the owner went by a `diff` of a review that has ended, and so will by the next one's.
const DIFFED: &str = "diffed";

/// The caller holds the folder's lock.
impl ContainerData {
    /// Whether it may have edits that are yet to be accepted or discarded.
    pub fn has_review(&self) -> bool {
        self.has_review_folder() && !self.settled_mark().exists()
    }

    /// Also if all that is left is the means to undo the last `accept` or `discard`.
    pub fn has_review_folder(&self) -> bool {
        self.path().join(FOLDER).exists()
    }

    pub fn has_undo_record(&self) -> bool {
        self.review_folders().iter().any(|folder| Review::has_undo_record(folder))
    }

    fn settled_mark(&self) -> PathBuf {
        self.path().join(FOLDER).join(SETTLED)
    }

    /// To be called before anything changes a guest's tree or a base.
    pub fn reopen_reviews(&self) -> Result<()> {
        match fs::remove_file(self.settled_mark()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => Ok(removed.and_then(|()| File::open(self.path().join(FOLDER))?.sync_all())?),
        }
    }

    pub fn remove_review(&self) -> Result<()> {
        self.review_folders().iter().try_for_each(|folder| review::remove(folder))?;
        remove_folder(&self.path().join(FOLDER))
    }

    /// In order of destination.
    pub fn reviews(&self) -> Result<Vec<Review>> {
        let open = |(folder, description): (PathBuf, _)| self.open_review(&folder, description);
        self.descriptions()?.into_iter().map(open).collect()
    }

    fn open_review(&self, folder: &Path, description: Description) -> Result<Review> {
        let mut review = if description.is_overlay {
            let user =
                self.live_container().filter(|it| it.record.reviewed.iter().any(|it| it == folder));
            let mounted = user.map(|it| it.borrow_mount(&description.destination)).transpose()?;
            let is_needed = mounted.is_some() || self.has_snapshots();
            Review::open_overlay(folder, description, mounted, is_needed)?
        } else {
            Review::open(folder, description)?
        };
        review.repair()?;
        if !self.has_snapshots() {
            review.forget_history();
        }
        Ok(review)
    }

    /// Ends each review that holds nothing any more. No guest may have them mounted.
    pub fn close_settled_reviews(&self) -> Result<()> {
        if !self.has_review_folder() {
            return Ok(());
        }
        let (diffed, mut are_all_settled) = (self.path().join(FOLDER).join(DIFFED), true);
        for (folder, description) in self.descriptions()? {
            let is_settled = self.settled_mark().exists()
                || description.is_overlay && Review::is_overlay_untouched(&folder)
                || self
                    .open_review(&folder, description)
                    .and_then(|mut it| it.is_settled())
                    .unwrap_or(false);
            are_all_settled &= is_settled;
            // A snapshot knows the guest's files as they are kept here.
            if is_settled && !self.has_snapshots() && !Review::has_undo_record(&folder) {
                if Review::is_relied_on(&folder) {
                    File::create(&diffed)?;
                }
                review::remove(&folder)?;
            }
        }
        if self.descriptions()?.is_empty() && !diffed.exists() {
            return self.remove_review();
        }
        // A rewind to one of the snapshots could bring edits back.
        if are_all_settled && !self.has_snapshots() {
            File::create(self.settled_mark())?;
        }
        Ok(())
    }

    /// Has the plan mount the guest's own trees in the place of the host's folders, and returns
    /// the folders of their reviews.
    pub(super) fn put_under_review(
        &self,
        plan: &mut Plan,
        profile: &Profile,
    ) -> Result<Vec<PathBuf>> {
        let chosen = profile.reviewed_mounts(&plan.view, kind_of)?;
        self.close_settled_reviews()?;
        self.reopen_reviews()?;
        let mut folders = Vec::new();
        for mount in chosen {
            let destination = plan.view.mounts[mount.index].destination.clone();
            let prepared = self.describe(plan, profile, &mount).and_then(|it| self.prepare(it));
            let (folder, is_overlay) =
                prepared.with_context(|| format!("cannot review {}", destination.display()))?;
            match &mut plan.view.mounts[mount.index].source {
                ViewSource::Bind { path, .. } if !is_overlay => *path = review::tree_in(&folder),
                source => {
                    let options = review::overlay_options(&folder);
                    *source = ViewSource::New { kind: "overlay".into(), options, read_only: false };
                }
            }
            folders.push(folder);
        }
        let _ = fs::remove_file(self.path().join(FOLDER).join(DIFFED));
        Ok(folders)
    }

    fn describe(
        &self,
        plan: &Plan,
        profile: &Profile,
        mount: &crate::plan::Reviewed,
    ) -> Result<Description> {
        let (source, destination) =
            (mount.source.canonicalize()?, plan.view.mounts[mount.index].destination.clone());
        ensure!(
            !source.ancestors().any(git::is_git_dir),
            "{} is part of a git repository's own folder; mount the working tree, which brings \
             its repository along, and drop this mount or make it read-only",
            source.display()
        );
        let data_dir = self.path().parent().context("data_dir has no parent")?.canonicalize()?;
        ensure!(
            !source.starts_with(&data_dir),
            "{} is in data_dir; mount another folder",
            source.display()
        );
        let above = plan.view.mounts[mount.index + 1..]
            .iter()
            .map(|it| it.destination.strip_prefix(&destination));
        let excluded =
            above.chain([data_dir.strip_prefix(&source)]).flatten().map(TreePath::from_path);
        let excluded = excluded.collect::<Result<_, _>>()?;
        // The file server fills placeholders with the container's rights.
        let (status, namespaces) = (fs::metadata(&source)?, &plan.namespaces);
        let is_mapped = namespaces
            .id_maps
            .as_ref()
            .is_none_or(|it| it.has_host_ids(status.uid(), status.gid()));
        let is_lazy = is_mapped && namespaces.joined_user.is_none();
        let (is_named, hide) = (mount.is_named, profile.hide.clone());
        Ok(Description {
            source,
            destination,
            is_named,
            hide,
            excluded,
            is_lazy,
            is_overlay: false,
        })
    }

    /// Returns the review's folder, and whether the guest is to mount its overlay.
    fn prepare(&self, wanted: Description) -> Result<(PathBuf, bool)> {
        let known = self.descriptions()?;
        let is_same = |it: &Description| {
            (&it.source, &it.destination) == (&wanted.source, &wanted.destination)
        };
        let Some((folder, description)) = known.iter().find(|(_, it)| is_same(it)).cloned() else {
            let folders =
                (0..=known.len()).map(|number| self.path().join(FOLDER).join(number.to_string()));
            let folder =
                folders.into_iter().find(|folder| known.iter().all(|(used, _)| used != folder));
            let folder = folder.context("there are too many mounts")?;
            let review = Review::create(&folder, wanted)?;
            if self.path().join(FOLDER).join(DIFFED).exists() {
                review.begin_showing()?;
            }
            return Ok((folder, false));
        };
        let mut review = self.open_review(&folder, description)?;
        review.reconfigure(wanted)?;
        if !self.has_snapshots()
            && Review::has_undo_record(&folder)
            && review.is_settled().unwrap_or(false)
        {
            review.restart()?;
        }
        Ok((folder, review.description.is_overlay))
    }

    /// To be called before and after a rewind takes these paths of the view back to `time`.
    pub(super) fn rewind_bases(&self, paths: &[TreePath], time: i64) -> Result<()> {
        let rewind = |(folder, description): (PathBuf, _)| {
            review::rewind_base(&folder, &description, paths, time)
        };
        self.descriptions()?.into_iter().try_for_each(rewind)
    }

    /// A fork's copy has made no `accept` or `discard` that it could undo.
    pub(super) fn drop_undo_records(&self) -> Result<()> {
        self.review_folders().iter().try_for_each(|folder| Review::drop_undo_record_in(folder))
    }

    fn review_folders(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path().join(FOLDER)).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
    }

    /// Each review's folder and description, in order of destination.
    pub fn descriptions(&self) -> Result<Vec<(PathBuf, Description)>> {
        let mut all = Vec::new();
        for folder in self.review_folders() {
            all.extend(Description::read(&folder)?.map(|description| (folder, description)));
        }
        all.sort_by(|a, b| a.1.destination.cmp(&b.1.destination));
        Ok(all)
    }
}

fn kind_of(path: &Path) -> SourceKind {
    match fs::metadata(path) {
        Ok(status) if status.is_dir() => SourceKind::Folder,
        Ok(status) if !status.is_file() => SourceKind::Special,
        _ => SourceKind::File,
    }
}

impl Container {
    fn mounted_reviews(&self) -> Result<Vec<(PathBuf, Description)>> {
        if self.record.reviewed.is_empty() {
            return Ok(Vec::new());
        }
        let mut all = self.kept().descriptions()?;
        all.retain(|(folder, _)| self.record.reviewed.contains(folder));
        Ok(all)
    }

    /// The destinations of its mounts that are under review.
    pub fn reviewed_mounts(&self) -> Result<Vec<PathBuf>> {
        Ok(self.mounted_reviews()?.into_iter().map(|(_, it)| it.destination).collect())
    }

    /// What a file server for this container is to enforce.
    pub(super) fn share_options(&self, undo_log: Option<(File, u64)>) -> Result<ShareOptions> {
        let Some(profile) = &self.record.settings.profile else {
            return Ok(ShareOptions { undo_log, ..ShareOptions::default() });
        };
        let copies = self.mounted_reviews()?.into_iter().filter(|(_, it)| !it.is_overlay);
        let reviewed = copies.map(|(folder, it)| it.for_server(&folder)).collect::<Result<_>>()?;
        Ok(ShareOptions { hidden: HidePatterns::parse(&profile.hide)?, reviewed, undo_log })
    }
}

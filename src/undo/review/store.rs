//! Puts a container's mounts under review, and opens and closes those reviews.
//!
//! Each has a numbered folder in `review/`, in the container's folder.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use super::overlay::overlay_options;
use super::{Action, Description, Review, remove, rewind_base, tree_in};
use crate::container::{Container, ContainerData, Locked, Socket, enter, remove_all};
use crate::fs::{HidePatterns, NewSegment, ShareOptions, SocketOptions, TreePath};
use crate::plan::private::Disk;
use crate::plan::{Plan, Profile, SourceKind, ViewSource};
use crate::undo::store::SnapshotStore;
use crate::{git, stalls};

const FOLDER: &str = "review";
/// Is there while the container is stopped, and its reviews hold nothing that the owner lacks.
const SETTLED: &str = "settled";
/// Is there if the owner went by a `diff` of a review that has ended, and so will by the next one's.
const DIFFED: &str = "diffed";

pub fn folder_in(data: &ContainerData) -> PathBuf {
    data.path().join(FOLDER)
}

/// Whether the container has any review, also one that only keeps the last `accept` undoable.
pub fn exists_in(data: &ContainerData) -> bool {
    folder_in(data).exists()
}

/// Whether the container may have edits that are yet to be accepted or discarded.
pub fn has_edits(data: &ContainerData) -> bool {
    exists_in(data) && !folder_in(data).join(SETTLED).exists()
}

/// A mount whose review is ready for a start.
pub struct PreparedMount {
    /// The review's.
    pub folder: PathBuf,
    /// The mount's place in the view, and what is to be mounted there instead.
    pub index: usize,
    pub source: ViewSource,
    /// The paths that kept the owner's newer work out.
    pub conflicts: Vec<TreePath>,
}

/// The reviews in one container's data folder.
#[derive(Clone, Copy)]
pub struct ReviewStore<'a>(pub &'a Locked<ContainerData>);

impl ReviewStore<'_> {
    pub fn has_undo_record(&self) -> bool {
        review_folders(self.0).iter().any(|folder| Review::has_undo_record(folder))
    }

    /// When the last `accept` was, if it can still be undone.
    pub fn last_accept(&self) -> Option<SystemTime> {
        let folders = review_folders(self.0);
        let records = folders.iter().filter_map(|it| Review::undo_record_in(it).ok()?);
        let time = records.filter(|it| it.action == Action::Accept).map(|it| it.time).max()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_nanos(time.try_into().ok()?))
    }

    fn settled_mark(&self) -> PathBuf {
        folder_in(self.0).join(SETTLED)
    }

    /// To be called before anything changes a guest's tree or a base.
    pub fn reopen(&self) -> Result<()> {
        match fs::remove_file(self.settled_mark()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            removed => Ok(removed.and_then(|()| File::open(folder_in(self.0))?.sync_all())?),
        }
    }

    pub fn remove_all(&self) -> Result<()> {
        review_folders(self.0).iter().try_for_each(|folder| remove(folder))?;
        remove_all(&folder_in(self.0))
    }

    /// In order of destination.
    pub fn open_all(&self) -> Result<Vec<Review>> {
        let open = |(folder, description): (PathBuf, _)| self.open_review(&folder, description);
        let all = descriptions(self.0)?;
        stalls::check_paths(all.iter().map(|(_, it)| it.source.clone()))?;
        all.into_iter().map(open).collect()
    }

    fn open_review(&self, folder: &Path, description: Description) -> Result<Review> {
        let mut review = if description.is_overlay {
            let user = self
                .0
                .live_container()
                .filter(|it| it.record.reviewed.iter().any(|it| it == folder));
            let mounted =
                user.map(|it| enter::clone_mount(&it, &description.destination)).transpose()?;
            let is_needed = mounted.is_some() || SnapshotStore::exists_in(self.0);
            Review::open_overlay(folder, description, mounted, is_needed)?
        } else {
            Review::open(folder, description)?
        };
        review.repair()?;
        if !SnapshotStore::exists_in(self.0) {
            review.forget_history();
        }
        Ok(review)
    }

    /// Ends each review that holds nothing any more. No guest may have them mounted.
    pub fn close_settled(&self) -> Result<()> {
        if !exists_in(self.0) {
            return Ok(());
        }
        let (diffed, mut are_all_settled) = (folder_in(self.0).join(DIFFED), true);
        for (folder, description) in descriptions(self.0)? {
            let is_settled = self.settled_mark().exists()
                || description.is_overlay && Review::is_overlay_untouched(&folder)
                || self
                    .open_review(&folder, description)
                    .and_then(|mut it| it.is_settled())
                    .unwrap_or(false);
            are_all_settled &= is_settled;
            // A snapshot knows the guest's files as they are kept here.
            if is_settled && !SnapshotStore::exists_in(self.0) && !Review::has_undo_record(&folder)
            {
                if Review::is_relied_on(&folder) {
                    File::create(&diffed)?;
                }
                remove(&folder)?;
            }
        }
        if descriptions(self.0)?.is_empty() && !diffed.exists() {
            return self.remove_all();
        }
        // A rewind to one of the snapshots could bring edits back.
        if are_all_settled && !SnapshotStore::exists_in(self.0) {
            File::create(self.settled_mark())?;
        }
        Ok(())
    }

    /// Makes or reopens a review for each mount that the profile wants reviewed. With `refreshes`,
    /// one that is reopened [catches up](Review::catch_up) with the owner's folder.
    pub fn prepare_mounts(
        &self,
        (plan, disks): (&Plan, &[Disk]),
        profile: &Profile,
        refreshes: bool,
    ) -> Result<Vec<PreparedMount>> {
        let chosen = profile.reviewed_mounts(&plan.view, kind_of)?;
        self.close_settled()?;
        self.reopen()?;
        let mut prepared = Vec::new();
        for mount in chosen {
            let destination = plan.view.mounts[mount.index].destination.clone();
            let review = self
                .describe((plan, disks), profile, &mount)
                .and_then(|it| self.prepare(it, refreshes));
            let (folder, is_overlay, conflicts) =
                review.with_context(|| format!("cannot review {}", destination.display()))?;
            let mut source = plan.view.mounts[mount.index].source.clone();
            match &mut source {
                ViewSource::Bind { path, .. } if !is_overlay => *path = tree_in(&folder),
                source => {
                    let options = overlay_options(&folder);
                    *source = ViewSource::New { kind: "overlay".into(), options, read_only: false };
                }
            }
            prepared.push(PreparedMount { folder, index: mount.index, source, conflicts });
        }
        let _ = fs::remove_file(folder_in(self.0).join(DIFFED));
        Ok(prepared)
    }

    fn describe(
        &self,
        (plan, disks): (&Plan, &[Disk]),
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
        let data_dir = self.0.path().parent().context("data_dir has no parent")?.canonicalize()?;
        ensure!(
            !source.starts_with(&data_dir),
            "{} is in data_dir; mount another folder",
            source.display()
        );
        let above = plan.view.mounts[mount.index + 1..]
            .iter()
            .map(|it| &it.destination)
            .chain(disks.iter().flat_map(|disk| &disk.folders).map(|it| &it.destination))
            .map(|it| it.strip_prefix(&destination));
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

    /// Returns the review's folder, whether the guest is to mount its overlay, and any conflicts.
    fn prepare(
        &self,
        wanted: Description,
        refreshes: bool,
    ) -> Result<(PathBuf, bool, Vec<TreePath>)> {
        let known = descriptions(self.0)?;
        let is_same = |it: &Description| {
            (&it.source, &it.destination) == (&wanted.source, &wanted.destination)
        };
        let Some((folder, description)) = known.iter().find(|(_, it)| is_same(it)).cloned() else {
            let folders =
                (0..=known.len()).map(|number| folder_in(self.0).join(number.to_string()));
            let folder =
                folders.into_iter().find(|folder| known.iter().all(|(used, _)| used != folder));
            let folder = folder.context("there are too many mounts")?;
            let review = Review::create(&folder, wanted)?;
            if folder_in(self.0).join(DIFFED).exists() {
                review.begin_showing()?;
            }
            return Ok((folder, false, Vec::new()));
        };
        let mut review = self.open_review(&folder, description)?;
        review.reconfigure(wanted)?;
        // Neither an undo record nor turns are a reason to withhold the owner's newer work.
        let is_kept_for_undo = || match SnapshotStore::exists_in(self.0) {
            true => SnapshotStore::has_only_turns(self.0),
            false => Review::has_undo_record(&folder),
        };
        let mut conflicts = Vec::new();
        if refreshes {
            conflicts = review.catch_up()?;
        } else if is_kept_for_undo() && review.is_settled().unwrap_or(false) {
            review.restart()?;
        }
        Ok((folder, review.description.is_overlay, conflicts))
    }

    /// To be called before and after a rewind takes these paths of the view back to `time`.
    pub fn rewind_bases(&self, paths: &[TreePath], time: i64) -> Result<()> {
        let rewind =
            |(folder, description): (PathBuf, _)| rewind_base(&folder, &description, paths, time);
        descriptions(self.0)?.into_iter().try_for_each(rewind)
    }

    /// A fork's copy has made no `accept` or `discard` that it could undo.
    pub fn drop_undo_records(&self) -> Result<()> {
        review_folders(self.0).iter().try_for_each(|folder| Review::drop_undo_record_in(folder))
    }
}

fn review_folders(data: &ContainerData) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder_in(data)).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir()).collect()
}

/// Each review's folder and description, in order of destination.
pub fn descriptions(data: &ContainerData) -> Result<Vec<(PathBuf, Description)>> {
    let mut all = Vec::new();
    for folder in review_folders(data) {
        all.extend(Description::read(&folder)?.map(|description| (folder, description)));
    }
    all.sort_by(|a, b| a.1.destination.cmp(&b.1.destination));
    Ok(all)
}

fn kind_of(path: &Path) -> SourceKind {
    match fs::metadata(path) {
        Ok(status) if status.is_dir() => SourceKind::Folder,
        Ok(status) if !status.is_file() => SourceKind::Special,
        _ => SourceKind::File,
    }
}

fn mounted_reviews(container: &Container) -> Result<Vec<(PathBuf, Description)>> {
    if container.record.reviewed.is_empty() {
        return Ok(Vec::new());
    }
    let mut all = descriptions(&container.data())?;
    all.retain(|(folder, _)| container.record.reviewed.contains(folder));
    Ok(all)
}

/// The destinations of its mounts that are under review.
pub fn reviewed_mounts(container: &Container) -> Result<Vec<PathBuf>> {
    Ok(mounted_reviews(container)?.into_iter().map(|(_, it)| it.destination).collect())
}

/// What a file server for this container is to enforce.
pub fn share_options(container: &Container, undo_log: Option<NewSegment>) -> Result<ShareOptions> {
    let disks = container.record.private_disks.iter();
    let mount_points = disks.flat_map(|disk| disk.mount_points.clone()).collect();
    let relay = container.connect(Socket::Relay).ok();
    let sockets = SocketOptions::new(relay, container.record.named_sockets.clone());
    let Some(profile) = &container.record.settings.profile else {
        return Ok(ShareOptions { mount_points, undo_log, sockets, ..ShareOptions::default() });
    };
    let copies = mounted_reviews(container)?.into_iter().filter(|(_, it)| !it.is_overlay);
    let reviewed = copies.map(|(folder, it)| it.for_server(&folder)).collect::<Result<_>>()?;
    Ok(ShareOptions {
        hidden: HidePatterns::parse(&profile.hide)?,
        reviewed,
        mount_points,
        undo_log,
        sockets,
    })
}

//! Decides which of a container's folders are private, and which disk each of them is on.
//!
//! A folder in a mount is on that mount's disk. One in the rootfs is on the project's, or on a disk
//! of the container's own if it has no project. The host's folder of the same name is never used:
//! the file server shows an empty *mount point* in its place, which is kept beside the disks.

mod engines;

use std::path::{Path, PathBuf};

use agentvm_protocol::spec::{PrivateDisk, PrivateFolder};
use anyhow::{Context, Result, bail};

use super::{ENGINE_FILES, Plan, ViewMount, ViewSource};

/// Where the disks are in the view: with a `/dev` of the guest's own, and without.
pub const DISK_FOLDERS: [&str; 2] = ["/dev/agentvm-disks", "/.agentvm-disks"];

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Missing,
    EmptyFolder,
    Folder,
    Other,
}

impl Contents {
    pub fn is_folder(self) -> bool {
        matches!(self, Self::EmptyFolder | Self::Folder)
    }
}

/// What planning needs to know of a container's files.
pub trait Files {
    /// What is at `path` in a folder of the host's.
    fn inspect(&self, folder: &Path, path: &Path) -> Contents;
    /// The home of the container's user.
    fn home(&self) -> PathBuf;
}

/// One disk that a container is to have.
#[derive(Clone, Debug, PartialEq)]
pub struct Disk {
    /// The destination of the mount that it belongs to, or `/` if it is the container's own.
    pub mount: PathBuf,
    /// That mount's source.
    pub source: Option<PathBuf>,
    pub folders: Vec<PrivateFolder>,
}

impl Disk {
    /// Its name in the view, by which a saved guest finds it again.
    pub fn name(&self) -> String {
        format!("disk-{:08x}", crc32fast::hash(self.mount.as_os_str().as_encoded_bytes()))
    }
}

/// A folder that is to be private, if the container's mounts allow it.
struct Wanted {
    destination: PathBuf,
    makes_parents: bool,
    copy_up: bool,
}

/// Whether a mount's source is a volume of Docker's or Podman's.
pub fn is_volume(source: &Path) -> bool {
    source.ends_with("_data") && source.ancestors().nth(2).is_some_and(|it| it.ends_with("volumes"))
}

fn source_of(mount: &ViewMount) -> Option<&Path> {
    match &mount.source {
        ViewSource::Bind { path, .. } => Some(path),
        _ => None,
    }
}

fn is_read_only(mount: &ViewMount) -> bool {
    use ViewSource::{Bind, New};
    matches!(mount.source, Bind { read_only: true, .. } | New { read_only: true, .. })
}

impl Plan {
    /// The disks for a profile's `private` entries, and for the storage of engines in the image.
    pub fn private_disks(&self, entries: &[String], files: &impl Files) -> Result<Vec<Disk>> {
        let mut wanted = self.engine_storage(files);
        if wanted.is_empty() && entries.is_empty() {
            return Ok(Vec::new());
        }
        let project = self.project(files);
        for entry in entries {
            let folder = self.locate_entry(entry, &project, files);
            wanted.extend(folder.with_context(|| format!("{entry:?} cannot be private"))?);
        }
        // A folder comes before those in it, which it covers.
        wanted.sort_by(|a, b| a.destination.cmp(&b.destination));
        wanted.dedup_by(|later, first| later.destination.starts_with(&first.destination));

        let mut disks = Vec::<Disk>::new();
        for Wanted { destination, makes_parents, copy_up } in wanted {
            let around = self.mount_around(&destination);
            let owner = around.or(project.first().copied().filter(|_| project.len() == 1));
            let mount = owner.map_or("/".into(), |it| it.destination.clone());
            let path = match around {
                Some(_) => Path::new("mount").join(destination.strip_prefix(&mount)?),
                None => Path::new("root").join(destination.strip_prefix("/")?),
            };
            let outer =
                self.guest.mounts.iter().rfind(|it| around.is_some() && it.destination == mount);
            let attributes = outer.map_or(0, |it| it.attributes & !libc::MOUNT_ATTR_RDONLY);
            let folder = PrivateFolder { destination, path, attributes, copy_up, makes_parents };
            match disks.iter_mut().find(|disk| disk.mount == mount) {
                Some(disk) => disk.folders.push(folder),
                None => {
                    let source = owner.and_then(source_of).map(Path::to_owned);
                    disks.push(Disk { mount, source, folders: vec![folder] });
                }
            }
        }
        Ok(disks)
    }

    /// `None` if the entry means nothing for this container, since one profile serves many.
    fn locate_entry(
        &self,
        entry: &str,
        project: &[&ViewMount],
        files: &impl Files,
    ) -> Result<Option<Wanted>> {
        let destination = match (entry.strip_prefix("~/"), project) {
            (Some(rest), _) => files.home().join(rest),
            _ if entry.starts_with('/') => entry.into(),
            (_, [project]) => project.destination.join(entry),
            (_, []) => return Ok(None),
            _ => bail!(
                "several mounts could be the project; give the container a working directory in \
                 that one, or write the folder's whole path"
            ),
        };
        let around = self.mount_around(&destination);
        if around.is_some_and(|it| {
            it.destination == destination || matches!(it.source, ViewSource::Blank { .. })
        }) {
            return Ok(None);
        }
        if let Some(inner) = self.mount_within(&destination) {
            bail!("{} is mounted in it; drop that mount", inner.destination.display());
        }
        let makes_parents = around.is_none_or(|it| entry.starts_with("~/") && !is_read_only(it));
        let is_known = around.is_none_or(|it| source_of(it).is_some());
        let has_parent =
            || destination.parent().is_some_and(|it| self.contents(it, files).is_folder());
        let is_possible = makes_parents || !is_known || has_parent();
        Ok(is_possible.then_some(Wanted { copy_up: around.is_none(), destination, makes_parents }))
    }

    /// The mount that holds the working directory, or else those that could be the project.
    fn project(&self, files: &impl Files) -> Vec<&ViewMount> {
        let is_folder = |mount: &&ViewMount| match &mount.source {
            _ if ENGINE_FILES.iter().any(|it| mount.destination == Path::new(it)) => false,
            ViewSource::Bind { path, .. } => files.inspect(path, "".as_ref()).is_folder(),
            ViewSource::New { .. } => true,
            ViewSource::Blank { .. } => false,
        };
        if let Some(mount) = self.mount_around(&self.view.working_directory).filter(is_folder) {
            return vec![mount];
        }
        let rank =
            |mount: &ViewMount| (is_read_only(mount), source_of(mount).is_some_and(is_volume));
        let mut all: Vec<_> = self.view.mounts.iter().filter(is_folder).collect();
        // Engines put their own folders there, such as that of `NOTIFY_SOCKET`.
        all.retain(|it| !it.destination.starts_with("/run"));
        let best = all.iter().map(|it| rank(it)).min();
        all.retain(|it| Some(rank(it)) == best);
        // One that is mounted in another is a part of that.
        let outermost = |mount: &&ViewMount| {
            !all.iter().any(|it| {
                mount.destination.parent().is_some_and(|up| up.starts_with(&it.destination))
            })
        };
        all.iter().copied().filter(outermost).collect()
    }

    fn mount_around(&self, path: &Path) -> Option<&ViewMount> {
        self.view.mounts.iter().rfind(|it| path.starts_with(&it.destination))
    }

    fn mount_within(&self, path: &Path) -> Option<&ViewMount> {
        self.view.mounts.iter().find(|it| it.destination.starts_with(path))
    }

    /// What the container would find at a path. Only the rootfs and bind mounts can be seen into.
    fn contents(&self, path: &Path, files: &impl Files) -> Contents {
        let Some(mount) = self.mount_around(path) else {
            return files.inspect(&self.view.root, path);
        };
        let place = source_of(mount).zip(path.strip_prefix(&mount.destination).ok());
        place.map_or(Contents::Other, |(source, rest)| files.inspect(source, rest))
    }

    fn disk_folder(&self) -> &'static Path {
        Path::new(DISK_FOLDERS[usize::from(!self.has_own_dev())])
    }

    /// Each of the disk's folders that hides one in a mount, with the folder of the view that holds
    /// a mount point of the same name.
    pub fn mount_points(&self, disk: &Disk) -> Vec<(PathBuf, PathBuf)> {
        let holder = |index| self.disk_folder().join(format!("{}-{index}", disk.name()));
        let hiding = disk.folders.iter().filter(|it| !it.copy_up).enumerate();
        hiding.map(|(index, it)| (it.destination.clone(), holder(index))).collect()
    }

    /// `file` holds the disk on the host.
    pub(super) fn add_private_disk(&mut self, disk: Disk, file: PathBuf) {
        let blank =
            |destination, copy_up| ViewMount { destination, source: ViewSource::Blank { copy_up } };
        let (folder, mut mounts) = (self.disk_folder(), Vec::new());
        if self.mount_around(folder).is_none() {
            mounts.push(blank(folder.into(), false));
        }
        let source = ViewSource::Bind {
            path: file,
            recursive: false,
            read_only: false,
            read_only_below: false,
            follows_host: false,
            id_maps: None,
        };
        let file = folder.join(disk.name());
        mounts.push(ViewMount { destination: file.clone(), source });
        for (destination, holder) in self.mount_points(&disk) {
            mounts.extend(destination.file_name().map(|name| blank(holder.join(name), false)));
        }
        // The guest could not make these mount points.
        let in_rootfs =
            disk.folders.iter().filter(|it| self.mount_around(&it.destination).is_none());
        mounts.extend(
            in_rootfs.filter(|_| self.view.read_only).map(|it| blank(it.destination.clone(), true)),
        );
        self.view.mounts.extend(mounts);
        self.guest.private_disks.push(PrivateDisk { file, folders: disk.folders });
    }
}

#[cfg(test)]
mod tests;

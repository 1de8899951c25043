//! Puts mounts under review, and opens them for `diff`, `accept` and `discard`.
//!
//! Such a mount is an overlayfs over the host's folder. It has a numbered folder of its own:
//!
//! | Name | Holds |
//! |---|---|
//! | `mount.json` | Its source and destination |
//! | `lower` | A link to the source, whose own path may not fit into a mount option |
//! | `upper`, `work` | What the guest has written, as overlayfs keeps it |
//! | `bases` | [What the guest's changes began from](Bases) |

use std::fs::{self, DirBuilder, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use agentvm_sys::mount;
use anyhow::{Context, Result, bail, ensure};
use rustix::mount::MountAttrFlags;
use serde::{Deserialize, Serialize};

use super::kept::remove_folder;
use super::{Container, Kept};
use crate::fs::{Bases, Guards, Hidden};
use crate::jail::caller;
use crate::plan::{Profile, View, ViewMount, ViewSource};
use crate::review::Review;
use crate::stored;

pub(super) const FOLDER: &str = "review";
const DESCRIPTION: &str = "mount.json";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Description {
    source: PathBuf,
    destination: PathBuf,
}

struct Layer {
    folder: PathBuf,
    description: Description,
}

impl Layer {
    fn create(kept: &Kept, description: Description) -> Result<Self> {
        let folders = (0u32..).map(|number| kept.path().join(FOLDER).join(number.to_string()));
        let mut unused = folders.filter(|folder| !folder.join(DESCRIPTION).exists());
        let folder = unused.next().context("there are too many mounts")?;
        remove_folder(&folder)?;
        DirBuilder::new().recursive(true).mode(0o700).create(folder.join("work"))?;
        // The mount's root has the attributes of this one.
        let (upper, source) = (folder.join("upper"), fs::metadata(&description.source)?);
        fs::create_dir(&upper)?;
        // A user namespace may have no id for the owner.
        let _ = std::os::unix::fs::chown(&upper, Some(source.uid()), Some(source.gid()));
        fs::set_permissions(&upper, source.permissions())?;
        std::os::unix::fs::symlink(&description.source, folder.join("lower"))?;
        stored::write(&folder.join(DESCRIPTION), VERSION, &description)?;
        Ok(Self { folder, description })
    }

    fn options(&self) -> Result<Vec<String>> {
        let folder = self.folder.to_str().filter(|it| !it.contains([':', ',', '\\']));
        let folder = folder.context("review needs a data_dir with no colon, comma or backslash")?;
        let folders = ["lower", "upper", "work"].map(|name| format!("{name}dir={folder}/{name}"));
        // Each of these would tie the guest's files to where the host's are.
        let plain = if caller::in_user_namespace() { "userxattr" } else { "redirect_dir=off" };
        Ok(folders
            .into_iter()
            .chain(["index=off", "metacopy=off", plain].map(Into::into))
            .collect())
    }

    fn bases(&self) -> Result<Bases> {
        let path = self.folder.join("bases");
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(&path);
        file.map(Bases).with_context(|| format!("open {}", path.display()))
    }

    /// `mounted` is the guest's mount, if it has this one.
    fn open(&self, mounted: Option<OwnedFd>) -> Result<Review> {
        let Description { source, destination } = self.description.clone();
        let host = mount::locate(&source).with_context(|| {
            format!("the host's folder must be back at {} for its review", source.display())
        })?;
        let guest = match mounted {
            Some(mounted) => mounted,
            None => {
                let inert = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
                mount::create("overlay", &self.options()?, inert).context("mount the edits")?
            }
        };
        Ok(Review { source, destination, host, guest, bases: self.bases()? })
    }

    fn remove(&self) -> Result<()> {
        fs::remove_file(self.folder.join(DESCRIPTION))?;
        remove_folder(&self.folder)
    }
}

/// The caller holds the folder's lock.
impl Kept {
    pub fn has_review(&self) -> bool {
        self.path().join(FOLDER).exists()
    }

    pub fn remove_review(&self) -> Result<()> {
        remove_folder(&self.path().join(FOLDER))
    }

    pub fn reviews(&self) -> Result<Vec<Review>> {
        let container = self.live_container();
        let open = |layer: Layer| {
            let user = container.as_ref().filter(|it| it.record.reviewed.contains(&layer.folder));
            layer.open(user.map(|it| it.borrow_mount(&layer.description.destination)).transpose()?)
        };
        self.layers()?.into_iter().map(open).collect()
    }

    /// Removes what is kept of each mount that has no changes. No guest may have them mounted.
    pub fn close_settled_reviews(&self) -> Result<()> {
        // A snapshot knows the guest's files as they are kept here.
        if !self.has_review() || self.has_snapshots() {
            return Ok(());
        }
        for layer in self.layers()? {
            let is_untouched = layer.bases()?.0.metadata()?.len() == 0;
            if is_untouched || layer.open(None).and_then(|it| it.is_settled()).unwrap_or(false) {
                layer.remove()?;
            }
        }
        if self.layers()?.is_empty() {
            self.remove_review()?;
        }
        Ok(())
    }

    /// Swaps the mounts at and below the profile's paths for overlays, and returns their folders.
    pub(super) fn put_under_review(
        &self,
        view: &mut View,
        profile: &Profile,
    ) -> Result<Vec<PathBuf>> {
        self.close_settled_reviews()?;
        let wanted: Vec<_> = profile.review.iter().map(Path::new).collect();
        let is_chosen = |it: &ViewMount| wanted.iter().any(|path| it.destination.starts_with(path));
        for path in &wanted {
            let around = view.mounts.iter().rfind(|it| path.starts_with(&it.destination));
            if let Some(mount) = around.filter(|it| is_written_on_host(it) && !is_chosen(it)) {
                let (part, whole) = (path.display(), mount.destination.display());
                bail!("cannot review {part}, which is only part of a mount; name {whole} instead");
            }
        }
        let chosen = view.mounts.iter_mut().filter(|it| is_chosen(it) && is_written_on_host(it));
        chosen.map(|mount| self.cover(mount)).collect()
    }

    fn cover(&self, mount: &mut ViewMount) -> Result<PathBuf> {
        let source = match &mount.source {
            ViewSource::Bind { path, id_maps: None, .. } => fs::canonicalize(path).ok(),
            _ => None,
        };
        let source = source.filter(|source| source.is_dir()).with_context(|| {
            format!(
                "cannot review {}; mount it read-only, or mount a folder there, with no id mapping",
                mount.destination.display()
            )
        })?;
        check_upper_layer(self.path())?;
        let description = Description { source, destination: mount.destination.clone() };
        let known = self.layers()?.into_iter().find(|layer| layer.description == description);
        let layer = known.map_or_else(|| Layer::create(self, description), Ok)?;
        let (kind, options) = ("overlay".into(), layer.options()?);
        mount.source = ViewSource::New { kind, options, read_only: false };
        Ok(layer.folder)
    }

    fn layers(&self) -> Result<Vec<Layer>> {
        let mut layers = Vec::new();
        for entry in fs::read_dir(self.path().join(FOLDER)).into_iter().flatten() {
            let folder = entry?.path();
            let description = stored::read(&folder.join(DESCRIPTION), VERSION)?;
            layers.extend(description.map(|description| Layer { folder, description }));
        }
        layers.sort_by(|a, b| a.description.destination.cmp(&b.description.destination));
        Ok(layers)
    }
}

/// The kernel refuses these with no more than EINVAL.
fn check_upper_layer(kept: &Path) -> Result<()> {
    let existing = kept.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
    let kind = match existing.map(|status| status.f_type) {
        Some(libc::OVERLAYFS_SUPER_MAGIC) => "overlayfs",
        Some(libc::NFS_SUPER_MAGIC) => "NFS",
        _ => return Ok(()),
    };
    bail!("review cannot keep edits on {kind}; set data_dir to a folder on ext4, XFS or Btrfs")
}

fn is_written_on_host(mount: &ViewMount) -> bool {
    let is_socket = |path| fs::metadata(path).is_ok_and(|it| it.file_type().is_socket());
    match &mount.source {
        ViewSource::Bind { path, read_only, .. } => !read_only && !is_socket(path),
        ViewSource::New { read_only, .. } => !read_only,
        ViewSource::Blank { .. } => false,
    }
}

/// A mount whose own name is to be hidden could not be made in the guest.
pub(super) fn check_hidden(view: &View, profile: &Profile) -> Result<()> {
    let hidden = Hidden::parse(&profile.hide)?;
    for mount in view.mounts.iter().filter(|it| matches!(it.source, ViewSource::Bind { .. })) {
        let names: Vec<_> =
            mount.destination.iter().skip(1).map(|it| it.as_encoded_bytes()).collect();
        ensure!(
            !hidden.covers(names.into_iter().rev()),
            "the profile hides {}; drop that mount, or change `hide`",
            mount.destination.display()
        );
    }
    Ok(())
}

impl Container {
    /// The destinations of its mounts that are under review.
    pub fn reviewed_mounts(&self) -> Result<Vec<PathBuf>> {
        Ok(self.guards(None)?.reviewed.into_iter().map(|(destination, _)| destination).collect())
    }

    /// What a file server for this container is to enforce.
    pub(super) fn guards(&self, undo_log: Option<(File, u64)>) -> Result<Guards> {
        let Some(profile) = &self.record.settings.profile else {
            return Ok(Guards { undo_log, ..Guards::default() });
        };
        let layers = self.kept().layers()?.into_iter();
        let mounted = layers.filter(|layer| self.record.reviewed.contains(&layer.folder));
        let reviewed = mounted.map(|it| Ok((it.description.destination.clone(), it.bases()?)));
        let reviewed = reviewed.collect::<Result<_>>()?;
        Ok(Guards { hidden: Hidden::parse(&profile.hide)?, reviewed, undo_log })
    }
}

//! Where a container's mounts came from, so that they can be restored when it has gone.

use std::path::PathBuf;

use agentvm_protocol::spec::ENGINE_DISK;
use oci_spec::runtime::LinuxIdMapping;
use serde::{Deserialize, Serialize};

use super::SnapshotStore;
use crate::fs::TreePath;
use crate::fs::undo_log::{Reach, Scope};
use crate::plan::private::DISK_FOLDERS;

/// A container's mounts, with what is needed to write to them as its file server would.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mounts {
    /// All of the view's but the rootfs, in order of path.
    pub all: Vec<Mount>,
    /// The uids and gids of the container's user namespace, by which the log knows owners.
    pub id_maps: Option<[Vec<LinuxIdMapping>; 2]>,
    /// The container's bounding set.
    pub capabilities: u64,
}

impl Mounts {
    /// What turns cover.
    pub fn project(&self) -> Scope {
        let reach = |it: &Mount| if it.is_project { Reach::Included } else { Reach::Excluded };
        let mut scope = Scope(self.all.iter().map(|it| (it.path.clone(), reach(it))).collect());
        self.exclude_disks(&mut scope);
        scope
    }

    /// Leaves out the files that hold a file system of the guest's. Changing one under a kernel that
    /// has it mounted would wreck it, and its bytes mean nothing in a patch.
    pub fn exclude_disks(&self, scope: &mut Scope) {
        let disks = self.all.iter().filter(|it| it.is_writable).filter_map(|it| {
            match is_private_disk(&it.path) {
                true => Some(it.path.clone()),
                false => it.path.join(ENGINE_DISK.as_bytes()).ok(),
            }
        });
        scope.0.extend(disks.map(|path| (path, Reach::Excluded)));
    }
}

pub fn is_private_disk(path: &TreePath) -> bool {
    DISK_FOLDERS.iter().any(|folder| path.as_path().starts_with(folder.trim_start_matches('/')))
}

/// One mount of a container, and where it came from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    /// In the view, with no link in it.
    pub path: TreePath,
    pub is_writable: bool,
    /// Whether turns cover it: it is under review, or is writable in a container that has no review.
    #[serde(default)]
    pub is_project: bool,
    /// `None` if no path on the host shows the same files in the same way.
    pub source: Option<Source>,
}

/// The file or folder on the host that was mounted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub path: PathBuf,
    /// Its inode number and time of birth, which tell it from another that has taken its place.
    pub identity: (u64, i64),
}

impl SnapshotStore {
    pub fn mounts(&self) -> Option<&Mounts> {
        self.catalogue.mounts.as_ref()
    }

    /// They are stored with the next snapshot.
    pub fn set_mounts(&mut self, mounts: Mounts) {
        self.catalogue.mounts = Some(mounts);
    }
}

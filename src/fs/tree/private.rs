//! Shows an empty mount point in the place of each private folder.
//!
//! The guest mounts a disk there. The host need not have a folder of that name, and one that it has
//! is left alone. Nor can the host unmount the disk by removing it.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentvm_sys::mount;
use rustix::io::{Errno, Result};

use super::Tree;
use crate::fs::descriptors::Descriptor;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::path::TreePath;
use crate::fs::placeholder::real_path;
use crate::fs::wire::END_OF_DIRECTORY;

/// A listing begins with the mount points. Their offsets follow this one, clear of the host's.
const FIRST_OFFSET: u64 = END_OF_DIRECTORY - (1 << 20);

/// The mount point of one private folder.
pub struct MountPoint {
    /// Where the guest sees it: in this directory of the view, which has no link in its path.
    parent: TreePath,
    name: Name,
    /// The read-only directory that really has it, under the same name.
    holder: Descriptor,
}

impl MountPoint {
    /// Both paths are in the view. The folder's parents need not exist yet.
    pub fn locate(root: BorrowedFd<'_>, (folder, holder): (PathBuf, PathBuf)) -> Result<Self> {
        let view = mount::Tree::new(root);
        let (parent, name) = folder.parent().zip(folder.file_name()).ok_or(Errno::INVAL)?;
        let existing =
            |path: &'_ Path| Some((view.find(path).ok()?, parent.strip_prefix(path).ok()?));
        let (nearest, rest) = parent.ancestors().find_map(existing).ok_or(Errno::NOENT)?;
        let parent = real_path(root, nearest.as_fd())?.join(rest.as_os_str().as_encoded_bytes())?;
        let name = std::ffi::CString::new(name.as_encoded_bytes()).map_err(|_| Errno::INVAL)?;
        Ok(Self { parent, name: name.try_into()?, holder: Arc::new(view.find(&holder)?) })
    }
}

impl Tree<'_> {
    fn mount_point(&self, parent: NodeId, name: &[u8]) -> Option<&MountPoint> {
        let mut all = self.config.mount_points.iter();
        all.find(|it| it.name.as_bytes() == name && self.is_at(parent, &it.parent))
    }

    pub fn is_mount_point(&self, parent: NodeId, name: &[u8]) -> bool {
        self.mount_point(parent, name).is_some()
    }

    /// The directory in which to find this name, if that is not `parent` itself.
    pub fn holder_of(&self, parent: NodeId, name: &Name) -> Option<Descriptor> {
        self.mount_point(parent, name.as_bytes()).map(|it| it.holder.clone())
    }

    /// The directory in which to find this name.
    pub fn directory_of(&mut self, parent: NodeId, name: &Name) -> Result<Descriptor> {
        self.holder_of(parent, name).map_or_else(|| self.path(parent), Ok)
    }

    /// Refuses to move a directory that has the host's own folder under a mount point. That folder
    /// would come into view at its new path, where the guest would take it for its own.
    pub fn check_private_move(&mut self, parent: NodeId, name: &Name) -> Result<()> {
        let config = self.config.clone();
        if config.mount_points.is_empty() {
            return Ok(());
        }
        // No mount point lies below a path that is too long to spell.
        let Ok(moved) = self.path_in_view(parent).and_then(|it| it.join(name.as_bytes())) else {
            return Ok(());
        };
        for point in &config.mount_points {
            let Some(rest) = point.parent.below(&moved) else { continue };
            let covered = TreePath::try_from(name.as_bytes().to_vec())?
                .join(rest.as_bytes())?
                .join(point.name.as_bytes())?;
            let directory = self.path(parent)?;
            if self.on_host(parent, || covered.find(&directory))?.is_some() {
                return Err(Errno::BUSY);
            }
        }
        Ok(())
    }

    /// The mount points that a listing has yet to show, each with the offset after it, and the
    /// host's offset from which the listing then goes on.
    pub fn mount_points_from(&self, directory: NodeId, offset: u64) -> (Vec<(Name, u64)>, u64) {
        if (1..FIRST_OFFSET).contains(&offset) {
            return (Vec::new(), offset);
        }
        let here = self.config.mount_points.iter().filter(|it| self.is_at(directory, &it.parent));
        let numbered = here.map(|it| it.name.clone()).zip(FIRST_OFFSET..);
        let all: Vec<_> = numbered.collect();
        if offset != 0 && all.iter().all(|(_, next)| *next != offset) {
            return (Vec::new(), offset);
        }
        (all.into_iter().filter(|(_, next)| *next > offset).collect(), 0)
    }
}

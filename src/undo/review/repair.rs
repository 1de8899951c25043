//! Makes good what a power cut has done to a guest's tree. The copy is not synced when it is made.

use std::fs::{self, File};

use anyhow::Result;

use super::Review;
use super::base::Entry;
use crate::fs::{FileStatus, timestamps};

/// Has the id of the boot in which the tree was last known to be whole.
const BOOT: &str = "boot";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

impl Review {
    pub(super) fn note_boot(&self) -> Result<()> {
        Ok(fs::write(self.folder.join(BOOT), fs::read(BOOT_ID)?)?)
    }

    /// Writes again each copy that did not reach the disk before the host last went down.
    pub fn repair(&self) -> Result<()> {
        if fs::read(self.folder.join(BOOT)).ok() == Some(fs::read(BOOT_ID)?) {
            return Ok(());
        }
        for (path, entry) in self.base.entries() {
            if let Some(found) = path.find(&self.guest)?.filter(|it| is_torn(entry, &it.status)) {
                let blob = self.base_blob(path, *entry)?;
                let Some(mut bytes) = blob.reader() else { continue };
                let mut file = File::options().write(true).open(found.proc_path())?;
                std::io::copy(&mut bytes, &mut file)?;
                rustix::fs::futimens(&file, &timestamps(entry.state.modified))?;
                file.sync_data()?;
            }
        }
        // The guest's files can be reviewed even if its repository stays damaged.
        for path in self.base.repositories.keys() {
            let _ = self.repair_repository(path);
        }
        // On a full disk, the next command only looks again.
        let _ = self.note_boot();
        Ok(())
    }

    fn repair_repository(&self, path: &crate::fs::TreePath) -> Result<()> {
        if path.join(crate::git::DOT_GIT)?.find(&self.guest)?.is_none() {
            return Ok(());
        }
        self.guest_dir(path, &self.open_repository(path)?)?.map_or(Ok(()), |it| it.copy_objects())
    }
}

/// It is short, and has the time of change that it was made with, which no write would have left.
fn is_torn(entry: &Entry, copy: &FileStatus) -> bool {
    entry.changed == copy.changed() && copy.size() < entry.state.size
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::TreePath;
    use crate::undo::review::{Description, tree_in};

    #[test]
    fn a_copy_that_never_reached_the_disk_is_written_again_and_an_edit_is_not() {
        let top = tempfile::tempdir().unwrap();
        let [source, folder] = ["source", "review"].map(|name| top.path().join(name));
        fs::create_dir(&source).unwrap();
        for name in ["torn", "emptied"] {
            fs::write(source.join(name), "bytes").unwrap();
        }
        let (hide, excluded, is_named, is_lazy, is_overlay) = Default::default();
        let description = Description {
            source,
            destination: "/w".into(),
            hide,
            excluded,
            is_named,
            is_lazy,
            is_overlay,
        };
        let mut review = Review::create(&folder, description).unwrap();

        let [torn, emptied] =
            ["torn", "emptied"].map(|name| TreePath::from_path(name.as_ref()).unwrap());
        for (path, lag) in [(&torn, 0), (&emptied, 1)] {
            let copy = File::create(tree_in(&folder).join(path.as_path())).unwrap();
            let changed = FileStatus::of(copy).unwrap().changed() - lag;
            review.base.set(path.clone(), review.base.get(path).map(|it| Entry { changed, ..it }));
        }
        fs::write(folder.join(BOOT), "an earlier boot").unwrap();
        review.repair().unwrap();
        assert_eq!(fs::read(tree_in(&folder).join("torn")).unwrap(), b"bytes");
        assert!(review.changes().unwrap().files.keys().eq([&emptied]));
    }
}

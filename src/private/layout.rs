//! Looks at a new container's files, to plan its private folders.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use agentvm_sys::mount::{self, Tree};
use anyhow::{Result, bail};
use rustix::io::Errno;

use crate::fs::TreePath;
use crate::git::Repository;
use crate::plan::private::{Contents, Disk, Files};
use crate::plan::{Plan, Profile, egress, normal_part};

const MAX_PASSWD_LEN: u64 = 1 << 20;

/// The disks that a container is to have.
pub fn layout(plan: &Plan, profile: Option<&Profile>) -> Result<Vec<Disk>> {
    let disks = plan.private_disks(profile.map_or(&[], |it| &it.private), &HostFiles(plan))?;
    disks.iter().try_for_each(refuse_tracked)?;
    Ok(disks)
}

/// A file that git tracks would look deleted, and be committed as such.
fn refuse_tracked(disk: &Disk) -> Result<()> {
    let Some(source) = &disk.source else { return Ok(()) };
    let inside = disk.folders.iter().filter_map(|it| it.destination.strip_prefix(&disk.mount).ok());
    let inside: Vec<_> = inside.collect();
    let mut tops: Vec<_> = inside.iter().flat_map(|it| it.ancestors().skip(1)).collect();
    tops.sort();
    tops.dedup();
    for top in tops.into_iter().filter(|top| source.join(top).is_dir()) {
        let Some(repository) = Repository::open(&source.join(top))? else { continue };
        for (path, _) in repository.tracked()? {
            let path = top.join(path.as_path());
            if let Some(folder) = inside.iter().find(|folder| path.starts_with(folder)) {
                bail!(
                    "{folder:?} cannot be private: git tracks {}, which the container would see as \
                     deleted; take the folder out of `private`, or stop tracking the file",
                    TreePath::from_path(&path)?
                );
            }
        }
    }
    Ok(())
}

/// The rootfs and the mounts' sources, whose links are never followed out of them.
struct HostFiles<'a>(&'a Plan);

/// Returns a path that leads to the file for as long as the descriptor is open.
fn find(folder: &Path, path: &Path) -> std::io::Result<(OwnedFd, PathBuf)> {
    let found = Tree::new(mount::locate(folder)?.as_fd()).find(&Path::new("/").join(path))?;
    let path = format!("/proc/self/fd/{}", found.as_raw_fd());
    Ok((found, path.into()))
}

impl Files for HostFiles<'_> {
    fn inspect(&self, folder: &Path, path: &Path) -> Contents {
        match find(folder, path) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOENT) => Contents::Missing,
            Ok((_held, path)) if path.is_dir() => {
                match fs::read_dir(path).map(|mut it| it.next()) {
                    Ok(None) => Contents::EmptyFolder,
                    _ => Contents::Folder,
                }
            }
            _ => Contents::Other,
        }
    }

    fn home(&self) -> PathBuf {
        let process = &self.0.guest.process;
        let of_account = || {
            let (_held, path) = find(&self.0.view.root, "etc/passwd".as_ref()).ok()?;
            let passwd = path.is_file().then(|| File::open(path).ok())??;
            let mut lines =
                BufReader::new(passwd.take(MAX_PASSWD_LEN)).split(b'\n').map_while(Result::ok);
            lines.find_map(|line| {
                let mut fields = str::from_utf8(&line).ok()?.trim().split(':');
                (fields.nth(2)?.parse() == Ok(process.uid))
                    .then(|| fields.nth(2).map(str::to_owned))?
            })
        };
        let variable = egress::variable(&process.env, "HOME").filter(|it| !it.is_empty());
        let home = variable.map(str::to_owned).or_else(of_account).unwrap_or_default();
        Path::new("/").join(normal_part(home.as_ref()))
    }
}

//! Finds out where on the host the mounts of a view come from.
//!
//! This asks the kernel and not the spec, so a mount under review leads to its private copy, and
//! each path is as the undo log has it, with no link in it.

mod configured;
mod source;
mod table;

use std::fs;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use oci_spec::runtime::{LinuxIdMapping, LinuxIdMappingBuilder};

use self::source::{identity, in_view, source_at};
use self::table::Entry;
use crate::container::{Container, enter, procfs};
use crate::fs::FileStatus;
use crate::plan::{ENGINE_FILES, Profile};
use crate::stalls;
use crate::undo::review;
use crate::undo::store::{Mount, Mounts, Source, is_private_disk};
pub use configured::configured_mounts;
pub use source::open_source;

/// Fails, naming the mount, if one of a running container's has stopped answering. Whatever examines
/// the mounts calls this first, and before it stops the guest.
pub fn check_mounts(container: &Container) -> Result<()> {
    let pid = container.record.monitor.context("container not running")?.pid;
    let table = fs::read(format!("/proc/{pid}/mountinfo")).context("list the mounts")?;
    let mut points: Vec<_> = table::parse(&table).into_iter().map(|it| it.point).collect();
    // An outer mount first, since the way to those in it leads through it.
    points.sort();
    stalls::check_paths_in(enter::locate_view(container)?.as_fd(), &points)
}

pub fn mounts_of(container: &Container) -> Result<Mounts> {
    let pid = container.record.monitor.context("container not running")?.pid;
    let read = |process: &str| {
        let table = fs::read(format!("/proc/{process}/mountinfo"));
        table.map(|it| table::parse(&it)).context("list the mounts")
    };
    let (view, own) = (enter::locate_view(container)?, read("self")?);
    let reviews = container.record.settings.profile.as_ref().is_some_and(Profile::reviews);
    let trees = container.record.reviewed.iter().map(|folder| review::tree_in(folder));
    let trees: Vec<_> = trees.filter_map(|tree| Some(source_at(&tree)?.identity)).collect();
    let mut all = Vec::new();
    for entry in read(&pid.to_string())? {
        let Some(path) = in_view(&entry.point) else { continue };
        // Another mount may cover this one.
        let found = path.find(&view).ok().flatten();
        let Some(found) = found.filter(|it| it.status.identity().mount == entry.id) else {
            continue;
        };
        let source = entry.is_writable.then(|| find_source(&entry, &found.status, &own));
        let is_project = match reviews {
            true => trees.contains(&identity(&found.status)),
            false if is_private_disk(&path) => false,
            false => {
                entry.is_writable && !ENGINE_FILES.iter().any(|it| entry.point.as_os_str() == *it)
            }
        };
        let (is_writable, source) = (entry.is_writable, source.flatten());
        all.push(Mount { path, is_writable, is_project, source });
    }
    all.sort_by(|a, b| a.path.cmp(&b.path));

    let has_own_users = procfs::namespace(pid, "user")? != procfs::namespace("self", "user")?;
    let id_maps = has_own_users.then(|| ["uid_map", "gid_map"].map(|it| read_ids(pid, it)));
    Ok(Mounts { all, id_maps, capabilities: container.record.process.capabilities.bounding })
}

/// A path that leads, through one of our own mounts, to the file at the root of `mount`.
fn find_source(mount: &Entry, status: &FileStatus, own: &[Entry]) -> Option<Source> {
    let mut alike: Vec<_> = own.iter().filter(|it| it.device == mount.device).collect();
    // A mount of the whole file system is the likeliest to outlast the container.
    alike.sort_by_key(|it| it.root.as_os_str().len());
    alike.into_iter().filter(|it| it.is_writable && !mount.is_id_mapped).find_map(|own| {
        let path = own.point.join(mount.root.strip_prefix(&own.root).ok()?);
        source_at(&path.components().collect::<std::path::PathBuf>())
            .filter(|source| source.identity == identity(status))
    })
}

fn read_ids(pid: i32, file: &str) -> Vec<LinuxIdMapping> {
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().flat_map(str::parse::<u32>);
        let inside = LinuxIdMappingBuilder::default().container_id(numbers.next()?);
        inside.host_id(numbers.next()?).size(numbers.next()?).build().ok()
    };
    procfs::read(pid, file).lines().filter_map(range).collect()
}

//! Works on a container's files by its undo log, whether or not the container still exists.
//!
//! The log is as little trusted as the machine that wrote it, so it is read in the same jail.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agentvm_sys::mount::{self, Attributes, Tree};
use agentvm_sys::process::{CloneFlags, fork};
use anyhow::{Context, Result};
use rustix::mount::MountAttrFlags;
use rustix::thread::CapabilitySet;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::mounts::{configured_mounts, open_source};
use crate::container::enter::{self, in_helper};
use crate::container::host_process::{file_server_capabilities, raise_descriptor_limit};
use crate::container::{ContainerData, ContainerInfo, Locked};
use crate::fs;
use crate::fs::undo_log::{Reach, Rewind, RewindPlan, Scope};
use crate::jail::{self, LandlockPolicy, users};
use crate::machine;
use crate::plan::IdMaps;
use crate::progress::Progress;
use crate::stalls;
use crate::undo::live::LiveContainer;
use crate::undo::review::{self, ReviewStore};
use crate::undo::store::{Mount, Mounts, Snapshot, SnapshotStore};

/// A container's files, or only those in its mounts, as a rewind or a comparison reaches them.
pub struct Files<'a> {
    place: Place<'a>,
    pub scope: Scope,
}

/// Where the files are reached from.
enum Place<'a> {
    Sandbox(LiveContainer<'a>),
    /// The view is built again, from the mounts that can be found.
    Host(&'a Locked<ContainerData>, Mounts),
}

impl<'a> Files<'a> {
    pub fn all_of(container: LiveContainer<'a>) -> Self {
        Self { place: Place::Sandbox(container), scope: Scope::whole_view() }
    }

    /// The writable mounts of a running container.
    pub fn mounts_of(container: LiveContainer<'a>, mounts: &Mounts) -> Self {
        Self { place: Place::Sandbox(container), scope: scope_of(mounts, |_| true) }
            .without_disks(Some(mounts))
    }

    /// See [`Mounts::exclude_disks`].
    pub fn without_disks(mut self, mounts: Option<&Mounts>) -> Self {
        mounts.iter().for_each(|mounts| mounts.exclude_disks(&mut self.scope));
        self
    }

    /// The writable mounts of a container that has stopped or been removed.
    pub fn left_by(
        data: &'a Locked<ContainerData>,
        info: &ContainerInfo,
        store: &SnapshotStore,
    ) -> Result<Self> {
        let mounts = store.mounts().cloned().map_or_else(|| configured_mounts(data, info), Ok)?;
        // The guest that the next start resumes has its disks mounted.
        Ok(Self::on_host(data, mounts)?.without_disks(store.pending().and(store.mounts())))
    }

    /// The mounts that turns cover, whether or not the container runs.
    pub fn of_project(
        data: &'a Locked<ContainerData>,
        container: Option<LiveContainer<'a>>,
        store: &SnapshotStore,
    ) -> Result<Self> {
        let mut mounts = store.mounts().cloned().unwrap_or_default();
        mounts.all.iter_mut().for_each(|it| it.is_writable &= it.is_project);
        match container {
            Some(container) => Ok(Self::mounts_of(container, &mounts)),
            None => Ok(Self::on_host(data, mounts)?.without_disks(store.mounts())),
        }
    }

    fn on_host(data: &'a Locked<ContainerData>, mounts: Mounts) -> Result<Self> {
        let sources = mounts.all.iter().filter(|it| it.is_writable).flat_map(|it| &it.source);
        stalls::check_paths(sources.map(|it| it.path.clone()))?;
        let scope = scope_of(&mounts, |it| it.source.as_ref().and_then(open_source).is_some());
        Ok(Self { place: Place::Host(data, mounts), scope })
    }

    /// Finds what differs from the snapshot, and undoes that if given an empty segment to log to.
    pub fn rewind(
        &self,
        store: &SnapshotStore,
        snapshot: &Snapshot,
        log: Option<File>,
    ) -> Result<RewindPlan> {
        let Some(start) = snapshot.log else { return Ok(RewindPlan::default()) };
        let data = match &self.place {
            Place::Sandbox(container) => container.data,
            Place::Host(data, _) => data,
        };
        let rewind_bases = |RewindPlan { steps, .. }: &RewindPlan| {
            let paths: Vec<_> = steps.iter().map(|(path, _)| path.clone()).collect();
            ReviewStore(data).rewind_bases(&paths, start.time)
        };
        let has_bases = log.is_some() && review::exists_in(data);
        if has_bases {
            rewind_bases(&self.rewind(store, snapshot, None)?)?;
        }
        raise_descriptor_limit();
        let segments = store.segments_from(start)?;
        let keeps_bytes =
            store.snapshots().iter().any(|it| it.log.is_some() && it.label != snapshot.label);
        let keep = segments.files.iter().chain(&log).map(File::as_raw_fd).collect();
        let mut progress = Progress::new("rewinding files");
        let plan = self.in_jail(keep, move |root| {
            let rewind = Rewind::plan_within(root, segments.log(), &self.scope)?;
            let Some(log) = log else { return Ok(rewind.plan) };
            rewind.apply((log, keeps_bytes), |done, total| progress.show(done, total))
        })?;
        if has_bases {
            rewind_bases(&plan)?;
        }
        Ok(plan)
    }

    /// Runs `work` on the view's root, in a process with no more rights than the file server's.
    pub fn in_jail<T: Serialize + DeserializeOwned>(
        &self,
        mut keep: Vec<RawFd>,
        work: impl FnOnce(BorrowedFd<'_>) -> Result<T>,
    ) -> Result<T> {
        let granted = CapabilitySet::from_bits_retain(match &self.place {
            Place::Sandbox(container) => container.record.process.capabilities.bounding,
            Place::Host(_, mounts) => mounts.capabilities,
        });
        let jailed = |answer| {
            let own_descriptors = machine::pivot_into_view(".".as_ref())?;
            let root = mount::locate("/")?;
            keep.extend([answer, root.as_raw_fd(), own_descriptors.as_raw_fd()]);
            let capabilities = file_server_capabilities(granted);
            jail::seal(&keep, capabilities, LandlockPolicy::FileServer, fs::syscalls())?;
            work(root.as_fd())
        };
        match &self.place {
            Place::Sandbox(container) => enter::run_inside(container, jailed),
            Place::Host(data, mounts) => {
                in_helper(|body| Ok(fork(body)?), || self.enter_new_view(data, mounts), jailed)
            }
        }
    }

    /// Makes the working directory an empty tree that has the included mounts in their places.
    fn enter_new_view(&self, data: &ContainerData, mounts: &Mounts) -> Result<()> {
        let users = mounts.id_maps.clone().map(|[uids, gids]| IdMaps { uids, gids });
        let users = users.as_ref().map(users::make_namespace).transpose()?;
        jail::enter_mount_namespace()?;
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let describe = |mount: &Mount| format!("mount /{} again", mount.path);
        let included = mounts.all.iter().filter(|it| self.scope.0[&it.path] == Reach::Included);
        let bind = |mount: &'_ Mount| {
            let source = mount
                .source
                .as_ref()
                .and_then(open_source)
                .context("the mount's source has gone")?;
            let bound = mount::clone(source, "", true)?;
            let (set, propagation) =
                (libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID, libc::MS_PRIVATE);
            Attributes { set, propagation, recursive: true, ..Attributes::default() }
                .apply(&bound)?;
            anyhow::Ok(bound)
        };
        // Before the container's folder is covered, since a copy under review lies in it.
        let bound = included.map(|it| Ok((it, bind(it).with_context(|| describe(it))?)));
        let bound = bound.collect::<Result<Vec<_>>>()?;

        let root = mount::create("tmpfs", &["mode=755"], MountAttrFlags::MOUNT_ATTR_NODEV)?;
        mount::attach(&root, mount::locate(data.path())?)?;
        // While nothing is attached, so that no mount point is made in a folder of the host's.
        for (mount, source) in &bound {
            let path = Path::new("/").join(OsStr::from_bytes(mount.path.as_bytes()));
            Tree::new(root.as_fd()).make(&path, mount::is_directory(source)?)?;
        }
        for (mount, source) in &bound {
            let target = mount.path.find(&root)?.context("the mount point has gone; make it again");
            target
                .and_then(|target| Ok(mount::attach(source, target.handle)?))
                .with_context(|| describe(mount))?;
        }
        rustix::process::fchdir(root)?;
        if let Some(users) = users {
            nix::sched::setns(users, CloneFlags::CLONE_NEWUSER).context("join a user namespace")?;
            users::become_root()?;
        }
        agentvm_sys::process::wipe_environment();
        Ok(())
    }
}

fn scope_of(mounts: &Mounts, is_found: impl Fn(&Mount) -> bool) -> Scope {
    let reach = |mount: &Mount| match mount.is_writable {
        false => Reach::Excluded,
        true if is_found(mount) => Reach::Included,
        true => Reach::Missing,
    };
    Scope(mounts.all.iter().map(|mount| (mount.path.clone(), reach(mount))).collect())
}

/// What to tell the user if the undo log since this snapshot may have lost its end.
pub fn power_cut_warning(store: &SnapshotStore, snapshot: &Snapshot) -> Result<Option<String>> {
    let may_be_torn = snapshot.log.map_or(Ok(false), |start| store.may_be_torn(start))?;
    Ok(may_be_torn.then(|| {
        format!(
            "the host has gone down since {:?} was taken, so the undo log may lack the changes \
             that the guest had not synced, and the result may be incomplete; check the files",
            snapshot.label
        )
    }))
}

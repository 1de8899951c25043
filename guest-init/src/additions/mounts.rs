//! Keeps the additions mounted in one container's root, as their directories come and go.

use std::ffi::OsStr;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use agentvm_protocol::spec::Addition;
use agentvm_sys::mount::{self, Tree};
use agentvm_sys::process::CloneFlags;
use agentvm_sys::{fd, lock};
use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{AtFlags, FileType, Statx, StatxFlags};
use rustix::mount::MountAttrFlags;

use super::directory::Directory;
use super::{server, spawn};
use crate::kernel;
use crate::paths::{HOST_TREE, path_of};

/// The device numbers of our file systems. One directory can have several paths, and a nested
/// container can have the outer one's mounts.
static OWN_DEVICES: Mutex<Vec<(u32, u32)>> = Mutex::new(Vec::new());

/// A container's root, and the additions that belong in it.
pub struct RootMounts {
    root: OwnedFd,
    /// A pidfd of the container's first process.
    process: OwnedFd,
    additions: Vec<&'static Addition>,
    /// Watches the directories above theirs.
    inotify: OwnedFd,
}

impl RootMounts {
    /// Mounts over the directories that exist. A thread does the same for those that are made
    /// later, until `process` ends.
    pub fn start(root: OwnedFd, process: OwnedFd, additions: Vec<&'static Addition>) -> Result<()> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let mounts = Self { root, process, additions, inotify };
        mounts.mount_missing();
        spawn(move || mounts.follow())
    }

    fn follow(&self) -> Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        loop {
            let mut fds = [&self.process, &self.inotify].map(|it| PollFd::new(it, PollFlags::IN));
            fd::poll_until(&mut fds, None)?;
            if !fds[0].revents().is_empty() {
                return Ok(());
            }
            let (mut events, mut matters) =
                (inotify::Reader::new(&self.inotify, &mut buffer), false);
            while let Ok(event) = events.next() {
                let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
                matters |= event.events().contains(ReadFlags::QUEUE_OVERFLOW)
                    || self
                        .additions
                        .iter()
                        .flat_map(|it| &it.directory)
                        .any(|it| Some(it) == name);
            }
            if matters {
                self.mount_missing();
            }
        }
    }

    fn mount_missing(&self) {
        for &addition in &self.additions {
            let Some(directory) = self.find_watched(&addition.directory) else { continue };
            if let Err(error) = self.mount_over(directory, addition) {
                kernel::log_error(
                    &error.context(format!("add to {}", addition.directory.display())),
                );
            }
        }
    }

    /// Watches each directory on the way before it looks into it, so that no change is missed.
    fn find_watched(&self, path: &Path) -> Option<OwnedFd> {
        let above = path.parent().and_then(|parent| self.find_watched(parent));
        if let Some(above) = &above {
            let changes = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ONLYDIR;
            inotify::add_watch(&self.inotify, path_of(above), changes).ok()?;
        } else if path.parent().is_some() {
            return None;
        }
        Tree::new(self.root.as_fd()).find(path).ok()
    }

    fn mount_over(&self, beneath: OwnedFd, addition: &'static Addition) -> Result<()> {
        let found = cached_status(&beneath)?;
        let is_directory = FileType::from_raw_mode(found.stx_mode.into()).is_dir();
        if !is_directory || lock(&OWN_DEVICES).contains(&device_of(&found)) {
            return Ok(());
        }
        let channel = File::options().read(true).write(true).open("/dev/fuse")?;
        let mounted = create_file_system(&channel)?;
        let device = device_of(&cached_status(&mounted)?);
        let directory = Directory::new(beneath.try_clone()?, &addition.files, HOST_TREE.as_ref());
        lock(&OWN_DEVICES).push(device);
        let forget = move || {
            let mut devices = lock(&OWN_DEVICES);
            // The number may be another of ours already.
            if let Some(index) = devices.iter().position(|&it| it == device) {
                devices.swap_remove(index);
            }
        };
        let served = spawn(move || {
            let outcome = server::serve(channel, directory);
            forget();
            outcome
        });
        served.inspect_err(|_| forget())?;
        self.in_namespace(|| Ok(mount::attach(&mounted, &beneath)?))
    }

    /// Runs `body` in the container's mount namespace. A thread that stayed there would keep the
    /// container's mounts alive.
    fn in_namespace(&self, body: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let enter = || {
            nix::sched::unshare(CloneFlags::CLONE_FS)?;
            nix::sched::setns(&self.process, CloneFlags::CLONE_NEWNS)?;
            body()
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, enter)?;
            thread.join().map_err(|_| anyhow!("a thread panicked"))?
        })
    }
}

/// The kernel checks each user's permissions, as it does in the directory beneath.
fn create_file_system(channel: &File) -> Result<OwnedFd> {
    let channel = format!("fd={}", channel.as_raw_fd());
    let options = [
        &channel,
        "source=agentvm",
        "rootmode=40000",
        "user_id=0",
        "group_id=0",
        "allow_other",
        "default_permissions",
    ];
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
    mount::create("fuse", &options, attributes).context("make a FUSE file system")
}

/// Sends no request to the file's server.
fn cached_status(file: &OwnedFd) -> rustix::io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(file, "", flags, StatxFlags::TYPE)
}

fn device_of(status: &Statx) -> (u32, u32) {
    (status.stx_dev_major, status.stx_dev_minor)
}

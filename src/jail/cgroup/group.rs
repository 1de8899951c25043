//! Finds, makes and removes one cgroup folder in one hierarchy.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agentvm_sys::process::Child;
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Access, access};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::version::{CGROUP1_MAGIC, CGROUP2_MAGIC, MOUNT, Version, is_mounted};

const REMOVAL_DEADLINE: Duration = Duration::from_secs(5);
/// How often to start again when another sandbox removes a parent that we were about to use.
const CREATION_ATTEMPTS: usize = 16;

/// One mounted cgroup hierarchy, and the caller's place in it.
pub struct Hierarchy {
    version: Version,
    /// Separated by commas, and empty for cgroup2.
    controllers: String,
    mount: PathBuf,
    /// The caller's cgroup, relative to the mount.
    own: PathBuf,
}

impl Hierarchy {
    /// Looks in the usual places, since `mountinfo` grows with every container on the host.
    pub fn all(version: Version) -> Result<Vec<Self>> {
        let table = fs::read_to_string("/proc/self/cgroup").context("read /proc/self/cgroup")?;
        Ok(table.lines().filter_map(|line| Self::parse(line, version)).collect())
    }

    fn parse(line: &str, version: Version) -> Option<Self> {
        let (controllers, own) = line.split_once(':')?.1.split_once(':')?;
        let (folder, magic) = match (version, controllers.split(',').next()?) {
            (Version::V2, "") => ("", CGROUP2_MAGIC),
            (Version::V2, _) => return None,
            (Version::V1, "") => ("unified", CGROUP2_MAGIC),
            (Version::V1, first) => (first.trim_start_matches("name="), CGROUP1_MAGIC),
        };
        let mount = Path::new(MOUNT).join(folder);
        let own = crate::plan::normal_part(Path::new(own));
        is_mounted(&mount, magic).then(|| Self {
            version,
            controllers: controllers.to_owned(),
            mount,
            own,
        })
    }

    /// Inside a container, the mount may show nothing but the caller's own cgroup.
    fn own_path(&self) -> PathBuf {
        Some(self.mount.join(&self.own)).filter(|own| own.exists()).unwrap_or(self.mount.clone())
    }

    pub fn group(&self, names: &Path, absolute: bool) -> Group {
        let mut path = if absolute { self.mount.clone() } else { self.own_path() };
        // A cgroup2 folder with processes, such as the caller, gives its children no controllers.
        if self.version == Version::V2 && path != self.mount {
            path.pop();
        }
        path.push(names);
        let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
        Group { controllers: self.controllers.clone(), path, missing }
    }
}

/// A sandbox's cgroup folder in one hierarchy.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Group {
    controllers: String,
    pub path: PathBuf,
    /// How many of the path's last folders are ours to make, and so ours to remove.
    missing: usize,
}

impl Group {
    pub fn has(&self, controller: &str) -> bool {
        self.controllers.split(',').any(|name| name == controller)
    }

    pub fn is_cgroup2(&self) -> bool {
        self.controllers.is_empty()
    }

    pub fn is_ours(&self) -> bool {
        self.missing > 0
    }

    pub fn is_taken(&self) -> bool {
        !self.is_ours() && pids(&self.path).is_ok_and(|pids| !pids.is_empty())
    }

    /// This folder or one above it, if that would stop each process that enters.
    pub fn frozen_folder(&self) -> Option<&Path> {
        let (file, thawed) =
            if self.is_cgroup2() { ("cgroup.freeze", "0") } else { ("freezer.state", "THAWED") };
        let is_frozen = |folder: &&Path| {
            fs::read_to_string(folder.join(file)).is_ok_and(|state| state.trim() != thawed)
        };
        let can_freeze = self.is_cgroup2() || self.has("freezer");
        self.path.ancestors().take_while(|at| can_freeze && at.starts_with(MOUNT)).find(is_frozen)
    }

    /// Whether the caller may make this group and put a child in it.
    pub fn is_permitted(&self, hierarchy: &Hierarchy) -> bool {
        let writable = |path: &Path| access(path, Access::WRITE_OK).is_ok();
        let own = hierarchy.own_path();
        // cgroup2 also asks for rights where the old and the new place meet.
        let meeting = self.path.ancestors().find(|folder| own.starts_with(folder));
        self.path.ancestors().nth(self.missing).is_some_and(writable)
            && (!self.is_cgroup2() || meeting.is_some_and(|at| writable(&at.join("cgroup.procs"))))
    }

    pub fn make(&self, version: Version) -> Result<()> {
        let attempt = || {
            // The folder comes last. Another create's controllers are listed before their files
            // exist, and `mkdir` waits for them.
            if version == Version::V2 {
                make_parents(&self.path)?;
            }
            fs::create_dir_all(&self.path)?;
            if self.has("cpuset") {
                inherit(&self.path, "cpuset.cpus")?;
                inherit(&self.path, "cpuset.mems")?;
            }
            Ok(())
        };
        let parent_vanished = |made: &io::Result<()>| {
            made.as_ref().is_err_and(|error| {
                matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
            })
        };
        let mut attempts = std::iter::repeat_with(attempt).take(CREATION_ATTEMPTS);
        let made = attempts.find(|made| !parent_vanished(made)).unwrap_or_else(attempt);
        made.with_context(|| format!("make the cgroup {}", self.path.display()))
    }

    pub fn remove(&self, with_parents: bool) -> Result<()> {
        if self.is_ours() {
            remove_tree(&self.path, Instant::now() + REMOVAL_DEADLINE)
                .with_context(|| format!("remove the cgroup {}", self.path.display()))?;
        }
        if with_parents {
            for parent in self.path.ancestors().take(self.missing).skip(1) {
                // The kernel refuses if another container has moved in meanwhile.
                let _ = fs::remove_dir(parent);
            }
        }
        Ok(())
    }
}

/// A new v1 cpuset is empty, and takes no process until it has its parent's CPUs and memory.
fn inherit(folder: &Path, file: &str) -> io::Result<String> {
    let value = fs::read_to_string(folder.join(file))?;
    let Some(parent) = folder.parent().filter(|_| value.trim().is_empty()) else {
        return Ok(value);
    };
    let value = inherit(parent, file)?;
    fs::write(folder.join(file), &value)?;
    Ok(value)
}

/// Makes the parents of `folder`, and passes every controller down them as far as the caller may.
/// A limit whose controller did not arrive is refused when it is written.
fn make_parents(folder: &Path) -> io::Result<()> {
    let parents: Vec<_> =
        folder.ancestors().skip(1).take_while(|at| at.starts_with(MOUNT)).collect();
    for parent in parents.into_iter().rev() {
        fs::create_dir_all(parent)?;
        let control = parent.join("cgroup.subtree_control");
        let enabled = fs::read_to_string(&control)?;
        let wanted: Vec<_> = fs::read_to_string(parent.join("cgroup.controllers"))?
            .split_whitespace()
            .filter(|name| !enabled.split_whitespace().any(|other| other == *name))
            .map(|name| format!("+{name}"))
            .collect();
        // In a parent that has processes, singly enabled controllers would make it threaded.
        let refused = |error: io::Error| error.kind() != ErrorKind::ResourceBusy;
        if !wanted.is_empty() && fs::write(&control, wanted.join(" ")).is_err_and(refused) {
            for controller in wanted {
                let _ = fs::write(&control, controller);
            }
        }
    }
    Ok(())
}

pub fn pids(folder: &Path) -> Result<Vec<i32>> {
    let list = match fs::read_to_string(folder.join("cgroup.procs")) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => {
            return Ok(Vec::new());
        }
        list => list.with_context(|| format!("list the processes of {}", folder.display()))?,
    };
    // A process outside the caller's PID namespace shows as 0.
    Ok(list.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 0).collect())
}

fn remove_tree(folder: &Path, deadline: Instant) -> Result<()> {
    for attempt in 0.. {
        match fs::remove_dir(folder) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {}
            Err(error) if error.kind() != ErrorKind::NotFound && folder.exists() => {
                return Err(error.into());
            }
            _ => break,
        }
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry.file_type()?.is_dir() {
                remove_tree(&entry.path(), deadline)?;
            }
        }
        if attempt == 0 {
            hasten_departures(folder);
        }
        kill_members(folder)?;
    }
    Ok(())
}

/// Starts the grace period that a member needs in order to leave the cgroup, by asking to move a
/// process that cannot exist. In Linux 6.1, KVM's thread is such a member, and would start it
/// only after the one in which its VM is released.
fn hasten_departures(folder: &Path) {
    let list = folder.join("cgroup.procs");
    if fs::read(&list).is_ok_and(|members| !members.is_empty()) {
        let _ = fs::write(list, i32::MAX.to_string());
    }
}

/// Returns when one has ended, or soon if none is listed: an exiting thread is hidden but counts.
fn kill_members(folder: &Path) -> Result<()> {
    let open = |pid| Child::open(Pid::from_raw(pid)?).ok();
    let mut members: Vec<_> = pids(folder)?.into_iter().filter_map(open).collect();
    // A number that is still listed has not gone to another process since it was opened.
    let listed = pids(folder)?;
    members.retain(|member| listed.contains(&member.pid().as_raw_pid()));
    members.iter().for_each(Child::kill);
    let mut ends: Vec<_> = members.iter().map(|end| PollFd::new(end, PollFlags::IN)).collect();
    let patience = Duration::from_millis(if ends.is_empty() { 1 } else { 100 });
    agentvm_sys::fd::poll_until(&mut ends, Some(Instant::now() + patience))?;
    Ok(())
}

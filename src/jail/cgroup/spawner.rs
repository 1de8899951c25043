//! Creates the cgroup, and forks children into it.
//!
//! Writing to `cgroup.procs` waits for an RCU grace period, which takes longer than restoring a VM.
//! Two ways do not: `CLONE_INTO_CGROUP` on cgroup2, and a thread that moves itself on v1.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use agentvm_sys::process::{Child, CloneFlags, fork_into};
use anyhow::{Context, Result, bail};
use oci_spec::runtime::LinuxResources;
use rustix::fs::FlockOperation;
use rustix::process::Pid;

use super::{Cgroup, Group, Version};

/// Forks one child into a cgroup, by the fastest way that the host allows.
pub struct Spawner<'a> {
    cgroup: &'a Cgroup,
    /// Present for the first process of a systemd scope, which cannot exist without one.
    pending: Option<&'a LinuxResources>,
    /// Whether the child must wait for its parent to move it.
    is_moved_by_parent: bool,
}

impl Cgroup {
    /// Makes the cgroup and sets its limits. With systemd, both wait for `Spawner::fork`.
    pub fn create<'a>(&'a self, resources: &'a LinuxResources) -> Result<Spawner<'a>> {
        if let Some(group) = self.groups.iter().find(|group| group.is_taken()) {
            let path = group.path.display();
            bail!(
                "container's cgroup is not empty: {path} has processes; choose another cgroupsPath"
            );
        }
        if let Some(folder) = self.groups.iter().find_map(Group::frozen_folder) {
            let path = folder.display();
            bail!(
                "container's cgroup unexpectedly frozen: thaw {path}, or choose another cgroupsPath"
            );
        }
        if self.scope.is_some() {
            return Ok(Spawner {
                cgroup: self,
                pending: Some(resources),
                is_moved_by_parent: true,
            });
        }
        self.make_groups()?;
        self.write(&self.limits(resources)?)?;
        Ok(Spawner { cgroup: self, pending: None, is_moved_by_parent: false })
    }

    /// The way in for one more process.
    pub fn spawner(&self) -> Spawner<'_> {
        // An ordinary user's process may be somewhere that only systemd can fetch it from.
        Spawner { cgroup: self, pending: None, is_moved_by_parent: self.rootless }
    }
}

impl Spawner<'_> {
    /// Like `fork_into`, with the child in the cgroup before `body` runs.
    pub fn fork(self, namespaces: CloneFlags, body: impl FnOnce() -> Result<i32>) -> Result<Child> {
        // The OOM reporter holds this lock while the cgroup can take no process. The child shares
        // the descriptor, so closing ours would not release it.
        let folder = self.cgroup.directory("memory").filter(|_| self.cgroup.version == Version::V2);
        let lock = folder.and_then(|folder| File::open(folder).ok());
        let flock = |operation| lock.as_ref().map(|lock| rustix::fs::flock(lock, operation));
        flock(FlockOperation::LockShared);
        let child = self.fork_unlocked(namespaces, body);
        flock(FlockOperation::Unlock);
        child
    }

    fn fork_unlocked(
        self,
        namespaces: CloneFlags,
        body: impl FnOnce() -> Result<i32>,
    ) -> Result<Child> {
        if self.is_moved_by_parent {
            return self.fork_and_move(namespaces, body);
        }
        let (mut directory, mut tasks) = (None, Vec::new());
        for group in &self.cgroup.groups {
            let context = || format!("open the cgroup {}", group.path.display());
            if group.is_cgroup2() {
                directory = Some(File::open(&group.path).with_context(context)?);
            } else {
                let file = File::options().write(true).open(group.path.join("tasks"));
                tasks.push(file.with_context(context)?);
            }
        }
        fork_into(namespaces, directory.as_ref().map(File::as_fd), || {
            let entered = tasks.into_iter().try_for_each(|mut file| file.write_all(b"0"));
            entered.context("enter the cgroup")?;
            body()
        })
        .context("fork into the cgroup")
    }

    fn fork_and_move(
        self,
        namespaces: CloneFlags,
        body: impl FnOnce() -> Result<i32>,
    ) -> Result<Child> {
        let (mut arrival, mut announcer) = io::pipe().map(|ends| (ends.0, Some(ends.1)))?;
        let child = fork_into(namespaces, None, || {
            // Then the parent's death ends the wait.
            drop(announcer.take());
            arrival.read_exact(&mut [0]).context("enter the cgroup")?;
            body()
        })?;
        let announce = |()| Ok(announcer.as_ref().map_or(Ok(()), |mut end| end.write_all(&[1]))?);
        if let Err(error) = self.add_process(child.pid()).and_then(announce) {
            child.kill();
            child.wait()?;
            return Err(error);
        }
        Ok(child)
    }

    pub(super) fn add_process(&self, child: Pid) -> Result<()> {
        let cgroup = self.cgroup;
        match (&cgroup.scope, self.pending) {
            (Some(scope), Some(resources)) => {
                scope.start(child, &cgroup.limits(resources)?)?;
                if cgroup.version == Version::V1 {
                    // systemd manages only some of the hierarchies.
                    cgroup.make_groups()?;
                    self.move_in(child)?;
                }
                // Only now can the cgroup's files say which settings it has.
                cgroup.write(&cgroup.limits(resources)?)
            }
            (Some(scope), None) => self.move_in(child).or_else(|_| scope.attach(child)),
            (None, _) => self.move_in(child),
        }
    }

    fn move_in(&self, child: Pid) -> Result<()> {
        self.cgroup.groups.iter().try_for_each(|group| {
            fs::write(group.path.join("cgroup.procs"), child.as_raw_pid().to_string())
                .with_context(|| format!("join the cgroup {}", group.path.display()))
        })
    }
}

//! Manages a sandbox's cgroup on the host, on cgroup v1 or v2, directly or through systemd.

mod bus;
mod group;
mod limits;
mod oom;
mod spawner;
mod stats;
mod systemd;
mod unit_properties;
mod version;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::LinuxResources;
use serde::{Deserialize, Serialize};

use self::group::{Group, Hierarchy};
use self::limits::Limit;
pub use self::oom::OomKiller;
pub use self::spawner::Spawner;
pub use self::stats::Stats;
use self::systemd::Scope;
pub use self::version::Version;
use super::caller;
use crate::plan::normal_part;

/// Who makes the cgroup: agentvm through its files, systemd, or nobody.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Driver {
    Files,
    Systemd,
    Disabled,
}

/// A sandbox's cgroup on the host. It also records which parent folders were missing, so that they
/// can be removed.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Cgroup {
    version: Version,
    /// One for each hierarchy that the caller may use, which may be none.
    groups: Vec<Group>,
    scope: Option<Scope>,
    rootless: bool,
}

impl Cgroup {
    /// Interprets `linux.cgroupsPath`, and changes nothing. Save the result before `create`, and
    /// `remove` can undo a creation that was cut short.
    pub fn locate(
        driver: Driver,
        cgroups_path: Option<&Path>,
        id: &str,
        rootless: Option<bool>,
    ) -> Result<Self> {
        let version = Version::of_host();
        let rootless = rootless.unwrap_or_else(|| !caller::is_real_root());
        let cgroups_path = cgroups_path.filter(|path| !path.as_os_str().is_empty());
        let mut cgroup = Self { version, groups: Vec::new(), scope: None, rootless };
        let path = match driver {
            Driver::Disabled => return Ok(cgroup),
            Driver::Files => cgroups_path.unwrap_or(Path::new(id)).to_owned(),
            Driver::Systemd => {
                let (scope, path) = Scope::locate(cgroups_path, id)?;
                cgroup.scope = Some(scope);
                path
            }
        };
        let names = normal_part(&path);
        ensure!(names.file_name().is_some(), "linux.cgroupsPath {path:?} names no cgroup");
        for hierarchy in Hierarchy::all(version)? {
            let group = hierarchy.group(&names, path.is_absolute());
            let delegated = cgroup.scope.is_some() && version == Version::V2;
            if !rootless || delegated || group.is_permitted(&hierarchy) {
                cgroup.groups.push(group);
            }
        }
        Ok(cgroup)
    }

    /// Takes from a spec's annotations those that are for systemd, if that makes the cgroup.
    pub fn annotated(mut self, annotations: &BTreeMap<String, String>) -> Result<Self> {
        self.scope.iter_mut().try_for_each(|scope| scope.annotate(annotations))?;
        Ok(self)
    }

    /// Sets the limits that `resources` has, and leaves the others as they are.
    pub fn apply(&self, resources: &LinuxResources) -> Result<()> {
        let limits = self.limits(resources)?;
        if let Some(scope) = &self.scope {
            scope.update(&limits)?;
        }
        self.write(&limits)
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// The CPU quota and its period, in the form of cgroup v2's `cpu.max`.
    pub fn cpu_max(&self) -> Option<String> {
        if self.version == Version::V2 {
            return self.read("cpu.max");
        }
        let (quota, period) = (self.read("cpu.cfs_quota_us")?, self.read("cpu.cfs_period_us")?);
        Some(format!("{} {period}", quota.trim().replace("-1", "max")))
    }

    pub fn stats(&self) -> Stats {
        Stats::gather(self.version, |file| self.read(file))
    }

    /// Empty if the sandbox has no cgroup.
    pub fn pids(&self) -> Result<Vec<i32>> {
        self.groups.first().map_or(Ok(Vec::new()), |group| group::pids(&group.path))
    }

    /// The folder with a controller's files.
    pub fn directory(&self, controller: &str) -> Option<&Path> {
        let has_it = |group: &&Group| self.version == Version::V2 || group.has(controller);
        self.groups.iter().find(has_it).map(|group| group.path.as_path())
    }

    /// Removes what `create` made, killing any process that is still in it.
    pub fn remove(&self) -> Result<()> {
        let ours = |group: &Group| group.is_ours() && group.path.exists();
        let stopped = match &self.scope {
            Some(scope) if self.groups.iter().any(ours) => scope.stop(),
            _ => Ok(()),
        };
        // Slices are systemd's to remove.
        let with_parents = self.scope.is_none();
        let removed = self.groups.iter().map(|group| group.remove(with_parents));
        removed.fold(Ok(()), Result::and).and(stopped)
    }

    fn make_groups(&self) -> Result<()> {
        self.groups.iter().try_for_each(|group| group.make(self.version))
    }

    fn limits(&self, resources: &LinuxResources) -> Result<Vec<Limit>> {
        limits::translate(resources, self.version, &|file| self.read(file))
    }

    fn file(&self, name: &str) -> Option<PathBuf> {
        Some(self.directory(name.split('.').next()?)?.join(name))
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.file(file)?).ok()
    }

    fn write(&self, limits: &[Limit]) -> Result<()> {
        // Some pairs, such as a quota and its period, are valid in only one order, which depends
        // on their old values. So what fails gets a second try after the rest.
        let refused: Vec<_> =
            limits.iter().filter(|limit| self.write_one(limit).is_err()).collect();
        refused.into_iter().try_for_each(|limit| self.write_one(limit))
    }

    fn write_one(&self, Limit { file, value, optional }: &Limit) -> Result<()> {
        let opened = self.file(file).map(|path| File::options().write(true).open(path));
        match opened.unwrap_or_else(|| Err(ErrorKind::NotFound.into())) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let advice = if self.rootless { "have systemd delegate" } else { "enable" };
                ensure!(
                    *optional,
                    "cannot set {file}: the container has no cgroup with that setting; \
                     {advice} its controller, or drop the limit"
                );
                Ok(())
            }
            opened => opened
                .and_then(|mut opened| opened.write_all(value.as_bytes()))
                .with_context(|| format!("set the cgroup's {file} to {value:?}")),
        }
    }
}

#[cfg(test)]
mod tests;

//! Puts a sandbox's jailed processes under the spec's AppArmor profile and SELinux label.
//!
//! runc has the kernel apply these at the container's `execve`. Our processes execute nothing, and
//! neither module would let them build their jails, so each changes its own label as it enters one.

pub mod apparmor;
pub mod selinux;

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;

use agentvm_sys::mount;
use anyhow::{Context, Result};
use oci_spec::runtime::Spec;
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

thread_local! {
    /// Set in a sandbox's processes until they are jailed, before which each has one thread.
    static PENDING: RefCell<Option<Pending>> = const { RefCell::new(None) };
}

/// The labels that a process has yet to take, and the `/proc` that its jail's root lacks.
struct Pending {
    labels: Labels,
    proc: OwnedFd,
}

/// What a spec asks of the security modules that this host has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labels {
    apparmor_profile: Option<String>,
    selinux_process: Option<String>,
    selinux_mount: Option<String>,
}

impl Labels {
    /// Fails if the host has a module, and that would refuse the spec's label.
    pub fn for_this_host(spec: &Spec) -> Result<Self> {
        let labels = Self::choose(spec, apparmor::is_enabled, selinux::is_enabled);
        labels.apparmor_profile.as_deref().map_or(Ok(()), apparmor::check)?;
        labels.selinux_process.as_deref().map_or(Ok(()), selinux::check)?;
        Ok(labels)
    }

    fn choose(
        spec: &Spec,
        has_apparmor: impl Fn() -> bool,
        has_selinux: impl Fn() -> bool,
    ) -> Self {
        let named = |label: &Option<String>| label.clone().filter(|it| !it.is_empty());
        let process = spec.process().as_ref();
        let apparmor_profile = process.and_then(|it| named(it.apparmor_profile()));
        let selinux_process = process.and_then(|it| named(it.selinux_label()));
        let selinux_process = selinux_process.filter(|_| has_selinux());
        let selinux_mount = spec.linux().as_ref().and_then(|it| named(it.mount_label()));
        Self {
            apparmor_profile: apparmor_profile
                .filter(|name| name != apparmor::UNCONFINED && has_apparmor()),
            selinux_mount: selinux_mount.filter(|_| selinux_process.is_some()),
            selinux_process,
        }
    }

    /// Has this process, and each that it forks, take the labels when it enters its jail. It must
    /// still have the host's root directory and user namespace.
    pub fn apply_to_jails(&self) -> Result<()> {
        if *self != Self::default() {
            apparmor::return_to_named_profile();
            let proc = mount::locate("/proc").context("open /proc")?;
            PENDING.set(Some(Pending { labels: self.clone(), proc }));
        }
        Ok(())
    }

    /// Lets jailed processes use a file or a tree of our own, and what is made in it later.
    /// No guest may be writing to a tree that has not been shared before.
    pub fn share(&self, path: &Path) -> Result<()> {
        let Some(label) = &self.selinux_mount else { return Ok(()) };
        selinux::relabel(path, selinux::without_categories(label))
            .with_context(|| format!("give {} the SELinux label of a container", path.display()))
    }

    /// Lets jailed processes use the files that `work` makes.
    pub fn share_new_files<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(label) = &self.selinux_mount else { return work() };
        let set = |label: &str| {
            fs::write("/proc/thread-self/attr/fscreate", label)
                .context("set the SELinux label of new files")
        };
        set(selinux::without_categories(label))?;
        let outcome = work();
        // A line end alone means the default.
        set("\n").and(outcome)
    }
}

/// Adds the container's SELinux label to the options of a file system that its jails will use.
pub fn mount_options(options: &[impl AsRef<str>]) -> Vec<String> {
    let label = PENDING.with_borrow(|it| it.as_ref()?.labels.selinux_mount.clone());
    let context = label.map(|label| format!("context={label}"));
    options.iter().map(|it| it.as_ref().to_owned()).chain(context).collect()
}

/// Gives the container's SELinux label to each socket that this process makes before its jail.
/// A container may not ask for routes through a runtime's socket.
pub fn apply_to_new_sockets() -> Result<()> {
    PENDING.with_borrow(|pending| match pending {
        Some(Pending { labels: Labels { selinux_process: Some(label), .. }, proc }) => {
            write_attribute(proc, "sockcreate", label).context("set the SELinux label of sockets")
        }
        _ => Ok(()),
    })
}

/// What a process must keep open until it has called [`take`].
pub(super) fn descriptor() -> Option<RawFd> {
    PENDING.with_borrow(|pending| pending.as_ref().map(|it| it.proc.as_raw_fd()))
}

/// Takes the labels for good, if this process belongs to a sandbox that has any.
pub(super) fn take() -> Result<()> {
    let Some(Pending { labels, proc }) = PENDING.take() else { return Ok(()) };
    labels.apparmor_profile.map_or(Ok(()), |name| apparmor::enter(&proc, &name))?;
    labels.selinux_process.map_or(Ok(()), |label| selinux::enter(&proc, &label))
}

/// Writes to one of this thread's files in `attr`.
fn write_attribute(proc: &OwnedFd, name: &str, text: &str) -> io::Result<()> {
    let (path, flags) = (format!("thread-self/attr/{name}"), OFlags::WRONLY | OFlags::CLOEXEC);
    let mut file = File::from(rustix::fs::openat(proc, path, flags, Mode::empty())?);
    // The kernel cuts a long text short, and would take the rest for another request.
    match file.write(text.as_bytes())? {
        len if len == text.len() => Ok(()),
        _ => Err(rustix::io::Errno::NAMETOOLONG.into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const PROCESS: &str = "system_u:system_r:container_t:s0:c1,c2";
    const MOUNT: &str = "system_u:object_r:container_file_t:s0:c1,c2";

    fn spec(profile: &str, process: &str) -> Spec {
        let mut spec = crate::plan::sample(None);
        spec["process"]["apparmorProfile"] = json!(profile);
        spec["process"]["selinuxLabel"] = json!(process);
        spec["linux"]["mountLabel"] = json!(MOUNT);
        serde_json::from_value(spec).unwrap()
    }

    #[test]
    fn only_the_labels_of_a_module_that_the_host_has_are_kept() {
        let spec = spec("docker-default", PROCESS);
        assert_eq!(Labels::choose(&spec, || false, || false), Labels::default());
        assert_eq!(
            Labels::choose(&spec, || true, || false),
            Labels { apparmor_profile: Some("docker-default".into()), ..Labels::default() }
        );
        let (selinux_process, selinux_mount) = (Some(PROCESS.into()), Some(MOUNT.into()));
        assert_eq!(
            Labels::choose(&spec, || false, || true),
            Labels { apparmor_profile: None, selinux_process, selinux_mount }
        );
    }

    #[test]
    fn a_privileged_container_changes_no_label() {
        for profile in ["", "unconfined"] {
            assert_eq!(Labels::choose(&spec(profile, ""), || true, || true), Labels::default());
        }
    }

    #[test]
    fn a_sandboxs_own_mounts_get_its_label() {
        assert_eq!(mount_options(&["mode=700"]), ["mode=700"]);
        Labels::choose(&spec("", PROCESS), || false, || true).apply_to_jails().unwrap();
        let options = mount_options(&["mode=700"]);
        assert!(PENDING.take().is_some());
        assert_eq!(options, ["mode=700", &format!("context={MOUNT}")]);
    }
}

//! Reads and changes this thread's AppArmor profile.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use agentvm_sys::mount;
use anyhow::{Context, Result, anyhow};

use super::write_attribute;
use crate::jail::{caller, users};

pub(super) const UNCONFINED: &str = "unconfined";
const CURRENT: &str = "/proc/thread-self/attr/apparmor/current";

/// The profile that [`leave_named_profile`] has left.
static LEFT: OnceLock<String> = OnceLock::new();

pub(super) fn is_enabled() -> bool {
    fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|it| it.starts_with(b"Y"))
}

/// Whether AppArmor keeps this process from using a user namespace, as on Ubuntu 24.04.
pub fn forbids_user_namespace() -> bool {
    let setting = fs::read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns");
    setting.is_ok_and(|it| it.starts_with(b"1"))
        && !users::can_make_namespaces()
        && fs::read_to_string(CURRENT).is_ok_and(|it| it.trim_end() == UNCONFINED)
}

/// Lets root's commands signal a sandbox.
///
/// Our own profile and Podman's restrict nothing, and exist to grant user namespaces. But engines'
/// profiles accept signals only from peers that they name, such as `unconfined` and `runc`.
pub fn leave_named_profile() {
    let Ok(current) = fs::read_to_string(CURRENT) else { return };
    if let Some(name) = name_if_unconfined(&current)
        && caller::is_real_root()
        && fs::write(CURRENT, format!("changeprofile {UNCONFINED}")).is_ok()
    {
        let _ = LEFT.set(name.to_owned());
    }
}

/// In a user namespace, Ubuntu may let an `unconfined` process only add a profile to that one.
/// Engines' profiles do not let such processes signal each other.
pub(super) fn return_to_named_profile() {
    if let Some(name) = LEFT.get() {
        let _ = fs::write(CURRENT, format!("changeprofile {name}"));
    }
}

/// The name of a single profile that restricts nothing.
fn name_if_unconfined(current: &str) -> Option<&str> {
    current.trim_end().strip_suffix(" (unconfined)").filter(|name| !name.contains("//&"))
}

/// Asks whether [`enter`] would succeed.
pub(super) fn check(profile: &str) -> Result<()> {
    let request = format!("permprofile {profile}");
    write_attribute(&mount::locate("/proc")?, "apparmor/current", &request).map_err(|error| {
        // Engines take the usual words for these errors to be about the container's program.
        let cause = match error.raw_os_error() {
            Some(libc::ENOENT) => "it is not loaded",
            _ => "AppArmor refuses it",
        };
        anyhow!(
            "cannot use the AppArmor profile {profile:?}: {cause}; load it with apparmor_parser, \
             or use --security-opt apparmor=unconfined"
        )
    })
}

pub(super) fn enter(proc: &OwnedFd, profile: &str) -> Result<()> {
    write_attribute(proc, "apparmor/current", &format!("changeprofile {profile}"))
        .with_context(|| format!("enter the AppArmor profile {profile:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_profile_that_restricts_nothing_is_left() {
        assert_eq!(name_if_unconfined("agentvm (unconfined)\n"), Some("agentvm"));
        for current in [
            "unconfined\n",
            "docker-default (enforce)\n",
            "snap.docker.dockerd (complain)\n",
            "crun//&podman (unconfined)\n",
            "",
        ] {
            assert_eq!(name_if_unconfined(current), None, "{current}");
        }
    }
}

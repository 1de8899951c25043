//! `features`. Engines act on what it lists, and ask before there is a configuration.

use anyhow::Result;
use rustix::thread::CapabilitySet;
use serde_json::json;

use super::print_json;
use crate::plan::{OCI_VERSION, mount_option_names};

pub fn run() -> Result<()> {
    let capabilities: Vec<_> =
        CapabilitySet::all().iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let named = |prefix: &str, names: &str| -> Vec<String> {
        names.split(' ').map(|name| format!("{prefix}{name}")).collect()
    };
    let actions = named("SCMP_ACT_", "ALLOW ERRNO KILL KILL_PROCESS KILL_THREAD LOG TRACE TRAP");
    let flags = named("SECCOMP_FILTER_FLAG_", "LOG SPEC_ALLOW TSYNC");
    let features = json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": [
            "prestart", "createRuntime", "createContainer", "startContainer", "poststart",
            "poststop",
        ],
        "mountOptions": mount_option_names(),
        "linux": {
            "namespaces": ["cgroup", "ipc", "mount", "network", "pid", "time", "user", "uts"],
            "capabilities": capabilities,
            "cgroup": {"v1": true, "v2": true, "systemd": true, "systemdUser": true, "rdma": false},
            "seccomp": {
                "enabled": true,
                "actions": actions,
                "operators": named("SCMP_CMP_", "EQ GE GT LE LT MASKED_EQ NE"),
                "archs": named("SCMP_ARCH_", crate::arch::syscalls::ABI_NAMES),
                "knownFlags": flags,
                "supportedFlags": flags,
            },
            "apparmor": {"enabled": true},
            "selinux": {"enabled": true},
            "intelRdt": {"enabled": false},
            "mountExtensions": {"idmap": {"enabled": true}},
            "netDevices": {"enabled": false},
        },
        "annotations": {
            "io.github.seccomp.libseccomp.version": libseccomp::ScmpVersion::current()?.to_string(),
        },
    });
    print_json(&serde_json::to_string_pretty(&features)?)
}

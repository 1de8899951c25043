//! Asks this user's running Docker daemon about itself, and has it read its file again.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use agentvm_sys::process::Child;
use anyhow::Result;
use rustix::process::Pid;
use serde_json::Value;

use super::runtime_name::is_ours;
use crate::engine::docker::{Daemon, api, rootless};

const TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Leaves its containers running, and returns what the user should know. It waits for the daemon,
/// or a container that a script starts next could still get the old default runtime.
pub fn reload(file: &Value) -> &'static str {
    if send_sighup().is_none() {
        return "if the daemon is running, reload it: systemctl reload docker";
    }
    let deadline = Instant::now() + TIMEOUT;
    while let Some(info) = ask("/info").ok().filter(|_| Instant::now() < deadline) {
        if has_loaded(&info, file) {
            return "the daemon has reloaded its configuration";
        }
        thread::sleep(POLL_INTERVAL);
    }
    "the daemon was told to reload, but did not confirm it; run: systemctl restart docker"
}

/// The daemon and its socket, if it answers. Podman's socket is sometimes linked to that place.
pub fn reach() -> Option<(PathBuf, Daemon)> {
    Some((socket(), Daemon::ask(ask).ok().filter(|daemon| !daemon.is_podman())?))
}

/// Whether the daemon was started with this environment variable. `None` if that cannot be seen.
pub fn has_variable(name: &str) -> Option<bool> {
    let all = fs::read(format!("/proc/{}/environ", rootless::daemon_pid()?)).ok()?;
    let start = format!("{name}=");
    Some(all.split(|&byte| byte == 0).any(|variable| variable.starts_with(start.as_bytes())))
}

fn send_sighup() -> Option<()> {
    let pid = Pid::from_raw(rootless::daemon_pid()?.try_into().ok()?)?;
    Child::open(pid).ok()?.signal(libc::SIGHUP).ok()
}

fn socket() -> PathBuf {
    rootless::runtime_folder().join("docker.sock")
}

/// Not through the client, which may be set to reach another daemon.
fn ask(path: &str) -> Result<Value> {
    api::ask_on(UnixStream::connect(socket())?, path, None)
}

fn has_loaded(info: &Value, file: &Value) -> bool {
    let default = &file["default-runtime"];
    let mut runtimes = file["runtimes"].as_object().into_iter().flatten();
    (default.is_null() || *default == info["DefaultRuntime"])
        && runtimes.all(|(name, it)| !is_ours(name) || it["path"] == info["Runtimes"][name]["path"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_daemon_must_know_our_runtimes_and_the_default() {
        let file = json!({"default-runtime": "agentvm", "runtimes": {"agentvm": {"path": "/a"}}});
        let info = |default: &str, path: &str| {
            let runtimes = json!({"agentvm": {"path": path}});
            json!({"DefaultRuntime": default, "Runtimes": runtimes})
        };
        assert!(has_loaded(&info("agentvm", "/a"), &file));
        assert!(!has_loaded(&info("runc", "/a"), &file));
        assert!(!has_loaded(&info("agentvm", "/old"), &file));
        assert!(!has_loaded(&json!({"DefaultRuntime": "agentvm"}), &file));
        assert!(has_loaded(&info("runc", "/a"), &Value::Null));
    }
}

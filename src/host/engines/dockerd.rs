//! Has a running Docker daemon read its file again.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use agentvm_sys::process::Child;
use rustix::process::Pid;
use serde_json::Value;

use super::runtime_name::is_ours;
use crate::engine::docker::api;
use crate::jail::caller;

const TIMEOUT: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Leaves its containers running, and returns what the user should know. It waits for the daemon,
/// or a container that a script starts next could still get the old default runtime.
pub fn reload(file: &Value) -> &'static str {
    let Some(folder) = runtime_folder().filter(|folder| send_sighup(folder).is_some()) else {
        return "if the daemon is running, reload it: systemctl reload docker";
    };
    let deadline = Instant::now() + TIMEOUT;
    while let Some(info) = info(&folder.join("docker.sock")).filter(|_| Instant::now() < deadline) {
        if has_loaded(&info, file) {
            return "the daemon has reloaded its configuration";
        }
        thread::sleep(POLL_INTERVAL);
    }
    "the daemon was told to reload, but did not confirm it; run: systemctl restart docker"
}

fn runtime_folder() -> Option<PathBuf> {
    match caller::is_real_root() {
        true => Some("/run".into()),
        false => env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from),
    }
}

fn send_sighup(folder: &Path) -> Option<()> {
    let pid = fs::read_to_string(folder.join("docker.pid")).ok()?.trim().parse::<u32>().ok()?;
    let daemon = Child::open(Pid::from_raw(pid.try_into().ok()?)?).ok()?;
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
    (name == "dockerd\n").then(|| daemon.signal(libc::SIGHUP).ok())?
}

/// Not through the client, which may be set to reach another daemon.
fn info(socket: &Path) -> Option<Value> {
    api::ask_on(UnixStream::connect(socket).ok()?, "/info", None).ok()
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

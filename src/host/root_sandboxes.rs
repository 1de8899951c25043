//! Finds out, with an ordinary user's rights, whether root may have a sandbox.
//!
//! Root's folders are closed, so this goes by what anyone can see: the processes, whether a folder
//! has subfolders, and what root's Docker tells those who may use it.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::config::Config;
use super::paths;
use crate::engine::docker::api;
use crate::sandboxes;

const DOCKER_SOCKET: &str = "/run/docker.sock";
/// The state root of the engines that name none, such as Podman.
const DEFAULT_ROOT: &str = "/run/agentvm";

/// What an ordinary user can see of root's sandboxes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traces {
    /// Whether one may be running under Docker.
    pub is_in_docker: bool,
    /// Whether one may be running under another engine, or may have left data behind.
    pub is_elsewhere: bool,
}

impl Traces {
    /// `config` is the file that root would read, if that is not the system's.
    pub fn find(config: Option<&Path>) -> Self {
        let is_dockers = |root: &PathBuf| {
            root.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"moby"))
        };
        let roots = sandboxes::roots_in_use().filter(|root| may_be_roots_and_in_use(root));
        let (dockers, others): (Vec<_>, Vec<_>) = roots.partition(is_dockers);
        // With `hidepid`, other users' processes are out of sight.
        let is_blind = !Path::new("/proc/1/cmdline").exists();
        let data_dir = Config::roots_data_dir(config.unwrap_or(Path::new(paths::SYSTEM_FILE)));
        Self {
            is_in_docker: !dockers.is_empty() || is_blind && docker_socket().is_some(),
            is_elsewhere: !others.is_empty()
                || may_be_roots_and_in_use(Path::new(DEFAULT_ROOT))
                || may_be_roots_and_in_use(&data_dir),
        }
    }

    pub fn any(self) -> bool {
        self.is_in_docker || self.is_elsewhere
    }
}

/// False if the folder is known to be missing, someone else's, or without a subfolder.
fn may_be_roots_and_in_use(folder: &Path) -> bool {
    match folder.metadata() {
        // Each subfolder adds a link. File systems that do not count them say 1.
        Ok(status) => status.uid() == 0 && status.nlink() != 2,
        Err(error) => error.kind() == ErrorKind::PermissionDenied && is_closed_by_root(folder),
    }
}

/// Whether the last folder on the way that can be seen is root's, and not a rootless user's.
fn is_closed_by_root(path: &Path) -> bool {
    path.ancestors().find_map(|it| it.metadata().ok()).is_some_and(|status| status.uid() == 0)
}

/// Whether the caller may use root's Docker.
pub fn can_use_docker() -> bool {
    docker_socket().is_some_and(|socket| access(&socket, Access::WRITE_OK).is_ok())
}

/// Whether root's Docker has a container with this name or start of an id. `None` if it cannot be
/// asked.
pub fn docker_has(name: &str) -> Option<bool> {
    if !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
        return Some(false);
    }
    let daemon = UnixStream::connect(docker_socket()?).ok()?;
    match api::ask_on(daemon, &format!("/containers/{name}/json"), None) {
        Ok(_) => Some(true),
        Err(error) => error.is::<api::Missing>().then_some(false),
    }
}

/// The socket in `$DOCKER_HOST`, if that is root's. A remote or rootless daemon has no sandbox of
/// root's on this host.
pub fn chosen_docker_socket() -> Option<PathBuf> {
    let host = std::env::var("DOCKER_HOST").ok()?;
    Some(PathBuf::from(host.strip_prefix("unix://")?)).filter(|socket| is_roots(socket))
}

fn docker_socket() -> Option<PathBuf> {
    chosen_docker_socket()
        .or_else(|| Some(DOCKER_SOCKET.into()).filter(|it: &PathBuf| is_roots(it)))
}

pub fn is_roots(file: &Path) -> bool {
    file.metadata().is_ok_and(|status| status.uid() == 0)
}

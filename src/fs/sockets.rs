//! Does the file server's part for Unix sockets, which it never listens on or connects to itself.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use agentvm_protocol::sockets::{Kind, Peer};
use agentvm_sys::mount::Tree;
use agentvm_sys::{lock, socket};
use serde::{Deserialize, Serialize};

use super::path::TreePath;
use crate::debug_log::Filter;

/// The guest's other requests wait meanwhile.
const RELAY_LIMIT: Duration = Duration::from_secs(5);

/// What a local client asks of the socket relay, which answers whether it has done so.
#[derive(Debug, Serialize, Deserialize)]
pub enum RelayCommand {
    /// Makes a socket's file, and listens on it for the guest.
    Bind { path: TreePath, kind: Kind, mode: u32, owner: Peer },
    /// Comes with the socket to log to.
    DebugLog(Filter),
}

/// A path that a rule for sockets names, inside a writable mount.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedPath {
    pub destination: PathBuf,
    /// The way from the mount's root.
    pub rest: PathBuf,
}

/// The file server's connection to the relay, and the paths that it must guard.
#[derive(Debug, Default)]
pub struct SocketOptions {
    relay: Mutex<Option<UnixStream>>,
    named: Vec<NamedPath>,
    /// Those paths in the view, once they are located.
    guarded: Vec<TreePath>,
}

impl SocketOptions {
    pub fn new(relay: Option<UnixStream>, named: Vec<NamedPath>) -> Self {
        let relay = relay.filter(|it| it.set_read_timeout(Some(RELAY_LIMIT)).is_ok());
        Self { relay: relay.into(), named, guarded: Vec::new() }
    }

    pub(super) fn descriptor(&self) -> Option<RawFd> {
        lock(&self.relay).as_ref().map(AsRawFd::as_raw_fd)
    }

    /// To be called in the view, with `/proc/self/fd` as the working directory.
    pub(super) fn locate(mut self, root: BorrowedFd<'_>) -> std::io::Result<Self> {
        for NamedPath { destination, rest } in &self.named {
            let mount = Tree::new(root).find(destination)?;
            let place = std::fs::read_link(Path::new(&mount.as_raw_fd().to_string()))?;
            self.guarded.push(TreePath::from_path(&place.join(rest))?);
        }
        Ok(self)
    }

    /// Has the relay make the file, so that a client on the host never finds it with nobody
    /// listening. Returns whether it has.
    pub(super) fn bind(&self, path: TreePath, kind: Kind, mode: u32, owner: Peer) -> bool {
        let mut relay = lock(&self.relay);
        let ask = |relay| {
            socket::send(relay, &RelayCommand::Bind { path, kind, mode, owner }).ok()?;
            socket::receive(relay).ok()?
        };
        let answer = relay.as_ref().and_then(ask);
        if answer.is_none() {
            // A late answer would be taken for the next one.
            *relay = None;
        }
        answer == Some(true)
    }

    pub(super) fn has_guarded_paths(&self) -> bool {
        !self.guarded.is_empty()
    }

    /// Whether a socket or a folder that moved between these paths could come under a rule that did
    /// not cover it, or take a rule's path with it.
    pub(super) fn forbids_move(&self, from: &TreePath, to: &TreePath) -> bool {
        self.guarded.iter().any(|named| {
            let touches = |path: &TreePath| path.starts_with(named) || named.starts_with(path);
            let is_inside = |path: &TreePath| path.starts_with(named) && path != named;
            (touches(from) || touches(to)) && !(is_inside(from) && is_inside(to))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_moves_into_a_named_path_or_onto_the_way_there() {
        let path = |text: &str| TreePath::from_path(text.as_ref()).unwrap();
        let options = SocketOptions { guarded: vec![path("w/a/run")], ..SocketOptions::default() };
        let forbids = |(from, to)| options.forbids_move(&path(from), &path(to));
        let forbidden = [("w/s", "w/a/run"), ("w/s", "w/a/run/s"), ("w/b", "w/a"), ("w/a", "w/b")];
        assert_eq!(forbidden.map(forbids), [true; 4]);
        let allowed = [("w/s", "w/t"), ("w/a/s", "w/a/running"), ("w/a/run/s", "w/a/run/t")];
        assert_eq!(allowed.map(forbids), [false; 3]);
    }
}

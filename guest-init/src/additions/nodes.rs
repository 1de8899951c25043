//! Numbers the paths that the kernel has looked up in one FUSE file system.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};

const ROOT: u64 = 1;

/// A file that the kernel knows by a number.
struct Node {
    /// `None` once the file has been removed or replaced.
    path: Option<PathBuf>,
    lookups: u64,
}

/// The nodes of one file system. These directories are small, so a search goes through them all.
pub struct Nodes {
    nodes: BTreeMap<u64, Node>,
    last: u64,
}

impl Nodes {
    pub fn new() -> Self {
        Self { nodes: [(ROOT, Node { path: Some(PathBuf::new()), lookups: 1 })].into(), last: ROOT }
    }

    pub fn path(&self, id: u64) -> Result<PathBuf> {
        self.nodes.get(&id).and_then(|node| node.path.clone()).ok_or(Errno::NOENT)
    }

    /// Gives the kernel one more reference to the file at `path`.
    pub fn look_up(&mut self, path: PathBuf) -> u64 {
        let is_there = |node: &Node| node.path.as_ref().is_some_and(|it| it.as_os_str() == path);
        if let Some((&id, node)) = self.nodes.iter_mut().find(|(_, node)| is_there(node)) {
            node.lookups += 1;
            return id;
        }
        self.last += 1;
        self.nodes.insert(self.last, Node { path: Some(path), lookups: 1 });
        self.last
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.nodes.remove(&id);
        }
    }

    pub fn remove(&mut self, path: &Path) {
        for node in self.nodes.values_mut() {
            node.path.take_if(|own| own.starts_with(path));
        }
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.remove(to);
        for path in self.nodes.values_mut().filter_map(|node| node.path.as_mut()) {
            if let Ok(rest) = path.strip_prefix(from) {
                *path = to.iter().chain(rest).collect();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_follows_its_file_and_not_its_name() {
        let mut nodes = Nodes::new();
        let [folder, file, replaced] =
            ["new", "new/file", "old"].map(|it| nodes.look_up(it.into()));
        nodes.rename("new".as_ref(), "old".as_ref());
        assert_eq!(nodes.path(file), Ok("old/file".into()));
        assert_eq!(nodes.path(replaced), Err(Errno::NOENT));
        assert_eq!(nodes.look_up("old".into()), folder);
        nodes.forget(folder, 1);
        assert!(nodes.path(folder).is_ok());
        nodes.forget(folder, 1);
        assert!(nodes.path(folder).is_err());
    }
}

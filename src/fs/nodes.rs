//! Keeps the table of files that the guest has looked up. A node has a parent, a name and an
//! identity, and no descriptor.

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::name::Name;
use super::status::{ContentStamp, FileIdentity};
use super::table::Table;
use super::wire::ROOT;

/// The number by which the guest refers to a file in FUSE requests.
pub type NodeId = u64;

/// From here on the guest is asked to forget what it does not use.
pub const SOFT_LIMIT: usize = 300_000;
/// From here on it gets no more. The table then takes about 100 MiB.
const LIMIT: usize = 450_000;

/// The directory and name at which a file was last seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub parent: NodeId,
    pub name: Name,
}

/// The server's record of one file that the guest has looked up.
#[derive(Debug)]
pub struct Node {
    /// Only the root has none.
    place: Option<Place>,
    identity: FileIdentity,
    /// How many nodes have their place in this one.
    children: u32,
    pub birth: i64,
    pub kind: FileType,
    /// The guest's `st_ino`.
    pub number: u64,
    /// How many references the guest holds.
    pub lookups: u64,
    pub opens: u32,
    /// The contents that the guest's cached pages match.
    pub stamp: ContentStamp,
    /// The file has left its place, so only a descriptor that is still open can reach it.
    pub displaced: bool,
    /// A watch reports every change to this file or, if it is a directory, to its entries.
    pub watched: bool,
    /// It is known not to be a placeholder.
    pub is_filled: bool,
}

impl Node {
    pub fn new(place: Option<Place>, identity: FileIdentity, kind: FileType, number: u64) -> Self {
        Self {
            place,
            identity,
            children: 0,
            birth: 0,
            kind,
            number,
            lookups: 0,
            opens: 0,
            stamp: ContentStamp::default(),
            displaced: false,
            watched: false,
            is_filled: false,
        }
    }

    pub fn place(&self) -> Option<&Place> {
        self.place.as_ref()
    }

    pub fn identity(&self) -> FileIdentity {
        self.identity
    }
}

/// The table of all nodes, searchable by id and by the host file's identity.
#[derive(Default)]
pub struct Nodes {
    by_id: Table<NodeId, Box<Node>>,
    by_identity: Table<FileIdentity, NodeId>,
    last_id: NodeId,
}

impl Nodes {
    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.by_id.get(&id).map(AsRef::as_ref).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.by_id.get_mut(&id).map(AsMut::as_mut).ok_or(Errno::STALE)
    }

    pub fn find(&self, identity: FileIdentity) -> Option<NodeId> {
        self.by_identity.get(&identity).copied()
    }

    /// Every node, parents before their children.
    pub fn in_order(&self) -> Vec<(NodeId, &Node)> {
        let mut children: Table<Option<NodeId>, Vec<_>> = Table::default();
        for (&id, node) in &self.by_id {
            children.entry(node.place().map(|place| place.parent)).or_default().push((id, &**node));
        }
        let mut ordered = children.remove(&None).unwrap_or_default();
        let mut next = 0;
        while let Some(&(id, _)) = ordered.get(next) {
            ordered.extend(children.remove(&Some(id)).unwrap_or_default());
            next += 1;
        }
        ordered
    }

    /// Adds a node under an id that none has had. The first is the root.
    pub fn add(&mut self, node: Node) -> Result<NodeId> {
        let id = self.last_id.checked_add(1).ok_or(Errno::NFILE)?;
        self.insert(id, node).map(|()| id)
    }

    /// Adds a node whose parent is present. It takes over its identity from any other.
    pub fn insert(&mut self, id: NodeId, node: Node) -> Result<()> {
        if self.len() >= LIMIT {
            return Err(Errno::NFILE);
        }
        if self.by_id.contains_key(&id) || node.place.is_none() != (id == ROOT) {
            return Err(Errno::INVAL);
        }
        if let Some(place) = &node.place {
            self.get_mut(place.parent)?.children += 1;
        }
        self.by_identity.insert(node.identity, id);
        self.by_id.insert(id, Box::new(node));
        self.last_id = self.last_id.max(id);
        Ok(())
    }

    pub fn set_identity(&mut self, id: NodeId, identity: FileIdentity) -> Result<()> {
        let old = std::mem::replace(&mut self.get_mut(id)?.identity, identity);
        self.release_identity(id, old);
        self.by_identity.insert(identity, id);
        Ok(())
    }

    /// Records where a node is now, and returns the parent that it has left, if any.
    pub fn set_place(&mut self, id: NodeId, parent: NodeId, name: &Name) -> Result<Option<NodeId>> {
        let old_parent = self.get(id)?.place().ok_or(Errno::LOOP)?.parent;
        if parent != old_parent {
            // Places go out of date when the host moves directories, and must not form a circle.
            if self.lineage(parent).any(|ancestor| ancestor == id) {
                return Err(Errno::LOOP);
            }
            self.get_mut(parent)?.children += 1;
            self.get_mut(old_parent)?.children -= 1;
        }
        let node = self.get_mut(id)?;
        node.place = Some(Place { parent, name: name.clone() });
        node.displaced = false;
        Ok((parent != old_parent).then_some(old_parent))
    }

    /// A node, then its ancestors up to the root.
    pub fn lineage(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| Some(self.get(id).ok()?.place()?.parent))
    }

    /// Whether neither the guest nor another node refers to this one.
    pub fn is_unused(&self, id: NodeId) -> bool {
        id != ROOT && self.get(id).is_ok_and(|node| node.lookups == 0 && node.children == 0)
    }

    /// Removes an unused node, and returns its parent, which may now be unused too.
    pub fn remove(&mut self, id: NodeId) -> Option<NodeId> {
        let node = self.by_id.remove(&id)?;
        self.release_identity(id, node.identity);
        let parent = node.place?.parent;
        self.get_mut(parent).ok()?.children -= 1;
        Some(parent)
    }

    fn release_identity(&mut self, id: NodeId, identity: FileIdentity) {
        if self.find(identity) == Some(id) {
            self.by_identity.remove(&identity);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn directory(parent: Option<NodeId>, inode: u64) -> Node {
        let place = parent.map(|parent| Place { parent, name: c"name".try_into().unwrap() });
        Node::new(
            place,
            FileIdentity { inode, ..FileIdentity::default() },
            FileType::Directory,
            inode,
        )
    }

    #[test]
    fn past_the_limit_a_node_is_refused_until_one_is_forgotten() {
        let mut nodes = Nodes::default();
        nodes.add(directory(None, 0)).unwrap();
        let last = (1..LIMIT as u64).map(|inode| nodes.add(directory(Some(ROOT), inode)).unwrap());
        let last = last.fold(ROOT, NodeId::max);
        assert_eq!(nodes.add(directory(Some(ROOT), u64::MAX)), Err(Errno::NFILE));
        nodes.remove(last);
        assert!(nodes.add(directory(Some(ROOT), u64::MAX)).is_ok());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_moves_leave_a_tree_that_can_be_emptied(
            moves in prop::collection::vec((1..12u64, 1..12u64), 0..40),
        ) {
            let mut nodes = Nodes::default();
            nodes.add(directory(None, 0)).unwrap();
            for parent in 1..10 {
                nodes.add(directory(Some(parent), parent)).unwrap();
            }
            for (id, parent) in moves {
                let _ = nodes.set_place(id, parent, &c"moved".try_into().unwrap());
            }
            let ids: Vec<_> = nodes.in_order().into_iter().map(|(id, _)| id).collect();
            prop_assert_eq!(ids.len(), 10);
            for &id in ids[1..].iter().rev() {
                prop_assert!(nodes.is_unused(id));
                nodes.remove(id);
            }
            prop_assert_eq!((nodes.len(), nodes.by_identity.len()), (1, 1));
        }
    }
}

//! Where nodes are in the view, and whether the guest may know of what is there.

use std::ffi::CStr;

use rustix::io::Result;

use super::Tree;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::path::TreePath;

impl Tree {
    pub fn path_in_view(&self, id: NodeId) -> Result<TreePath> {
        let mut names: Vec<_> = self.names_up_from(id).collect();
        names.reverse();
        names.join(&b'/').try_into()
    }

    pub fn hides(&self, parent: NodeId, name: &Name) -> bool {
        self.may_hide(parent) && self.anchors.hidden.covers(self.names_of(parent, name))
    }

    pub fn hides_entry(&self, parent: NodeId, name: &CStr) -> bool {
        self.may_hide(parent) && Name::try_from(name).is_ok_and(|name| self.hides(parent, &name))
    }

    /// `neighbour` is a node in the same mount as the path.
    pub fn hides_path(&self, neighbour: NodeId, path: &TreePath) -> bool {
        let names = || path.names().rev().collect::<Vec<_>>().into_iter();
        self.may_hide(neighbour) && self.anchors.hidden.covers(names())
    }

    /// Whether moving this directory could bring hidden files to light.
    pub fn hides_below(&self, parent: NodeId, name: &Name) -> bool {
        self.may_hide(parent) && self.anchors.hidden.depends_on(self.names_of(parent, name))
    }

    fn may_hide(&self, directory: NodeId) -> bool {
        // No hidden file is ever copied into a mount under review.
        !self.anchors.hidden.is_empty()
            && self.source(directory).is_none()
            && self.nodes.get(directory).is_ok_and(|node| !self.mounts.is_private(node.identity()))
    }

    fn names_of<'a>(
        &'a self,
        parent: NodeId,
        name: &'a Name,
    ) -> impl Iterator<Item = &'a [u8]> + Clone {
        std::iter::once(name.as_bytes()).chain(self.names_up_from(parent))
    }

    fn names_up_from(&self, id: NodeId) -> impl Iterator<Item = &[u8]> + Clone {
        let place = |id| self.nodes.get(id).ok()?.place();
        std::iter::successors(place(id), move |it| place(it.parent)).map(|it| it.name.as_bytes())
    }
}

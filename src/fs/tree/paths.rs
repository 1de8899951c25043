//! Finds a node's path in the view, and decides whether the guest may see what is there.
//!
//! A name is *covered* if `hide` matches it or a directory above it. What has such a name is hidden,
//! unless it is [the guest's own](crate::fs::hide::own).

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsFd;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::{Tree, open_entry};
use crate::fs::hide::Names;
use crate::fs::name::Name;
use crate::fs::nodes::{NodeId, Place};
use crate::fs::path::TreePath;

/// Past this many they are forgotten. The guest may then list a name that it can no longer open.
const MAX_SHOWN: usize = 100_000;

impl Tree<'_> {
    pub fn path_in_view(&self, id: NodeId) -> Result<TreePath> {
        let mut names: Vec<_> = self.names_up_from(id).collect();
        names.reverse();
        names.join(&b'/').try_into()
    }

    pub(super) fn is_at(&self, id: NodeId, path: &TreePath) -> bool {
        self.names_up_from(id).eq(path.names().rev())
    }

    pub fn covers(&self, parent: NodeId, name: &Name) -> bool {
        self.matches(parent, name) || self.covers_node(parent)
    }

    pub fn covers_node(&self, id: NodeId) -> bool {
        if self.config.hidden.is_empty() {
            return false;
        }
        let mut places = self.places_up_from(id).take_while(|place| self.may_hide(place.parent));
        places.any(|place| self.matches(place.parent, &place.name))
    }

    /// `rest` is the way from the directory `parent`.
    pub fn covers_path(&self, parent: NodeId, rest: &TreePath) -> bool {
        let is_covered = || {
            let names: Vec<_> = rest.names().collect();
            let up_from =
                |len| names[..len].iter().rev().copied().chain(self.names_up_from(parent));
            (1..=names.len()).any(|len| self.config.hidden.covers(up_from(len)))
        };
        self.may_hide(parent) && (self.covers_node(parent) || is_covered())
    }

    /// Whether this name is taken by a file that the guest may not know of.
    pub fn hides(&mut self, parent: NodeId, name: &Name) -> bool {
        self.covers(parent, name)
            && !matches!(self.is_own(parent, name), Ok(true) | Err(Errno::NOENT))
    }

    /// Whether a listing leaves this name out, also if its file has just gone.
    pub fn hides_entry(&mut self, parent: NodeId, name: &CStr) -> bool {
        self.may_hide(parent) && Name::try_from(name).is_ok_and(|name| !self.shows(parent, &name))
    }

    /// Whether the guest may know of this name: it is not covered, or its file is the guest's own.
    pub fn shows(&mut self, parent: NodeId, name: &Name) -> bool {
        !self.covers(parent, name) || self.is_own(parent, name) == Ok(true)
    }

    /// Fails for a file that has been hidden since the guest was given its node.
    pub fn check_visible(&mut self, id: NodeId) -> Result<()> {
        if !self.covers_node(id) || self.nodes.get(id)?.kind == FileType::Directory {
            return Ok(());
        }
        let file = self.path(id)?;
        self.own.take(file.as_fd()).map(|it| self.own.keep(it))
    }

    /// Whether a directory's files could be covered at one of these places and not at the other.
    pub fn differs_below(&self, from: (NodeId, &Name), to: (NodeId, &Name)) -> bool {
        let [old, new] = [from, to].map(|(parent, name)| self.names_of(parent, name));
        self.may_hide(from.0) && self.config.hidden.differs_below(old, new)
    }

    /// Notes that the guest knows of a covered name, and so must be told when its file is hidden.
    pub fn note_shown(&mut self, parent: NodeId, name: &Name) {
        if self.shown.len() == MAX_SHOWN {
            self.shown.clear();
        }
        self.shown.insert(hash(parent, name));
    }

    /// Returns whether the guest knew of this covered name.
    pub fn forget_shown(&mut self, parent: NodeId, name: &Name) -> bool {
        self.shown.remove(&hash(parent, name))
    }

    fn is_own(&mut self, parent: NodeId, name: &Name) -> Result<bool> {
        let directory = self.path(parent)?;
        let (file, status) = self.on_host(parent, || open_entry(&directory, name))?;
        let is_own = self.own.is_own(file.as_fd(), &status);
        if is_own {
            self.note_shown(parent, name);
        }
        Ok(is_own)
    }

    fn matches(&self, parent: NodeId, name: &Name) -> bool {
        self.may_hide(parent)
            && self.config.hidden.covers(self.names_of(parent, name))
            && !self.is_mount_point(parent, name.as_bytes())
    }

    /// Whether `hide` applies in this directory. Every check above goes through here.
    pub fn may_hide(&self, directory: NodeId) -> bool {
        // No hidden file is ever copied into a mount under review.
        !self.config.hidden.is_empty()
            && self.source(directory).is_none()
            && self.nodes.get(directory).is_ok_and(|node| !self.mounts.is_private(node.identity()))
    }

    fn names_of<'a>(&'a self, parent: NodeId, name: &'a Name) -> impl Names<'a> {
        std::iter::once(name.as_bytes()).chain(self.names_up_from(parent))
    }

    fn names_up_from(&self, id: NodeId) -> impl Names<'_> {
        self.places_up_from(id).map(|place| place.name.as_bytes())
    }

    fn places_up_from(&self, id: NodeId) -> impl Iterator<Item = &Place> + Clone {
        let place = |id| self.nodes.get(id).ok()?.place();
        std::iter::successors(place(id), move |it| place(it.parent))
    }
}

fn hash(parent: NodeId, name: &Name) -> u64 {
    let mut hasher = DefaultHasher::new();
    (parent, name.as_bytes()).hash(&mut hasher);
    hasher.finish()
}

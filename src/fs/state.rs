//! Saves the server's state for a snapshot, and restores it.
//!
//! A restored view is a new mount tree, and perhaps a copy of the files, so identities are not
//! saved. Each node is found again by its name, and must be of the same kind.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use agentvm_sys::lock;
use agentvm_sys::record_lock::Range;
use rustix::fs::{AtFlags, FileType, MemfdFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::descriptors::Descriptor;
use super::hide::own;
use super::inode_numbers::InodeNumbers;
use super::locks::LockRequest;
use super::meta::set_modified;
use super::nodes::{Node, NodeId, Place};
use super::ops::Connection;
use super::owner::Owner;
use super::status::FileStatus;
use super::tree::{Tree, open_entry};
use super::wire::{Additions, ROOT};

const VERSION: u32 = 1;
/// The most data that a snapshot keeps of files that are in use but have no name.
const MAX_NAMELESS_BYTES: u64 = 64 << 20;

/// The file server's part of a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    version: u32,
    /// Absent if the guest has not mounted the share.
    session: Option<SavedSession>,
}

/// The nodes and locks of a session, as a snapshot stores them.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedSession {
    additions: Additions,
    /// Parents come first.
    nodes: Vec<SavedNode>,
    locks: Vec<(NodeId, LockRequest)>,
}

/// One node, as a snapshot stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedNode {
    id: NodeId,
    place: Option<Place>,
    displaced: bool,
    kind: u32,
    number: u64,
    lookups: u64,
    opens: u32,
    copy: Option<UnlinkedFile>,
}

/// A snapshot's copy of a file or directory that has been removed, but that the guest still uses.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct UnlinkedFile {
    mode: u32,
    uid: u32,
    gid: u32,
    contents: Vec<u8>,
}

impl State {
    pub(super) fn of(connection: Option<&Connection>) -> io::Result<Self> {
        Ok(Self { version: VERSION, session: connection.map(save).transpose()? })
    }

    /// `start` makes an empty connection, for a kernel with these additions.
    pub(super) fn resume(
        self,
        start: impl FnOnce(Additions) -> rustix::io::Result<Connection>,
    ) -> io::Result<Option<Connection>> {
        if self.version != VERSION {
            let found = self.version;
            return Err(io::Error::other(format!(
                "the file server's state has version {found}, not {VERSION}; take a new snapshot"
            )));
        }
        let Some(saved) = self.session else { return Ok(None) };
        let connection = start(saved.additions)?;
        let mut session = connection.session(None);
        session.tree.numbers = InodeNumbers::default();
        for node in saved.nodes {
            restore_node(&mut session.tree, node)?;
        }
        for (id, wanted) in saved.locks {
            if Range::new(wanted.range.start, wanted.range.end).is_none() {
                return Err(io::Error::other("a saved lock has an impossible range"));
            }
            lock(&connection.locks).set(&mut session.tree, id, wanted).map_err(|errno| {
                io::Error::other(format!(
                    "cannot take back the container's lock on {} ({errno}); stop what holds it",
                    describe(&session.tree, id)
                ))
            })?;
        }
        drop(session);
        Ok(Some(connection))
    }
}

fn save(connection: &Connection) -> io::Result<SavedSession> {
    let tree = &mut connection.session(None).tree;
    let save_node = |(id, node): (NodeId, &Node)| SavedNode {
        id,
        place: node.place().cloned(),
        displaced: node.displaced,
        kind: node.kind.as_raw_mode(),
        number: node.number,
        lookups: node.lookups,
        opens: node.opens,
        copy: None,
    };
    let mut nodes: Vec<_> = tree.nodes.in_order().into_iter().map(save_node).collect();
    let mut room = MAX_NAMELESS_BYTES;
    for node in nodes.iter_mut().filter(|node| node.kind == libc::S_IFREG) {
        let held =
            (node.displaced || node.opens > 0).then(|| status_in_use(tree, node.id)).flatten();
        let Some((path, status)) = held.filter(|(_, status)| status.links() == 0) else { continue };
        if tree.check_visible(node.id).is_err() {
            continue;
        }
        room = room.checked_sub(status.size()).ok_or_else(|| {
            io::Error::other(format!(
                "deleted files that are still open, such as {}, exceed {} MiB; close them first",
                describe(tree, node.id),
                MAX_NAMELESS_BYTES >> 20
            ))
        })?;
        let mut contents = vec![0; usize::try_from(status.size()).map_err(io::Error::other)?];
        File::from(tree.reopen(node.id, &path, OFlags::RDONLY)?).read_exact_at(&mut contents, 0)?;
        let (uid, gid) = status.owner();
        node.copy = Some(UnlinkedFile { mode: status.mode(), uid, gid, contents });
        node.displaced = true;
    }
    for node in nodes.iter_mut().filter(|node| node.kind == libc::S_IFDIR && node.id != ROOT) {
        let status = tree.held(node.id).and_then(|_| status_in_use(tree, node.id)).map(|it| it.1);
        // overlayfs goes on counting the links of a deleted directory from a lower layer.
        let Some(status) = status.filter(|it| node.displaced || it.links() == 0) else { continue };
        let (uid, gid) = status.owner();
        node.copy = Some(UnlinkedFile { mode: status.mode(), uid, gid, contents: Vec::new() });
        node.displaced = true;
    }
    Ok(SavedSession {
        additions: connection.additions,
        nodes,
        locks: lock(&connection.locks).requests(),
    })
}

/// Like [`Tree::status`], but never waits for a remote mount.
fn status_in_use(tree: &mut Tree<'_>, id: NodeId) -> Option<(Descriptor, FileStatus)> {
    if tree.remote_mount(id).is_none() {
        return tree.status(id).ok();
    }
    let held = tree.held(id)?;
    FileStatus::cached(&held, None).ok().map(|status| (held, status))
}

fn restore_node(tree: &mut Tree<'_>, saved: SavedNode) -> io::Result<()> {
    let Some(place) = saved.place else {
        let root = tree.nodes.get_mut(ROOT)?;
        root.number = saved.number;
        let identity = root.identity();
        tree.numbers.restore_number(Some(identity), saved.number);
        return Ok(());
    };
    let kind = FileType::from_raw_mode(saved.kind);
    // A checkpoint may be restored onto a new copy of a mount under review.
    let directory =
        tree.fill(place.parent).and_then(|()| tree.directory_of(place.parent, &place.name)).ok();
    let found = match (&saved.copy, directory) {
        (Some(copy), _) if kind == FileType::Directory => {
            let ancestors: Vec<_> = tree.nodes.lineage(place.parent).collect();
            ancestors.into_iter().find_map(|id| recreate_directory(&tree.path(id).ok()?, copy).ok())
        }
        (Some(copy), directory) => Some(recreate(directory, copy)?),
        (None, Some(directory)) if !saved.displaced => open_entry(&directory, &place.name).ok(),
        (None, _) => None,
    };
    let found = found.filter(|(_, status)| status.kind() == kind);
    let identity =
        found.as_ref().map(|(_, status)| tree.identity_at(place.parent, &place.name, status));
    tree.numbers.restore_number(identity, saved.number);
    let parent_mount = tree.nodes.get(place.parent)?.identity().mount;
    let mut node = Node::new(Some(place), identity.unwrap_or_default(), kind, saved.number);
    (node.lookups, node.opens) = (saved.lookups, saved.opens);
    node.displaced = saved.displaced || found.is_none();
    node.birth = found.as_ref().map_or(0, |(_, status)| status.birth());
    tree.nodes.insert(saved.id, node)?;
    match found {
        Some((file, _)) if saved.copy.is_some() => {
            if tree.covers_node(saved.id) {
                // Without its mark the file is stale, which need not fail the whole restore.
                let _ = own::mark_visible(file.as_fd());
            }
            let flags = if kind == FileType::Directory { OFlags::RDONLY } else { OFlags::RDWR };
            tree.keep(saved.id, flags, file)?;
        }
        Some((path, status))
            if kind == FileType::Directory || status.identity().mount != parent_mount =>
        {
            tree.start_watching(saved.id, &path, &status)?;
        }
        _ => {}
    }
    Ok(())
}

/// Makes a nameless file again: in its old directory if that can be done, so that it can be linked.
fn recreate(
    directory: Option<Descriptor>,
    copy: &UnlinkedFile,
) -> io::Result<(Descriptor, FileStatus)> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = directory.and_then(|it| rustix::fs::openat(it, c".", flags, Mode::empty()).ok());
    let file =
        file.map_or_else(|| rustix::fs::memfd_create(c"nameless", MemfdFlags::CLOEXEC), Ok)?;
    let file = File::from(file);
    file.write_all_at(&copy.contents, 0)?;
    Owner { uid: copy.uid, gid: copy.gid }.take(&file)?;
    rustix::fs::fchmod(&file, Mode::from_raw_mode(copy.mode))?;
    let status = FileStatus::of(&file)?;
    Ok((Arc::new(file.into()), status))
}

/// Makes a deleted directory again. Linux has no call for that, so it has a name for a moment.
fn recreate_directory(
    parent: &Descriptor,
    copy: &UnlinkedFile,
) -> io::Result<(Descriptor, FileStatus)> {
    let modified = FileStatus::of(parent)?.modified();
    let name = format!(".agentvm-{:016x}", RandomState::new().hash_one(()));
    rustix::fs::mkdirat(parent, &name, Mode::RWXU)?;
    let open = || {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::openat(parent, &name, flags, Mode::empty())?;
        // A user namespace may have no id for the owner.
        let _ = Owner { uid: copy.uid, gid: copy.gid }.take(&directory);
        rustix::fs::fchmod(&directory, Mode::from_raw_mode(copy.mode)).map(|()| directory)
    };
    let opened = open();
    rustix::fs::unlinkat(parent, &name, AtFlags::REMOVEDIR)?;
    let _ = set_modified(parent.as_fd(), modified);
    let directory = opened?;
    let status = FileStatus::of(&directory)?;
    Ok((Arc::new(directory), status))
}

/// A node's path in the view, quoted.
fn describe(tree: &Tree<'_>, id: NodeId) -> String {
    let places = tree.nodes.lineage(id).filter_map(|id| tree.nodes.get(id).ok()?.place());
    let mut names: Vec<_> = places.map(|place| place.name.as_bytes().escape_ascii()).collect();
    names.reverse();
    format!("\"{}\"", names.iter().map(|name| format!("/{name}")).collect::<String>())
}

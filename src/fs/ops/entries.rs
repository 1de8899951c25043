//! Answers requests that make, move and remove directory entries.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, RenameFlags};
use rustix::io::{Errno, Result};

use super::data::access;
use super::{Session, xattr};
use crate::fs::descriptors::{Descriptor, path_of};
use crate::fs::hide::own;
use crate::fs::message::Reply;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::owner::Owner;
use crate::fs::status::FileStatus;
use crate::fs::wire::{
    Additions, CreateIn, EntryOut, ForgetOne, InHeader, KNOWS_NO_XATTRS, MkdirIn, MknodIn, OpenOut,
    RenameIn, hint,
};

/// Applies the umask at once if the directory is known to have no default ACL.
fn mode_and_umask(CreateIn { mode, umask, open_flags, .. }: CreateIn) -> (u32, u32) {
    if open_flags & KNOWS_NO_XATTRS == 0 { (mode, umask) } else { (mode & !(umask & 0o777), 0) }
}

fn is_empty(directory: &Descriptor) -> Result<bool> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::openat(directory, c".", flags, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(entry) = entries.next() {
        if Name::try_from(entry?.file_name()).is_ok() {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Session<'_> {
    pub fn create(
        &mut self,
        caller: &InHeader,
        create: CreateIn,
        name: &Name,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        // Always exclusive: the guest has not judged its user's rights to a file that it did not
        // know of, and that file could be a device or a link.
        let flags = access(create.flags.into())? | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let (mode, umask) = mode_and_umask(create);
        let new = (FileType::RegularFile, mode, umask);
        let file = self.make_named(caller, name, new, |directory, mode| {
            rustix::fs::openat(directory, name.as_c_str(), flags, mode)
        });
        let is_exclusive = create.flags & OFlags::EXCL.bits() != 0;
        match file {
            Err(Errno::EXIST) if !is_exclusive => Err(Errno::STALE),
            file => self.finish_create(caller.node, name, file?, create, reply),
        }
    }

    pub fn create_nameless(
        &mut self,
        caller: &InHeader,
        create: CreateIn,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let flags = access(create.flags.into())? | OFlags::TMPFILE | OFlags::CLOEXEC;
        let (mode, umask) = mode_and_umask(create);
        let file = self.make(caller, mode, umask, |directory, mode| {
            rustix::fs::openat(directory, c".", flags, mode)
        })?;
        let name = c"(nameless)".try_into()?;
        if self.tree.covers(caller.node, &name) {
            own::mark_new(file.as_fd())?;
        }
        self.finish_create(caller.node, &name, file, create, reply)
    }

    /// Hands the guest a file that has just been created and opened.
    fn finish_create(
        &mut self,
        parent: NodeId,
        name: &Name,
        file: OwnedFd,
        create: CreateIn,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        let (file, flags) = (Arc::new(file), access(create.flags.into())?);
        let status = self.tree.on_host(parent, || FileStatus::of(&file))?;
        let id = self.tree.refer_to(parent, name, &status)?;
        let node = self.tree.nodes.get_mut(id)?;
        node.opens = node.opens.saturating_add(1);
        node.displaced = status.links() == 0;
        // A new file has only what it inherits.
        let has_no_xattrs =
            create.open_flags & KNOWS_NO_XATTRS != 0 || self.has_no_xattrs(id, &file);
        self.tree.keep(id, flags, file).inspect_err(|_| self.tree.forget(id, 1))?;
        reply.put(&self.entry(parent, id, &status, has_no_xattrs)?)?;
        reply.put(&OpenOut { handle: flags.bits().into(), ..OpenOut::default() })?;
        if self.wants_times(reply) {
            // The file is made, so a failure only leaves the guest to ask again.
            let directory = self.tree.status(parent).map(|(_, status)| status.to_attr(0, 0));
            reply.put(&directory.unwrap_or_default())?;
        }
        Ok(())
    }

    pub fn make_node(&mut self, caller: &InHeader, node: MknodIn, name: &Name) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(node.mode);
        let binder = self.tree.socket_binder(caller, &node, name);
        self.make_named(caller, name, (kind, node.mode, node.umask), |directory, mode| {
            if binder.as_ref().is_some_and(|bind| bind(mode.bits())) {
                return Ok(());
            }
            rustix::fs::mknodat(directory, name.as_c_str(), kind, mode, node.rdev.into())
        })?;
        self.existing_entry(caller.node, name)
    }

    pub fn make_directory(
        &mut self,
        caller: &InHeader,
        wanted: MkdirIn,
        name: &Name,
    ) -> Result<EntryOut> {
        let new = (FileType::Directory, wanted.mode, wanted.umask);
        self.make_named(caller, name, new, |directory, mode| {
            rustix::fs::mkdirat(directory, name.as_c_str(), mode)
        })?;
        let mut entry = self.existing_entry(caller.node, name)?;
        if self.connection.additions >= Additions::Current
            && self.tree.nodes.get(entry.node)?.watched
            && self.tree.mount_points_from(entry.node, 0).0.is_empty()
            && self.tree.path(entry.node).and_then(|it| is_empty(&it)) == Ok(true)
        {
            entry.attr.flags |= hint::EMPTY;
        }
        Ok(entry)
    }

    pub fn make_symlink(
        &mut self,
        caller: &InHeader,
        name: &Name,
        target: &CStr,
    ) -> Result<EntryOut> {
        self.make_named(caller, name, (FileType::Symlink, 0, 0), |directory, _| {
            rustix::fs::symlinkat(target, directory, name.as_c_str())
        })?;
        self.existing_entry(caller.node, name)
    }

    fn make_named<T>(
        &mut self,
        caller: &InHeader,
        name: &Name,
        (kind, mode, umask): (FileType, u32, u32),
        make: impl Fn(&Descriptor, Mode) -> Result<T>,
    ) -> Result<T> {
        self.tree.fill(caller.node)?;
        let is_covered = self.tree.covers(caller.node, name);
        if is_covered && !matches!(kind, FileType::RegularFile | FileType::Directory) {
            return Err(Errno::ACCESS);
        }
        // The guest tries to create what it has not looked up. The recorder must not take the file
        // that is there for one about to go.
        if !self.connection.recorder.is_idle()
            && !self.tree.hides(caller.node, name)
            && FileStatus::at(self.tree.path(caller.node)?, name).is_ok()
        {
            return Err(Errno::EXIST);
        }
        self.with_name_change(&[(caller.node, name)], None, |session| {
            let made = session.make(caller, mode, umask, make)?;
            if is_covered {
                session.mark_made(caller.node, name, kind)?;
            }
            Ok(made)
        })
    }

    /// Makes a file in the request's directory, with the owner and mode that Linux would give it.
    fn make<T>(
        &mut self,
        caller: &InHeader,
        mode: u32,
        umask: u32,
        make: impl Fn(&Descriptor, Mode) -> Result<T>,
    ) -> Result<T> {
        let directory = self.tree.path(caller.node)?;
        let masked = mode & !(umask & 0o777);
        // A default ACL takes the umask's place.
        let mode =
            || if masked != mode && xattr::has_default_acl(&directory) { mode } else { masked };
        let (owner, server) = (Owner { uid: caller.uid, gid: caller.gid }, self.connection.server);
        self.tree.on_host_unlocked(caller.node, || {
            let mode = Mode::from_raw_mode(mode());
            owner.create(server, || make(&directory, mode))
        })
    }

    pub fn link(&mut self, id: NodeId, parent: NodeId, name: &Name) -> Result<EntryOut> {
        self.tree.check_same_worker(id, parent)?;
        self.tree.check_visible(id)?;
        self.tree.check_socket_move(id, parent, name, false)?;
        self.prepare_link(id, parent, name)?;
        let (file, directory) = (self.tree.path(id)?, self.tree.path(parent)?);
        let link = |session: &mut Self, _: &FileStatus| {
            let (own, follow) = (session.tree.own_descriptors(), AtFlags::SYMLINK_FOLLOW);
            let link =
                || rustix::fs::linkat(&own, path_of(&file), &directory, name.as_c_str(), follow);
            session.tree.on_host(id, link)
        };
        self.with_name_change(&[(parent, name)], Some((id, &file)), |it| {
            it.change(id, &file, link)
        })?;
        self.follow_if_covered(id, parent, name);
        self.existing_entry(parent, name)
    }

    pub fn remove(&mut self, parent: NodeId, name: &Name, flags: AtFlags) -> Result<()> {
        let unlink =
            |directory: &Descriptor| rustix::fs::unlinkat(directory, name.as_c_str(), flags);
        self.with_name_change(&[(parent, name)], None, |session| {
            session.tree.displace(parent, name, unlink)
        })
    }

    /// Removes a file that the guest no longer uses, and forgets its node.
    pub fn remove_unused(&mut self, parent: NodeId, name: &Name, file: ForgetOne) -> Result<()> {
        let unlink = |directory: &Descriptor| {
            rustix::fs::unlinkat(directory, name.as_c_str(), AtFlags::empty())
        };
        self.with_name_change(&[(parent, name)], None, |session| {
            session.tree.displace_unused(file.node, parent, name, unlink)
        })?;
        self.forget(file.node, file.lookups);
        Ok(())
    }

    pub fn rename(&mut self, parent: NodeId, to: RenameIn, old: &Name, new: &Name) -> Result<()> {
        let flags = RenameFlags::from_bits(to.flags).ok_or(Errno::INVAL)?;
        self.tree.check_same_worker(parent, to.new_parent)?;
        let id = self.tree.locate(parent, old)?.ok_or(Errno::STALE)?;
        self.tree.check_socket_move(
            id,
            to.new_parent,
            new,
            flags.contains(RenameFlags::EXCHANGE),
        )?;
        let places = [(parent, old), (to.new_parent, new)];
        places.iter().try_for_each(|&(parent, name)| self.tree.check_private_move(parent, name))?;
        let flags = self.prepare_rename(id, places, flags)?;
        let source = self.tree.path(parent)?;
        let rename = |session: &mut Self, _: &FileStatus| {
            session.tree.displace(to.new_parent, new, |target| {
                rustix::fs::renameat_with(&source, old.as_c_str(), target, new.as_c_str(), flags)
            })
        };
        let file = self.tree.path(id)?;
        let is_directory = self.tree.nodes.get(id)?.kind == FileType::Directory;
        let mount = |id| self.tree.nodes.get(id).map(|node| node.identity().mount);
        let may_move_piecemeal = is_directory
            && (flags - RenameFlags::NOREPLACE).is_empty()
            && mount(id)? == mount(to.new_parent)?
            && self.tree.mounts.is_overlay(self.tree.nodes.get(id)?.identity());
        self.with_name_change(&places, None, |session| match session.change(id, &file, rename) {
            Err(Errno::XDEV) if may_move_piecemeal => {
                session.tree.move_piecemeal(id, to.new_parent, new)
            }
            renamed => renamed.map(drop),
        })?;
        self.follow_if_covered(id, to.new_parent, new);
        // The rename has happened. A node that cannot follow it is stale, and will be looked up.
        let _ = self.tree.locate(to.new_parent, new);
        if flags.contains(RenameFlags::EXCHANGE) {
            let _ = self.tree.locate(parent, old);
        }
        Ok(())
    }
}

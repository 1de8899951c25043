//! Answers requests for extended attributes, which carry ACLs and file capabilities too.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::XattrFlags;
use rustix::io::{Errno, Result};

use super::Session;
use super::recorded::NO_BYTES;
use crate::fs::copy::PLACEHOLDER_MARK;
use crate::fs::descriptors::{Descriptor, path_of};
use crate::fs::hide::own::MARK;
use crate::fs::message::{Reply, Request};
use crate::fs::meta::{MAX_XATTR, SELINUX_LABEL};
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::status::FileStatus;
use crate::fs::wire::{SETXATTR_CLEARS_SETGID, SetxattrIn, Size};

const HIDDEN: &[u8] = SELINUX_LABEL.to_bytes_with_nul();
const DEFAULT_ACL: &CStr = c"system.posix_acl_default";

pub fn entry_has_none(directory: BorrowedFd<'_>, name: &Name) -> bool {
    let path = [path_of(directory).as_bytes(), name.as_bytes()].join(&b'/');
    lists_none(|list| rustix::fs::llistxattr(path, list))
}

fn lists_none(list: impl FnOnce(&mut [u8]) -> Result<usize>) -> bool {
    let mut names = [0; HIDDEN.len()];
    matches!(list(&mut names), Ok(0) | Err(Errno::OPNOTSUPP)) || names == HIDDEN
}

pub fn has_default_acl(directory: impl AsFd) -> bool {
    rustix::fs::getxattr(path_of(directory), DEFAULT_ACL, &mut [0u8; 0]).is_ok()
}

fn check_visible(name: &CStr) -> Result<()> {
    if is_visible(name.to_bytes_with_nul()) { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}

fn is_visible(name: &[u8]) -> bool {
    ![SELINUX_LABEL, MARK, PLACEHOLDER_MARK].map(CStr::to_bytes_with_nul).contains(&name)
}

/// Answers with `value`, or with its size if that is what the guest asked for.
fn answer(value: &[u8], room: Size, reply: &mut Reply<'_>) -> Result<()> {
    let size = u32::try_from(value.len()).map_err(|_| Errno::TOOBIG)?;
    match room.size {
        0 => reply.put(&Size { size, padding: 0 }),
        room if room < size => Err(Errno::RANGE),
        _ => reply.put(value),
    }
}

impl Session<'_> {
    pub(super) fn has_no_xattrs(&mut self, id: NodeId, file: &Descriptor) -> bool {
        let check = || Ok(lists_none(|list| rustix::fs::listxattr(path_of(file), list)));
        self.tree.on_host(id, check) == Ok(true)
    }

    pub fn get_xattr(
        &mut self,
        id: NodeId,
        room: Size,
        name: &CStr,
        reply: &mut Reply<'_>,
    ) -> Result<()> {
        check_visible(name)?;
        let (file, mut value) = (self.tree.path(id)?, vec![0; MAX_XATTR]);
        match self.tree.on_host(id, || rustix::fs::getxattr(path_of(&file), name, &mut value)) {
            Ok(len) => answer(&value[..len], room, reply),
            // The guest would deny all access to a file whose ACL it cannot read.
            Err(Errno::OPNOTSUPP) if name.to_bytes().starts_with(b"system.") => Err(Errno::NODATA),
            Err(errno) => Err(errno),
        }
    }

    pub fn list_xattrs(&mut self, id: NodeId, room: Size, reply: &mut Reply<'_>) -> Result<()> {
        let (file, mut list) = (self.tree.path(id)?, vec![0; MAX_XATTR]);
        let len = self.tree.on_host(id, || rustix::fs::listxattr(path_of(&file), &mut list))?;
        let names = list[..len].split_inclusive(|&byte| byte == 0).filter(|name| is_visible(name));
        answer(&names.collect::<Vec<_>>().concat(), room, reply)
    }

    pub fn set_xattr(&mut self, id: NodeId, request: &mut Request<'_>) -> Result<()> {
        let SetxattrIn { size, flags, extra_flags, .. } = request.take()?;
        let name = request.string()?;
        check_visible(&name)?;
        let value =
            request.bytes(Some(size as usize).filter(|&n| n <= MAX_XATTR).ok_or(Errno::TOOBIG)?)?;
        let file = self.tree.path(id)?;
        let changed = self.alter(id, &file, NO_BYTES, |session, _| {
            let flags = XattrFlags::from_bits_retain(flags);
            session
                .tree
                .on_host(id, || rustix::fs::setxattr(path_of(&file), &name, &value, flags))?;
            if extra_flags & SETXATTR_CLEARS_SETGID != 0 && name.as_c_str() != DEFAULT_ACL {
                let mode = session.tree.on_host(id, || FileStatus::of(&file))?.mode();
                session.set_mode(id, &file, mode & !libc::S_ISGID)?;
            }
            Ok(())
        });
        changed.map(drop)
    }

    pub fn remove_xattr(&mut self, id: NodeId, name: &CStr) -> Result<()> {
        check_visible(name)?;
        let file = self.tree.path(id)?;
        let remove = || rustix::fs::removexattr(path_of(&file), name);
        self.alter(id, &file, NO_BYTES, |session, _| session.tree.on_host(id, remove)).map(drop)
    }
}

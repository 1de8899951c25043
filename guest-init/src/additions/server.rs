//! Answers the kernel's FUSE requests for one [`Directory`]. The kernel caches nothing, so a change
//! beneath the mount, such as by `docker cp`, shows at once.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::directory::{Contents, Directory, Entry, reopen};
use super::nodes::Nodes;
use super::wire::{self, Fields, Header, NewAttributes, Transfer, change, opcode};
use crate::paths::path_of;

/// What a thread keeps, to act for any of the container's users.
const CAPABILITIES: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

/// The state of one mounted file system.
struct Server {
    directory: Directory,
    nodes: Nodes,
    /// By handle, each with its node.
    files: BTreeMap<u64, (u64, Contents)>,
    /// By handle. A listing is kept, so that removing entries does not move the others.
    listings: BTreeMap<u64, Vec<Entry>>,
    last_handle: u64,
}

/// Serves until the file system is unmounted.
pub fn serve(mut channel: File, directory: Directory) -> anyhow::Result<()> {
    let (effective, permitted, inheritable) = (CAPABILITIES, CAPABILITIES, CapabilitySet::empty());
    rustix::thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?;
    let (files, listings) = Default::default();
    let mut server = Server { directory, nodes: Nodes::new(), files, listings, last_handle: 0 };
    let mut buffer = vec![0; wire::MAX_REQUEST_LEN];
    loop {
        let len = match channel.read(&mut buffer) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            len => len?,
        };
        let mut fields = Fields(&buffer[..len]);
        let header = Header::read(&mut fields)?;
        if matches!(header.opcode, opcode::FORGET | opcode::BATCH_FORGET) {
            server.forget(&header, fields)?;
            continue;
        }
        let outcome = server.answer(&header, fields);
        let outcome = outcome.map_err(|error| error.raw_os_error().unwrap_or(libc::EIO));
        // This fails if the caller has been killed.
        let _ = channel.write(&wire::reply(header.unique, outcome));
    }
}

impl Server {
    fn forget(&mut self, header: &Header, mut fields: Fields<'_>) -> io::Result<()> {
        if header.opcode == opcode::FORGET {
            self.nodes.forget(header.node, fields.u64()?);
            return Ok(());
        }
        let (count, _) = (fields.u32()?, fields.u32()?);
        for _ in 0..count {
            self.nodes.forget(fields.u64()?, fields.u64()?);
        }
        Ok(())
    }

    fn answer(&mut self, header: &Header, mut fields: Fields<'_>) -> io::Result<Vec<u8>> {
        let node = header.node;
        match header.opcode {
            opcode::INIT => return Ok(wire::init()),
            opcode::LOOKUP => return self.look_up(self.child(node, &mut fields)?),
            opcode::MKNOD | opcode::MKDIR | opcode::SYMLINK | opcode::LINK => {
                let path = self.create(header, fields)?;
                return self.look_up(path);
            }
            opcode::GETATTR => {
                let (flags, _, handle) = (fields.u32()?, fields.u32()?, fields.u64()?);
                return self
                    .attributes(node, (flags & wire::GETATTR_HANDLE != 0).then_some(handle));
            }
            opcode::SETATTR => {
                self.set_attributes(node, &NewAttributes::read(&mut fields)?)?;
                return self.attributes(node, None);
            }
            opcode::READLINK => {
                return Ok(rustix::fs::readlinkat(self.find(node)?, "", Vec::new())?.into_bytes());
            }
            opcode::STATFS => {
                let status = rustix::fs::fstatvfs(self.directory.find("".as_ref())?)?;
                return Ok(wire::file_system_status(&status));
            }
            opcode::OPEN => return self.open(node, OFlags::from_bits_retain(fields.u32()?)),
            opcode::OPENDIR => {
                self.last_handle += 1;
                return Ok(wire::opened(self.last_handle, false));
            }
            opcode::READDIR => return self.list(node, &Transfer::read(&mut fields)?),
            opcode::READ => {
                let Transfer { handle, offset, len } = Transfer::read(&mut fields)?;
                return self.contents(handle)?.read(offset, len);
            }
            opcode::WRITE => {
                let Transfer { handle, offset, len } = Transfer::read(&mut fields)?;
                let file = self.contents(handle)?.file.as_ref().ok_or(Errno::BADF)?;
                return file.write_at(fields.bytes(len)?, offset).map(wire::written);
            }

            opcode::UNLINK => self.remove(node, fields, AtFlags::empty())?,
            opcode::RMDIR => self.remove(node, fields, AtFlags::REMOVEDIR)?,
            opcode::RENAME => self.rename(node, fields)?,
            opcode::FSYNC => {
                self.contents(fields.u64()?)?.file.iter().try_for_each(File::sync_all)?
            }
            opcode::FSYNCDIR => reopen(&self.find(node)?, OFlags::DIRECTORY)?.sync_all()?,
            opcode::RELEASE => drop(self.files.remove(&fields.u64()?)),
            opcode::RELEASEDIR => drop(self.listings.remove(&fields.u64()?)),
            _ => return Err(Errno::NOSYS.into()),
        }
        Ok(Vec::new())
    }

    /// The path of the entry of `parent` whose name comes next.
    fn child(&self, parent: u64, fields: &mut Fields<'_>) -> io::Result<PathBuf> {
        Ok(self.nodes.path(parent)?.join(fields.name()?))
    }

    fn contents(&self, handle: u64) -> io::Result<&Contents> {
        Ok(&self.files.get(&handle).ok_or(Errno::BADF)?.1)
    }

    /// The node's real file. One that has lost its name is within reach while it is open.
    fn find(&self, node: u64) -> io::Result<OwnedFd> {
        if let Ok(path) = self.nodes.path(node) {
            return self.directory.find_to_change(&path);
        }
        let mut open = self.files.values().filter(|(own, _)| *own == node);
        let file = open.find_map(|(_, contents)| contents.file.as_ref()).ok_or(Errno::NOENT)?;
        Ok(file.try_clone()?.into())
    }

    fn look_up(&mut self, path: PathBuf) -> io::Result<Vec<u8>> {
        let status = self.directory.status(&path)?;
        Ok(wire::entry(self.nodes.look_up(path), &status))
    }

    fn attributes(&self, node: u64, handle: Option<u64>) -> io::Result<Vec<u8>> {
        let path = self.nodes.path(node);
        let open = match handle {
            Some(handle) => self.files.get(&handle),
            None => self.files.values().find(|(own, _)| *own == node && path.is_err()),
        };
        let Some((_, contents @ Contents { file: Some(file), .. })) = open else {
            return Ok(wire::attributes(&self.directory.status(&path?)?));
        };
        let mut status = rustix::fs::fstat(file)?;
        status.st_size += i64::try_from(contents.added_len()).map_err(io::Error::other)?;
        Ok(wire::attributes(&status))
    }

    fn set_attributes(&self, node: u64, new: &NewAttributes) -> io::Result<()> {
        let (file, has) = (self.find(node)?, |bits| new.changes & bits != 0);
        if has(change::UID | change::GID) {
            let uid = has(change::UID).then(|| Uid::from_raw(new.uid));
            let gid = has(change::GID).then(|| Gid::from_raw(new.gid));
            rustix::fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH)?;
        }
        if has(change::MODE) {
            rustix::fs::chmod(path_of(&file), Mode::from_raw_mode(new.mode))?;
        }
        if has(change::SIZE) {
            reopen(&file, OFlags::WRONLY)?.set_len(new.size)?;
        }
        if has(change::ATIME | change::MTIME) {
            let time = |bit, (seconds, nanoseconds): (u64, u32)| Timespec {
                tv_sec: seconds.cast_signed(),
                tv_nsec: if has(bit) { nanoseconds.into() } else { rustix::fs::UTIME_OMIT },
            };
            let times = Timestamps {
                last_access: time(change::ATIME, new.times[0]),
                last_modification: time(change::MTIME, new.times[1]),
            };
            rustix::fs::utimensat(CWD, path_of(&file), &times, AtFlags::empty())?;
        }
        Ok(())
    }

    /// Makes a file, directory or link of either kind, and returns its path.
    fn create(&self, header: &Header, mut fields: Fields<'_>) -> io::Result<PathBuf> {
        let owner = (Uid::from_raw(header.uid), Gid::from_raw(header.gid));
        let fixed_len = match header.opcode {
            opcode::MKNOD => 16,
            opcode::SYMLINK => 0,
            _ => 8,
        };
        let mut fixed = Fields(fields.bytes(fixed_len)?);
        let path = self.child(header.node, &mut fields)?;
        if header.opcode == opcode::LINK {
            let (file, (parent, name)) = (self.find(fixed.u64()?)?, self.directory.place(&path)?);
            rustix::fs::linkat(CWD, path_of(&file), parent, name, AtFlags::SYMLINK_FOLLOW)?;
            return Ok(path);
        }
        self.directory.create(&path, owner, |parent, name| {
            if header.opcode == opcode::SYMLINK {
                return rustix::fs::symlinkat(fields.name()?, parent, name);
            }
            let mode = fixed.u32()?;
            let (kind, mode) = (FileType::from_raw_mode(mode), Mode::from_raw_mode(mode));
            match header.opcode {
                opcode::MKDIR => rustix::fs::mkdirat(parent, name, mode),
                _ => rustix::fs::mknodat(parent, name, kind, mode, fixed.u32()?.into()),
            }
        })?;
        Ok(path)
    }

    fn remove(&mut self, parent: u64, mut fields: Fields<'_>, flags: AtFlags) -> io::Result<()> {
        let path = self.child(parent, &mut fields)?;
        self.directory.remove(&path, flags).map(|()| self.nodes.remove(&path))
    }

    fn rename(&mut self, parent: u64, mut fields: Fields<'_>) -> io::Result<()> {
        let new_parent = fields.u64()?;
        let (from, to) = (self.child(parent, &mut fields)?, self.child(new_parent, &mut fields)?);
        let (old, new) = (self.directory.place(&from)?, self.directory.place(&to)?);
        rustix::fs::renameat(old.0, old.1, new.0, new.1)?;
        self.nodes.rename(&from, &to);
        Ok(())
    }

    fn open(&mut self, node: u64, flags: OFlags) -> io::Result<Vec<u8>> {
        let flags = flags & (OFlags::WRONLY | OFlags::RDWR | OFlags::APPEND | OFlags::SYNC);
        let contents = self.directory.open(&self.nodes.path(node)?, flags)?;
        self.last_handle += 1;
        self.files.insert(self.last_handle, (node, contents));
        Ok(wire::opened(self.last_handle, true))
    }

    fn list(&mut self, node: u64, wanted: &Transfer) -> io::Result<Vec<u8>> {
        if wanted.offset == 0 || !self.listings.contains_key(&wanted.handle) {
            self.listings.insert(wanted.handle, self.directory.list(&self.nodes.path(node)?)?);
        }
        let entries = self.listings.get(&wanted.handle).into_iter().flatten().zip(1..);
        let mut reply = Vec::new();
        for (entry, next) in entries.filter(|&(_, next)| next > wanted.offset) {
            let record = wire::directory_entry(entry, next);
            if reply.len() + record.len() > wanted.len {
                break;
            }
            reply.extend(record);
        }
        Ok(reply)
    }
}

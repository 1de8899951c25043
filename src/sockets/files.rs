//! Connects to the sockets in the view and binds new ones, for a guest that may lie about anything.
//!
//! These calls can wait for a file system, so they are made off the relay's event loop. The working
//! directory is `/proc/self/fd`, so that a socket is dialled through the descriptor that was checked.

use std::collections::HashSet;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use agentvm_protocol::sockets::{Kind, MAX_DATAGRAM_LEN, Peer};
use agentvm_sys::errors::printable;
use agentvm_sys::process::CloneFlags;
use agentvm_sys::{lock, socket};
use rustix::fs::{AtFlags, FileType, Mode};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, sockopt};

use super::access::{Access, Origin};
use super::mounts::{LOCATE, Located, MountTable, Shared};
use super::notify;
use super::registry::{Registration, Registry};
use crate::audit::{Entry, Outcome};
use crate::fs::{FileStatus, TreePath};

const BACKLOG: i32 = 4096;
/// How many refused sockets the container's log is told of.
const MAX_NOTICES: usize = 32;
const MAX_NOTICE_LEN: usize = 2048;

/// The relay's way to the socket files of the view.
#[derive(Debug)]
pub struct SocketFiles {
    pub mounts: MountTable,
    pub access: Access,
    pub registry: Registry,
    pub own_descriptors: OwnedFd,
    /// Leads to the firewall, under a profile.
    pub audit: Option<Mutex<UnixStream>>,
    /// Leads to the container's log.
    pub notices: PipeWriter,
    pub noticed: Mutex<HashSet<String>>,
}

/// A connection to one of the host's sockets.
pub struct Connection {
    pub socket: OwnedFd,
    pub server: Peer,
    pub is_to_service_manager: bool,
}

/// A socket that we have bound for the guest.
pub struct Listener {
    /// Comes first, so that it ends before the file's inode can be used again.
    _registration: Registration,
    pub socket: OwnedFd,
    pub kind: Kind,
    /// The device and inode of its file.
    pub file: (u64, u64),
}

impl SocketFiles {
    pub fn connect(&self, path: &TreePath, kind: Kind, caller: Peer) -> io::Result<Connection> {
        let found = self.mounts.locate(path)?;
        if !is_alive(&found.handle)? {
            return Err(Errno::CONNREFUSED.into());
        }
        let verdict = match found.mount {
            Shared::Notify if kind == Kind::Datagram && found.rest == Path::new(notify::NAME) => {
                None
            }
            Shared::Notify => return Err(Errno::CONNREFUSED.into()),
            Shared::Socket { path, is_engine, .. } => {
                Some(self.access.decide(path, Origin::Mounted { is_engine: *is_engine }))
            }
            Shared::Folder(source) => {
                let is_sandboxs = self.registry.contains(&found.status)?;
                let origin = if is_sandboxs { Origin::Sandbox } else { Origin::Host };
                Some(self.access.decide(&source.join(&found.rest), origin))
            }
        };
        if let Some(entry) = verdict.as_ref().filter(|it| it.decision == Outcome::Deny) {
            self.tell_of_refusal(entry);
            self.record(entry)?;
            return Err(Errno::CONNREFUSED.into());
        }
        let socket = new_socket(kind)?;
        caller.act(|| Ok(rustix::net::connect(&socket, &address_of(&found.handle)?)?))?;
        // Only now, since a full backlog makes the guest try again. No byte has passed yet.
        verdict.iter().try_for_each(|entry| self.record(entry))?;
        let server = if kind == Kind::Datagram { Peer::NOBODY } else { Peer::of(socket.as_fd())? };
        Ok(Connection { socket, server, is_to_service_manager: verdict.is_none() })
    }

    /// Makes a new socket file, and listens on it.
    pub fn bind(
        &self,
        path: &TreePath,
        kind: Kind,
        mode: u32,
        owner: Peer,
    ) -> io::Result<Listener> {
        let (folder, name) = self.shared_folder_of(path)?;
        let socket = new_socket(kind)?;
        rustix::fs::fchmod(&socket, Mode::from_raw_mode(mode & 0o777))?;
        if kind == Kind::Datagram {
            sockopt::set_socket_passcred(&socket, true)?;
        }
        // A path through the folder's descriptor would leave less room for the name.
        nix::sched::unshare(CloneFlags::CLONE_FS)?;
        rustix::process::fchdir(&folder)?;
        let bound = owner.act(|| Ok(rustix::net::bind(&socket, &SocketAddrUnix::new(name)?)?));
        rustix::process::fchdir(&self.own_descriptors)?;
        bound?;
        let handle = rustix::fs::openat(&folder, name, LOCATE, Mode::empty())?;
        if !is_file_of(&handle, &socket, kind)? {
            return Err(Errno::ADDRINUSE.into());
        }
        let status = FileStatus::of(&handle)?;
        let registration = self.registry.add(&status)?;
        if kind != Kind::Datagram {
            owner.act(|| Ok(rustix::net::listen(&socket, BACKLOG)?))?;
        }
        let file = (status.identity().device, status.identity().inode);
        Ok(Listener { _registration: registration, socket, kind, file })
    }

    /// The device and inode of what is at a path.
    pub fn identify(&self, path: &TreePath) -> io::Result<(u64, u64)> {
        let file = self.mounts.locate(path)?.status.identity();
        Ok((file.device, file.inode))
    }

    /// Listens in the place of a socket file that nobody listens on, with its owner and mode.
    pub fn replace(&self, path: &TreePath, kind: Kind) -> io::Result<Listener> {
        let (found, (folder, name)) = (self.mounts.locate(path)?, self.shared_folder_of(path)?);
        if found.status.kind() != FileType::Socket || is_alive(&found.handle)? {
            return Err(Errno::ADDRINUSE.into());
        }
        rustix::fs::unlinkat(folder, name, AtFlags::empty())?;
        let (uid, gid) = found.status.owner();
        self.bind(path, kind, found.status.mode(), Peer { uid, gid })
    }

    fn shared_folder_of<'a>(&self, path: &'a TreePath) -> io::Result<(OwnedFd, &'a [u8])> {
        let (parent, name) = path.split().ok_or(Errno::INVAL)?;
        match self.mounts.locate(&parent)? {
            Located { mount: Shared::Folder(_), handle, .. } if !self.mounts.hides(path) => {
                Ok((handle, name))
            }
            _ => Err(Errno::CONNREFUSED.into()),
        }
    }

    /// Under a profile, nothing passes that is not in the audit log.
    fn record(&self, entry: &Entry) -> io::Result<()> {
        log::debug!(target: "network", "unix {}: {:?} {}", entry.host, entry.decision, entry.reason);
        let Some(firewall) = self.audit.as_ref().map(lock) else { return Ok(()) };
        socket::send(&firewall, entry)?;
        match socket::receive(&firewall)? {
            Some(true) => Ok(()),
            _ => Err(Errno::CONNREFUSED.into()),
        }
    }

    fn tell_of_refusal(&self, Entry { host, reason, .. }: &Entry) {
        let mut noticed = lock(&self.noticed);
        if noticed.len() < MAX_NOTICES && noticed.insert(host.clone()) {
            let path = printable(host);
            let path = &path[..path.floor_char_boundary(MAX_NOTICE_LEN)];
            let line = format!("agentvm: refused a connection to the socket {path}: {reason}\n");
            let _ = rustix::io::write(&self.notices, line.as_bytes());
        }
    }
}

/// Whether a socket is bound to this file. Its server notices nothing.
fn is_alive(file: &OwnedFd) -> io::Result<bool> {
    match rustix::net::connect(new_socket(Kind::Datagram)?, &address_of(file)?) {
        Ok(()) | Err(Errno::PROTOTYPE | Errno::PERM) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// Whether `file` is the one that `socket` has just been bound to. A guest may have moved a socket
/// of the host's to that name since, to have it taken for a sandbox's.
fn is_file_of(file: &OwnedFd, socket: &OwnedFd, kind: Kind) -> io::Result<bool> {
    let (address, probe) = (address_of(file)?, new_socket(kind)?);
    if kind != Kind::Datagram {
        // Ours is alive and, unlike a server's, does not listen yet.
        return Ok(
            is_alive(file)? && rustix::net::connect(probe, &address) == Err(Errno::CONNREFUSED)
        );
    }
    // Ours is then connected to itself, and so refuses anyone else.
    rustix::net::connect(socket, &address)?;
    let is_ours = rustix::net::connect(probe, &address) == Err(Errno::PERM);
    rustix::net::connect_unspec(socket)?;
    Ok(is_ours)
}

fn address_of(file: &OwnedFd) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new(PathBuf::from(file.as_raw_fd().to_string()))
}

fn new_socket(kind: Kind) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, kind.socket_type(), flags, None)?;
    if kind != Kind::Stream {
        sockopt::set_socket_send_buffer_size(&socket, MAX_DATAGRAM_LEN)?;
    }
    Ok(socket)
}

//! Reads and sets the credentials that Unix sockets carry, so that a relay can stand for its peer.
//!
//! rustix cannot hold the process id 0, which a peer in another PID namespace has.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{capabilities, set_capabilities, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::check;

/// The user and group at the other end of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub uid: u32,
    pub gid: u32,
}

/// A control message that holds `SCM_CREDENTIALS`, and has no room for descriptors after it.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    credentials: libc::ucred,
}

impl Peer {
    /// Stands for a user who has no id in our namespace.
    pub const NOBODY: Self = Self { uid: 65534, gid: 65534 };

    /// Who connected, or who listened.
    pub fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut found = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = libc::socklen_t::try_from(size_of_val(&found)).map_err(io::Error::other)?;
        let (fd, value) = (socket.as_raw_fd(), (&raw mut found).cast());
        // SAFETY: the kernel writes at most `len` bytes to `found`, which outlives the call.
        check(unsafe {
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &raw mut len)
        })?;
        Ok(Self { uid: found.uid, gid: found.gid })
    }

    /// Runs `work` with these as this thread's effective ids, and with its capabilities kept. An id
    /// that our namespace lacks becomes nobody's, or stays ours if it lacks that too.
    pub fn act<T>(self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (uid, gid) = (geteuid(), getegid());
        if (self.uid, self.gid) == (uid.as_raw(), gid.as_raw()) {
            return work();
        }
        let held = capabilities(None)?;
        // To the kernel, -1 means no change.
        let tries = |id, nobody| [id, nobody].into_iter().filter(|&id| id != u32::MAX);
        tries(self.gid, Self::NOBODY.gid)
            .any(|id| set_thread_res_gid(None, Gid::from_raw(id), None).is_ok());
        tries(self.uid, Self::NOBODY.uid)
            .any(|id| set_thread_res_uid(None, Uid::from_raw(id), None).is_ok());
        let outcome = set_capabilities(None, held).map_err(Into::into).and_then(|()| work());
        set_thread_res_uid(None, uid, None)?;
        set_thread_res_gid(None, gid, None)?;
        outcome
    }

    /// Sends a datagram in this user's name, with the same fallbacks as [`Peer::act`]. Never waits.
    pub fn send(self, socket: BorrowedFd<'_>, message: &[u8]) -> io::Result<usize> {
        let own = Self { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        let is_unmapped = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
        let mut sent = self.send_exactly(socket, message);
        for other in [Self::NOBODY, own] {
            if sent.as_ref().is_err_and(is_unmapped) {
                sent = other.send_exactly(socket, message);
            }
        }
        sent
    }

    fn send_exactly(self, socket: BorrowedFd<'_>, message: &[u8]) -> io::Result<usize> {
        let mut control = self.control();
        let mut part =
            libc::iovec { iov_base: message.as_ptr().cast_mut().cast(), iov_len: message.len() };
        let header = message_header(&mut part, &mut control);
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the kernel only reads `header` and what it points to, which outlive the call.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &raw const header, flags) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Receives a datagram and its sender, from a socket that has `SO_PASSCRED`. Descriptors that
    /// came with it are closed. Never waits.
    pub fn receive(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<(usize, Self)> {
        let mut control = Self::NOBODY.control();
        let mut part = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let mut header = message_header(&mut part, &mut control);
        // SAFETY: the kernel writes only within `buffer` and `control`, which outlive the call.
        let len = unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut header, libc::MSG_DONTWAIT) };
        let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
        let libc::ucred { uid, gid, .. } = control.credentials;
        let is_there = control.header.cmsg_type == libc::SCM_CREDENTIALS;
        Ok((len, if is_there { Self { uid, gid } } else { Self::NOBODY }))
    }

    fn control(self) -> Control {
        Control {
            header: libc::cmsghdr {
                cmsg_len: size_of::<libc::cmsghdr>() + size_of::<libc::ucred>(),
                cmsg_level: libc::SOL_SOCKET,
                cmsg_type: libc::SCM_CREDENTIALS,
            },
            credentials: libc::ucred {
                pid: std::process::id().cast_signed(),
                uid: self.uid,
                gid: self.gid,
            },
        }
    }
}

fn message_header(part: &mut libc::iovec, control: &mut Control) -> libc::msghdr {
    libc::msghdr {
        msg_name: std::ptr::null_mut(),
        msg_namelen: 0,
        msg_iov: part,
        msg_iovlen: 1,
        msg_control: std::ptr::from_mut(control).cast(),
        msg_controllen: size_of::<Control>(),
        msg_flags: 0,
    }
}

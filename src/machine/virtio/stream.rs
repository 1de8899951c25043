//! Moves bytes between a socket and the guest's own buffers, without ever blocking.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::event::epoll::EventFlags;
use vm_memory::VolatileSlice;

use super::ring::MAX_BUFFERS;
use super::{Wake, Watcher};

const INPUT: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// The non-blocking socket on the host's side of the console or the network device.
///
/// Once the peer has gone, nothing arrives and what is written is dropped.
#[derive(Debug)]
pub struct HostStream {
    socket: UnixStream,
    watcher: Watcher,
    /// False from a read that emptied the socket until the next wake-up.
    may_have_input: bool,
    /// Room is watched for only while it is lacking: else each read by the peer would wake us.
    awaits_room: bool,
}

impl HostStream {
    pub fn new(socket: UnixStream, watcher: Watcher) -> io::Result<Self> {
        watcher.add(&socket, INPUT)?;
        Ok(Self { socket, watcher, may_have_input: true, awaits_room: false })
    }

    pub fn wake(&mut self, wake: Wake) {
        self.may_have_input |= wake == Wake::Host;
    }

    pub fn may_have_input(&self) -> bool {
        self.may_have_input
    }

    /// Returns how much was read, which is 0 if nothing has arrived.
    pub fn read(&mut self, slices: &[VolatileSlice<'_>]) -> io::Result<usize> {
        if !self.may_have_input {
            return Ok(0);
        }
        let (result, wanted) = self.transfer(slices, |socket, message| {
            // SAFETY: each vector is a live slice, whose content Rust does not rely on.
            unsafe { libc::recvmsg(socket, message, libc::MSG_DONTWAIT) }
        });
        let len = match result {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock || is_disconnect(&error) => 0,
            result => result?,
        };
        self.may_have_input = len == wanted;
        Ok(len)
    }

    /// Returns how much was written. If that is not all, the device is woken when more fits.
    pub fn write(&mut self, slices: &[VolatileSlice<'_>]) -> io::Result<usize> {
        let mut written = 0;
        let mut is_full = false;
        for slices in slices.chunks(MAX_BUFFERS) {
            let (result, wanted) = self.transfer(slices, |socket, message| {
                // SAFETY: each vector is a live slice.
                unsafe { libc::sendmsg(socket, message, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) }
            });
            let len = match result {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                Err(error) if is_disconnect(&error) => wanted,
                result => result?,
            };
            written += len;
            is_full = len < wanted;
            if is_full {
                break;
            }
        }
        if std::mem::replace(&mut self.awaits_room, is_full) != is_full {
            let flags = if is_full { INPUT | EventFlags::OUT } else { INPUT };
            self.watcher.change(&self.socket, flags)?;
        }
        Ok(written)
    }

    /// Makes one system call. Returns its result, and how many bytes it was offered.
    fn transfer(
        &self,
        slices: &[VolatileSlice<'_>],
        call: impl FnOnce(RawFd, &mut libc::msghdr) -> isize,
    ) -> (io::Result<usize>, usize) {
        let vector = |slice: &VolatileSlice<'_>| libc::iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        };
        let mut vectors: Vec<_> = slices.iter().take(MAX_BUFFERS).map(vector).collect();
        let wanted = vectors.iter().map(|vector| vector.iov_len).sum();
        // SAFETY: the structure is pointers and lengths, for which zero means none.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len());
        let result = usize::try_from(call(self.socket.as_raw_fd(), &mut message));
        (result.map_err(|_| io::Error::last_os_error()), wanted)
    }
}

fn is_disconnect(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

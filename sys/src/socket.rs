//! Sends messages and descriptors between our own processes, over Unix stream sockets.
//!
//! A message is its length, in four little-endian bytes, and then JSON.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most that Linux passes in one message.
pub const MAX_DESCRIPTORS: usize = 253;
pub const MAX_LEN: u32 = 8 << 20;
const ANCILLARY_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    send_with(socket, message, &[])
}

pub fn send_with(
    socket: &UnixStream,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    let len = u32::try_from(json.len()).ok().filter(|&len| len <= MAX_LEN).ok_or_else(too_long)?;
    send_bytes(socket, &[&len.to_le_bytes()[..], &json].concat(), fds)
}

/// Sends `bytes` as they are, for a peer that is not ours.
pub fn send_bytes(mut socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_LEN];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !ancillary.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(too_long());
    }
    let parts = [IoSlice::new(bytes)];
    let sent = retry_on_intr(|| {
        rustix::net::sendmsg(socket, &parts, &mut ancillary, SendFlags::NOSIGNAL)
    })?;
    socket.write_all(&bytes[sent..])
}

/// The next message, or `None` once the peer has closed the socket.
pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<Option<T>> {
    Ok(receive_with(socket)?.map(|(message, _)| message))
}

pub fn receive_with<T: DeserializeOwned>(
    mut socket: &UnixStream,
) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_LEN];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut header = [0; 4];
    let mut parts = [IoSliceMut::new(&mut header)];
    let received = retry_on_intr(|| {
        rustix::net::recvmsg(socket, &mut parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
    });
    let got = match received {
        Err(rustix::io::Errno::CONNRESET) => 0,
        received => received?.bytes,
    };
    if got == 0 {
        return Ok(None);
    }
    let mut fds = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    socket.read_exact(&mut header[got..])?;
    let len = u32::from_le_bytes(header);
    if len > MAX_LEN {
        return Err(too_long());
    }
    let mut json = vec![0; len as usize];
    socket.read_exact(&mut json)?;
    Ok(Some((serde_json::from_slice(&json)?, fds)))
}

fn too_long() -> io::Error {
    io::Error::other(format!("a message is over {MAX_LEN} bytes or {MAX_DESCRIPTORS} descriptors"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsFd;

    #[test]
    fn a_message_arrives_with_its_descriptors_and_then_the_end() {
        let (near, far) = UnixStream::pair().unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        send_with(&near, &"hello", &[writer.as_fd()]).unwrap();
        drop((near, writer));

        let (message, fds) = receive_with::<String>(&far).unwrap().unwrap();
        rustix::io::write(&fds[0], message.as_bytes()).unwrap();
        drop(fds);

        assert_eq!(io::read_to_string(&mut reader).unwrap(), "hello");
        assert!(receive::<String>(&far).unwrap().is_none());
    }

    #[test]
    fn an_absurd_length_is_refused_before_it_is_allocated() {
        let (near, far) = UnixStream::pair().unwrap();
        send_bytes(&near, &u32::MAX.to_le_bytes(), &[]).unwrap();
        assert!(receive::<String>(&far).unwrap_err().to_string().contains("is over"));
    }
}

//! What a guest sends on a link to the socket relay: a request, and then the frames of a pump.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use agentvm::fs::TreePath;
use agentvm::sockets::notify;
use agentvm_protocol::sockets::{self, Kind, Peer, Pump, Request, Wait};
use rustix::net::{AddressFamily, SocketFlags};

use super::Body;
use crate::cell::Cell;

/// A link takes this much without a reader.
const MAX_FRAMES_LEN: usize = 64 << 10;

pub fn prepare(_: Cell) -> Body {
    Box::new(|input| serve(input).is_some())
}

fn serve(input: &[u8]) -> Option<()> {
    let (len, rest) = input.split_first_chunk()?;
    let (json, frames) = rest.split_at_checked(sockets::buffer_for(*len).ok()?.len())?;
    let Request::Connect { path, kind, .. } = serde_json::from_slice(json).ok()? else {
        return Some(());
    };
    TreePath::try_from(path).ok()?;

    let (mut guest, link) = UnixStream::pair().unwrap();
    guest.write_all(&frames[..frames.len().min(MAX_FRAMES_LEN)]).unwrap();
    guest.shutdown(Shutdown::Write).unwrap();
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::NONBLOCK);
    let (server, socket) =
        rustix::net::socketpair(family, kind.socket_type(), flags, None).unwrap();
    let mut pump = Pump::new(kind, &socket).filtered(notify::filter);
    let (mut message, mut wait) = (vec![0; MAX_FRAMES_LEN], Wait::Nothing);
    while wait != Wait::Finished {
        wait = pump.advance(socket.as_fd(), link.as_fd());
        while let Ok(len @ 1..) = rustix::io::read(&server, &mut message[..]) {
            if kind == Kind::Datagram {
                let text = str::from_utf8(&message[..len]).unwrap();
                assert!(!text.split(['\n', '\r', '\0']).any(|line| line.starts_with("MAINPID")));
            }
        }
    }
    Some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |len: u32, data: &[u8]| [&len.to_le_bytes()[..], &[0; 8], data].concat();
    let frames = [frame(17, b"READY=1\nMAINPID=1"), frame(9, b"STATUS=up"), frame(u32::MAX, b"")];
    let connect = |kind| {
        let request = Request::Connect { path: b"run/a.sock".into(), kind, caller: Peer::NOBODY };
        [sockets::encode(&request).unwrap(), frames.concat()].concat()
    };
    [Kind::Stream, Kind::Datagram, Kind::Seqpacket].map(connect).into()
}

//! Moves data between a Unix socket of any type and a link, without ever waiting.
//!
//! On the link, a frame is three little-endian numbers of four bytes (a length, a uid and a gid) and
//! then that many bytes, which are one message unless the socket is a stream. The length [`END`]
//! says that the peer has shut down its writing. The end of the link says that it has closed.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use agentvm_sys::fd;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};

use super::{Kind, Peer};

/// A little over what Linux lets a socket send by default. A longer message is dropped.
pub const MAX_DATAGRAM_LEN: usize = 256 << 10;
const MAX_STREAM_FRAME_LEN: usize = 48 << 10;
const HEADER_LEN: usize = 12;
const END: u32 = u32::MAX;
const STEPS_PER_TURN: usize = 16;
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// What a [`Pump`] needs before it can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Nothing. It has stopped only to let others have a turn.
    Nothing,
    /// One of these events. `HUP` alone asks only for the peer's close.
    For { socket: PollFlags, link: PollFlags },
    /// The connection is over, and both descriptors are to be closed.
    Finished,
}

/// How far the direction from the socket to the link has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outward {
    Open,
    /// The socket's peer has no more to say, and may still be listening.
    Ended,
    /// The link is shut down, and the far end will close it.
    Closed,
}

/// The state of one relayed connection. An idle one holds no buffer.
pub struct Pump {
    kind: Kind,
    has_credentials: bool,
    filter: Option<Filter>,
    outward: Outward,
    /// A frame for the link, and how much of it has gone.
    outgoing: (Vec<u8>, usize),
    /// What has come of a frame for the socket, and how much of its data has gone.
    incoming: (Vec<u8>, usize),
    /// The socket takes no more, so what comes for it is dropped.
    is_broken: bool,
    is_closing: bool,
}

/// Returns what may pass of a datagram.
type Filter = fn(&[u8]) -> Vec<u8>;

/// The outcome of one step in one direction: progress, or the events to wait for.
type Step = Option<[PollFlags; 2]>;
const NO_EVENT: PollFlags = PollFlags::empty();

impl Pump {
    /// A datagram socket that has `SO_PASSCRED` passes on who sent each message.
    pub fn new(kind: Kind, socket: impl AsFd) -> Self {
        Self {
            kind,
            has_credentials: kind == Kind::Datagram && sockopt::socket_passcred(socket) == Ok(true),
            filter: None,
            outward: Outward::Open,
            outgoing: Default::default(),
            incoming: Default::default(),
            is_broken: false,
            is_closing: false,
        }
    }

    /// Each datagram for the socket goes through `filter`, and is dropped if nothing is left.
    pub fn filtered(self, filter: Filter) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// Ends the connection once what the socket holds has been passed on.
    pub fn close(&mut self) {
        self.is_closing = true;
    }

    pub fn advance(&mut self, socket: BorrowedFd<'_>, link: BorrowedFd<'_>) -> Wait {
        for _ in 0..STEPS_PER_TURN {
            let inward = self.step_inward(socket, link);
            match (inward, self.step_outward(socket, link)) {
                (Ok(Some(one)), Ok(Some(other))) => {
                    return Wait::For { socket: one[0] | other[0], link: one[1] | other[1] };
                }
                (Ok(_), Ok(_)) => {}
                // What the far end sent before it went has yet to be delivered.
                (Ok(_), Err(_)) => {
                    (self.outward, self.outgoing) = (Outward::Closed, Default::default());
                }
                (Err(_), _) => return Wait::Finished,
            }
        }
        Wait::Nothing
    }

    fn step_outward(&mut self, socket: BorrowedFd<'_>, link: BorrowedFd<'_>) -> io::Result<Step> {
        let (frame, sent) = &mut self.outgoing;
        if *sent < frame.len() {
            match rustix::net::send(link, &frame[*sent..], SEND) {
                Err(Errno::AGAIN) => return Ok(Some([NO_EVENT, PollFlags::OUT])),
                len => *sent += len?,
            }
            return Ok(None);
        }
        self.outgoing = Default::default();
        let must_close = self.is_closing || self.is_broken && self.kind == Kind::Datagram;
        match self.outward {
            Outward::Open => match self.read_frame(socket) {
                Ok(Some(frame)) => self.outgoing.0 = frame,
                Err(error) if error.kind() == ErrorKind::WouldBlock && !must_close => {
                    return Ok(Some([PollFlags::IN, NO_EVENT]));
                }
                Ok(None) => {
                    (self.outgoing.0, self.outward) =
                        (header(END, Peer::NOBODY).into(), Outward::Ended);
                }
                Err(_) => (self.outward, self.is_broken) = (Outward::Ended, true),
            },
            Outward::Ended
                if self.is_broken || fd::ready_within(socket, NO_EVENT, Duration::ZERO)? =>
            {
                (self.outward, self.is_broken) = (Outward::Closed, true);
                rustix::net::shutdown(link, Shutdown::Write)?;
            }
            Outward::Ended => return Ok(Some([PollFlags::HUP, NO_EVENT])),
            Outward::Closed => return Ok(Some([NO_EVENT; 2])),
        }
        Ok(None)
    }

    /// `None` at the end of the socket's data. The frame is empty if a message was dropped.
    fn read_frame(&self, socket: BorrowedFd<'_>) -> io::Result<Option<Vec<u8>>> {
        let len = match self.kind {
            Kind::Stream => MAX_STREAM_FRAME_LEN,
            _ => {
                let flags = RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::TRUNC;
                rustix::net::recv(socket, &mut [0; 0], flags)?.1
            }
        };
        let room = len.min(MAX_DATAGRAM_LEN);
        let mut frame = Vec::with_capacity(HEADER_LEN + room);
        frame.resize(HEADER_LEN, 0);
        let mut sender = Peer::NOBODY;
        if self.has_credentials {
            frame.resize(HEADER_LEN + room, 0);
            sender = Peer::receive(socket, &mut frame[HEADER_LEN..])?.1;
        } else {
            rustix::net::recv(socket, spare_capacity(&mut frame), RecvFlags::DONTWAIT)?;
        }
        let got = u32::try_from(frame.len() - HEADER_LEN).map_err(io::Error::other)?;
        frame[..HEADER_LEN].copy_from_slice(&header(got, sender));
        match self.kind {
            Kind::Datagram if len > room => Ok(Some(Vec::new())),
            Kind::Datagram => Ok(Some(frame)),
            _ if len > room => Err(Errno::MSGSIZE.into()),
            _ => Ok((got > 0).then_some(frame)),
        }
    }

    /// An error is the end of the connection.
    fn step_inward(&mut self, socket: BorrowedFd<'_>, link: BorrowedFd<'_>) -> io::Result<Step> {
        let (frame, sent) = &mut self.incoming;
        let header = frame.first_chunk().map(parse_header);
        let data_len = header.map_or(0, |(len, _)| if len == END { 0 } else { len as usize });
        let most = if self.kind == Kind::Stream { MAX_STREAM_FRAME_LEN } else { MAX_DATAGRAM_LEN };
        if data_len > most {
            return Err(ErrorKind::InvalidData.into());
        }
        let had = frame.len();
        let Some((len, sender)) = header.filter(|_| had == HEADER_LEN + data_len) else {
            frame.resize(HEADER_LEN + data_len, 0);
            let received = rustix::net::recv(link, &mut frame[had..], RecvFlags::DONTWAIT);
            frame.truncate(had + received.map_or(0, |(len, _)| len));
            return match received {
                Err(Errno::AGAIN) => Ok(Some([NO_EVENT, PollFlags::IN])),
                Ok((0, _)) | Err(_) => Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) => Ok(None),
            };
        };
        let data = &frame[HEADER_LEN + *sent..];
        let delivered = match (self.kind, self.filter) {
            _ if self.is_broken => Ok(data.len()),
            (Kind::Datagram, _) if len == END => return Err(ErrorKind::InvalidData.into()),
            _ if len == END => {
                rustix::net::shutdown(socket, Shutdown::Write).map(|()| 0).map_err(Into::into)
            }
            (Kind::Datagram, Some(filter)) => match filter(data) {
                kept if kept.is_empty() => Ok(data.len()),
                kept => {
                    rustix::net::send(socket, &kept, SEND).map(|_| data.len()).map_err(Into::into)
                }
            },
            (Kind::Datagram, None) => sender.send(socket, data),
            _ => rustix::net::send(socket, data, SEND).map_err(Into::into),
        };
        match delivered {
            Ok(len) if len < data.len() => *sent += len,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Ok(Some([PollFlags::OUT, NO_EVENT]));
            }
            Err(error)
                if self.kind != Kind::Datagram || error.raw_os_error() != Some(libc::EMSGSIZE) =>
            {
                self.is_broken = true;
                // The peer must not take what it has got for all, nor wait for more.
                let _ = rustix::net::shutdown(socket, Shutdown::Write);
            }
            _ => self.incoming = Default::default(),
        }
        Ok(None)
    }
}

fn header(len: u32, Peer { uid, gid }: Peer) -> [u8; HEADER_LEN] {
    let mut bytes = [0; HEADER_LEN];
    bytes.copy_from_slice([len, uid, gid].map(u32::to_le_bytes).as_flattened());
    bytes
}

fn parse_header(bytes: &[u8; HEADER_LEN]) -> (u32, Peer) {
    let [len, uid, gid] = [0, 1, 2].map(|at| u32::from_le_bytes(bytes.as_chunks().0[at]));
    (len, Peer { uid, gid })
}

//! Speaks the small part of rtnetlink that copying a namespace takes.
//!
//! Messages are copied, less the attributes that we do not know, so a newer host cannot confuse us.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

pub use agentvm_sys::netlink::Attributes;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const DUMP: u16 = 0x300;
const REQUEST: u16 = 1;
const ERROR: u16 = 2;
const DONE: u16 = 3;
/// Links, and the addresses and routes of both families.
const GROUPS: u32 = 0x001 | 0x010 | 0x040 | 0x100 | 0x400;
/// The kernel fills no more than this at once.
const DUMP_BUFFER_LEN: usize = 32 << 10;

/// Begins every netlink message: Linux's `nlmsghdr`.
#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct MessageHeader {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    sender: u32,
}

/// A request, with `body` after its header.
pub fn request(kind: u16, flags: u16, body: &[u8]) -> Vec<u8> {
    let len = u32::try_from(size_of::<MessageHeader>() + body.len()).unwrap_or(u32::MAX);
    let header = MessageHeader { len, kind, flags: flags | REQUEST, sequence: 0, sender: 0 };
    [header.as_bytes(), body].concat()
}

/// A message's body: a fixed part and then attributes.
pub fn body<'a>(fixed: &[u8], attributes: impl IntoIterator<Item = (u16, &'a [u8])>) -> Vec<u8> {
    let mut body = fixed.to_vec();
    for (kind, value) in attributes {
        let Ok(len) = u16::try_from(4 + value.len()) else { continue };
        body.extend([len.to_ne_bytes(), kind.to_ne_bytes()].as_flattened());
        body.extend(value);
        body.resize(body.len().next_multiple_of(4), 0);
    }
    body
}

/// The netlink sockets that list and watch one network namespace: the one that was ours when they
/// were opened. It is readable after a change.
pub struct Namespace {
    requests: OwnedFd,
    changes: OwnedFd,
}

impl Namespace {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let open =
            || rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None);
        let namespace = Self { requests: open()?, changes: open()? };
        rustix::net::bind(&namespace.changes, &SocketAddrNetlink::new(0, GROUPS))?;
        Ok(namespace)
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.requests.as_raw_fd(), self.changes.as_raw_fd()]
    }

    /// Whether anything has changed since the last call.
    pub fn has_changed(&self) -> bool {
        let next_change = || rustix::net::recv(&self.changes, &mut [0_u8; 0], RecvFlags::DONTWAIT);
        // ENOBUFS, which says that we missed some, counts as a change too.
        let is_change = |next_change: &Result<_, _>| {
            matches!(next_change, Ok(_) | Err(rustix::io::Errno::NOBUFS))
        };
        std::iter::repeat_with(next_change).take(1024).take_while(is_change).count() > 0
    }

    /// Shows `visit` the body of each link, address or route.
    pub fn dump(&self, kind: u16, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
        rustix::net::send(&self.requests, &request(kind, DUMP, &[0; 4]), SendFlags::empty())?;
        let mut buffer = Vec::with_capacity(DUMP_BUFFER_LEN);
        loop {
            buffer.clear();
            let space = rustix::buffer::spare_capacity(&mut buffer);
            rustix::net::recv(&self.requests, space, RecvFlags::empty())?;
            let mut rest = &buffer[..];
            while let Ok((header, _)) = MessageHeader::read_from_prefix(rest) {
                let len = header.len as usize;
                let body = rest.get(size_of::<MessageHeader>()..len);
                match (header.kind, body.ok_or(io::ErrorKind::InvalidData)?) {
                    (DONE, _) => return Ok(()),
                    (ERROR, body) => {
                        let code = i32::read_from_prefix(body).map_or(0, |(code, _)| code);
                        return Err(io::Error::from_raw_os_error(-code));
                    }
                    (_, body) => visit(body),
                }
                rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(128))]

        #[test]
        fn attributes_are_read_as_written(written: Vec<(u16, Vec<u8>)>) {
            let written: Vec<_> = written.iter().map(|(kind, value)| (*kind, &value[..])).collect();
            let bytes = body(&[], written.clone());
            prop_assert_eq!(Attributes(&bytes).collect::<Vec<_>>(), written);
        }
    }
}

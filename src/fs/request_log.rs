//! Describes file requests for the `files` topic of the debug log.
//!
//! A line has names, offsets and lengths. It never has a file's contents, a link's target or an
//! extended attribute's value.

use log::Level;
use rustix::io::{Errno, Result};
use vm_memory::VolatileSlice;

use super::message::Request;
use super::name::Name;
use super::nodes::NodeId;
use super::tree::Tree;
use super::wire::{
    CopyIn, CreateIn, EntryOut, InHeader, MkdirIn, MknodIn, OpenIn, OutHeader, RenameIn, Size,
    TransferIn, opcode,
};

/// A request's description, taken before the request moves or forgets the files that it names.
pub struct LoggedRequest {
    opcode: u32,
    text: String,
}

impl LoggedRequest {
    pub fn if_enabled(tree: Option<&Tree<'_>>, buffers: &[VolatileSlice<'_>]) -> Option<Self> {
        log::log_enabled!(target: "files", Level::Debug).then(|| Self::describe(tree, buffers))?
    }

    /// This parses the request a second time, so that serving it does nothing for the log's sake.
    #[cold]
    fn describe(tree: Option<&Tree<'_>>, buffers: &[VolatileSlice<'_>]) -> Option<Self> {
        let mut request = Request::new(buffers);
        let InHeader { opcode, node, uid, pid, .. } = request.take().ok()?;
        let arguments = arguments(tree, opcode, node, &mut request);
        let arguments = arguments.unwrap_or_else(|_| format!(" {} (malformed)", path(tree, node)));
        Some(Self { opcode, text: format!("pid {pid} uid {uid} {}{arguments}", name(opcode)) })
    }

    /// Logs the request with the result in its reply. Without a reply, it is waiting for the disk.
    #[cold]
    pub fn finish(self, reply: Option<&[VolatileSlice<'_>]>) {
        let result = reply.map(|reply| result(self.opcode, Request::new(reply)));
        let is_routine = match result {
            Some(Ok(()) | Err(Errno::NODATA)) => is_frequent(self.opcode),
            // This is how the guest learns which requests it can do without.
            Some(Err(errno)) => errno == Errno::NOSYS,
            None => false,
        };
        let result = match result {
            None => "sent to the disk".into(),
            Some(Ok(())) => "ok".into(),
            Some(Err(errno)) => format!("{:?}", nix::errno::Errno::from_raw(errno.raw_os_error())),
        };
        let level = if is_routine { Level::Trace } else { Level::Debug };
        log::log!(target: "files", level, "{}: {result}", self.text);
    }
}

/// What the guest will make of a reply. A request such as `FORGET` has none, and always succeeds.
fn result(opcode: u32, mut reply: Request<'_>) -> Result<()> {
    match reply.take::<OutHeader>().map_or(0, |header| header.error.wrapping_neg()) {
        errno @ 1..4096 => Err(Errno::from_raw_os_error(errno)),
        _ if opcode == opcode::LOOKUP && reply.take::<EntryOut>()?.node == 0 => Err(Errno::NOENT),
        _ => Ok(()),
    }
}

fn arguments(
    tree: Option<&Tree<'_>>,
    opcode: u32,
    node: NodeId,
    request: &mut Request<'_>,
) -> Result<String> {
    let entry = |parent, name: Name| {
        let name = String::from_utf8_lossy(name.as_bytes());
        format!("{}/{name}", path(tree, parent).trim_end_matches('/'))
    };
    let own = path(tree, node);
    let text = match opcode {
        opcode::INIT | opcode::DESTROY | opcode::BATCH_FORGET | opcode::NOTICES => {
            return Ok(String::new());
        }
        opcode::LOOKUP | opcode::UNLINK | opcode::RMDIR | opcode::SYMLINK => {
            entry(node, request.name()?)
        }
        opcode::CREATE => {
            request.take::<CreateIn>().and(request.name()).map(|it| entry(node, it))?
        }
        opcode::MKNOD => request.take::<MknodIn>().and(request.name()).map(|it| entry(node, it))?,
        opcode::MKDIR => request.take::<MkdirIn>().and(request.name()).map(|it| entry(node, it))?,
        opcode::LINK => {
            format!("{} as {}", path(tree, request.take()?), entry(node, request.name()?))
        }
        opcode::RENAME | opcode::RENAME2 => {
            let new_parent = match opcode {
                opcode::RENAME => request.take()?,
                _ => request.take::<RenameIn>()?.new_parent,
            };
            format!("{} to {}", entry(node, request.name()?), entry(new_parent, request.name()?))
        }
        opcode::OPEN => format!("{own} (flags {:#o})", request.take::<OpenIn>()?.flags),
        opcode::READ | opcode::WRITE => {
            let TransferIn { size, offset, .. } = request.take()?;
            format!("{own} ({size} bytes at {offset})")
        }
        opcode::COPY_FILE_RANGE => {
            format!("{own} to {}", path(tree, request.take::<CopyIn>()?.target))
        }
        opcode::GETXATTR => format!("{own} {:?}", request.take::<Size>().and(request.string())?),
        _ => own,
    };
    Ok(format!(" {text}"))
}

fn path(tree: Option<&Tree<'_>>, node: NodeId) -> String {
    let known = tree.filter(|tree| tree.nodes.get(node).is_ok());
    let path = known.and_then(|tree| tree.path_in_view(node).ok());
    path.map_or_else(|| format!("<node {node}>"), |path| format!("/{path}"))
}

/// Whether a busy guest sends so many of these that a success is logged only at the trace level.
fn is_frequent(request: u32) -> bool {
    use opcode::*;
    matches!(
        request,
        BATCH_FORGET
            | FORGET
            | GETATTR
            | GETXATTR
            | LISTXATTR
            | LSEEK
            | NOTICES
            | READ
            | RELEASE
            | WRITE
    )
}

fn name(request: u32) -> String {
    macro_rules! names {
        ($($name:ident)*) => {
            match request {
                opcode::RENAME2 => "rename".into(),
                $(opcode::$name => stringify!($name).to_ascii_lowercase(),)*
                other => format!("opcode {other}"),
            }
        };
    }
    names!(
        LOOKUP FORGET GETATTR SETATTR READLINK SYMLINK MKNOD MKDIR UNLINK RMDIR RENAME LINK OPEN
        READ WRITE STATFS RELEASE FSYNC SETXATTR GETXATTR LISTXATTR REMOVEXATTR INIT FSYNCDIR
        GETLK SETLK CREATE DESTROY BATCH_FORGET FALLOCATE READDIRPLUS LSEEK COPY_FILE_RANGE
        SYNCFS TMPFILE NOTICES
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::IntoBytes;

    use super::*;

    fn describe(opcode: u32, body: &[u8]) -> String {
        let header = InHeader { opcode, node: 9, uid: 5, pid: 6, ..InHeader::default() };
        let mut bytes = [header.as_bytes(), body].concat();
        LoggedRequest::describe(None, &[bytes.as_mut_slice().into()]).unwrap().text
    }

    #[test]
    fn contents_and_targets_are_left_out() {
        let write = TransferIn { size: 7, offset: 3, ..TransferIn::default() };
        let text = describe(opcode::WRITE, &[write.as_bytes(), b"private"].concat());
        assert_eq!(text, "pid 6 uid 5 write <node 9> (7 bytes at 3)");
        assert_eq!(describe(opcode::SYMLINK, b"a\0private\0"), "pid 6 uid 5 symlink <node 9>/a");
        assert_eq!(describe(opcode::LOOKUP, b"../a\0"), "pid 6 uid 5 lookup <node 9> (malformed)");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_request_and_reply_can_be_described(
            opcode in 0..60u32,
            mut body in prop::collection::vec(any::<u8>(), 0..200),
        ) {
            prop_assert!(describe(opcode, &body).starts_with("pid 6 uid 5 "));
            let buffers = [body.as_mut_slice().into()];
            let errno = result(opcode, Request::new(&buffers)).err().map_or(1, Errno::raw_os_error);
            prop_assert!((1..4096).contains(&errno));
        }
    }
}

//! Takes each request to the operation that answers it.

use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};
use vm_memory::VolatileSlice;

use super::message::{Reply, Request};
use super::name::Name;
use super::ops::{Deferred, Session};
use super::request_log::LoggedRequest;
use super::wire::{Additions, ForgetOne, InHeader, RenameIn, opcode};

/// How far a thread has come with a request.
pub enum Answer {
    /// The reply is written, and has this length.
    Done(u32),
    /// `subject` names the request's file to the user, should the work never end.
    Deferred { work: Deferred, subject: String },
}

/// `header` was read from the start of `request` before, since the guest may change it there.
pub fn answer(
    mut session: Session<'_>,
    header: &InHeader,
    request: &[VolatileSlice<'_>],
    reply: &[VolatileSlice<'_>],
) -> Answer {
    let logged = LoggedRequest::if_enabled(Some(&session.tree), request);
    let (mut body, mut output) = (Request::new(request), Reply::new(reply));
    let result =
        body.take::<InHeader>().and_then(|_| serve(&mut session, header, body, &mut output));
    let answer = match session.deferred.take() {
        Some(work) => Answer::Deferred { work, subject: subject(&session, header, request) },
        None => Answer::Done(output.finish(header.unique, result)),
    };
    if let Some(logged) = logged {
        logged.finish(matches!(answer, Answer::Done(_)).then_some(reply));
    }
    answer
}

fn serve(
    session: &mut Session<'_>,
    header: &InHeader,
    mut request: Request<'_>,
    reply: &mut Reply<'_>,
) -> Result<()> {
    let changes_files = changes_files(header.opcode);
    if let Some(mount) =
        session.tree.remote_mount(header.node).filter(|_| concerns_node(header.opcode))
    {
        if session.tree.worker_of.is_none() {
            session.deferred = Some(Deferred::Request(mount));
            return Ok(());
        }
        let is_recorded = changes_files && !session.connection.recorder.is_idle();
        if is_recorded || session.tree.covers_node(header.node) {
            session.tree.probe(header.node);
        }
    }

    let is_ambiguous = changes_files && session.tree.watches.confuses_own_changes();
    if is_ambiguous {
        session.collect_events();
    }
    let result = dispatch(session, header, &mut request, reply);
    if result == Err(Errno::STALE) {
        let opens = matches!(header.opcode, opcode::OPEN | opcode::CREATE);
        session.tree.retries.begin(header.pid, opens.then_some(header.node));
    }
    if header.opcode == opcode::LOOKUP {
        session.deferred = session.tree.wanted_worker.map(Deferred::Request);
    }
    let mut own = Vec::new();
    if is_ambiguous {
        own = session.names_touched(header.node, request.into_names());
        session.notifications().collect_events(&mut session.tree, Some(&own));
    }
    session.clear_backlog(&own);
    if session.deferred.is_none() {
        reply.news = session.news(header.opcode, result.is_ok());
    }

    let mut notifications = session.notifications();
    notifications.check_node_count(&session.tree);
    notifications.wake_guest();
    result
}

fn subject(session: &Session<'_>, header: &InHeader, request: &[VolatileSlice<'_>]) -> String {
    let path = session.tree.path_in_view(header.node).unwrap_or_default();
    let mut request = Request::new(request);
    let name: Option<Name> = match header.opcode {
        opcode::SYNCFS => return "a sync of all mounts".into(),
        opcode::LOOKUP => request.take::<InHeader>().and_then(|_| request.name()).ok(),
        _ => None,
    };
    format!("/{}", name.and_then(|name| path.join(name.as_bytes()).ok()).unwrap_or(path))
}

fn dispatch(
    session: &mut Session<'_>,
    header: &InHeader,
    request: &mut Request<'_>,
    reply: &mut Reply<'_>,
) -> Result<()> {
    let node = header.node;
    if uses_file(header.opcode) {
        session.tree.check_visible(node)?;
    }
    match header.opcode {
        opcode::LOOKUP => reply.put(&session.look_up(header, &request.name()?)?),
        opcode::FORGET => request.take().map(|lookups| session.forget(node, lookups)),
        opcode::BATCH_FORGET => session.forget_many(request),
        opcode::READDIRPLUS => session.list(node, request.take()?, reply),
        opcode::READLINK => session.read_link(node, reply),
        opcode::GETATTR => reply.put(&session.attributes(node)?),
        opcode::SETATTR => reply.put(&session.set_attributes(node, request.take()?)?),
        opcode::STATFS => reply.put(&session.file_system_status(node)?),

        opcode::CREATE => session.create(header, request.take()?, &request.name()?, reply),
        opcode::TMPFILE => session.create_nameless(header, request.take()?, reply),
        opcode::MKNOD => {
            reply.put(&session.make_node(header, request.take()?, &request.name()?)?)
        }
        opcode::MKDIR => {
            reply.put(&session.make_directory(header, request.take()?, &request.name()?)?)
        }
        opcode::SYMLINK => {
            reply.put(&session.make_symlink(header, &request.name()?, &request.string()?)?)
        }
        opcode::LINK => reply.put(&session.link(request.take()?, node, &request.name()?)?),
        opcode::UNLINK => {
            let name = request.name()?;
            let has_forget = session.connection.additions >= Additions::Current;
            match has_forget.then(|| request.take::<ForgetOne>().ok()).flatten() {
                Some(unused) if unused.node != 0 => session.remove_unused(node, &name, unused),
                _ => session.remove(node, &name, AtFlags::empty()),
            }
        }
        opcode::RMDIR => session.remove(node, &request.name()?, AtFlags::REMOVEDIR),
        opcode::RENAME => {
            let rename = RenameIn { new_parent: request.take()?, ..RenameIn::default() };
            session.rename(node, rename, &request.name()?, &request.name()?)
        }
        opcode::RENAME2 => {
            session.rename(node, request.take()?, &request.name()?, &request.name()?)
        }

        opcode::OPEN => reply.put(&session.open(header, request.take()?)?),
        opcode::RELEASE => session.release(node),
        opcode::READ => session.read(node, request.take()?, reply),
        opcode::WRITE => session.write(header, request.take()?, request, reply),
        opcode::FALLOCATE => session.allocate(header, request.take()?),
        opcode::LSEEK => reply.put(&session.seek(node, request.take()?)?),
        opcode::COPY_FILE_RANGE => reply.put(&session.copy(header, request.take()?)?),
        opcode::FSYNC | opcode::FSYNCDIR => session.sync(node, request.take()?),
        opcode::SYNCFS => session.sync_all(header),

        opcode::GETXATTR => session.get_xattr(node, request.take()?, &request.string()?, reply),
        opcode::LISTXATTR => session.list_xattrs(node, request.take()?, reply),
        opcode::SETXATTR => session.set_xattr(node, request),
        opcode::REMOVEXATTR => session.remove_xattr(node, &request.string()?),

        opcode::GETLK => reply.put(&session.test_lock(node, request.take()?)?),
        opcode::SETLK => reply.put(&session.set_lock(node, request.take()?)?),
        opcode::NOTICES => session.deliver_notifications(request.take()?, reply),

        // Among these are OPENDIR and FLUSH. The guest stops sending them, which saves round trips.
        _ => Err(Errno::NOSYS),
    }
}

/// Whether the request reads or changes its node, and does not merely let go of it.
fn uses_file(request: u32) -> bool {
    use opcode::{FSYNC, FSYNCDIR, RELEASE, SETLK};
    concerns_node(request) && ![FSYNC, FSYNCDIR, RELEASE, SETLK].contains(&request)
}

/// Whether a watch may report what the request does.
fn changes_files(request: u32) -> bool {
    use opcode::{
        FSYNC, FSYNCDIR, GETATTR, GETXATTR, LISTXATTR, LOOKUP, LSEEK, READ, READDIRPLUS, READLINK,
        STATFS,
    };
    let reads = [GETATTR, GETXATTR, LISTXATTR, LOOKUP, LSEEK, READ, READDIRPLUS, READLINK, STATFS];
    concerns_node(request) && !reads.contains(&request) && ![FSYNC, FSYNCDIR].contains(&request)
}

/// Whether the request may make a call to the file system of the node in its header.
fn concerns_node(request: u32) -> bool {
    use opcode::{BATCH_FORGET, FORGET, NOTICES, SYNCFS};
    ![BATCH_FORGET, FORGET, NOTICES, SYNCFS].contains(&request)
}

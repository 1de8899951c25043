//! Takes each request to the operation that answers it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll;
use rustix::fs::AtFlags;
use rustix::io::{Errno, Result};

use vm_memory::VolatileSlice;

use super::locks::Locks;
use super::message::{Reply, Request};
use super::notifications::NotificationQueue;
use super::ops::{MAX_TRANSFER, Session, SyncJob};
use super::owner::Owner;
use super::placeholder::ReviewSource;
use super::request_log::LoggedRequest;
use super::state::State;
use super::tree::{Tree, TreeConfig};
use super::watch::Watches;
use super::wire::{self, Additions, InHeader, InitIn, InitOut, RenameIn, feature, opcode};
use super::{ChangeRecorder, Share, ShareOptions};

const FEATURES: u64 = feature::ASYNC_DIO
    | feature::AUTO_INVAL_DATA
    | feature::BIG_WRITES
    | feature::CACHE_SYMLINKS
    | feature::DO_READDIRPLUS
    | feature::DONT_MASK
    | feature::INIT_EXT
    | feature::MAX_PAGES
    | feature::PARALLEL_DIROPS
    | feature::POSIX_ACL
    | feature::SETXATTR_EXT;
/// Without the patch, a guest could neither wait for a host lock nor be killed while it does.
const PATCHED_FEATURES: u64 =
    feature::BIRTH | feature::FLOCK_LOCKS | feature::PATCHED | feature::POSIX_LOCKS;

/// The result of handling a request: a finished reply, or a job that is still to run.
pub enum Outcome {
    /// The reply is written, and has this length.
    Done(u32),
    /// The request waits for the disk, which need not hold up others.
    Slow(SyncJob),
}

/// The FUSE server for one sandbox's files. It parses each request and passes it to the session.
pub struct Server {
    tree_config: Arc<TreeConfig>,
    events: Arc<OwnedFd>,
    notifications: NotificationQueue,
    recorder: ChangeRecorder,
    /// Present while the guest has the share mounted.
    session: Option<Session>,
}

impl Server {
    /// The process must have been through [`prepare_process`](super::prepare_process).
    pub fn new(share: Share) -> io::Result<Self> {
        let ShareOptions { hidden, reviewed, undo_log } = share.share_options;
        let locate = |mount| ReviewSource::locate(share.root.as_fd(), mount);
        let reviewed = reviewed.into_iter().map(locate).collect::<Result<_>>()?;
        let recorder = ChangeRecorder::default();
        recorder.record(undo_log)?;
        let root = Arc::new(share.root);
        Ok(Self {
            tree_config: Arc::new(TreeConfig {
                root,
                own_descriptors: share.own_descriptors,
                hidden,
                reviewed,
            }),
            recorder,
            events: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            notifications: NotificationQueue::new(share.service),
            session: None,
        })
    }

    pub fn recorder(&self) -> ChangeRecorder {
        self.recorder.clone()
    }

    /// Answers the request in one descriptor chain's readable buffers, in its writable ones.
    pub fn handle(
        &mut self,
        request: &[VolatileSlice<'_>],
        reply: &[VolatileSlice<'_>],
    ) -> Outcome {
        if !log::log_enabled!(target: "files", log::Level::Debug) {
            return self.answer(request, reply);
        }
        let logged = LoggedRequest::describe(self.session.as_ref().map(|it| &it.tree), request);
        let outcome = self.answer(request, reply);
        if let Some(logged) = logged {
            logged.finish(matches!(outcome, Outcome::Done(_)).then_some(reply));
        }
        outcome
    }

    fn answer(&mut self, request: &[VolatileSlice<'_>], reply: &[VolatileSlice<'_>]) -> Outcome {
        let (mut request, mut reply) = (Request::new(request), Reply::new(reply));
        let Ok(header) = request.take::<InHeader>() else { return Outcome::Done(0) };
        let result = match (header.opcode, &mut self.session) {
            (opcode::INIT, _) => request.take().and_then(|init| reply.put(&self.mount(init)?)),
            (opcode::DESTROY, session) => {
                *session = None;
                Ok(())
            }
            (_, None) => Err(Errno::IO),
            (opcode::FSYNC | opcode::FSYNCDIR | opcode::SYNCFS, Some(session)) => {
                match session.sync(&header, &mut request) {
                    Ok(job) => return Outcome::Slow(job),
                    Err(errno) => Err(errno),
                }
            }
            (_, Some(session)) => {
                let notifications = &mut self.notifications;
                let is_ambiguous =
                    changes_files(header.opcode) && session.tree.watches.confuses_own_changes();
                if is_ambiguous {
                    notifications.collect_events(&mut session.tree, None);
                }
                let result = dispatch(session, notifications, &header, &mut request, &mut reply);
                if result == Err(Errno::STALE) {
                    let opens = matches!(header.opcode, opcode::OPEN | opcode::CREATE);
                    session.tree.retries.begin(header.pid, opens.then_some(header.node));
                }
                if is_ambiguous {
                    let own = session.names_touched(header.node, request.into_names());
                    notifications.collect_events(&mut session.tree, Some(&own));
                }
                notifications.check_node_count(&session.tree);
                notifications.wake_guest();
                result
            }
        };
        Outcome::Done(reply.finish(header.unique, result))
    }

    /// Does the background work. To be called whenever the server's descriptor is readable.
    pub fn poll(&mut self) {
        if let Some(session) = &mut self.session {
            let has_host_changes = self.notifications.collect_events(&mut session.tree, None);
            session.tree.watches.throttle(has_host_changes);
            self.notifications.wake_guest();
        }
    }

    pub fn save(&mut self) -> io::Result<State> {
        State::of(self.session.as_mut())
    }

    pub fn restore(&mut self, state: State) -> io::Result<()> {
        self.session = None;
        self.session = state.resume(|additions| self.start_session(additions))?;
        if self.session.is_some() {
            self.notifications.expire_all();
            self.notifications.wake_guest();
        }
        Ok(())
    }

    fn mount(&mut self, init: InitIn) -> Result<InitOut> {
        if init.major != wire::MAJOR || init.minor < wire::MINOR {
            return Err(Errno::PROTO);
        }
        let offered = u64::from(init.flags2) << 32 | u64::from(init.flags);
        let is_patched = offered & feature::PATCHED != 0;
        let agreed = offered & if is_patched { FEATURES | PATCHED_FEATURES } else { FEATURES };
        self.session = None;
        self.session = Some(self.start_session(Additions::among(agreed))?);
        let [flags, flags2]: [u32; 2] = zerocopy::transmute!(agreed);
        Ok(InitOut {
            major: wire::MAJOR,
            minor: wire::MINOR,
            max_readahead: init.max_readahead,
            flags,
            flags2,
            max_background: 64,
            congestion_threshold: 48,
            max_write: MAX_TRANSFER,
            time_granularity: 1,
            max_pages: u16::try_from(MAX_TRANSFER / 4096).unwrap_or(u16::MAX),
            ..InitOut::default()
        })
    }

    fn start_session(&mut self, additions: Additions) -> Result<Session> {
        let is_patched = additions >= Additions::Patched;
        self.notifications.reset(is_patched);
        let watches = Watches::new(self.events.clone(), is_patched)?;
        Ok(Session {
            tree: Tree::new(self.tree_config.clone(), watches)?,
            locks: Locks::default(),
            server: Owner::of_process(),
            recorder: self.recorder.clone(),
            additions,
            has_short_timeouts: false,
        })
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

fn dispatch(
    session: &mut Session,
    notifications: &mut NotificationQueue,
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
        opcode::UNLINK => session.remove(node, &request.name()?, AtFlags::empty()),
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
        opcode::WRITE => {
            reply.put(&session.write(header, request.take()?, request, notifications)?)
        }
        opcode::FALLOCATE => session.allocate(header, request.take()?),
        opcode::LSEEK => reply.put(&session.seek(node, request.take()?)?),
        opcode::COPY_FILE_RANGE => reply.put(&session.copy(header, request.take()?)?),

        opcode::GETXATTR => session.get_xattr(node, request.take()?, &request.string()?, reply),
        opcode::LISTXATTR => session.list_xattrs(node, request.take()?, reply),
        opcode::SETXATTR => session.set_xattr(node, request),
        opcode::REMOVEXATTR => session.remove_xattr(node, &request.string()?),

        opcode::GETLK => reply.put(&session.test_lock(node, request.take()?)?),
        opcode::SETLK => reply.put(&session.set_lock(node, request.take()?, notifications)?),
        opcode::NOTICES => session.deliver_notifications(request.take()?, notifications, reply),

        // Among these are OPENDIR and FLUSH. The guest stops sending them, which saves round trips.
        _ => Err(Errno::NOSYS),
    }
}

/// Whether the request reads or changes its node, and does not merely let go of it.
fn uses_file(request: u32) -> bool {
    use opcode::{BATCH_FORGET, FORGET, NOTICES, RELEASE, SETLK};
    ![BATCH_FORGET, FORGET, NOTICES, RELEASE, SETLK].contains(&request)
}

/// Whether a watch may report what the request does.
fn changes_files(request: u32) -> bool {
    use opcode::{
        BATCH_FORGET, FORGET, GETATTR, GETXATTR, LISTXATTR, LOOKUP, LSEEK, NOTICES, READ,
        READDIRPLUS, READLINK, STATFS,
    };
    let reads = [GETATTR, GETXATTR, LISTXATTR, LOOKUP, LSEEK, READ, READDIRPLUS, READLINK, STATFS];
    !reads.contains(&request) && ![BATCH_FORGET, FORGET, NOTICES].contains(&request)
}

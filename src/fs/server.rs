//! Begins, saves and ends the guest's connection to the file server, and passes requests on to it.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use rustix::event::epoll;
use rustix::io::{Errno, Result};
use vm_memory::VolatileSlice;

use super::job::{Accepted, BacklogJob, Outcome};
use super::message::{Reply, Request};
use super::notifications::NotificationQueue;
use super::ops::{Connection, MAX_TRANSFER};
use super::owner::Owner;
use super::pending::PendingRequests;
use super::placeholder::ReviewSource;
use super::request_log::LoggedRequest;
use super::state::State;
use super::tree::{MountPoint, Tables, TreeConfig};
use super::watch::Watches;
use super::wire::{self, Additions, InHeader, InitIn, InitOut, feature, opcode};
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
const PATCHED_FEATURES: u64 = feature::BIRTH
    | feature::CURRENT
    | feature::FLOCK_LOCKS
    | feature::PATCHED
    | feature::POSIX_LOCKS;

/// The FUSE server for one sandbox's files.
pub struct Server {
    tree_config: Arc<TreeConfig>,
    events: Arc<OwnedFd>,
    service: Arc<UnixStream>,
    pending: PendingRequests,
    recorder: ChangeRecorder,
    /// Present while the guest has the share mounted.
    connection: Option<Arc<Connection>>,
}

impl Server {
    /// The process must have been through [`prepare_process`](super::prepare_process).
    pub fn new(share: Share) -> io::Result<Self> {
        let ShareOptions { hidden, reviewed, mount_points, undo_log, sockets } =
            share.share_options;
        let sockets = sockets.locate(share.root.as_fd())?;
        let locate = |mount| ReviewSource::locate(share.root.as_fd(), mount);
        let reviewed = reviewed.into_iter().map(locate).collect::<Result<_>>()?;
        let locate = |paths| MountPoint::locate(share.root.as_fd(), paths);
        let mount_points = mount_points.into_iter().map(locate).collect::<Result<_>>()?;
        let recorder = ChangeRecorder::default();
        recorder.record(undo_log)?;
        let root = Arc::new(share.root);
        Ok(Self {
            tree_config: Arc::new(TreeConfig {
                root,
                own_descriptors: Arc::new(share.own_descriptors),
                hidden,
                reviewed,
                sockets,
                mount_points,
            }),
            recorder,
            events: Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            service: Arc::new(share.service),
            pending: PendingRequests::default(),
            connection: None,
        })
    }

    pub fn recorder(&self) -> ChangeRecorder {
        self.recorder.clone()
    }

    pub fn pending_requests(&self) -> PendingRequests {
        self.pending.clone()
    }

    /// Answers the request in one descriptor chain's readable buffers, in its writable ones.
    pub fn handle(
        &mut self,
        request: &[VolatileSlice<'_>],
        reply: &[VolatileSlice<'_>],
    ) -> Outcome {
        match self.accept(request, reply) {
            ControlFlow::Continue(accepted) => accepted.answer(request, reply),
            ControlFlow::Break(len) => Outcome::Done(len),
        }
    }

    /// The first half of [`Server::handle`], for a caller that does the second without the server.
    /// A request to mount or unmount ends here, with its reply's length.
    pub fn accept(
        &mut self,
        request: &[VolatileSlice<'_>],
        reply: &[VolatileSlice<'_>],
    ) -> ControlFlow<u32, Accepted> {
        let (mut body, mut output) = (Request::new(request), Reply::new(reply));
        let Ok(header) = body.take::<InHeader>() else { return ControlFlow::Break(0) };
        let result = match (header.opcode, self.connection.as_ref()) {
            (opcode::INIT, _) => body.take().and_then(|init| output.put(&self.mount(init)?)),
            (opcode::DESTROY, _) => self.unmount(),
            (_, None) => Err(Errno::IO),
            (_, Some(connection)) => {
                return ControlFlow::Continue(Accepted { connection: connection.clone(), header });
            }
        };
        let len = output.finish(header.unique, result);
        if let Some(logged) = LoggedRequest::if_enabled(None, request) {
            logged.finish(Some(reply));
        }
        ControlFlow::Break(len)
    }

    /// Does the background work. To be called whenever the server's descriptor is readable.
    pub fn poll(&mut self) {
        if let Some(connection) = &self.connection {
            let mut session = connection.session(None);
            let has_host_changes = session.collect_events();
            session.tree.watches.throttle(has_host_changes);
            session.notifications().wake_guest();
        }
    }

    /// The jobs that requests, polls and other jobs have left behind since the last call.
    pub fn backlog_jobs(&mut self) -> Vec<BacklogJob> {
        let Some(connection) = &self.connection else { return Vec::new() };
        let mounts = connection.session(None).tree.schedule_backlogs();
        mounts
            .into_iter()
            .map(|mount| BacklogJob { connection: connection.clone(), mount })
            .collect()
    }

    pub fn save(&mut self) -> io::Result<State> {
        State::of(self.connection.as_deref())
    }

    pub fn restore(&mut self, state: State) -> io::Result<()> {
        self.unmount()?;
        self.connection = state.resume(|additions| self.connect(additions))?.map(Arc::new);
        if let Some(connection) = &self.connection {
            let mut notifications = connection.session(None).notifications();
            notifications.expire_all();
            notifications.wake_guest();
        }
        Ok(())
    }

    /// Fails while a job has the connection, or a guest could make the server keep many.
    fn unmount(&mut self) -> Result<()> {
        self.connection.take_if(|connection| Arc::strong_count(connection) == 1);
        if self.connection.is_none() { Ok(()) } else { Err(Errno::BUSY) }
    }

    fn mount(&mut self, init: InitIn) -> Result<InitOut> {
        if init.major != wire::MAJOR || init.minor < wire::MINOR {
            return Err(Errno::PROTO);
        }
        let offered = u64::from(init.flags2) << 32 | u64::from(init.flags);
        let is_patched = offered & feature::PATCHED != 0;
        let agreed = offered & if is_patched { FEATURES | PATCHED_FEATURES } else { FEATURES };
        self.unmount()?;
        self.connection = Some(Arc::new(self.connect(Additions::among(agreed))?));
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

    fn connect(&self, additions: Additions) -> Result<Connection> {
        let is_patched = additions >= Additions::Patched;
        let watches = Watches::new(self.events.clone(), is_patched)?;
        let connection = Connection {
            tables: Mutex::new(Tables::new(self.tree_config.clone(), watches)?),
            locks: Mutex::default(),
            notifications: Mutex::new(NotificationQueue::new(self.service.clone(), is_patched)),
            server: Owner::of_process(),
            recorder: self.recorder.clone(),
            pending: self.pending.clone(),
            additions,
            has_short_timeouts: false.into(),
            requests_to_check: 0.into(),
        };
        connection.session(None).tree.watch_root()?;
        Ok(connection)
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

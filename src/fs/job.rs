//! Turns what a request cannot do without waiting into a job for another thread.

use std::sync::Arc;

use vm_memory::VolatileSlice;

use super::dispatch::{self, Answer};
use super::message::Reply;
use super::ops::{Connection, Deferred};
use super::pending::{DISK_TIMEOUT, PendingRequest, REMOTE_TIMEOUT};
use super::pool::Queue;
use super::status::MountId;
use super::wire::InHeader;

/// The result of handling a request: a finished reply, or a job that is still to run.
pub enum Outcome {
    /// The reply is written, and has this length.
    Done(u32),
    /// The request may wait for the host, which need not hold up others.
    Slow(Box<Job>),
}

/// A request that any thread can answer, while others answer theirs.
pub struct Accepted {
    pub(super) connection: Arc<Connection>,
    pub(super) header: InHeader,
}

/// The rest of a request. It must run within the limit of its [queue](Job::queue).
pub struct Job {
    connection: Arc<Connection>,
    header: InHeader,
    work: Deferred,
    pending: PendingRequest,
}

/// What a remote mount's worker has to do besides requests.
pub struct BacklogJob {
    pub(super) connection: Arc<Connection>,
    pub(super) mount: MountId,
}

/// Answers a request as far as this thread can. A job that leads to another passes on `pending`.
fn answer(
    connection: &Arc<Connection>,
    header: InHeader,
    worker: Option<(MountId, PendingRequest)>,
    request: &[VolatileSlice<'_>],
    reply: &[VolatileSlice<'_>],
) -> Outcome {
    let (worker_of, pending) = worker.unzip();
    match dispatch::answer(connection.session(worker_of), &header, request, reply) {
        Answer::Done(len) => Outcome::Done(len),
        Answer::Deferred { work, subject } => {
            let timeout =
                if matches!(work, Deferred::Request(_)) { REMOTE_TIMEOUT } else { DISK_TIMEOUT };
            let pending = pending.unwrap_or_else(|| connection.pending.add(subject, timeout));
            Outcome::Slow(Box::new(Job { connection: connection.clone(), header, work, pending }))
        }
    }
}

impl Accepted {
    /// Takes the buffers that the request was accepted with.
    pub fn answer(self, request: &[VolatileSlice<'_>], reply: &[VolatileSlice<'_>]) -> Outcome {
        answer(&self.connection, self.header, None, request, reply)
    }
}

impl Job {
    pub fn queue(&self) -> Queue {
        match self.work {
            Deferred::Request(mount) => Queue::Requests(mount),
            Deferred::Read(mount, _) | Deferred::Sync(mount, _) => Queue::Transfers(mount),
            Deferred::SyncAll(_) => Queue::SyncAll,
        }
    }

    /// Takes the buffers that the request was first handled with.
    pub fn run(self, request: &[VolatileSlice<'_>], buffers: &[VolatileSlice<'_>]) -> Outcome {
        let Self { connection, header, work, pending } = self;
        let mut reply = Reply::new(buffers);
        let result = match work {
            Deferred::Request(mount) => {
                return answer(&connection, header, Some((mount, pending)), request, buffers);
            }
            Deferred::Read(_, job) => job.run(&mut reply),
            Deferred::Sync(_, job) | Deferred::SyncAll(job) => job.run(),
        };
        Outcome::Done(reply.finish(header.unique, result))
    }
}

impl Outcome {
    /// Runs any jobs on this thread, for a caller that has no other. Returns the reply's length.
    pub fn wait(mut self, request: &[VolatileSlice<'_>], reply: &[VolatileSlice<'_>]) -> u32 {
        loop {
            match self {
                Self::Done(len) => return len,
                Self::Slow(job) => self = job.run(request, reply),
            }
        }
    }
}

impl BacklogJob {
    pub fn queue(&self) -> Queue {
        Queue::Requests(self.mount)
    }

    pub fn run(self) {
        let mut session = self.connection.session(Some(self.mount));
        session.clear_backlog(&[]);
        session.notifications().wake_guest();
    }
}

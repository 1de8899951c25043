//! virtio-fs: hands each request's buffers to the file server.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, bail};
use rustix::event::EventfdFlags;
use rustix::event::epoll::EventFlags;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::{Chain, Device, DeviceState, Layout, Ring, Wake, Watcher};
use crate::fs::{Outcome, Server, SyncJob};

/// Past this many unfinished flushes, the guest waits for each.
const MAX_SLOW: usize = 256;
/// A flush's reply is a bare header.
const MAX_SLOW_REPLY: usize = 64;

/// The virtio-fs device, which passes the guest's requests to the file server.
pub struct Files {
    server: Server,
    /// A guest that has sent nothing can be restored on any tree, as a template must be.
    is_in_use: bool,
    /// An eventfd that is signalled when a slow job ends.
    job_done: Arc<OwnedFd>,
    /// Started by the first slow job.
    worker: Option<Worker>,
    /// The chains of the worker's jobs, in order, each with its queue's number.
    slow: VecDeque<(usize, Chain)>,
}

/// A thread for requests that wait for the disk, so that they stall no vCPU and no other request.
struct Worker {
    jobs: mpsc::Sender<SyncJob>,
    replies: mpsc::Receiver<Vec<u8>>,
}

impl Files {
    /// One for urgent requests, and one for the rest.
    pub const QUEUES: [u16; 2] = [1024, 1024];

    pub fn new(server: Server, watcher: &Watcher) -> io::Result<Self> {
        let job_done = Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?);
        watcher.add(&server, EventFlags::IN)?;
        watcher.add_eventfd(&job_done)?;
        Ok(Self { server, is_in_use: false, job_done, worker: None, slow: VecDeque::new() })
    }

    fn answer(&mut self, queue: usize, ring: &mut Ring, chain: Chain) -> Result<()> {
        self.is_in_use = true;
        let reply = chain.writable.all();
        let len = match self.server.handle(&chain.readable.all(), &reply) {
            Outcome::Done(len) => len,
            Outcome::Slow(job) if self.slow.len() == MAX_SLOW => job.run(&reply),
            Outcome::Slow(job) => {
                let worker = match &mut self.worker {
                    Some(worker) => worker,
                    none => none.insert(Worker::start(self.job_done.clone())?),
                };
                self.slow.push_back((queue, chain));
                return worker.jobs.send(job).ok().context("the flushing thread has ended");
            }
        };
        ring.complete(chain, len as usize)
    }

    /// Completes slow requests for as long as `next` gives replies.
    fn collect(
        &mut self,
        rings: &mut [Ring],
        next: impl Fn(&mpsc::Receiver<Vec<u8>>) -> Option<Vec<u8>>,
    ) -> Result<()> {
        while !self.slow.is_empty()
            && let Some(reply) = self.worker.as_ref().and_then(|worker| next(&worker.replies))
            && let Some((queue, chain)) = self.slow.pop_front()
        {
            chain.writable.write(&reply)?;
            rings[queue].complete(chain, reply.len())?;
        }
        Ok(())
    }
}

impl Worker {
    fn start(job_done: Arc<OwnedFd>) -> io::Result<Self> {
        let (jobs, queued) = mpsc::channel::<SyncJob>();
        let (done, replies) = mpsc::channel();
        std::thread::Builder::new().name("flush".into()).spawn(move || {
            for job in queued {
                let mut reply = vec![0; MAX_SLOW_REPLY];
                let len = job.run(&[reply.as_mut_slice().into()]);
                reply.truncate(len as usize);
                // Either fails only once the device has gone.
                let _ = done.send(reply);
                let _ = rustix::io::write(&job_done, &1u64.to_ne_bytes());
            }
        })?;
        Ok(Self { jobs, replies })
    }
}

impl Device for Files {
    fn layout(&self) -> Layout {
        // The tag, padded, and then the number of ordinary queues.
        let mut config = agentvm_protocol::FS_TAG.as_bytes().to_vec();
        config.resize(36, 0);
        config.extend(1u32.to_le_bytes());
        Layout { id: VIRTIO_ID_FS, features: 0, queues: &Self::QUEUES, config }
    }

    fn serve(&mut self, wake: Wake, rings: &mut [Ring]) -> Result<()> {
        if wake == Wake::Host {
            self.server.poll();
            return self.collect(rings, |replies| replies.try_recv().ok());
        }
        for (queue, ring) in rings.iter_mut().enumerate() {
            while let Some(chain) = ring.take()? {
                self.answer(queue, ring, chain)?;
            }
        }
        Ok(())
    }

    fn drain(&mut self, rings: &mut [Ring]) -> Result<()> {
        self.collect(rings, |replies| replies.recv().ok())
    }

    fn save(&mut self) -> Result<DeviceState> {
        if !self.is_in_use {
            return Ok(DeviceState::Fresh);
        }
        Ok(DeviceState::Files(Box::new(self.server.save().context("save the open files")?)))
    }

    fn restore(&mut self, state: DeviceState) -> Result<()> {
        match state {
            DeviceState::Fresh => Ok(()),
            DeviceState::Files(state) => {
                self.is_in_use = true;
                self.server.restore(*state).context("restore the open files")
            }
            DeviceState::Console(_) => bail!("the state is another device's"),
        }
    }
}

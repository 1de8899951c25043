//! virtio-fs: hands each request's buffers to the file server.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::EventfdFlags;
use rustix::event::epoll::EventFlags;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;

use super::{Chain, Device, DeviceState, Layout, Ring, Wake, Watcher, Work};
use crate::fs::{Accepted, Job, Outcome, Pool, Server};

/// The virtio-fs device, which passes the guest's requests to the file server.
pub struct Files {
    server: Server,
    /// A guest that has sent nothing can be restored on any tree, as a template must be.
    is_in_use: bool,
    workers: Workers,
    finished: mpsc::Receiver<Finished>,
    /// How many chains other threads have.
    unfinished: usize,
}

/// Runs the requests that may wait for the host, so that they stall no vCPU and no other request.
#[derive(Clone)]
struct Workers {
    pool: Pool,
    finished: mpsc::Sender<Finished>,
    /// An eventfd that wakes the device.
    wake: Arc<OwnedFd>,
}

/// A request that has been taken from a ring, and is yet to be answered.
struct Taken {
    request: Accepted,
    ring: usize,
    chain: Chain,
}

/// A request whose reply has been written.
struct Finished {
    ring: usize,
    chain: Chain,
    len: u32,
}

impl Files {
    /// One for urgent requests, and one for the rest.
    pub const QUEUES: [u16; 2] = [1024, 1024];

    pub fn new(server: Server, watcher: &Watcher) -> io::Result<Self> {
        let wake = Arc::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?);
        watcher.add(&server, EventFlags::IN)?;
        watcher.add_eventfd(&wake)?;
        let (sender, finished) = mpsc::channel();
        let workers = Workers { pool: Pool::default(), finished: sender, wake };
        Ok(Self { server, is_in_use: false, workers, finished, unfinished: 0 })
    }

    /// Takes the requests that wait in the rings.
    fn accept(&mut self, rings: &mut [Ring]) -> Result<Vec<Taken>> {
        let mut taken = Vec::new();
        for (index, ring) in rings.iter_mut().enumerate() {
            while let Some(chain) = ring.take()? {
                self.is_in_use = true;
                let accepted = self.server.accept(&chain.readable.all(), &chain.writable.all());
                match accepted {
                    ControlFlow::Break(len) => ring.complete(chain, len as usize)?,
                    ControlFlow::Continue(request) => {
                        taken.push(Taken { request, ring: index, chain });
                    }
                }
            }
        }
        let room = usize::from(Self::QUEUES.iter().sum::<u16>());
        ensure!(
            self.unfinished + taken.len() <= room,
            "more requests wait than the queues can hold"
        );
        self.unfinished += taken.len();
        Ok(taken)
    }

    /// Completes answered requests for as long as `next` gives any.
    fn collect(
        &mut self,
        rings: &mut [Ring],
        next: impl Fn(&mpsc::Receiver<Finished>) -> Option<Finished>,
    ) -> Result<()> {
        while self.unfinished > 0
            && let Some(Finished { ring, chain, len }) = next(&self.finished)
        {
            self.unfinished -= 1;
            rings[ring].complete(chain, len as usize)?;
        }
        Ok(())
    }
}

impl Workers {
    /// Answers what this thread can without waiting, and starts jobs for the rest.
    fn answer(&self, taken: Vec<Taken>) -> Result<()> {
        for Taken { request, ring, chain } in taken {
            let outcome = request.answer(&chain.readable.all(), &chain.writable.all());
            match outcome {
                // This fails only once the device has gone.
                Outcome::Done(len) => drop(self.finished.send(Finished { ring, chain, len })),
                Outcome::Slow(job) => {
                    self.start(*job, ring, chain).context("start a file worker")?
                }
            }
        }
        Ok(())
    }

    fn start(&self, job: Job, ring: usize, chain: Chain) -> io::Result<()> {
        let workers = self.clone();
        self.pool.submit(job.queue(), move || {
            // Each fails only if there is no worker, or once the device has gone.
            let outcome = job.run(&chain.readable.all(), &chain.writable.all());
            match outcome {
                Outcome::Slow(next) => drop(workers.start(*next, ring, chain)),
                Outcome::Done(len) => {
                    let _ = workers.finished.send(Finished { ring, chain, len });
                    workers.wake_device();
                }
            }
        })
    }

    fn wake_device(&self) {
        // A full counter wakes its reader all the same.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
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
        match wake {
            Wake::Guest => {
                let taken = self.accept(rings)?;
                self.workers.answer(taken)?;
            }
            Wake::Host => self.server.poll(),
            Wake::Worked => {}
        }
        self.collect(rings, |finished| finished.try_recv().ok())?;
        for job in self.server.backlog_jobs() {
            let (queue, workers) = (job.queue(), self.workers.clone());
            let run = move || {
                job.run();
                workers.wake_device();
            };
            self.workers.pool.submit(queue, run).context("start a file worker")?;
        }
        Ok(())
    }

    fn hand_out(&mut self, rings: &mut [Ring]) -> Result<Option<Work>> {
        let (taken, workers) = (self.accept(rings)?, self.workers.clone());
        Ok(Some(Box::new(move || workers.answer(taken))))
    }

    fn drain(&mut self, rings: &mut [Ring]) -> Result<()> {
        self.collect(rings, |finished| finished.recv().ok())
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

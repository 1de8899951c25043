//! Runs the work that may wait for the host on a bounded number of threads.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use agentvm_sys::lock;

use super::status::MountId;

/// Enough for seven mounts that hang with their queues full, and for all the others.
const MAX_THREADS: usize = 128;
const STACK_SIZE: usize = 512 << 10;
/// A thread ends after this long without work.
const IDLE_TIME: Duration = Duration::from_secs(2);

type Task = Box<dyn FnOnce() + Send>;

/// Work that shares a limit on its threads, so that it holds up no other if it hangs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    /// The requests for a remote mount, which run in order.
    Requests(MountId),
    /// A mount's reads and `fsync`s, whose files are already open.
    Transfers(MountId),
    /// Each `syncfs`, which waits for every mount.
    SyncAll,
}

impl Queue {
    fn max_threads(self) -> usize {
        match self {
            Self::Requests(_) | Self::SyncAll => 1,
            Self::Transfers(_) => 16,
        }
    }
}

/// A handle on a set of threads, which are started when they are needed.
#[derive(Clone, Default)]
pub struct Pool(Arc<(Mutex<State>, Condvar)>);

/// The tasks and threads of a pool.
#[derive(Default)]
struct State {
    queues: HashMap<Queue, Backlog>,
    /// The tasks that wait only for a thread.
    ready: VecDeque<(Queue, Task)>,
    threads: usize,
    busy_threads: usize,
}

/// One queue's tasks.
#[derive(Default)]
struct Backlog {
    /// How many are ready or running.
    admitted: usize,
    waiting: VecDeque<Task>,
}

impl Pool {
    /// Fails if there is no thread, and none can be started.
    pub fn submit(&self, queue: Queue, task: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let (state, has_work) = &*self.0;
        let mut state = lock(state);
        let backlog = state.queues.entry(queue).or_default();
        if backlog.admitted == queue.max_threads() {
            backlog.waiting.push_back(Box::new(task));
            return Ok(());
        }
        backlog.admitted += 1;
        state.ready.push_back((queue, Box::new(task)));
        has_work.notify_one();
        if state.threads < MAX_THREADS.min(state.busy_threads + state.ready.len()) {
            let (pool, thread) = (self.clone(), std::thread::Builder::new());
            match thread
                .name("file-worker".into())
                .stack_size(STACK_SIZE)
                .spawn(move || pool.work())
            {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn work(&self) {
        let (mutex, has_work) = &*self.0;
        let mut state = lock(mutex);
        loop {
            let woken = has_work.wait_timeout_while(state, IDLE_TIME, |it| it.ready.is_empty());
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
            let Some((queue, task)) = state.ready.pop_front() else { break };
            state.busy_threads += 1;
            drop(state);
            task();
            state = lock(mutex);
            state.busy_threads -= 1;
            let backlog = state.queues.entry(queue).or_default();
            match backlog.waiting.pop_front() {
                Some(next) => state.ready.push_back((queue, next)),
                None => backlog.admitted -= 1,
            }
        }
        state.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn a_queue_that_hangs_keeps_its_order_and_holds_up_no_other() {
        let (pool, (done, finished)) = (Pool::default(), mpsc::channel());
        let (release, hang) = mpsc::channel::<()>();
        pool.submit(Queue::Requests(1), move || hang.recv().unwrap()).unwrap();
        for (number, mount) in [1, 1, 1, 2].into_iter().enumerate() {
            let done = done.clone();
            pool.submit(Queue::Requests(mount), move || done.send(number).unwrap()).unwrap();
        }
        assert_eq!(finished.recv(), Ok(3));
        release.send(()).unwrap();
        assert_eq!(finished.iter().take(3).collect::<Vec<_>>(), [0, 1, 2]);
    }

    #[test]
    fn transfers_run_together_up_to_their_limit() {
        let (pool, queue) = (Pool::default(), Queue::Transfers(1));
        let [started, released] = [(); 2].map(|()| Arc::new(Barrier::new(queue.max_threads() + 1)));
        for _ in 0..queue.max_threads() {
            let barriers = [started.clone(), released.clone()];
            pool.submit(queue, move || barriers.iter().for_each(|it| _ = it.wait())).unwrap();
        }
        pool.submit(queue, || ()).unwrap();
        started.wait();
        assert_eq!(lock(&pool.0.0).threads, queue.max_threads());
        released.wait();
    }
}

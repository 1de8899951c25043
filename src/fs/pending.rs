//! Keeps track of the requests that wait for the host, since a guest cannot be stopped under them.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use agentvm_sys::lock;

/// How long a request may take before its file system counts as hung.
pub const REMOTE_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a local disk, which may have much to write.
pub const DISK_TIMEOUT: Duration = Duration::from_secs(45);

/// A shared handle on the list of unfinished requests.
#[derive(Clone, Default)]
pub struct PendingRequests(Arc<(Mutex<List>, Condvar)>);

/// What each request is about, by its deadline and a number of its own.
#[derive(Default)]
struct List {
    subjects: BTreeMap<(Instant, u64), String>,
    count: u64,
}

/// Keeps one request on the list until it is dropped.
pub struct PendingRequest {
    list: PendingRequests,
    key: (Instant, u64),
}

impl PendingRequests {
    pub(super) fn add(&self, subject: String, timeout: Duration) -> PendingRequest {
        let mut list = lock(&self.0.0);
        list.count += 1;
        let key = (Instant::now() + timeout, list.count);
        list.subjects.insert(key, subject);
        PendingRequest { list: self.clone(), key }
    }

    /// Waits for the requests that are unfinished now, and names the first that runs out of time.
    pub fn wait(&self) -> io::Result<()> {
        let (list, has_shrunk) = &*self.0;
        let mut list = lock(list);
        let last = list.count;
        while let Some((&(deadline, _), subject)) = list.subjects.iter().find(|it| it.0.1 <= last) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Err(io::Error::other(crate::stalls::message(subject)));
            };
            list = has_shrunk.wait_timeout(list, left).unwrap_or_else(PoisonError::into_inner).0;
        }
        Ok(())
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        let (list, has_shrunk) = &*self.list.0;
        lock(list).subjects.remove(&self.key);
        has_shrunk.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_names_the_overdue_request_or_ends_with_the_last() {
        let pending = PendingRequests::default();
        let slow = pending.add("/slow".into(), Duration::from_secs(3600));
        let hung = pending.add("/hung".into(), Duration::ZERO);
        assert!(pending.wait().unwrap_err().to_string().contains("for /hung;"));
        drop(hung);
        std::thread::spawn(move || drop(slow));
        pending.wait().unwrap();
    }
}

//! Makes sure that a system call which the guest repeats after `ESTALE` does not fail again.
//!
//! The host may replace a file between its lookup and the next request. The guest then looks the
//! path up afresh, and this time the server holds on to what it finds, as a local kernel would.

use std::collections::VecDeque;

use super::descriptors::Descriptor;
use super::nodes::NodeId;

/// Past this many threads, the one that failed first is forgotten.
const MAX_RETRIES: usize = 64;
/// No request says that a call has ended, so a retry lasts for this many lookups at most.
const MAX_LOOKUPS: u32 = 256;

/// The id of a thread in the guest.
pub type ThreadId = u32;

/// One thread's second attempt at a system call.
struct Retry {
    thread: ThreadId,
    /// The node of the request that failed, if that was to open or create a file.
    failed_open: Option<NodeId>,
    /// What the thread has last looked up.
    found: Option<(NodeId, Descriptor)>,
    lookups: u32,
}

/// The guest's threads that have just been answered with `ESTALE`.
#[derive(Default)]
pub struct Retries(VecDeque<Retry>);

impl Retries {
    pub fn begin(&mut self, thread: ThreadId, failed_open: Option<NodeId>) {
        self.end(thread);
        if self.0.len() == MAX_RETRIES {
            self.0.pop_front();
        }
        self.0.push_back(Retry { thread, failed_open, found: None, lookups: 0 });
    }

    pub fn end(&mut self, thread: ThreadId) {
        self.0.retain(|retry| retry.thread != thread);
    }

    pub fn contains(&self, thread: ThreadId) -> bool {
        self.of(thread).is_some()
    }

    /// Keeps a file within reach until the thread looks up another.
    pub fn hold(&mut self, thread: ThreadId, id: NodeId, descriptor: Descriptor) {
        if let Some(retry) = self.0.iter_mut().find(|retry| retry.thread == thread) {
            retry.found = Some((id, descriptor));
            retry.lookups += 1;
        }
        self.0.retain(|retry| retry.lookups <= MAX_LOOKUPS);
    }

    pub fn held(&self, id: NodeId) -> Option<Descriptor> {
        let mut found = self.0.iter().filter_map(|retry| retry.found.as_ref());
        found.find(|(node, _)| *node == id).map(|(_, descriptor)| descriptor.clone())
    }

    pub fn release(&mut self, id: NodeId) {
        for retry in &mut self.0 {
            retry.found.take_if(|(node, _)| *node == id);
        }
    }

    /// Whether the thread is repeating an open, and has just found this file by its name.
    pub fn has_found_to_open(&self, thread: ThreadId, id: NodeId) -> bool {
        let retry = self.of(thread).filter(|retry| retry.failed_open.is_some());
        retry.and_then(|retry| retry.found.as_ref()).is_some_and(|(node, _)| *node == id)
    }

    pub fn has_failed_to_open(&self, thread: ThreadId, id: NodeId) -> bool {
        self.of(thread).is_some_and(|retry| retry.failed_open == Some(id))
    }

    fn of(&self, thread: ThreadId) -> Option<&Retry> {
        self.0.iter().find(|retry| retry.thread == thread)
    }
}

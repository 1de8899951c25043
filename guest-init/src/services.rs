//! Runs the guest's agents of servers on the host. Each is a process of its own with a stream to
//! its server, so that the supervisor never waits for it.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use agentvm_protocol::{Endpoint, Relay, StreamId};
use agentvm_sys::process::Child;
use anyhow::Result;

/// A helper process that talks to a server on the host over one stream. It is killed when this is
/// dropped.
pub struct Service(Child);

impl Service {
    /// Runs `serve` in a new process that has only its stream and the descriptors to `keep`.
    pub fn start(
        relay: &mut Relay,
        id: StreamId,
        keep: &[BorrowedFd<'_>],
        serve: impl FnOnce(UnixStream) -> Result<()>,
    ) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let child = agentvm_sys::process::fork(|| {
            let keep = keep.iter().map(AsRawFd::as_raw_fd).chain([theirs.as_raw_fd()]);
            agentvm_sys::fd::close_all_except(&keep.collect::<Vec<_>>())?;
            serve(theirs).inspect_err(crate::kernel::log_error).map(|()| 0)
        })?;
        relay.open_duplex(id, Endpoint::new(ours)?)?;
        Ok(Self(child))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.0.kill();
    }
}

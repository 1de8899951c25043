//! The process that takes a sandbox's turn snapshots when its broker asks.
//!
//! It is forked before the sandbox, and works as a command would: outside the jail, and under the
//! container's locks. All that it reads from the broker is a byte, whose value it ignores, and it
//! sets its own pace. It ends when the broker does.

use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use agentvm_sys::errors::one_line;
use agentvm_sys::{fd, process, socket};
use anyhow::{Result, ensure};
use rustix::event::PollFlags;

use super::take::{make_room, take};
use crate::broker::firewall::control::FirewallReply;
use crate::container::host_process::{detach, raise_descriptor_limit};
use crate::container::{Container, ContainerData, Record, Status, Store};
use crate::undo::live::LiveContainer;
use crate::undo::store::SnapshotStore;

/// After each request it rests for as long as that took, within these bounds.
const MIN_REST: Duration = Duration::from_millis(100);
const MAX_REST: Duration = Duration::from_secs(5);
/// How often it checks that the turns still fit on the disk.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Returns the broker's end of the snapshotter's socket, if the container's profile asks for turns.
pub fn spawn_snapshotter(store: &Store, container: &Container) -> Result<Option<UnixStream>> {
    let record = &container.record;
    if !record.settings.snapshots_turns() {
        return Ok(None);
    }
    let (for_broker, broker) = UnixStream::pair()?;
    process::fork(move || {
        detach(c"agentvm-turns", &[broker.as_raw_fd()])?;
        raise_descriptor_limit();
        Snapshotter { store, record, broker }.serve().map(|()| 0)
    })?;
    Ok(Some(for_broker))
}

/// The state of the process: its container as that was created, and its connection to the broker.
struct Snapshotter<'a> {
    store: &'a Store,
    record: &'a Record,
    broker: UnixStream,
}

impl Snapshotter<'_> {
    fn serve(mut self) -> Result<()> {
        loop {
            let is_asked = fd::ready_within(self.broker.as_fd(), PollFlags::IN, CHECK_INTERVAL)?;
            if is_asked && self.broker.read(&mut [0])? == 0 {
                return Ok(());
            }
            if self.lacks_room() {
                // If this fails, the next check tries again.
                let _ = self.while_locked(make_room);
            }
            if is_asked {
                let began = Instant::now();
                let reply: FirewallReply<()> = self.while_locked(take).map_err(|it| one_line(&it));
                socket::send(&self.broker, &reply)?;
                let rest = began.elapsed().clamp(MIN_REST, MAX_REST);
                fd::ready_within(self.broker.as_fd(), PollFlags::RDHUP, rest)?;
            }
        }
    }

    /// Takes no lock, and so keeps no command waiting.
    fn lacks_room(&self) -> bool {
        let Record { id, settings, .. } = self.record;
        SnapshotStore::open(ContainerData::new(&settings.data_dir, id).path())
            .is_ok_and(|mut store| store.forget_past_allowance(settings))
    }

    fn while_locked(&self, work: fn(LiveContainer<'_>) -> Result<()>) -> Result<()> {
        let container = self.store.lock(&self.record.id)?;
        ensure!(
            container.record.created == self.record.created
                && matches!(container.status(), Status::Running | Status::Paused),
            "the container is not running"
        );
        let data = container.data().lock()?;
        work(LiveContainer { container: &container, data: &data })
    }
}

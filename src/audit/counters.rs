//! Counts the bytes that a sandbox exchanges with each host. The counters are a mapped file, so
//! they are right however the broker ends.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use serde::Serialize;
use vm_memory::{FileOffset, MmapRegion, VolatileMemory};

use super::files;

/// The number is the format's version.
const FILE: &str = "traffic.1";
/// Bytes sent, bytes received, and the host's name, which ends at a zero.
const SLOT_LEN: usize = 512;
const NAME_OFFSET: usize = 16;
const SLOTS: usize = 1024;
/// Stands for all hosts past the last slot.
const OTHERS: &str = "(others)";

/// The bytes that a sandbox has sent to one host, and received from it.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Traffic {
    pub host: String,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

pub fn traffic(folder: &Path) -> Result<Vec<Traffic>> {
    let read = |slot: &[u8]| {
        let (sent, rest) = slot.split_first_chunk()?;
        let (received, name) = rest.split_first_chunk()?;
        let name = name.split(|&byte| byte == 0).next().filter(|name| !name.is_empty())?;
        Some(Traffic {
            host: String::from_utf8_lossy(name).into_owned(),
            sent_bytes: u64::from_ne_bytes(*sent),
            received_bytes: u64::from_ne_bytes(*received),
        })
    };
    Ok(files::read(folder, FILE)?.chunks(SLOT_LEN).map_while(read).collect())
}

/// The file of a sandbox's byte counters, which hands out one for each host.
#[derive(Debug)]
pub struct TrafficCounters {
    file: Arc<File>,
    /// Mapped at first use, so that no other process inherits it.
    region: Option<Arc<MmapRegion>>,
    slots: HashMap<String, usize>,
}

impl TrafficCounters {
    pub fn open(folder: &Path) -> Result<Self> {
        let file = files::open(folder, FILE)?;
        file.set_len((SLOTS * SLOT_LEN) as u64)?;
        let slots = traffic(folder)?.into_iter().map(|it| it.host).zip(0..).collect();
        Ok(Self { file: Arc::new(file), region: None, slots })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    pub fn of(&mut self, host: &str) -> Result<TrafficCounter> {
        let region = match &self.region {
            Some(region) => region,
            None => {
                let file = FileOffset::from_arc(Arc::clone(&self.file), 0);
                self.region.insert(Arc::new(MmapRegion::from_file(file, SLOTS * SLOT_LEN)?))
            }
        };
        let next = self.slots.len();
        let host = if next < SLOTS - 1 || self.slots.contains_key(host) { host } else { OTHERS };
        if !self.slots.contains_key(host) {
            // By a write, so that a full disk is an error here and not a fault in the mapping.
            self.file.write_all_at(host.as_bytes(), (next * SLOT_LEN + NAME_OFFSET) as u64)?;
            self.slots.insert(host.to_owned(), next);
        }
        Ok(TrafficCounter { region: Arc::clone(region), offset: self.slots[host] * SLOT_LEN })
    }
}

/// Adds to the counts of bytes sent to and received from one host.
#[derive(Clone, Debug)]
pub struct TrafficCounter {
    region: Arc<MmapRegion>,
    offset: usize,
}

impl TrafficCounter {
    pub fn add(&self, sent: usize, received: usize) {
        for (offset, bytes) in [(self.offset, sent), (self.offset + 8, received)] {
            if let (1.., Ok(counter)) = (bytes, self.region.get_atomic_ref::<AtomicU64>(offset)) {
                counter.fetch_add(bytes as u64, Ordering::Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_add_up_over_runs_and_the_table_is_bounded() {
        let folder = tempfile::tempdir().unwrap();
        for _ in 0..2 {
            let mut counters = TrafficCounters::open(folder.path()).unwrap();
            (0..SLOTS + 1).for_each(|n| counters.of(&format!("h{n}")).unwrap().add(1, 10));
        }
        let all = traffic(folder.path()).unwrap();
        let row =
            |host: &str, n| Traffic { host: host.into(), sent_bytes: n, received_bytes: 10 * n };
        assert_eq!((all.len(), &all[0], &all[SLOTS - 1]), (SLOTS, &row("h0", 2), &row(OTHERS, 4)));
    }
}

//! Gives the page cache of an idle guest back to the host. The host caches the same files, and the
//! balloon reports only free pages.

mod policy;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};

use self::policy::{Action, Policy, SMALL, Usage};
use crate::cgroup::WorkloadCgroup;

const PAGE_SIZE: u64 = 4096;
/// From kernel patch 0004. It is ready once the cache has gained as many pages as were written here.
const ALARM: &str = "/proc/sys/vm/page_cache_alarm";

/// Watches the kernel's page cache, and reclaims it when the policy says so.
pub struct PageCache {
    alarm: File,
    policy: Policy,
}

impl PageCache {
    pub fn watch() -> Result<Self> {
        let alarm = File::options().write(true).open(ALARM)?;
        let cache = Self { alarm, policy: Policy::default() };
        cache.set_alarm()?;
        Ok(cache)
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.policy.timeout = timeout;
    }

    /// Ready when [`PageCache::on_growth`] is due.
    pub fn growth(&self) -> PollFd<'_> {
        PollFd::new(&self.alarm, PollFlags::PRI)
    }

    pub fn on_growth(&mut self, workload: &WorkloadCgroup) -> Result<()> {
        self.policy.on_growth(Instant::now(), workload.cpu_time()?);
        Ok(())
    }

    /// When to call [`PageCache::check`].
    pub fn next_check(&self) -> Option<Instant> {
        self.policy.next_check()
    }

    /// Does what is due. Returns whether an idle cache is left, which the host may want.
    pub fn check(&mut self, workload: &WorkloadCgroup) -> Result<bool> {
        let now = Instant::now();
        if self.next_check().is_none_or(|due| now < due) {
            return Ok(false);
        }
        let was_awaiting_growth = self.policy.awaits_growth();
        let action = self.policy.check(now, usage(workload)?);
        match action {
            Action::Keep | Action::Offer => {}
            Action::Trim(bytes) => in_background(|| trim(bytes)),
            Action::Drop => self.drop_all()?,
        }
        if self.policy.awaits_growth() && !was_awaiting_growth {
            self.set_alarm()?;
        }
        Ok(matches!(action, Action::Offer | Action::Trim(_)))
    }

    /// Drops every page that is neither mapped nor dirty.
    pub fn drop_all(&mut self) -> Result<()> {
        in_background(|| {
            // 4 keeps later drops out of the kernel's log.
            Ok(["4", "1"]
                .iter()
                .try_for_each(|what| fs::write("/proc/sys/vm/drop_caches", what))?)
        });
        self.policy.on_dropped();
        Ok(self.set_alarm()?)
    }

    fn set_alarm(&self) -> io::Result<()> {
        let pages = (SMALL / PAGE_SIZE).to_string();
        self.alarm.write_all_at(pages.as_bytes(), 0)
    }
}

/// Reads a "name pages" line of the kernel's statistics.
fn bytes_in(statistics: &str, name: &str) -> Result<u64> {
    let pages = statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    let pages: u64 = pages.with_context(|| format!("the kernel does not count {name}"))?.parse()?;
    Ok(pages * PAGE_SIZE)
}

fn usage(workload: &WorkloadCgroup) -> Result<Usage> {
    let vmstat = fs::read_to_string("/proc/vmstat")?;
    let bytes = |name| bytes_in(&vmstat, name);
    Ok(Usage {
        active: bytes("nr_active_file")?,
        inactive: bytes("nr_inactive_file")?,
        dirty: bytes("nr_dirty")?,
        refaulted: bytes("workingset_refault_file")?,
        cpu: workload.cpu_time()?,
    })
}

/// Freeing gigabytes takes seconds, for which the container's streams must not wait. A failure only
/// leaves the cache where it is.
fn in_background(work: impl FnOnce() -> Result<()>) {
    let _ = agentvm_sys::process::fork(|| {
        agentvm_sys::fd::close_all_except(&[])?;
        Ok(i32::from(work().is_err()))
    });
}

/// Reclaim would also evict directory entries and inodes, which are small, and each of which costs
/// a request to get back. So the pressure on those is lowered meanwhile.
fn trim(bytes: u64) -> Result<()> {
    let pressure =
        File::options().read(true).write(true).open("/proc/sys/vm/vfs_cache_pressure")?;
    // A second trim would take the lowered value for the usual one.
    pressure.try_lock()?;
    let usual = io::read_to_string(&pressure)?;
    pressure.write_all_at(b"1", 0)?;
    let reclaimed = reclaim_among_oldest(bytes);
    pressure.write_all_at(usual.as_bytes(), 0)?;
    reclaimed
}

/// The kernel passes over the pages of running programs, and would make up for them with newer
/// pages, which are in use. So we ask for half of what is left at a time, and count what it scans.
fn reclaim_among_oldest(bytes: u64) -> Result<()> {
    const NEAR_ENOUGH: u64 = 2 << 20;
    let scanned = || bytes_in(&fs::read_to_string("/sys/fs/cgroup/memory.stat")?, "pgscan");
    let end = scanned()? + bytes;
    while let left @ NEAR_ENOUGH.. = end.saturating_sub(scanned()?) {
        fs::write("/sys/fs/cgroup/memory.reclaim", format!("{} swappiness=0", left / 2))?;
    }
    Ok(())
}

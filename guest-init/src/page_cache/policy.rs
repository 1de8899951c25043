//! Decides when an idle guest gives its page cache back, and how much of it. No I/O.
//!
//! An agent idles while its model thinks, and then works on the same files again. So only a large
//! amount that was read once goes soon, and the rest stays until the timeout.

use std::time::{Duration, Instant};

/// An amount of cache, in bytes, that is not worth waking for.
pub const SMALL: u64 = 16 << 20;
/// How much that was read once may stay. A turn's programs and sources fit into this.
const READ_ONCE_LIMIT: u64 = 96 << 20;
const TRIM_AFTER: Duration = Duration::from_secs(10);
/// The time between checks until the cache is trimmed, and after that.
const SHORT_PERIOD: Duration = Duration::from_secs(5);
const LONG_PERIOD: Duration = Duration::from_secs(30);
/// An idle workload uses less than one part in this many of a CPU.
const IDLE_SHARE: u32 = 20;

/// The state of the cache in bytes, and the workload's use of the CPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// What the kernel has seen used more than once.
    pub active: u64,
    pub inactive: u64,
    pub dirty: u64,
    /// All that was read again after it had been reclaimed, since the boot.
    pub refaulted: u64,
    /// Since the boot.
    pub cpu: Duration,
}

/// What a check finds that the guest should do with its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Keep,
    /// Keep it, unless the host is short of memory.
    Offer,
    /// Reclaim what is unused among this many of the oldest inactive bytes, and offer the rest.
    Trim(u64),
    Drop,
}

/// Follows the cache from its growth until it is dropped. At other times it needs no timer.
#[derive(Debug, Default)]
pub struct Policy {
    pub timeout: Duration,
    watch: Option<Watch>,
    /// [`Usage::refaulted`] at the last trim.
    refaulted: u64,
}

/// What the last check saw of a cache that has grown.
#[derive(Debug)]
struct Watch {
    checked: Instant,
    cpu: Duration,
    idle_since: Instant,
    is_trimmed: bool,
}

impl Policy {
    pub fn on_growth(&mut self, now: Instant, cpu: Duration) {
        self.watch = Some(Watch { checked: now, cpu, idle_since: now, is_trimmed: false });
    }

    pub fn on_dropped(&mut self) {
        self.watch = None;
    }

    /// Whether the next check is too far off to notice growth in time.
    pub fn awaits_growth(&self) -> bool {
        self.watch.as_ref().is_none_or(|watch| watch.is_trimmed)
    }

    pub fn next_check(&self) -> Option<Instant> {
        let watch = self.watch.as_ref()?;
        let longest = if watch.is_trimmed { LONG_PERIOD } else { SHORT_PERIOD };
        Some(watch.checked + self.timeout.clamp(SHORT_PERIOD, longest))
    }

    pub fn check(&mut self, now: Instant, usage: Usage) -> Action {
        self.watch.take_if(|_| usage.active + usage.inactive <= SMALL);
        let Some(watch) = &mut self.watch else { return Action::Keep };
        if usage.cpu.saturating_sub(watch.cpu) >= (now - watch.checked) / IDLE_SHARE {
            watch.idle_since = now;
        }
        (watch.checked, watch.cpu) = (now, usage.cpu);
        let idle = now - watch.idle_since;
        // Pages that have yet to be written cannot go, so we come back for them.
        let is_written = usage.dirty <= SMALL;

        if idle >= self.timeout && is_written {
            return Action::Drop;
        }
        if idle < TRIM_AFTER {
            return Action::Keep;
        }
        // Reclaiming makes active pages inactive, so a second trim would take what is in use.
        if watch.is_trimmed {
            return Action::Offer;
        }
        let read_again = usage.refaulted.saturating_sub(self.refaulted);
        if is_written {
            (watch.is_trimmed, self.refaulted) = (true, usage.refaulted);
        }
        match usage.inactive.saturating_sub(usage.dirty + read_again) {
            read_once if read_once > READ_ONCE_LIMIT => Action::Trim(read_once),
            _ => Action::Offer,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Action::{Drop, Keep, Offer, Trim};
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A guest with a clock of its own, whose cache has just grown.
    struct Guest {
        policy: Policy,
        now: Instant,
        usage: Usage,
    }

    impl Guest {
        fn holding(active_mib: u64, inactive_mib: u64) -> Self {
            let policy = Policy { timeout: Duration::from_secs(300), ..Policy::default() };
            let usage = Usage {
                active: active_mib * MIB,
                inactive: inactive_mib * MIB,
                ..Usage::default()
            };
            let mut guest = Self { policy, now: Instant::now(), usage };
            guest.grow();
            guest
        }

        fn grow(&mut self) {
            self.policy.on_growth(self.now, self.usage.cpu);
        }

        /// Makes each check that is due in the next `seconds`, using `percent` of a CPU meanwhile.
        fn run(&mut self, seconds: u64, percent: u32) -> Vec<Action> {
            let end = self.now + Duration::from_secs(seconds);
            let mut actions = Vec::new();
            while let Some(next) = self.policy.next_check().filter(|&next| next <= end) {
                self.usage.cpu += (next - self.now) * percent / 100;
                self.now = next;
                actions.push(self.policy.check(next, self.usage));
                if actions.last() == Some(&Drop) {
                    self.policy.on_dropped();
                }
            }
            actions
        }
    }

    #[test]
    fn a_large_read_goes_after_ten_seconds_and_the_rest_after_the_timeout() {
        let mut guest = Guest::holding(200, 1024);
        assert!(!guest.policy.awaits_growth());
        assert_eq!(guest.run(10, 4), [Keep, Trim(1024 * MIB)]);
        assert!(guest.policy.awaits_growth());
        assert_eq!(guest.run(289, 4), [Offer; 9]);
        assert_eq!(guest.run(3600, 4), [Drop]);
        assert_eq!((guest.policy.next_check(), guest.policy.awaits_growth()), (None, true));
    }

    #[test]
    fn what_one_turn_reads_is_kept() {
        assert_eq!(Guest::holding(500, 96).run(40, 0), [Keep, Offer, Offer]);
    }

    #[test]
    fn a_small_cache_needs_no_timer() {
        assert_eq!(Guest::holding(8, 8).run(3600, 0), [Keep]);
    }

    #[test]
    fn work_keeps_the_cache_and_starts_the_timeout_again() {
        let mut guest = Guest::holding(50, 50);
        assert_eq!(guest.run(600, 5), [Keep; 120]);
        assert!(!guest.run(280, 0).contains(&Drop));
        assert_eq!(guest.run(30, 5), [Keep]);
        assert_eq!(guest.run(299, 0), [Offer; 9]);
        assert_eq!(guest.run(30, 0), [Drop]);
    }

    #[test]
    fn what_had_to_be_read_again_is_not_trimmed_again() {
        let mut guest = Guest::holding(0, 300);
        assert_eq!(guest.run(10, 0), [Keep, Trim(300 * MIB)]);
        guest.usage.refaulted = 300 * MIB;
        guest.grow();
        assert_eq!(guest.run(10, 0), [Keep, Offer]);
        guest.grow();
        assert_eq!(guest.run(10, 0), [Keep, Trim(300 * MIB)]);
    }

    #[test]
    fn dirty_pages_go_once_they_are_written() {
        let mut guest = Guest::holding(0, 500);
        guest.usage.dirty = 500 * MIB;
        assert!(guest.run(400, 0).iter().all(|action| matches!(action, Keep | Offer)));
        guest.usage.dirty = 0;
        assert_eq!(guest.run(5, 0), [Drop]);
    }

    #[test]
    fn a_short_timeout_does_not_make_checks_frequent() {
        let mut guest = Guest::holding(50, 50);
        guest.policy.timeout = Duration::from_secs(1);
        assert_eq!(guest.run(10, 50), [Keep, Keep]);
        assert_eq!(guest.run(10, 0), [Drop]);
    }
}

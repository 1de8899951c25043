//! Notices when the host's clock does what a guest cannot foresee: it is stepped, the host wakes
//! from a suspend, or a time daemon changes its rate.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
};

/// Linux announces no change of rate, so we look for one. That wakes only the monitor.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// By how many seconds the clock may stray from its known rate before the guest is told.
const TOLERANCE: f64 = 0.002;

/// Watches the host's clock. It is made before the monitor is jailed.
pub struct HostClock {
    /// A timer that never expires, but that each step and each resume cancels.
    steps: OwnedFd,
    rate: RateWatch,
    next_check: Instant,
}

impl HostClock {
    pub fn watch() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let steps = rustix::time::timerfd_create(TimerfdClockId::Realtime, flags)?;
        let never = Timespec { tv_sec: i64::MAX, tv_nsec: 0 };
        let setting = Itimerspec { it_interval: Timespec::default(), it_value: never };
        let flags = TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET;
        rustix::time::timerfd_settime(&steps, flags, &setting)?;
        let rate = RateWatch { last: Reading::now(), rate: 0.0 };
        Ok(Self { steps, rate, next_check: Instant::now() + CHECK_INTERVAL })
    }

    /// Readable after a step.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.steps.as_fd()
    }

    pub(super) fn next_check(&self) -> Instant {
        self.next_check
    }

    /// Whether the guest must be told. `has_stepped` says that the descriptor is readable.
    pub(super) fn take_change(&mut self, has_stepped: bool) -> bool {
        if has_stepped {
            // This fails with ECANCELED, and leaves the timer watching for the next step.
            let _ = rustix::io::read(&self.steps, &mut [0; 8]);
        }
        let now = Instant::now();
        if now < self.next_check {
            return has_stepped;
        }
        self.next_check = now + CHECK_INTERVAL;
        self.rate.has_changed(Reading::now()) || has_stepped
    }
}

/// The host's monotonic clock in seconds, with and without the time daemon's corrections.
#[derive(Clone, Copy)]
struct Reading {
    corrected: f64,
    raw: f64,
}

impl Reading {
    fn now() -> Self {
        let read = |id| Duration::try_from(clock_gettime(id)).unwrap_or_default().as_secs_f64();
        Self { corrected: read(ClockId::Monotonic), raw: read(ClockId::MonotonicRaw) }
    }
}

/// Compares the clock with where the rate that the guest last heard of would have taken it.
struct RateWatch {
    last: Reading,
    /// By what fraction the corrected clock then ran faster than the raw one.
    rate: f64,
}

impl RateWatch {
    fn has_changed(&mut self, now: Reading) -> bool {
        let last = std::mem::replace(&mut self.last, now);
        let elapsed = now.raw - last.raw;
        let gained = now.corrected - last.corrected - elapsed;
        let has_changed = (gained - elapsed * self.rate).abs() > TOLERANCE;
        if has_changed {
            self.rate = gained / elapsed;
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_of_rate_is_reported_however_gradual() {
        let mut now = Reading { corrected: 500.0, raw: 7.0 };
        let mut watch = RateWatch { last: now, rate: 0.0 };
        let reports = [20, 500, 500, 540, 580, 580, -80_000, 0, 0].map(|ppm| {
            now.raw += 30.0;
            now.corrected += 30.0 * (1.0 + f64::from(ppm) / 1e6);
            u8::from(watch.has_changed(now))
        });
        assert_eq!(reports, [0, 1, 0, 0, 1, 0, 1, 1, 0]);
    }
}

//! Keeps the guest's clock with the host's. [`discipline`] decides, and this carries that out.

mod discipline;

use std::time::{Duration, Instant};

use agentvm_protocol::{GuestMessage, wall_clock};
use anyhow::{Context, Result};
use rustix::time::ClockId;

use self::discipline::{Discipline, Sample};
use crate::kernel;

/// How long a new container runs before the first query. Most have ended by then.
const FIRST_QUERY: Duration = Duration::from_secs(32);

/// Says when to ask the host for the time, and corrects the clock by the answers.
#[derive(Default)]
pub struct Clock {
    discipline: Discipline,
    /// `None` until the host has first announced its time, so a template never asks.
    next_query: Option<Instant>,
}

impl Clock {
    /// Takes the time from a host that has just attached. The guest may have stood still before.
    pub fn on_attach(&mut self, host: Duration) -> Result<()> {
        self.discipline.restart();
        self.next_query = self.next_query.map(|_| Instant::now() + self.discipline.interval());
        set(host)
    }

    /// Takes a time that has been on its way for a while, and so is the least that it can be now.
    pub fn on_notice(&mut self, host: Duration) -> Result<()> {
        // The first notice only ends a start, which a query would lengthen.
        let delay = if self.next_query.is_some() { Duration::ZERO } else { FIRST_QUERY };
        self.next_query = Some(Instant::now() + delay);
        self.discipline.restart();
        if host > wall_clock() { set(host) } else { Ok(()) }
    }

    pub fn next_query(&self) -> Option<Instant> {
        self.next_query
    }

    /// The query to send now, if one is due.
    pub fn take_query(&mut self) -> Option<GuestMessage> {
        let now = Instant::now();
        self.next_query.filter(|&due| now >= due)?;
        self.next_query = Some(now + self.discipline.interval());
        Some(GuestMessage::ClockQuery { asked: raw_clock() })
    }

    pub fn on_answer(&mut self, asked: Duration, host: Duration) -> Result<()> {
        let sample = Sample { asked, answered: raw_clock(), host, guest: wall_clock() };
        let correction = self.discipline.correct(&sample);
        self.next_query = Some(Instant::now() + self.discipline.interval());
        if let Some(time) = correction.step_to {
            set(time)?;
        }
        kernel::set_clock_rate(correction.rate).context("set the clock's rate")
    }
}

/// The time by the guest's oscillator, which no correction changes.
fn raw_clock() -> Duration {
    rustix::time::clock_gettime(ClockId::MonotonicRaw).try_into().unwrap_or_default()
}

fn set(time: Duration) -> Result<()> {
    match rustix::time::clock_settime(ClockId::Realtime, time.try_into()?) {
        // Linux refuses a time that is less than its uptime, as a host that has lost its own may have.
        Ok(()) | Err(rustix::io::Errno::INVAL) => Ok(()),
        Err(errno) => Err(errno).context("set the clock"),
    }
}

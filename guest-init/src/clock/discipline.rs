//! Decides how to correct the guest's clock from readings of the host's, and when to read again.
//!
//! The host reads its clock at an unknown moment between a query and its answer. Only the part of
//! an error that this cannot explain is corrected, so a slow answer does no harm.
//!
//! A small error is made up for by running fast or slow until the next reading. `adjtime` cannot do
//! that job, since a kernel without ticks goes on slewing for as long as it sleeps.

use std::time::Duration;

const MIN_INTERVAL: Duration = Duration::from_secs(2);
const MAX_INTERVAL: Duration = Duration::from_secs(512);
/// By how much the interval grows after a good reading, and shrinks after a bad one.
const INTERVAL_FACTOR: u32 = 4;
/// An error of more seconds than this is stepped.
const STEP_THRESHOLD: f64 = 0.05;
/// A reading is bad if the clocks have drifted more seconds apart than this since the last one.
const DRIFT_THRESHOLD: f64 = 0.005;
/// The most by which the rate is changed to make up for an error.
const MAX_SLEW: f64 = 0.0005;
/// The most by which Linux lets a clock run fast or slow.
const MAX_RATE: f64 = 0.1;

/// One reading of the host's clock.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// When the query left and the answer came, by the guest's uncorrected clock.
    pub asked: Duration,
    pub answered: Duration,
    /// The time of day in the answer.
    pub host: Duration,
    /// The guest's time of day when the answer came.
    pub guest: Duration,
}

impl Sample {
    /// The most by which [`Sample::host_now`] can be wrong.
    fn margin(&self) -> Duration {
        self.answered.saturating_sub(self.asked) / 2
    }

    /// The host's likeliest time of day when the answer came.
    fn host_now(&self) -> Duration {
        self.host + self.margin()
    }
}

/// What to do to the guest's clock.
#[derive(Debug)]
pub struct Correction {
    pub step_to: Option<Duration>,
    /// By what fraction the clock is to run faster than its oscillator.
    pub rate: f64,
}

/// What has been learned of the host's clock.
pub struct Discipline {
    /// By what fraction the host's clock runs faster than the guest's oscillator.
    drift: f64,
    last: Option<Sample>,
    interval: Duration,
}

impl Default for Discipline {
    fn default() -> Self {
        Self { drift: 0.0, last: None, interval: MIN_INTERVAL }
    }
}

impl Discipline {
    /// How long to wait for the next reading.
    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Forgets the last reading, because a clock has jumped, stood still or changed its rate since.
    pub fn restart(&mut self) {
        (self.last, self.interval) = (None, MIN_INTERVAL);
    }

    pub fn correct(&mut self, sample: &Sample) -> Correction {
        if let Some(last) = self.last.replace(*sample) {
            self.learn_drift(&last, sample);
        }
        let error = beyond(difference(sample.host_now(), sample.guest), sample.margin());
        let is_step = error.abs() > STEP_THRESHOLD;
        if is_step {
            self.interval = MIN_INTERVAL;
        }
        let slew = if is_step { 0.0 } else { error / self.interval.as_secs_f64() };
        Correction {
            step_to: is_step.then(|| sample.host_now()),
            rate: (self.drift + slew.clamp(-MAX_SLEW, MAX_SLEW)).clamp(-MAX_RATE, MAX_RATE),
        }
    }

    fn learn_drift(&mut self, last: &Sample, sample: &Sample) {
        let elapsed = difference(sample.answered, last.answered);
        let gained = difference(sample.host_now(), last.host_now()) - elapsed * (1.0 + self.drift);
        let gained = beyond(gained, last.margin() + sample.margin());
        let drift = self.drift + gained / elapsed;
        // Anything beyond that is a step whose notice is still on its way.
        if drift.abs() <= MAX_RATE * 1.1 {
            self.drift = drift;
        }
        self.interval = if gained.abs() > DRIFT_THRESHOLD {
            (self.interval / INTERVAL_FACTOR).max(MIN_INTERVAL)
        } else {
            (self.interval * INTERVAL_FACTOR).min(MAX_INTERVAL)
        };
    }
}

/// `a - b`, in seconds.
fn difference(a: Duration, b: Duration) -> f64 {
    a.saturating_sub(b).as_secs_f64() - b.saturating_sub(a).as_secs_f64()
}

/// The part of `error` that lies outside `margin`.
fn beyond(error: f64, margin: Duration) -> f64 {
    (error.abs() - margin.as_secs_f64()).max(0.0).copysign(error)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TWO_DAYS: f64 = 172_800.0;

    /// A guest and its host. All times are in seconds.
    struct Clocks {
        discipline: Discipline,
        raw: f64,
        host: f64,
        host_rate: f64,
        guest: f64,
        guest_rate: f64,
    }

    impl Clocks {
        fn new(host_rate: f64) -> Self {
            let discipline = Discipline::default();
            Self { discipline, raw: 0.0, host: 1e6, host_rate, guest: 1e6, guest_rate: 0.0 }
        }

        fn pass(&mut self, seconds: f64) {
            self.raw += seconds;
            self.host += seconds * (1.0 + self.host_rate);
            self.guest += seconds * (1.0 + self.guest_rate);
        }

        /// Takes a reading with these delays on the way there and back, and says if it stepped.
        fn read(&mut self, there: f64, back: f64) -> bool {
            let time = Duration::from_secs_f64;
            let asked = time(self.raw);
            self.pass(there);
            let host = time(self.host);
            self.pass(back);
            let sample = Sample { asked, answered: time(self.raw), host, guest: time(self.guest) };
            let Correction { step_to, rate } = self.discipline.correct(&sample);
            self.guest = step_to.map_or(self.guest, |it| it.as_secs_f64());
            self.guest_rate = rate;
            step_to.is_some()
        }

        fn wait_for_next_reading(&mut self) {
            self.pass(self.discipline.interval().as_secs_f64());
        }

        fn error(&self) -> f64 {
            (self.host - self.guest).abs()
        }
    }

    #[test]
    fn a_step_is_followed_by_one_reading_and_is_not_taken_for_drift() {
        for step in [TWO_DAYS, -TWO_DAYS, 0.1, -0.1] {
            // A large step is known for one even if its notice is late.
            for is_announced in [true, step.abs() < 1.0] {
                let mut clocks = Clocks::new(0.0);
                clocks.read(0.001, 0.001);
                clocks.pass(100.0);
                clocks.host += step;
                if is_announced {
                    clocks.discipline.restart();
                }
                assert!(clocks.read(0.001, 0.001));
                clocks.wait_for_next_reading();
                assert!(clocks.error() < 0.0001, "{step}: {}", clocks.error());
            }
        }
    }

    #[test]
    fn a_small_error_is_slewed_away() {
        let mut clocks = Clocks::new(0.0);
        clocks.guest += 0.03;
        for _ in 0..5 {
            assert!(!clocks.read(0.0001, 0.0001));
            clocks.wait_for_next_reading();
        }
        assert!(clocks.error() < 0.001, "{}", clocks.error());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_drift_is_learned_and_then_readings_are_rare(
            rate in prop_oneof![-0.0005..0.0005, -0.09..0.09],
            delays in prop::collection::vec((0.0..0.001, 0.0..0.001), 30),
        ) {
            let mut clocks = Clocks::new(rate);
            for (index, (there, back)) in delays.into_iter().enumerate() {
                let has_stepped = clocks.read(there, back);
                clocks.wait_for_next_reading();
                prop_assert!(index < 2 || clocks.error() < 0.05);
                if index >= 20 {
                    prop_assert!(!has_stepped && clocks.error() < 0.01);
                    prop_assert_eq!(clocks.discipline.interval(), MAX_INTERVAL);
                }
            }
        }

        #[test]
        fn slow_answers_leave_a_right_clock_alone(
            delays in prop::collection::vec((0.0..5.0, 0.0..5.0), 20),
        ) {
            let mut clocks = Clocks::new(0.0);
            for (there, back) in delays {
                prop_assert!(!clocks.read(there, back));
                clocks.wait_for_next_reading();
                prop_assert!(clocks.error() < 0.0001);
            }
        }
    }
}

//! Keeps the questions that a sandbox in ask mode has open, within limits that its guest cannot
//! exceed. The caller supplies the time and the ids.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Decision, Effect, Host, Protocol, RuleChange, Rules, Target};

/// How long a question stays open.
const TIME_LIMIT: Duration = Duration::from_secs(60);
const MAX_OPEN: usize = 16;
/// With `MAX_OPEN`, this leaves half of the inspector's connections to traffic that is allowed.
const MAX_WAITERS: usize = 32;
/// After a burst of `MAX_OPEN` new questions, there is one in this time.
const INTERVAL: Duration = Duration::from_secs(3);

/// Asks the owner whether the guest may connect to one port of one host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    /// Random, so that an answer which comes late fits no later question.
    pub id: String,
    pub host: Host,
    pub port: u16,
}

impl Question {
    /// The rule that settles this question for good. It covers nothing that was not asked.
    pub fn rule_change(&self, effect: Effect) -> Result<RuleChange> {
        Ok(RuleChange { effect, rule: self.to_string().parse()? })
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host.bracketed(), self.port)
    }
}

/// Says that a request cannot wait, because the guest has asked too much.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooManyQuestions;

/// The open questions of one sandbox, oldest first. Each request that waits is a `W`, which is
/// dropped if its question expires.
#[derive(Debug)]
pub struct Questions<W> {
    open: Vec<OpenQuestion<W>>,
    /// When a whole burst of new questions will be allowed again.
    refilled: Instant,
}

/// A question, with the requests that wait for its answer.
#[derive(Debug)]
struct OpenQuestion<W> {
    question: Question,
    deadline: Instant,
    waiters: Vec<W>,
}

impl<W> Questions<W> {
    pub fn new(now: Instant) -> Self {
        Self { open: Vec::new(), refilled: now }
    }

    /// Has `waiter` wait for the open question about the same host and port, or else opens this
    /// one. Returns when the question expires.
    pub fn ask(
        &mut self,
        now: Instant,
        question: Question,
        waiter: W,
    ) -> Result<Instant, TooManyQuestions> {
        self.expire(now);
        let is_same = |other: &Question| other.host == question.host && other.port == question.port;
        if let Some(open) = self.open.iter_mut().find(|open| is_same(&open.question)) {
            if open.waiters.len() >= MAX_WAITERS {
                return Err(TooManyQuestions);
            }
            open.waiters.push(waiter);
            return Ok(open.deadline);
        }
        let refilled = self.refilled.max(now) + INTERVAL;
        let is_too_soon = (refilled - now).as_nanos() > INTERVAL.as_nanos() * MAX_OPEN as u128;
        if is_too_soon || self.open.len() >= MAX_OPEN {
            return Err(TooManyQuestions);
        }
        self.refilled = refilled;
        let deadline = now + TIME_LIMIT;
        self.open.push(OpenQuestion { question, deadline, waiters: vec![waiter] });
        Ok(deadline)
    }

    pub fn list(&mut self, now: Instant) -> Vec<Question> {
        self.expire(now);
        self.open.iter().map(|open| open.question.clone()).collect()
    }

    /// Closes that very question, and returns its waiters. There are none if it is not open.
    pub fn close(&mut self, now: Instant, question: &Question) -> Vec<W> {
        self.close_if(now, |open| open == question)
    }

    /// Closes the questions that `rules` have an answer to, and returns their waiters.
    pub fn close_decided(&mut self, now: Instant, rules: &Rules) -> Vec<W> {
        self.close_if(now, |Question { host, port, .. }| {
            rules.decide(Target::new(Protocol::Tcp, host, *port)) != Decision::Unlisted
        })
    }

    pub fn close_all(&mut self, now: Instant) -> Vec<W> {
        self.close_if(now, |_| true)
    }

    fn close_if(&mut self, now: Instant, closes: impl Fn(&Question) -> bool) -> Vec<W> {
        self.expire(now);
        let closed = self.open.extract_if(.., |open| closes(&open.question));
        closed.flat_map(|open| open.waiters).collect()
    }

    fn expire(&mut self, now: Instant) {
        self.open.retain(|open| now < open.deadline);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn question(id: usize, host: &str, port: u16) -> Question {
        Question { id: id.to_string(), host: host.parse().unwrap(), port }
    }

    #[test]
    fn requests_for_one_host_and_port_share_a_question_and_its_deadline() {
        let start = Instant::now();
        let (mut questions, later) = (Questions::new(start), start + INTERVAL);
        assert_eq!(questions.ask(start, question(0, "a.test", 443), 0), Ok(start + TIME_LIMIT));
        assert_eq!(questions.ask(later, question(1, "A.Test.", 443), 1), Ok(start + TIME_LIMIT));
        assert_eq!(questions.ask(later, question(2, "a.test", 22), 2), Ok(later + TIME_LIMIT));
        assert!(questions.close(later, &question(0, "a.test", 22)).is_empty());
        assert_eq!(questions.close(later, &question(0, "a.test", 443)), [0, 1]);
        assert_eq!(questions.list(start + TIME_LIMIT), [question(2, "a.test", 22)]);
        assert!(questions.close(later + TIME_LIMIT, &question(2, "a.test", 22)).is_empty());
    }

    #[test]
    fn a_lasting_answer_settles_its_own_question_and_no_other() {
        let now = Instant::now();
        for (host, effect) in [("a.test", Effect::Allow), ("2001:db8::1", Effect::Deny)] {
            let mut questions = Questions::new(now);
            let all = [question(0, host, 443), question(1, host, 80), question(2, "b.a.test", 443)];
            for (waiter, question) in all.iter().enumerate() {
                questions.ask(now, question.clone(), waiter).unwrap();
            }
            let rules = Rules::default().with_changes(&[all[0].rule_change(effect).unwrap()]);
            assert_eq!(questions.close_decided(now, &rules), [0]);
        }
    }

    #[test]
    fn a_question_from_the_broker_has_a_canonical_host_or_is_refused() {
        let read = |host: &str| {
            let json = serde_json::json!({"id": "0", "host": host, "port": 1});
            serde_json::from_value::<Question>(json).ok().map(|it| it.to_string())
        };
        assert_eq!(read("A.test."), Some("a.test:1".into()));
        for host in ["*", "*.test", "a.test/x", "GET a.test", "a\u{1b}[2J", "\u{430}.test", ""] {
            assert_eq!(read(host), None, "{host}");
        }
    }

    /// Something that the guest, the owner or the clock does.
    #[derive(Clone, Debug)]
    enum Step {
        Ask {
            host: u8,
            port: u16,
            times: usize,
        },
        /// To any question that was ever shown.
        Answer(prop::sample::Index),
        Rewind,
        Wait(Duration),
    }

    fn step() -> impl Strategy<Value = Step> {
        let times = prop_oneof![9 => Just(1), 1 => Just(MAX_WAITERS)];
        prop_oneof![
            40 => (0..12u8, 1..3u16, times).prop_map(|(host, port, times)| Step::Ask { host, port, times }),
            10 => any::<prop::sample::Index>().prop_map(Step::Answer),
            1 => Just(Step::Rewind),
            5 => (0..20_000u64).prop_map(|millis| Step::Wait(Duration::from_millis(millis))),
        ]
    }

    proptest! {
        #![proptest_config(Config {
            cases: 100,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn no_guest_floods_the_owner_or_gets_an_answer_to_another_question(
            steps in prop::collection::vec(step(), 0..200),
        ) {
            let mut now = Instant::now();
            let mut questions = Questions::new(now);
            // Each waiter is the question that it waits for, as the owner was shown it.
            let mut shown: Vec<(Instant, Question)> = Vec::new();
            for (id, step) in steps.into_iter().enumerate() {
                match step {
                    Step::Ask { host, port, times } => {
                        let new = question(id, &format!("h{host}.test"), port);
                        let mut open = questions.list(now).into_iter();
                        let joined = open.find(|it| (&it.host, it.port) == (&new.host, port));
                        for _ in 0..times {
                            let waiter = joined.clone().unwrap_or_else(|| new.clone());
                            let deadline = questions.ask(now, new.clone(), waiter);
                            prop_assert!(deadline.unwrap_or(now) <= now + TIME_LIMIT);
                        }
                        shown.extend(questions.list(now).contains(&new).then_some((now, new)));
                    }
                    Step::Answer(index) if !shown.is_empty() => {
                        let (asked, question) = index.get(&shown);
                        let was_open = questions.list(now).contains(question);
                        let waiters = questions.close(now, question);
                        prop_assert_eq!(!waiters.is_empty(), was_open);
                        prop_assert!(!was_open || now < *asked + TIME_LIMIT);
                        prop_assert!(waiters.iter().all(|waiter| waiter == question));
                        prop_assert!(questions.close(now, question).is_empty());
                    }
                    Step::Answer(_) => {}
                    Step::Rewind => drop(questions.close_all(now)),
                    Step::Wait(time) => now += time,
                }
                let open = questions.list(now);
                let places: HashSet<_> = open.iter().map(Question::to_string).collect();
                prop_assert!(places.len() == open.len() && open.len() <= MAX_OPEN);
                prop_assert!(questions.open.iter().all(|it| it.waiters.len() <= MAX_WAITERS));
                for (earlier, (asked, _)) in shown.iter().rev().enumerate() {
                    let earned = (now - *asked).as_millis() / INTERVAL.as_millis();
                    prop_assert!((earlier as u128) < MAX_OPEN as u128 + earned);
                }
            }
            let after_a_rest = now + TIME_LIMIT;
            let new = question(0, "new.test", 1);
            prop_assert!(questions.ask(after_a_rest, new.clone(), new).is_ok());
        }
    }
}

//! Holds a request in ask mode until the owner answers its question, or the question expires.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use agentvm_sys::lock;
use anyhow::{Result, ensure};
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::sync::oneshot;
use tokio::time::timeout_at;

use super::attempt::{Attempt, Verdict};
use super::evaluator::RuleEvaluator;
use crate::policy::{Question, Questions};

/// Why a question was closed before it expired.
#[derive(Clone, Copy)]
enum Closure {
    AllowedOnce,
    RulesChanged,
    GuestGone,
}

/// The open questions, with the inspector's tasks that wait for them.
pub struct Approvals {
    evaluator: Arc<RuleEvaluator>,
    questions: Mutex<Questions<oneshot::Sender<Closure>>>,
}

impl Approvals {
    pub fn new(evaluator: Arc<RuleEvaluator>) -> Self {
        Self { evaluator, questions: Mutex::new(Questions::new(Instant::now())) }
    }

    /// Gives the owner a say in `verdict`, if it is a refusal that they may be asked about. The
    /// caller records the verdict that is returned.
    pub async fn ask(&self, attempt: &mut Attempt, verdict: Verdict) -> Verdict {
        if !self.evaluator.may_ask(attempt, &verdict) {
            return verdict;
        }
        let refusal = |why: &str| Verdict {
            reason: format!("{}, and {why}", verdict.reason),
            ..verdict.clone()
        };
        let Ok(id) = random_id() else { return verdict };
        let question = Question { id, host: attempt.host(), port: attempt.peer.port() };
        let (waiter, closure) = oneshot::channel();
        let Ok(deadline) = lock(&self.questions).ask(Instant::now(), question, waiter) else {
            return refusal("the sandbox has asked too many questions");
        };
        let _ = self.evaluator.record(attempt, &Verdict::asking("it waits for the owner's answer"));
        let mut unfinished = Unfinished {
            evaluator: &self.evaluator,
            entry: Some((attempt.clone(), refusal("the client left before the owner answered"))),
        };
        let closure = timeout_at(deadline.into(), closure).await;
        unfinished.entry = None;
        match closure {
            Ok(Ok(Closure::AllowedOnce)) => {
                attempt.is_approved = true;
                self.evaluator.evaluate(attempt)
            }
            Ok(Ok(Closure::RulesChanged)) => self.evaluator.evaluate(attempt),
            Ok(Ok(Closure::GuestGone)) => {
                refusal("the guest was rewound before the owner answered")
            }
            Ok(Err(_)) | Err(_) => refusal("the owner did not answer within a minute"),
        }
    }

    pub fn list(&self) -> Vec<Question> {
        lock(&self.questions).list(Instant::now())
    }

    /// Lets through the requests that now wait for `question`.
    pub fn allow_once(&self, question: &Question) -> Result<()> {
        let waiters = lock(&self.questions).close(Instant::now(), question);
        ensure!(!waiters.is_empty(), "the request for {question} is no longer waiting");
        wake(waiters, Closure::AllowedOnce);
        Ok(())
    }

    /// Has the new rules decide on the waiting requests that they cover.
    pub fn on_rule_change(&self) {
        let waiters = lock(&self.questions).close_decided(Instant::now(), &self.evaluator.rules());
        wake(waiters, Closure::RulesChanged);
    }

    /// Refuses the requests of a guest that a rewind has replaced, so that no answer sends them.
    pub fn forget_guest(&self) {
        wake(lock(&self.questions).close_all(Instant::now()), Closure::GuestGone);
    }
}

fn wake(waiters: Vec<oneshot::Sender<Closure>>, closure: Closure) {
    for waiter in waiters {
        // This fails if the client has left.
        let _ = waiter.send(closure);
    }
}

fn random_id() -> Result<String> {
    let mut bytes = [0; 4];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:08x}", u32::from_ne_bytes(bytes)))
}

/// Records a refusal if the task of a waiting request is dropped, as it is when its client leaves.
struct Unfinished<'a> {
    evaluator: &'a RuleEvaluator,
    entry: Option<(Attempt, Verdict)>,
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some((attempt, verdict)) = &self.entry {
            let _ = self.evaluator.record(attempt, verdict);
        }
    }
}

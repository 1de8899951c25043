//! What goes with each connection that has been let out.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;

use super::attempt::Attempt;
use super::judge::Judge;
use crate::audit::TrafficCounter;
use crate::policy::Rules;

pub struct Pass {
    pub counter: TrafficCounter,
    judge: Arc<Judge>,
    rules: watch::Receiver<Rules>,
    attempt: Attempt,
    is_inspected: bool,
    is_revoked: bool,
}

impl Pass {
    pub(super) fn new(judge: &Arc<Judge>, attempt: &Attempt, is_inspected: bool) -> Result<Self> {
        let mut rules = judge.watch();
        // They may have changed since the attempt was judged.
        rules.mark_changed();
        Ok(Self {
            counter: judge.counter(attempt)?,
            judge: Arc::clone(judge),
            rules,
            attempt: Attempt { line: None, ..attempt.clone() },
            is_inspected,
            is_revoked: false,
        })
    }

    /// To be asked before any byte passes.
    pub fn is_revoked(&mut self) -> bool {
        if !self.is_revoked && self.rules.has_changed().unwrap_or(true) {
            self.rules.mark_unchanged();
            let verdict = self.judge.weigh(&self.attempt);
            if !verdict.passes() {
                let _ = self.judge.record(&self.attempt, &verdict);
            }
            let is_blind = !self.is_inspected && self.judge.intercepts(&self.attempt);
            self.is_revoked = !verdict.passes() || is_blind;
        }
        self.is_revoked
    }
}

//! Keeps an open connection under the rules, which may change while it lasts.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;

use super::attempt::Attempt;
use super::evaluator::RuleEvaluator;
use crate::audit::TrafficCounter;
use crate::policy::Rules;

/// The firewall's state for a connection that it has let out: its byte counter, and whether a later
/// change of rules has revoked it.
pub struct AllowedConnection {
    pub(in crate::broker) counter: TrafficCounter,
    evaluator: Arc<RuleEvaluator>,
    rules: watch::Receiver<Rules>,
    attempt: Attempt,
    is_inspected: bool,
    is_revoked: bool,
}

impl AllowedConnection {
    pub(super) fn new(
        evaluator: &Arc<RuleEvaluator>,
        attempt: &Attempt,
        is_inspected: bool,
    ) -> Result<Self> {
        let mut rules = evaluator.watch();
        // They may have changed since the attempt was evaluated.
        rules.mark_changed();
        Ok(Self {
            counter: evaluator.counter(attempt)?,
            evaluator: Arc::clone(evaluator),
            rules,
            attempt: Attempt { line: None, ..attempt.clone() },
            is_inspected,
            is_revoked: false,
        })
    }

    /// To be asked before any byte passes.
    pub(in crate::broker) fn is_revoked(&mut self) -> bool {
        if !self.is_revoked && self.rules.has_changed().unwrap_or(true) {
            self.rules.mark_unchanged();
            let verdict = self.evaluator.evaluate(&self.attempt);
            if !verdict.passes() {
                let _ = self.evaluator.record(&self.attempt, &verdict);
            }
            let is_unread = !self.is_inspected && self.evaluator.intercepts(&self.attempt);
            self.is_revoked = !verdict.passes() || is_unread;
            if self.is_revoked {
                log::debug!(
                    target: "network",
                    "firewall: a change of rules ends the connection to {}",
                    self.attempt.peer,
                );
            }
        }
        self.is_revoked
    }
}

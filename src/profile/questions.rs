//! Fetches the questions of a running sandbox in ask mode, and passes on the owner's answers.

use anyhow::Result;

use super::rules::{call_firewall, change_rules};
use crate::broker::firewall::control::FirewallRequest;
use crate::container::{Container, Locked, Status};
use crate::policy::{Effect, Question};

/// What the owner says to a [`Question`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// Lets through only the requests that are waiting.
    Once,
    Always,
    Never,
}

/// Whether the container has a firewall that may have questions.
pub fn asks(container: &Container) -> bool {
    container.record.profile_state.as_ref().is_some_and(|state| state.asks)
        && !matches!(container.status(), Status::Creating | Status::Stopped)
}

/// The questions that wait for an answer, oldest first.
pub fn open_questions(container: &Container) -> Result<Vec<Question>> {
    call_firewall(container, &FirewallRequest::ListQuestions)
}

/// `Always` and `Never` add a rule, so they hold even if the question has expired meanwhile.
pub fn answer(container: &Locked<Container>, question: &Question, answer: Answer) -> Result<()> {
    match answer {
        Answer::Once => call_firewall(container, &FirewallRequest::AllowOnce(question.clone())),
        Answer::Always => change_rules(container, vec![question.rule_change(Effect::Allow)?]),
        Answer::Never => change_rules(container, vec![question.rule_change(Effect::Deny)?]),
    }
}

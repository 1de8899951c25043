//! Applies what `agentvm allow` and `deny` do to a profile's rules.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Decision, Effect, Protocol, Rule, Rules, Target};

/// All of them go to the broker in one message.
const MAX_CHANGES: usize = 4096;

/// A rule that the owner has added to one container, with `agentvm allow` or `agentvm deny`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleChange {
    pub effect: Effect,
    pub rule: Rule,
}

impl RuleChange {
    /// Adds this to the earlier changes, in place of any to the same rule.
    pub fn join(self, changes: &mut Vec<Self>) -> Result<()> {
        changes.retain(|earlier| earlier.rule != self.rule);
        ensure!(
            changes.len() < MAX_CHANGES,
            "a container can have {MAX_CHANGES} changed rules; put these in its profile"
        );
        changes.push(self);
        Ok(())
    }
}

impl Rules {
    pub fn with_changes(&self, changes: &[RuleChange]) -> Self {
        let mut rules = self.clone();
        for RuleChange { effect, rule } in changes.iter().cloned() {
            match effect {
                Effect::Allow => rules.allow.insert(rule),
                Effect::Deny => rules.deny.insert(rule),
            }
        }
        rules
    }

    /// Fails if `change`, which is among `changes`, would not do what it says.
    pub fn check_change(
        &self,
        change: &RuleChange,
        changes: &[RuleChange],
        has_authority: bool,
    ) -> Result<()> {
        let RuleChange { effect, rule } = change;
        ensure!(
            has_authority || !rule.is_about_requests(),
            "a rule by method or path needs a CA, and this sandbox started without one; \
             put the rule in the profile, and restart the container"
        );
        if let (Effect::Allow, Some((host, protocol, port))) = (effect, rule.single_target()) {
            let port = port.unwrap_or(if protocol == Protocol::Tcp { 443 } else { 0 });
            let target = Target::new(protocol, &host, port);
            if let Decision::Denied(denial) = self.with_changes(changes).decide(target) {
                let fix = match self.decide(target) {
                    Decision::Denied(_) => {
                        "take that out of the profile, and restart the container"
                    }
                    _ => "allow that very rule to lift it",
                };
                bail!("deny has \"{denial}\", which wins over allow; {fix}");
            }
        }
        Ok(())
    }
}

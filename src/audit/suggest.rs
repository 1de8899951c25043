//! Works out the rules that a profile lacks, from an audit log and the rules that its owner added.

use std::collections::BTreeSet;

use super::log::{Entry, Outcome, TrafficKind};
use crate::policy::{Rule, RuleChange, Rules, Target};

/// The rules that would have allowed what was blocked, but for what `changes` have since settled.
pub fn suggestions(entries: &[Entry], changes: &[RuleChange]) -> BTreeSet<String> {
    let added = Rules::default().with_changes(changes);
    // A lookup shows no port, so it counts only where no connection followed.
    let connections = entries.iter().filter(|entry| entry.kind != TrafficKind::Dns);
    let reached: BTreeSet<_> =
        connections.filter(|it| it.decision != Outcome::Deny).map(|it| &it.host).collect();
    let suggest = |entry: &Entry| {
        let rule: Rule = entry.suggestion.as_ref()?.parse().ok()?;
        let is_superseded = entry.kind == TrafficKind::Dns && reached.contains(&entry.host);
        (!is_superseded && !is_settled(entry, &rule, &added)).then(|| rule.to_string())
    };
    entries.iter().filter_map(suggest).collect()
}

fn is_settled(entry: &Entry, suggestion: &Rule, added: &Rules) -> bool {
    let Some((host, protocol, _)) = suggestion.single_target() else { return false };
    let request = suggestion.example_request();
    let target = Target::new(protocol, &host, entry.port.unwrap_or_default());
    let decision = match host.name().filter(|_| entry.kind == TrafficKind::Dns) {
        Some(name) => added.decide_lookup(name),
        None => added.decide(Target { request: request.as_ref(), ..target }),
    };
    decision.rule().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Effect;

    fn entry(host: &str, port: Option<u16>, rule: &str) -> Entry {
        let kind = if port.is_some() { TrafficKind::Tcp } else { TrafficKind::Dns };
        let (host, suggestion) = (host.into(), Some(rule.into()));
        Entry { decision: Outcome::WouldDeny, kind, host, port, suggestion, ..Entry::default() }
    }

    #[test]
    fn a_connection_makes_a_better_rule_than_its_lookup() {
        let entries = [entry("a", None, "a"), entry("a", Some(22), "a:22"), entry("b", None, "b")];
        assert_eq!(Vec::from_iter(suggestions(&entries, &[])), ["a:22", "b"]);
    }

    #[test]
    fn what_the_owner_has_decided_is_not_suggested_but_another_port_is() {
        let changes = [(Effect::Allow, "a:22"), (Effect::Allow, "b"), (Effect::Deny, "c")];
        let changes =
            changes.map(|(effect, rule)| RuleChange { effect, rule: rule.parse().unwrap() });
        let entries = [
            entry("a", None, "a"),
            entry("b", Some(443), "b"),
            entry("b", Some(22), "b:22"),
            entry("c", None, "c"),
        ];
        assert_eq!(Vec::from_iter(suggestions(&entries, &changes)), ["b:22"]);
    }
}
